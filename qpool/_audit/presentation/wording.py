"""An audit in words, which the terminal and the page share."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import numpy as np

from qpool._audit.results import AuditResults, Finding, LayerAudit, noise_db
from qpool._core.tensor import TensorInfo
from qpool._core.text import counted, percent, printable, shape_text
from qpool.models import PoolingNode

_LONGEST = 24
_GAP = ".."
# What an exporter puts last, after the names that the model's author chose.
_OPERATOR = re.compile(r"(Global)?(Average|Avg|Max|Lp)Pool|(Reduce)?(Mean|Max|Sum)")


def short_names(nodes: Sequence[PoolingNode]) -> list[str]:
    """A name for each node. They are the file's own, unless one of those is long."""
    names = [printable(node.name) or node.operator for node in nodes]
    if any(len(name) > _LONGEST for name in names):
        paths = [_path(name) for name in names]
        users = Counter(part for path in paths for part in set(path))
        names = [_shortened(path, users) for path in paths]
    names = _numbered_where_alike(names, [node.index for node in nodes])
    # Nodes of different subgraphs can share an index too.
    return _numbered_where_alike(names, range(len(nodes)))


def _path(name: str) -> list[str]:
    """The scopes of a name. TensorFlow joins the names of fused operators with semicolons."""
    parts = [part for part in name.partition(";")[0].split("/") if part] or [name]
    if len(parts) > 1 and _OPERATOR.fullmatch(parts[-1]):
        return parts[:-1]
    return parts


def _shortened(path: list[str], users: Counter[str]) -> str:
    """Leaves out the scopes that most layers share, until the name fits."""
    kept = list(range(len(path)))
    while len(kept) > 1 and len(_joined(path, kept)) > _LONGEST:
        kept.remove(max(kept, key=lambda position: users[path[position]]))
    name = _joined(path, kept)
    if len(name) <= _LONGEST:
        return name
    end = (_LONGEST - len(_GAP)) // 2
    return name[:end] + _GAP + name[-end:]


def _joined(path: list[str], kept: list[int]) -> str:
    name = path[kept[0]]
    for position in kept[1:]:
        name += "/" if position - 1 in kept else f"/{_GAP}/"
        name += path[position]
    return name


def _numbered_where_alike(names: list[str], numbers: Sequence[int]) -> list[str]:
    counts = Counter(names)
    return [
        f"{name}#{number}" if counts[name] > 1 else name
        for name, number in zip(names, numbers, strict=True)
    ]


MEANINGS = {
    "refused": "does not run",
    "wrong": "far off",
    "bias": "biased, or 2 LSB off",
    "unknown": "not known",
    "rounding": "within 1 LSB, unbiased",
    "runs": "runs, bytes not known",
    "same": "the same pools",
}
ONLY_POOLS = "Only pooling layers were checked. Convolutions and other layers can differ too."
WORST_FIRST = tuple(MEANINGS)
_MOST_NAMED_OF_ALL = 4
_VERDICTS = {
    "fails": "accepted, then fails",
    "refused": "refused",
    "different": "other bytes",
    "unknown": "not proved",
    "close": "same to float rounding",
    "agrees": "same bytes",
    "equal": "same bytes",
}


def listed(names: Sequence[str], most: int | None) -> str:
    """The first `most` names, and how many others there are. None stands for all."""
    others = len(names) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {others} more" if others else "")


def steps_text(steps: float) -> str:
    return "1 LSB" if steps == 1 else f"up to {round(steps, 2):g} LSB"


def scale_text(scale: float) -> str:
    """Just the digits that tell one float32 from the next."""
    return str(np.float32(scale))


REWRITES = {
    "global-average": "write the mean as a GlobalAveragePool",
    "pad": "make the padding a Pad of its own",
}


def cost_text(old_scale: float, scale: float) -> str:
    """What another output scale costs."""
    ratio = scale / old_scale
    if ratio < 1:
        return f"{percent(1 - ratio)} finer"
    coarser = f"{ratio:.3g} times as coarse" if ratio >= 2 else f"{percent(ratio - 1)} coarser"
    return f"{coarser}, {noise_db(ratio):.2f} dB more rounding noise"


def edit_text(rewrite: str | None, old_scale: float, scale: float) -> str:
    edits = [REWRITES[rewrite]] if rewrite else []
    if scale != old_scale:
        edits.append(f"set the output scale to {scale_text(scale)} ({cost_text(old_scale, scale)})")
    return ", and ".join(edits)


def layer_names(audit: AuditResults) -> list[str]:
    return short_names([layer.node for layer in audit.layers])


def covered(audit: AuditResults, layers: Sequence[str], most: int | None) -> str:
    """The layers that a piece of advice is for."""
    if most and len(layers) == len(audit.layers) > min(most, _MOST_NAMED_OF_ALL):
        return f"all {len(layers)} layers"
    return listed(layers, most)


def headline(audit: AuditResults) -> str:
    model = PurePath(audit.model).name
    if not audit.layers:
        return f"{model} has no pooling layer."
    unread = sum(1 for layer in audit.layers if layer.node.problem)
    if unread == len(audit.layers):
        return f"{model}: {counted(unread, 'node')} not checked, and no other pooling layer"
    layers = counted(len(audit.layers) - unread, "pool")
    if unread:
        layers += f" (and {unread} not checked)"
    processor = "" if audit.home_processor == "any" else f" [{audit.home_processor}]"
    return f"{model}: {layers}, against {audit.home}{processor}"


def effects_heading(audit: AuditResults) -> str:
    """What the effects were measured on. Empty without inputs."""
    if not audit.effects:
        return ""
    samples = counted(audit.samples, "sample")
    return f"The output on your {samples}: SQNR, changed answers, largest difference"


