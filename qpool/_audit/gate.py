"""Which of an audit's findings fail a job."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import get_args

from qpool._audit.baselines import AcceptedLayer, Baseline, BaselineSource, node_keys, stored_layer
from qpool._audit.results import AuditResults, FailOn, Finding, Grade, LayerAudit, is_worse
from qpool._core.errors import InputValueError
from qpool._core.layer import LayerSpec
from qpool._core.results import as_plain
from qpool._core.status import Problem
from qpool._core.text import printable
from qpool._io.layers import layer_document


def check_level(fail_on: FailOn) -> None:
    if fail_on not in get_args(FailOn):
        levels = ", ".join(get_args(FailOn))
        raise InputValueError(f"fail_on must be one of {levels}, not {fail_on!r}")


def failures_of(
    report: AuditResults, fail_on: FailOn, baseline: BaselineSource | None
) -> list[str]:
    """A line for each thing that fails, in graph order."""
    check_level(fail_on)
    audits = [] if baseline is None else Baseline(baseline).layers_of(report.model, report.home)
    lines = []
    keys = node_keys(layer.node.name for layer in report.layers)
    for layer, key in zip(report.layers, keys, strict=True):
        named = [layers[key] for layers in audits if key in layers]
        accepted = [each for each in named if each.spec == _as_stored(layer.spec)]
        faults = list(_faults_on_reference(layer, fail_on, accepted))
        for target, finding in layer.findings.items():
            if fails(finding, fail_on) and not _is_accepted(target, finding.grade, accepted):
                faults.append(_describe(finding) + _what_was_accepted(target, accepted))
        if layer.node.problem and not accepted:
            faults.append(f"was not checked: {layer.node.problem}")
        if named and not accepted:
            faults = [f"{fault} (the baseline has another layer of this name)" for fault in faults]
        lines += [f"{layer.node.name} {fault}" for fault in faults]
    if baseline is not None and not audits:
        absent = f"the baseline has no model of this file name against {report.home}"
        lines = [f"{line} ({absent})" for line in lines]
    return [printable(line) for line in lines]


def _faults_on_reference(
    layer: LayerAudit, fail_on: FailOn, accepted: list[AcceptedLayer]
) -> Iterator[str]:
    for problem in _unconditional(layer.problems):
        is_new = not any(problem.code in each.reference_codes for each in accepted)
        if problem.severity == "error" or (fail_on == "any" and is_new):
            yield f"on the reference runtime {layer.baseline}: {problem}"


def _unconditional(problems: Iterable[Problem]) -> list[Problem]:
    """A warning about values that no network has is a finding's condition, and fails nothing."""
    return [each for each in problems if each.severity == "error" or each.condition is None]


def fails(finding: Finding, fail_on: FailOn) -> bool:
    if fail_on == "any":
        return finding.grade != "same" or bool(_unconditional(finding.problems))
    if finding.grade == "unknown":  # it may be wrong, but it does run
        return fail_on != "refused"
    return not is_worse(fail_on, than=finding.grade)


def _is_accepted(target: str, grade: Grade, accepted: list[AcceptedLayer]) -> bool:
    for earlier in filter(None, (each.grade_of(target) for each in accepted)):
        may_be_worse = (earlier, grade) == ("bias", "unknown")
        if not (is_worse(grade, than=earlier) or may_be_worse):
            return True
    return False


def _as_stored(spec: LayerSpec | None) -> object:
    return spec and stored_layer(as_plain(layer_document(spec)))


def _describe(finding: Finding) -> str:
    if finding.grade == "same":
        return f"on {finding.target}: {_unconditional(finding.problems)[0]}"
    return f"on {finding.target} is graded {finding.grade}: {finding.reason}"


def _what_was_accepted(target: str, accepted: list[AcceptedLayer]) -> str:
    for layer in accepted:
        grade = layer.grade_of(target)
        if grade:
            return f" (the baseline has {grade})"
    return ""
