"""Holds the audit of a drawn model against the real runtime, through qpool's public interface.

The real runtime gets the file untouched, since making a tensor an output changes what it fuses.
So a pool's bytes are seen through the model's own output: qpool's bytes are put in the pool's
place in a copy, and the copy must give the same output. The other layers keep values, so it does
not matter how the copy runs them.
"""

from collections import Counter
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

import numpy as np
from capped import capped
from click.testing import CliRunner
from drawn_models import real_values

import qpool
from qpool._cli import main

LEAST_DECIDED = 0.85
USUAL_TARGETS = (
    *("acl", "acl-20.08", "onednn", "mnn", "mxnet", "tflite", "tflite-xnnpack", "onnxruntime"),
    *("torch", "torch-avx2", "torch-qnnpack"),
)
EXTRA_TARGETS = 2  # beside the default ones, drawn for each model
SUCCESS, FINDING = 0, 1  # the command's exit statuses
UINT16_OFFSET = 2**15  # qpool takes uint16 as int16, with values that are this much lower


class Contradiction(Exception):
    """What qpool says of a pool's bytes is not so."""


@dataclass
class Tally:
    """What the judge found, over any number of models."""

    counts: Counter = field(default_factory=Counter)
    contradictions: list = field(default_factory=list)
    wrong_errors: list = field(default_factory=list)
    undecided: list = field(default_factory=list)

    @property
    def decided_share(self):
        return self.counts["verdicts decided"] / self.counts["verdicts"]

    def __str__(self):
        lines = [f"{count:8} {what}" for what, count in sorted(self.counts.items())]
        lines.append(f"{len(self.contradictions):8} models with contradicted bytes")
        lines.append(f"{len(self.wrong_errors):8} models with a false or a missing error at home")
        lines.append(f"{self.decided_share:8.1%} of the verdicts are decided")
        return "\n".join(lines)


def judge(drawn, folder, tally):
    """Audit a model, run it, and add the outcome to `tally`."""
    path = folder / f"model{drawn.suffix}"
    path.write_bytes(drawn.content)
    rng = np.random.default_rng(drawn.choices["seed"])
    targets = [*USUAL_TARGETS, *rng.choice(runtimes_with_bytes(), EXTRA_TARGETS).tolist()]
    report = qpool.audit(path, targets, **drawn.audit_options)
    outputs, failure = _run_in_child(drawn)
    tally.counts["models"] += 1

    errors = [p for layer in report.layers for p in layer.problems if p.severity == "error"]
    is_unchecked = any("loading was not checked" in note for note in report.notes)
    tally.counts["models whose loading was not checked"] += is_unchecked
    if bool(errors) != bool(failure) and (errors or (report.layers and not is_unchecked)):
        said = errors[0] if errors else "no error"
        tally.wrong_errors.append(f"{drawn.choices}: {failure or 'it runs'}; qpool says {said}")
    if failure:
        tally.counts["models that fail at home"] += 1
        return
    _count_verdicts(drawn, report, tally)
    try:
        _check_bytes(drawn, path, report, outputs, tally)
    except Contradiction as contradiction:
        tally.contradictions.append(f"{drawn.choices}: {contradiction}")


def runtimes_with_bytes():
    return [name for name in qpool.runtimes.names() if not qpool.runtimes.get(name).verdicts_only]


def _run_in_child(drawn):
    """The real runtime's outputs and None, or None and why there are none."""
    try:
        return capped(_outputs_or_failure, drawn)
    except BrokenProcessPool:
        return None, "it crashes"


def _outputs_or_failure(drawn):
    try:
        return drawn.run_untouched(), None
    except drawn.failures as error:
        return None, f"it fails with {str(error)[:300]!r}"


def _is_on_integers(layer):
    """Every drawn pool lies between integer tensors, so a verdict on floats is of no use."""
    return layer.spec is not None and layer.spec.is_integer


def _count_verdicts(drawn, report, tally):
    targets = [name for name in report.targets if name != report.home]
    verdicts = Counter()
    for layer in report.layers:
        if layer.node.problem:
            verdicts["undecided: the pool has a problem"] += len(targets)
        elif not _is_on_integers(layer):
            verdicts["undecided: the pool is taken for a float one"] += len(targets)
        else:
            for name in targets:
                is_unknown = layer.findings[name].verdict == "unknown"
                verdicts["undecided: unknown" if is_unknown else "decided"] += 1
    if len(report.layers) < drawn.pools:
        unlisted = drawn.pools - len(report.layers)
        verdicts["undecided: the pool is not listed"] += unlisted * len(targets)
    tally.counts["verdicts"] += verdicts.total()
    tally.counts.update({f"verdicts {kind}": count for kind, count in verdicts.items()})
    if verdicts["decided"] < verdicts.total():
        tally.undecided.append(f"{drawn.choices}: {dict(verdicts)}")