def conditions(audit: AuditResults, most_names: int | None = None) -> list[str]:
    """What the grades rest on, each condition once."""
    targets_under: dict[str, dict[str, None]] = {}
    for layer in audit.layers:
        for finding in layer.findings.values():
            if finding.condition and finding.grade != "unknown":
                targets_under.setdefault(finding.condition, {})[finding.target] = None
    return [
        f"For {listed(list(targets), most_names)}, the grade holds {condition}."
        for condition, targets in targets_under.items()
    ]


def run_notes(audit: AuditResults) -> list[str]:
    """What to know of the whole run, and of the effects."""
    targets_with: dict[str, list[str]] = {}
    for target, effect in audit.effects.items():
        if effect.note:
            targets_with.setdefault(effect.note, []).append(target)
    of_effects = [f"{', '.join(targets)}: {note}" for note, targets in targets_with.items()]
    return [*audit.notes, *of_effects]


def left_out(audit: AuditResults) -> list[str]:
    """What was not checked or was assumed, and the libraries that were asked."""
    lines = [ONLY_POOLS]
    findings = [finding for layer in audit.layers for finding in layer.findings.values()]
    if converted := list(dict.fromkeys(each.target for each in findings if each.via_converter)):
        lines.append(
            f"For {listed(converted, _MOST_NAMED_OF_ALL)}, the grades assume that a converter "
            "keeps each pool as it is. Real ones may not, so audit the converted file too."
        )
    if audit.other_reductions == 1:
        lines.append("1 other reduction is not a pool, and was not checked.")
    elif audit.other_reductions:
        count = audit.other_reductions
        lines.append(f"{count} other reductions are not pools, and were not checked.")
    if asked := dict.fromkeys(audit.versions.values()):
        lines.append(f"It used {' and '.join(asked)}, as installed here.")
    return lines


def sample_text(finding: Finding) -> str:
    """How much of a sample differs, and whose sample it is. Empty without one."""
    if finding.differing is None:
        return ""
    inputs = "your inputs" if finding.on_data else "synthetic inputs"
    if not finding.differing:
        return f"no output differs on {inputs}"
    steps = steps_text(finding.max_steps or 0)
    where = (
        ""
        if finding.max_steps == 1
        else " there"
        if finding.max_steps_is_sampled
        else " on any input"
    )
    return f"{percent(finding.differing)} of its outputs differ on {inputs}, by {steps}{where}"


def title(layer: LayerAudit) -> str:
    return f"{layer.node.name} ({layer.node.operator}, #{layer.node.index})"


def description(layer: LayerAudit) -> list[str]:
    node = layer.node
    lines = [] if node.config is None else [repr(node.config)]
    if node.src and node.dst:
        lines.append(f"{_tensor(node.src)} -> {_tensor(node.dst)}")
    lines += layer.notes
    lines += [f"On the reference runtime: {problem}" for problem in layer.problems]
    if node.problem:
        lines.append(f"Not checked: {node.problem}")
    return lines


def detail(finding: Finding) -> list[str]:
    """All that is known of a finding."""
    verdict = _VERDICTS[finding.verdict]
    if finding.condition:
        verdict += f", {finding.condition}"
    if finding.differing:
        verdict += f": {sample_text(finding)}; {finding.bias:+.2f} on average"
        looks_harmless = finding.max_steps == 1 and finding.max_steps_is_sampled
        if finding.grade == "wrong" and finding.problems and looks_harmless:
            verdict += ". These inputs do not show the defect that gives the grade."
    elif finding.grade != "same":
        is_told = any(problem.message in finding.reason for problem in finding.problems)
        causes = [sample_text(finding), "" if is_told else finding.reason]
        verdict = ": ".join(filter(None, [verdict, *causes]))
    lines = [verdict, *map(str, finding.problems), *finding.notes]
    if finding.fix:
        lines.append(f"proved fix: the output scale {scale_text(finding.fix.out_scale)}")
    if repair := finding.repair:
        edits = edit_text(repair.rewrite, repair.old_scale, repair.out_scale)
        lines.append(f"repair, for the grade {repair.grade}: {edits}")
    if finding.obstacle:
        lines.append(f"not for qpool fix: {finding.obstacle}")
    if finding.translations:
        lines.append(f"translated: {', '.join(finding.translations)}")
    if finding.assumes:
        lines.append(f"assumes that a converter writes: {', '.join(finding.assumes)}")
    return lines


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings with the same facts, with the worst group first."""
    groups: dict[object, list[Finding]] = {}
    for each in sorted(findings, key=lambda each: WORST_FIRST.index(each.grade)):
        groups.setdefault(_facts(each), []).append(each)
    return list(groups.values())


def _facts(finding: Finding) -> object:
    """All of a finding but its target's name, and the sentences that have that name in them."""
    problems = tuple((problem.code, problem.hint) for problem in finding.problems)
    outcome = (
        finding.grade,
        finding.verdict,
        finding.condition,
        finding.fix,
        finding.repair,
        finding.bias,
    )
    own_words = finding.reason if finding.verdict == "unknown" else "", finding.notes
    return (
        *outcome,
        *own_words,
        problems,
        finding.translations,
        finding.assumes,
        *finding.differences.items(),
    )


def _tensor(tensor: TensorInfo) -> str:
    shape = shape_text(tensor.shape)
    quant = tensor.quant
    scales = "" if not quant else " per channel"
    if quant and quant.axis is None:
        scales = f" ({quant.scale:.6g}, {quant.zero_point})"
    return f"{tensor.dtype} {shape} {tensor.layout}{scales}"
