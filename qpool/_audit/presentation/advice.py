"""What to do about an audit's findings. A piece of advice stands once, with all that it covers."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from qpool._audit.presentation.wording import (
    MEANINGS,
    WORST_FIRST,
    cost_text,
    edit_text,
    layer_names,
    listed,
    sample_text,
    steps_text,
)
from qpool._audit.results import AuditResults, Finding, LayerAudit, Repair
from qpool._core.status import Problem
from qpool._core.tensor import of_channel

HOME = "home"  # the label of a fault on the reference runtime, which comes before every grade
UNREAD = "unread"  # the label of a node that was not checked
_URGENT_FIRST = (HOME, UNREAD, *WORST_FIRST)
MINOR = ("rounding", "runs")  # the labels of advice that can wait
_FIX = "qpool fix"
_NAMED = 3  # layers, of those that get the same edit


class Advice(NamedTuple):
    """One thing to do. The fault is told as in the worst case, which is listed first."""

    label: str  # the worst grade that it covers, or HOME, or UNREAD
    layers: tuple[str, ...]
    targets: tuple[str, ...]
    fault: str
    change: str
    edits: tuple[str, ...]  # what `qpool fix` does to each layer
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
    repair: Repair | None = None


def advice(audit: AuditResults) -> list[Advice]:
    """Every piece of advice, the most urgent first."""
    cases = [
        case
        for name, layer in zip(layer_names(audit), audit.layers, strict=True)
        for case in _cases(name, layer)
    ]
    alike: dict[object, list[_Case]] = {}
    worst_repaired: dict[tuple[str, bool], _Case] = {}
    for case in sorted(cases, key=_urgency):
        if case.repair:  # a target's edits stay together, and are told by its worst fault
            worst = worst_repaired.setdefault((case.target, case.label in MINOR), case)
            remedy: object = _FIX, worst.label, worst.problem.code
        else:
            words = case.problem.message if case.label == UNREAD else case.problem.hint
            remedy = case.label == HOME, case.problem.code, words
        alike.setdefault(remedy, []).append(case)
    return [_advice_for(audit, group) for group in alike.values()]


def most_urgent(pieces: list[Advice], count: int | None) -> list[Advice]:
    """`count` pieces, and the first for `qpool fix`. Many of one grade crowd out no other."""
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


def _cases(name: str, layer: LayerAudit) -> Iterator[_Case]:
    if cause := layer.node.problem:
        yield _Case(UNREAD, name, "", _Remark("not checked", f"not checked: {cause}", ""))
    for problem in layer.problems:
        yield _Case(HOME, name, layer.baseline or "", problem)
    for finding in layer.findings.values():
        repair = finding.repair
        if finding.fix and layer.spec and not repair:
            old_scale, _ = of_channel(layer.spec.out_quant, 0)
            repair = Repair(None, old_scale, finding.fix.out_scale, "same")
        for each in _problems_of(finding, layer):
            if each.code == "offset-rounded":  # its own hint names a scale that knows no model
                hint = "Measure whether it matters, with --inputs."
                if finding.obstacle:
                    hint = f"Another scale would help, but {finding.obstacle}. {hint}"
                each = _Remark(each.code, each.message, hint)
            yield _Case(finding.grade, name, finding.target, each, finding, repair)


def _problems_of(finding: Finding, layer: LayerAudit) -> list[Problem | _Remark]:
    """The target's own problems or, where it reports none, one that stands for its grade."""
    if finding.target == layer.baseline or (finding.grade == "same" and finding.condition):
        return []  # these are told elsewhere
    if finding.problems or finding.grade == "same":
        return list(finding.problems)
    if layer.problems and not (finding.fix or finding.repair):
        return []  # the fault on the reference runtime accounts for it
    if finding.grade == "rounding":
        code = message = "only the rounding differs"
        hint = "Allow one LSB in tests, or expect the bytes that qpool run gives."
    elif finding.grade in ("unknown", "runs"):
        code, message, hint = "bytes not known", finding.reason, "Test it on the target."
    elif "requantize" in finding.ops:
        code = "rounded twice"
        message = "it rounds at the input's scale, and again in a requantize step"
        hint = _hint_for_rounding_twice(layer)
    else:
        code, message = "other bytes", finding.reason
        if finding.bias is not None and finding.max_steps:
            steps = steps_text(finding.max_steps)
            message = f"it differs by {steps}, and by {finding.bias:+.2f} on average"
        hint = "Trace it with qpool equivalent -o, and then qpool explain."
    return [_Remark(code, message, hint)]


