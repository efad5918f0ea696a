"""The targets by their grade or their effect, worst first, and the gate's outcome."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from qpool._audit.gate import failures_of
from qpool._audit.presentation.wording import MEANINGS, WORST_FIRST
from qpool._audit.results import AuditResults, Effect, FailOn, LayerAudit
from qpool._core.text import counted, percent


class Answer(NamedTuple):
    """Targets that have the same result."""

    grade: str
    words: str  # what the grade means, or what the targets do to the model's output
    targets: tuple[str, ...]


def answers(audit: AuditResults, most_effects: int | None = None) -> list[Answer]:
    """A row for each grade or, with inputs, for each effect.

    Only the `most_effects` worst effects get rows of their own. The others are told by grade.
    """
    if all(layer.node.problem for layer in audit.layers):
        return []  # there is nothing to say of any target
    figures_of = {target: _figures(_measured(audit, [target])) for target in worst_first(audit)}
    worst_figures = list(dict.fromkeys(filter(None, figures_of.values())))[:most_effects]
    rows: dict[tuple[str, str], list[str]] = {}
    for target, figures in figures_of.items():
        if figures and figures not in worst_figures:
            figures = "the others"
        row = audit.grade_of(target), figures or _meaning(audit, target)
        rows.setdefault(row, []).append(target)
    return [
        Answer(grade, _figures(_measured(audit, targets)) or meaning, tuple(targets))
        for (grade, meaning), targets in rows.items()
    ]


def worst_first(audit: AuditResults) -> list[str]:
    """The targets by their effect, or else by their grade. A refusal is the worst of all."""

    def rank(target: str) -> tuple[float, int]:
        grade = audit.grade_of(target)
        sqnr_db = audit.effects.get(target, Effect()).sqnr_db
        if sqnr_db is None:
            sqnr_db = -math.inf if grade in ("refused", "wrong") else math.inf
        return sqnr_db, WORST_FIRST.index(grade)

    return sorted(audit.targets, key=rank)


def processors(audit: AuditResults) -> dict[str, str]:
    """The processor that each target stands for."""
    findings = (finding for layer in audit.layers for finding in layer.findings.values())
    return {finding.target: finding.processor for finding in findings}


def by_processor(audit: AuditResults, targets: Iterable[str]) -> list[tuple[str, str]]:
    """Lists of targets, each with the processor that they stand for, which may be empty."""
    processor_of = processors(audit)
    names_on: dict[str, list[str]] = {}
    for target in targets:
        processor = processor_of.get(target, "any")
        names_on.setdefault("" if processor == "any" else processor, []).append(target)
    return [(", ".join(names), processor) for processor, names in names_on.items()]


def _meaning(audit: AuditResults, target: str) -> str:
    grade = audit.grade_of(target)
    if grade == "same" and any(_has_fault_on_reference(layer) for layer in audit.layers):
        return "the same bytes, with the reference's faults"
    return MEANINGS[grade]


def _has_fault_on_reference(layer: LayerAudit) -> bool:
    return any(problem.condition is None for problem in layer.problems)


def _measured(audit: AuditResults, targets: Iterable[str]) -> list[Effect]:
    effects = (audit.effects.get(target, Effect()) for target in targets)
    return [effect for effect in effects if effect.sqnr_db is not None]


def _figures(effects: Sequence[Effect]) -> str:
    """The worst of each figure. Empty if nothing was measured."""
    if not effects:
        return ""
    sqnr_db = min(each.sqnr_db for each in effects if each.sqnr_db is not None)
    is_estimate = any(each.is_estimate for each in effects)
    if sqnr_db == math.inf:
        return "bytes not known, the likeliest change nothing" if is_estimate else "the same output"
    figures = [f"{sqnr_db:.1f} dB"]
    if changed := [each.top1_changed for each in effects if each.top1_changed is not None]:
        figures.append(f"{percent(max(changed))} changed")
    if steps := [each.max_steps for each in effects if each.max_steps is not None]:
        figures.append("1 LSB" if max(steps) == 1 else f"{max(steps):.3g} LSB")
    elif gaps := [each.max_difference for each in effects if each.max_difference is not None]:
        figures.append(f"{max(gaps):.3g} apart")
    if is_estimate:
        figures[0] = f"an estimate: {figures[0]}"
    are_alike = len(effects) == 1 or len({_figures([each]) for each in effects}) == 1
    return ", ".join(figures) if are_alike else "at worst " + ", ".join(figures)


class Gate(NamedTuple):
    label: Literal["passed", "failed"]
    words: str
    new_failures: tuple[str, ...] = ()  # what fails in spite of a baseline


def outcome(audit: AuditResults, fail_on: FailOn, baseline: Any) -> Gate:
    """The arguments are those of `AuditReport.passes`."""
    failures = failures_of(audit, fail_on, baseline)
    level = f"--fail-on {fail_on}"
    if not failures:
        if accepted := failures_of(audit, fail_on, None):
            findings = counted(len(accepted), "finding")
            return Gate("passed", f"Nothing new at {level}: the baseline accepts {findings}.")
        return Gate("passed", f"No finding at {level}.")
    findings = counted(len(failures), "finding")
    if baseline is not None:
        return Gate("failed", f"{findings} at {level}, beyond the baseline:", tuple(failures))
    words = f"{findings} at {level}."
    if fail_on == "any" and not failures_of(audit, "bias", None):
        words += " It would pass at --fail-on bias."
    return Gate("failed", words)
