"""An audit in words, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qpool import AuditReport, Finding, LayerAudit, TensorInfo
from qpool._files.text import percent, processor_lines, shape_text

_VERDICTS = {
    "fails": ("accepted, then fails", "bad"),
    "refused": ("refused", "bad"),
    "different": ("other bytes", "warn"),
    "unknown": ("not proved", "warn"),
    "close": ("same to float rounding", "good"),
    "equal": ("same bytes", "good"),
}
_TONES = ("bad", "warn", "good")  # the worst first
_FEW_STEPS = 2  # what rounding twice can account for
_SHOWN_LAYERS = 6
# Faults are told in this order.
_UNREAD, _ERROR, _WARNING, _ONLY_ROUNDING = range(4)


class _Fault(NamedTuple):
    rank: int
    message: str
    hint: str


_ROUNDING = _Fault(
    _ONLY_ROUNDING,
    "only the rounding differs",
    "Allow one step in tests, or test against the target's bytes from qpool run.",
)


class Verdict(NamedTuple):
    words: str
    tone: str  # "bad", "warn" or "good"


class Answer(NamedTuple):
    targets: str
    verdicts: tuple[Verdict, ...]  # the worst first


class Advice(NamedTuple):
    where: str
    fault: str
    change: str


def headline(audit: AuditReport) -> str:
    count = len(audit.layers)
    if not count:
        return f"{audit.model} has no pooling layer."
    layers = "1 pooling layer" if count == 1 else f"{count} pooling layers"
    unread = [layer for layer in audit.layers if layer.node.problem]
    if unread:
        layers += f" ({len(unread)} not checked)"
    return f"{audit.model}: {layers}, compared with {audit.home}"


def processors(audit: AuditReport) -> list[str]:
    """Which processor the home runtime and each target stand for."""
    findings = (finding for layer in audit.layers for finding in layer.findings.values())
    of_targets = {finding.target: finding.processor for finding in findings}
    return processor_lines({audit.home: audit.home_processor, **of_targets})


def other_reductions(audit: AuditReport) -> str:
    """The line that counts the reductions which are not pools. Empty if there are none."""
    count = audit.other_reductions
    if not count:
        return ""
    if count == 1:
        return "1 other reduction is not a pool, and was not checked."
    return f"{count} other reductions are not pools, and were not checked."


def omissions(audit: AuditReport) -> str:
    """How to ask for the runtimes that the default left out. Empty if there are none."""
    if not audit.omitted:
        return ""
    return (
        f"{len(audit.omitted)} more runtimes were not checked: ask for them with --target and a "
        "name, a group (arm, x86, micro) or all."
    )


def verdict(finding: Finding) -> Verdict:
    words, tone = _VERDICTS[finding.verdict]
    if (finding.max_steps or 0) > _FEW_STEPS:
        return Verdict(f"{words}, by many steps", "bad")
    if tone == "good" and finding.problems:
        return Verdict(f"{words}, with a warning", "warn")
    return Verdict(words, tone)


def detail(finding: Finding) -> str:
    """What to say after the verdict: how much differs, or why that is not known."""
    if finding.verdict != "different":
        return finding.reason if finding.verdict == "unknown" else ""
    if not finding.differing:
        return f"rarely: {finding.reason}" if finding.differences else finding.reason
    return f"{percent(finding.differing)} of a sample, by {_up_to(finding.max_steps or 0)}"


def _up_to(steps: int) -> str:
    return "1 step" if steps == 1 else f"up to {steps} steps"


def answers(audit: AuditReport) -> list[Answer]:
    """Targets with the same answer share a line."""
    verdicts: dict[str, dict[Verdict, list[LayerAudit]]] = {}
    for layer in audit.layers:
        for finding in layer.findings.values():
            verdicts.setdefault(finding.target, {}).setdefault(verdict(finding), []).append(layer)
    groups: dict[tuple[Verdict, ...], list[str]] = {}
    for target, layers in verdicts.items():
        ordered = sorted(layers, key=lambda each: _TONES.index(each.tone))
        if len(audit.layers) > 1:
            ordered = [Verdict(f"{v.words} in {_numbers(layers[v])}", v.tone) for v in ordered]
        groups.setdefault(tuple(ordered), []).append(target)
    return [Answer(", ".join(targets), answer) for answer, targets in groups.items()]


def advice(audit: AuditReport) -> list[Advice]:
    """What to change, errors first. Each fault is told once, with the layers that have it."""
    layers: dict[tuple[str, _Fault], list[LayerAudit]] = {}
    for layer in audit.layers:
        for who, problem in _faults(layer):
            nameless = problem._replace(message=problem.message.replace(f"{who} ", "it ", 1))
            layers.setdefault((who, nameless), []).append(layer)
    targets: dict[tuple[str, _Fault], list[str]] = {}
    for (who, problem), found in layers.items():
        targets.setdefault((_numbers(found), problem), []).append(who)
    told = sorted(targets, key=lambda key: key[1].rank)
    return [
        Advice(f"{numbers} on {', '.join(targets[numbers, each])}", each.message, each.hint)
        for numbers, each in told
    ]


def _faults(layer: LayerAudit) -> Iterator[tuple[str, _Fault]]:
    if cause := layer.node.problem:
        yield "any target", _Fault(_UNREAD, f"not checked: {cause.rstrip('.')}", "Test it there.")
    sources = {name: finding.problems for name, finding in layer.findings.items()}
    if layer.baseline:
        sources[layer.baseline] = layer.problems
    for who, problems in sources.items():
        for problem in problems:
            rank = _ERROR if problem.severity == "error" else _WARNING
            yield who, _Fault(rank, problem.message, problem.hint)
    for finding in layer.findings.values():
        if finding.verdict == "different" and not (finding.problems or layer.problems):
            yield finding.target, _unwarned_difference(finding)


def _unwarned_difference(finding: Finding) -> _Fault:
    if finding.max_steps in (0, 1):
        return _ROUNDING
    if "a requantize step" in finding.translations:
        message = "it rounds at the input's scale, and again in a requantize step"
        return _Fault(_WARNING, message, "Give the pool's output the input's scale.")
    hint = "Trace it with qpool equivalent -o, and then qpool explain."
    return _Fault(_WARNING, finding.reason, hint)


def title(layer: LayerAudit) -> str:
    return f"#{layer.node.index} {layer.node.operator} {layer.node.name}"


def description(layer: LayerAudit) -> list[str]:
    node = layer.node
    lines = [] if node.config is None else [repr(node.config)]
    if node.src and node.dst:
        lines.append(f"{_tensor(node.src)} -> {_tensor(node.dst)}")
    lines += layer.notes
    lines += [note for finding in layer.findings.values() for note in finding.notes]
    if node.problem:
        lines.append(f"Not checked: {node.problem}")
    return lines


def grouped(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Targets that fare alike share a row."""
    groups: dict[object, list[Finding]] = {}
    for each in findings:
        codes = tuple(problem.code for problem in each.problems)
        groups.setdefault((each.verdict, detail(each), codes, each.translations), []).append(each)
    return [(", ".join(each.target for each in group), group[0]) for group in groups.values()]


def _tensor(tensor: TensorInfo) -> str:
    shape = shape_text(tensor.shape)
    quant = tensor.quant
    scales = "" if not quant else " per channel"
    if quant and quant.axis is None:
        scales = f" ({quant.scale:.6g}, {quant.zero_point})"
    return f"{tensor.dtype} {shape} {tensor.layout}{scales}"


def _numbers(layers: list[LayerAudit]) -> str:
    numbers = list(dict.fromkeys(f"#{layer.node.index}" for layer in layers))
    shown, others = numbers[:_SHOWN_LAYERS], numbers[_SHOWN_LAYERS:]
    return ", ".join(shown) + (f" and {len(others)} more" if others else "")