def _hint_for_rounding_twice(layer: LayerAudit) -> str:
    assert layer.spec
    scale, old = (of_channel(each, 0)[0] for each in (layer.spec.src.quant, layer.spec.out_quant))
    if scale < old:
        return "Give the pool's output the input's scale, which is finer and has room for all."
    return (
        "Use a kernel that rescales inside the pool, or measure with --inputs. The input's scale "
        f"on the output would make the two agree, but its steps are {cost_text(old, scale)}."
    )


def _advice_for(audit: AuditResults, cases: list[_Case]) -> Advice:
    worst = cases[0]
    fault = worst.problem.message.rstrip(".")
    if any(case.problem.message != worst.problem.message for case in cases):
        fault += " (the worst of these)"
    change, command = worst.problem.hint, ""
    own = [case for case in cases if case.target == worst.target]
    if worst.repair:
        grades = [case.repair.grade for case in own if case.repair]
        outcome = MEANINGS[min(grades, key=WORST_FIRST.index)]
        if set(grades) == {"same"}:
            outcome = "the same bytes, proved"
        change = f"Make these edits for {worst.target}. Afterwards: {outcome}."
        change += " Each target has its own edits." if own != cases else ""
        if any(case.finding and case.finding.obstacle for case in own):
            change += " An output of the model then has the new scale too."
        command = _fix_command(audit, own)
    return Advice(
        label=worst.label,
        layers=tuple(dict.fromkeys(case.layer for case in cases)),
        targets=tuple(dict.fromkeys(case.target for case in cases if case.target)),
        fault=fault,
        change=change,
        edits=_edits(own),
        sample=_worst_sample(cases),
        command=command,
        is_fix=bool(worst.repair),
    )


def _worst_sample(cases: list[_Case]) -> str:
    """Synthetic shares say little of a network, so they are left to the details."""
    measured = [
        (found, case.layer)
        for case in cases
        if (found := case.finding) and found.on_data and found.differing
    ]
    if not measured:
        return ""
    worst, layer = max(measured, key=lambda each: (each[0].max_steps or 0, each[0].differing))
    if len(cases) == 1:
        return sample_text(worst)
    return f"{layer} on {worst.target} is furthest off: {sample_text(worst)}"


def _edits(cases: list[_Case]) -> tuple[str, ...]:
    layers: dict[str, dict[str, None]] = {}
    for case in cases:
        if repair := case.repair:
            edits = edit_text(repair.rewrite, repair.old_scale, repair.out_scale)
            layers.setdefault(edits, {})[case.layer] = None
    return tuple(f"{listed(list(names), _NAMED)}: {edits}." for edits, names in layers.items())


def _fix_command(audit: AuditResults, cases: list[_Case]) -> str:
    """Empty for a model in memory."""
    if not audit.model.lower().endswith(".onnx"):
        return ""
    output = "fixed2.onnx" if PurePath(audit.model).name == "fixed.onnx" else "fixed.onnx"
    words = ["qpool", "fix", audit.model, "--target", cases[0].target, "-o", output]
    findings = [case.finding for case in cases if case.finding]
    if not all(finding.repair for finding in findings):
        words += ["--fail-on", "any"]
    if any(finding.obstacle for finding in findings):
        words.append("--rescale-outputs")
    if audit.home != "onnxruntime":
        words += ["--home", audit.home]
    return shlex.join(words)
