"""Which targets are safe and which are not, worst first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qpool import AuditReport, Effect, LayerAudit
from qpool._io.text import percent
from qpool._report.wording import MEANINGS, WORST_FIRST, counted

# What a processor's name can do without, where room is short.
_FAMILIES = ("x86-64 with ", "Arm with ", "Arm ")


class Answer(NamedTuple):
    """Targets that fare alike."""

    grade: str
    words: str  # what the grade means, or what the targets do to the model's output
    targets: tuple[str, ...]


def answers(audit: AuditReport, most_effects: int | None = None) -> list[Answer]:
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


def worst_first(audit: AuditReport) -> list[str]:
    """The targets by their effect, or else by their grade. A refusal is the worst of all."""

    def rank(target: str) -> tuple[float, int]:
        grade = audit.grade_of(target)
        sqnr_db = audit.effects.get(target, Effect()).sqnr_db
        if sqnr_db is None:
            sqnr_db = -math.inf if grade in ("refused", "wrong") else math.inf
        return sqnr_db, WORST_FIRST.index(grade)

    return sorted(audit.targets, key=rank)


def processors(audit: AuditReport) -> dict[str, str]:
    """The processor that each target stands for."""
    findings = (finding for layer in audit.layers for finding in layer.findings.values())
    return {finding.target: finding.processor for finding in findings}


def by_processor(
    audit: AuditReport, targets: Iterable[str], *, is_brief: bool = False
) -> list[tuple[str, str]]:
    """Lists of targets, each with the processor that they stand for, which may be empty."""
    processor_of = processors(audit)
    names_on: dict[str, list[str]] = {}
    for target in targets:
        processor = processor_of.get(target, "any")
        if is_brief:
            for family in _FAMILIES:
                processor = processor.removeprefix(family)
        names_on.setdefault("" if processor == "any" else processor, []).append(target)
    return [(", ".join(names), processor) for processor, names in names_on.items()]


def _meaning(audit: AuditReport, target: str) -> str:
    """What the target's grade means. It calls nothing safe that may not be."""
    grade = audit.grade_of(target)
    findings = [layer.findings.get(target) for layer in audit.layers]
    unknown = sum(finding is None or finding.grade == "unknown" for finding in findings)
    if grade == "rounding" and unknown:
        return f"1 step off, and {counted(unknown, 'layer')} not known"
    if grade == "same" and any(_has_fault_at_home(layer) for layer in audit.layers):
        return "the same bytes, with the home's faults"
    return MEANINGS[grade]


def _has_fault_at_home(layer: LayerAudit) -> bool:
    return any(problem.condition is None for problem in layer.problems)


def _measured(audit: AuditReport, targets: Iterable[str]) -> list[Effect]:
    effects = (audit.effects.get(target, Effect()) for target in targets)
    return [effect for effect in effects if effect.sqnr_db is not None]


def _figures(effects: Sequence[Effect]) -> str:
    """The worst of each figure. Empty if nothing was measured."""
    if not effects:
        return ""
    sqnr_db = min(each.sqnr_db for each in effects if each.sqnr_db is not None)
    if sqnr_db == math.inf:
        return "the same output"
    figures = [f"{sqnr_db:.1f} dB"]
    if changed := [each.top1_changed for each in effects if each.top1_changed is not None]:
        figures.append(f"{percent(max(changed))} changed")
    if steps := [each.max_steps for each in effects if each.max_steps is not None]:
        figures.append("1 step" if max(steps) == 1 else f"{max(steps):.3g} steps")
    elif gaps := [each.max_difference for each in effects if each.max_difference is not None]:
        figures.append(f"{max(gaps):.3g} apart")
    are_alike = len(effects) == 1 or len({_figures([each]) for each in effects}) == 1
    return ", ".join(figures) if are_alike else "at worst " + ", ".join(figures)
