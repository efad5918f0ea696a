"""What to do about an audit's findings. A piece of advice stands once, with all that it covers."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from qpool._audit.presentation.wording import (
    WORST_FIRST,
    layer_names,
    sample_text,
    scale_text,
    steps_text,
)
from qpool._audit.results import AuditResults, Finding, LayerAudit
from qpool._core.status import Problem

HOME = "home"  # the label of a fault on the reference runtime, which comes before every grade
UNREAD = "unread"  # the label of a node that was not checked
_URGENT_FIRST = (HOME, UNREAD, *WORST_FIRST)
MINOR = ("rounding", "runs")  # the labels of advice that can wait
_FIX = "a proved fix"
_SHOWN_SCALES = 2


class Advice(NamedTuple):
    """One thing to do. The fault is told as in the worst case, which is listed first."""

    label: str  # the worst grade that it covers, or HOME, or UNREAD
    layers: tuple[str, ...]
    targets: tuple[str, ...]
    fault: str
    change: str
    sample: str  # how much differs in the worst case, if the user's inputs show that
    command: str
    is_fix: bool


class _Remark(NamedTuple):
    """Stands in for a `Problem` where there is something to say, and no runtime reports one."""

    code: str  # a word or two
    message: str
    hint: str
    severity: str = "warning"


class _Case(NamedTuple):
    """A fault of one layer on one runtime."""

    label: str
    layer: str
    target: str
    problem: Problem | _Remark
    finding: Finding | None = None


def advice(audit: AuditResults) -> list[Advice]:
    """Every piece of advice, the most urgent first."""
    cases = [
        case
        for name, layer in zip(layer_names(audit), audit.layers, strict=True)
        for case in _cases(name, layer)
    ]
    alike: dict[object, list[_Case]] = {}
    for case in sorted(cases, key=_urgency):
        alike.setdefault(_remedy(case), []).append(case)
    return [_advice_for(audit, group, is_fix=_has_fix(group[0])) for group in alike.values()]


def most_urgent(pieces: list[Advice], count: int | None) -> list[Advice]:
    """`count` pieces, and the first proved fix. Many of one grade do not crowd out the next."""
    if count == 0:
        return []

    def rank(position: int) -> tuple[bool, bool]:
        label = pieces[position].label
        return label in MINOR, any(earlier.label == label for earlier in pieces[:position])

    chosen = sorted(range(len(pieces)), key=rank)[:count]
    chosen += [position for position, piece in enumerate(pieces) if piece.is_fix][:1]
    return [piece for position, piece in enumerate(pieces) if position in chosen]


def _urgency(case: _Case) -> tuple[int, bool, float]:
    drift = abs(case.finding.bias or 0) if case.finding else 0
    return _URGENT_FIRST.index(case.label), case.problem.severity != "error", -drift


def _has_fix(case: _Case) -> bool:
    return bool(case.finding and case.finding.fix)


def _remedy(case: _Case) -> object:
    """Equal for cases that call for the same change."""
    if _has_fix(case):
        return _FIX, case.label
    words = case.problem.message if case.label == UNREAD else case.problem.hint
    return case.label == HOME, case.problem.code, words


def _cases(name: str, layer: LayerAudit) -> Iterator[_Case]:
    if cause := layer.node.problem:
        yield _Case(UNREAD, name, "", _Remark("not checked", f"not checked: {cause}", ""))
    for problem in layer.problems:
        yield _Case(HOME, name, layer.baseline or "", problem)
    for finding in layer.findings.values():
        for each in _problems_of(finding, layer):
            yield _Case(finding.grade, name, finding.target, each, finding)


def _problems_of(finding: Finding, layer: LayerAudit) -> list[Problem | _Remark]:
    """The target's own problems or, where it reports none, one that stands for its grade."""
    if finding.target == layer.baseline or (finding.grade == "same" and finding.condition):
        return []  # these are told elsewhere
    if finding.problems or finding.grade == "same":
        return list(finding.problems)
    if layer.problems and not finding.fix:
        return []  # the fault on the reference runtime accounts for it
    if finding.grade == "rounding":
        code = message = "only the rounding differs"
        hint = "Allow one LSB in tests, or expect the bytes that qpool run gives."
    elif finding.grade in ("unknown", "runs"):
        code, message, hint = "bytes not known", finding.reason, "Test it on the target."
    elif "requantize" in finding.ops:
        code = "rounded twice"
        message = "it rounds at the input's scale, and again in a requantize step"
        hint = "Give the pool's output the input's scale."
    else:
        code, message = "other bytes", finding.reason
        if finding.bias is not None and finding.max_steps:
            steps = steps_text(finding.max_steps)
            message = f"it differs by {steps}, and by {finding.bias:+.2f} on average"
        hint = "Trace it with qpool equivalent -o, and then qpool explain."
    return [_Remark(code, message, hint)]


def _advice_for(audit: AuditResults, cases: list[_Case], *, is_fix: bool) -> Advice:
    worst = cases[0]
    fault = worst.problem.message.rstrip(".")
    if any(case.problem.message != worst.problem.message for case in cases):
        fault += " (in the worst case)"
    change, command = worst.problem.hint, ""
    if is_fix:
        change, command = _proved_scales(cases, worst.target), _fix_command(audit, worst.target)
    return Advice(
        label=worst.label,
        layers=tuple(dict.fromkeys(case.layer for case in cases)),
        targets=tuple(dict.fromkeys(case.target for case in cases if case.target)),
        fault=fault,
        change=change,
        sample=_worst_sample(cases),
        command=command,
        is_fix=is_fix,
    )


def _worst_sample(cases: list[_Case]) -> str:
    """Synthetic shares say little of a network, so they are left to the details."""
    measured = [case.finding for case in cases if case.finding and case.finding.on_data]
    worst = max(measured, key=lambda finding: finding.differing or 0, default=None)
    if worst is None or not worst.differing:
        return ""
    return sample_text(worst) if len(cases) == 1 else f"At worst, {sample_text(worst)}"


def _proved_scales(cases: list[_Case], target: str) -> str:
    """A scale is proved for one target."""
    scales = {
        case.layer: scale_text(case.finding.fix.out_scale)
        for case in cases
        if case.target == target and case.finding and case.finding.fix
    }
    if len(scales) > _SHOWN_SCALES:
        change = f"Adjust {len(scales)} output scales"
    elif len({case.layer for case in cases}) == 1:
        change = f"Set the output scale to {scales[cases[0].layer]}"
    else:
        told = [f"{layer} to {scale}" for layer, scale in scales.items()]
        change = f"Set the output scale of {', '.join(told)}"
    change += f": proved to give the same bytes on {target}."
    if any(case.target != target for case in cases):
        change += " Each target has its own."
    return change


def _fix_command(audit: AuditResults, target: str) -> str:
    """Empty for a model that `qpool fix` cannot edit: a TFLite file, or one in memory."""
    if not audit.model.lower().endswith(".onnx"):
        return ""
    words = ["qpool", "fix", audit.model, "--target", target, "-o", "fixed.onnx"]
    if audit.home != "onnxruntime":
        words += ["--home", audit.home]
    return shlex.join(words)