def _check_bytes(drawn, path, report, outputs, tally):
    """Run the model with qpool's bytes in place of each pool's, and expect the real `outputs`."""
    if len(report.layers) < drawn.pools or not all(map(_is_on_integers, report.layers)):
        return
    if doubted := [layer for layer in report.layers if _has_doubts(layer, "")]:
        findings = [each for layer in doubted for each in layer.findings.values()]
        if any(each.verdict == "equal" and each.target != report.home for each in findings):
            raise Contradiction("a target is equal to a runtime whose bytes are not known")
        tally.counts["models with a pool whose bytes are not claimed"] += 1
        return
    known, claimants = {"x": drawn.inputs}, []
    for layer in report.layers:
        x = _input_of(layer, drawn, known)
        claims = _claimed_bytes(layer, report.home, path, x)
        if not claims:
            tally.counts["models with a pool whose bytes are not claimed"] += 1
            return
        first, y = next(iter(claims.items()))
        for name, other in claims.items():
            _expect_same(other, y, f"the bytes of {name}, held against those of {first}")
        name = drawn.merged_output or layer.node.output
        known[name] = _as_tensor(y, layer.node, drawn.run_part(known, name)[0])
        claimants += [(name, name == report.home) for name in claims]
    spliced = drawn.run_part(known, "y")
    names = ", ".join(name for name, _ in claimants)
    _expect_same(np.stack(spliced), np.stack(outputs), f"the output with the bytes of {names}")
    for _, is_home in claimants:
        tally.counts["home bytes confirmed" if is_home else "equal verdicts confirmed"] += 1


def _input_of(layer, drawn, known):
    """The integers that the pool reads, for all the inputs as one batch."""
    src = layer.spec.src
    if drawn.merged_input:
        x = np.concatenate(drawn.run_part(known, drawn.merged_input, optimized=True))
    else:
        x = np.concatenate(drawn.run_part(known, layer.node.input))
    if x.dtype.kind == "f":
        steps = x / np.float32(src.quant.scale) + src.quant.zero_point
        if np.abs(steps - steps.round()).max() > 0.25:
            raise Contradiction(f"the pool's input is not quantized with {src.quant}")
        x = steps.round().astype(src.dtype)
    if (x.dtype, src.dtype) == (np.uint16, np.int16):
        x = (x.astype(np.int32) - UINT16_OFFSET).astype(np.int16)
    return x.reshape(-1, *src.shape[1:])


def _claimed_bytes(layer, home, path, x):
    """By runtime, each output that qpool says is the real one."""
    claims = {}
    for name in [home, *(name for name in layer.findings if name != home)]:
        if name != home and layer.findings[name].verdict != "equal":
            continue
        y, said = run_command(path, layer.node, name, x)
        if name != home and y is None:
            raise Contradiction(f"{name} is equal, and has no bytes: {said}")
        if name != home or (y is not None and not _has_doubts(layer, said)):
            claims[name] = y
    return claims


def _has_doubts(layer, said):
    """Whether qpool says that the bytes that it gives for the home runtime may not be its own."""
    return "may differ" in said or any(problem.imitated is False for problem in layer.problems)


def run_command(path, node, runtime, x):
    """What `qpool run --model` writes, or None if it has no bytes; and what it prints."""
    source, result = path.with_name("x.npy"), path.with_name("y.npy")
    np.save(source, x)
    line = ["run", source, "-o", result, "-r", runtime, "--model", path, "--node", f"#{node.index}"]
    outcome = CliRunner().invoke(main, list(map(str, line)), catch_exceptions=False)
    assert outcome.exit_code in (SUCCESS, FINDING), outcome.output
    y = np.load(result) if result.exists() else None
    result.unlink(missing_ok=True)
    return y, " ".join(outcome.output.split())


def _as_tensor(y, node, like):
    """A pool's output for all the inputs, as an array like `like` for each."""
    src, dst = node.src, node.dst
    if y.ndim == len(src.layout) == len(dst.layout):
        y = y.transpose([src.layout.index(letter) for letter in dst.layout])
    if y.size != like.size * (len(y) // (src.shape[0] or 1)):
        raise Contradiction(f"qpool's outputs have shape {y.shape}, and a real one {like.shape}")
    if like.dtype.kind == "f":
        quant = dst.quant or src.quant  # a max whose result is left in float keeps its input's
        y = real_values(y, quant.scale, quant.zero_point).astype(like.dtype)
    if (like.dtype, y.dtype) == (np.uint16, np.int16):
        y = (y.astype(np.int32) + UINT16_OFFSET).astype(np.uint16)
    return list(y.reshape(-1, *like.shape))


def _expect_same(actual, expected, what):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Contradiction(
            f"{what}: {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        )
    if differing := np.count_nonzero(actual != expected):
        raise Contradiction(f"{what}: {differing} of {expected.size} values differ")
