"""An audit as text: the first screen, which is the answer, and the details."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from typing import Literal, NamedTuple

from qpool._audit.presentation import wording
from qpool._audit.presentation.advice import Advice, advice, most_urgent
from qpool._audit.presentation.answers import Gate, answers, by_processor
from qpool._audit.results import AuditResults
from qpool._core.text import counted, printable

MARGIN = 9  # the longest label, and a space

PROCESSOR = re.compile(r" \[[^\]]*\]")  # as it follows a list of targets
_GLUE = "\0"  # stands for a space at which no line may end; printable text has none

Role = Literal["plain", "targets", "heading", "action", "aside"]


class Line(NamedTuple):
    words: str = ""
    role: Role = "plain"
    label: str | None = None  # None for a line that starts at the left edge

    @property
    def margin(self) -> str:
        return "" if self.label is None else self.label.ljust(MARGIN)

    def __str__(self) -> str:
        return self.margin + self.words


def folded(words: str, width: int, role: Role = "plain", label: str | None = None) -> list[Line]:
    """`words`, made safe to print, as lines that fit. Only the first has the label."""
    room = width if label is None else width - MARGIN
    words = printable(words)
    if role == "targets":
        words = PROCESSOR.sub(lambda match: match[0].replace(" ", _GLUE), words)
    for characters in range(room, 0, -1):  # some characters take two columns
        parts = textwrap.wrap(words, characters, break_on_hyphens=False)
        if all(_columns(part) <= room for part in parts):
            break
    later_label = None if label is None else ""
    return [
        Line(part.replace(_GLUE, " "), role, later_label if position else label)
        for position, part in enumerate(parts)
    ]


def _columns(words: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in words)


WIDTH = 80


class _Caps(NamedTuple):
    """How much a screen says. None stands for all."""

    names: int | None = None  # how many layers and targets a piece of advice names
    pieces: int | None = None  # of advice
    edits: int | None = None  # in one piece
    effects: int | None = None
    failures: int | None = None  # of those that a baseline does not accept


_FIRST_SCREEN = _Caps(names=3, pieces=3, edits=5, effects=4, failures=5)


def first_screen(audit: AuditResults, gate: Gate, width: int = WIDTH) -> list[Line]:
    """The answer, and the most urgent advice."""
    pieces, caps = advice(audit), _FIRST_SCREEN
    pointer = "--details has each layer on each target." if audit.layers else ""
    if hidden := len(pieces) - len(most_urgent(pieces, caps.pieces)):
        pointer = f"--details has {counted(hidden, 'more piece')} of advice, and every layer."
    return [
        *_answer(audit, pieces, caps, width),
        *_asides(audit, width, pointer),
        *_gate(gate, caps, width),
    ]


def details(audit: AuditResults, gate: Gate, width: int = WIDTH) -> list[Line]:
    """The answer with nothing left out, and then each layer on each target."""
    lines = _answer(audit, advice(audit), _Caps(), width)
    for layer in audit.layers:
        lines += [Line(), *folded(wording.title(layer), width, "heading")]
        for words in wording.description(layer):
            lines += folded(words, width, "aside")
        for group in wording.grouped(layer.findings.values()):
            lines += folded(", ".join(each.target for each in group), width, label=group[0].grade)
            for words in wording.detail(group[0]):
                lines += folded(words, width, "aside", "")
    return [*lines, *_asides(audit, width), *_gate(gate, _Caps(), width)]


def _answer(audit: AuditResults, pieces: list[Advice], caps: _Caps, width: int) -> list[Line]:
    lines = folded(wording.headline(audit), width, "heading")
    if rows := _targets(audit, caps, width):
        lines += [Line(), *folded(wording.effects_heading(audit), width, "heading"), *rows]
    for condition in wording.conditions(audit, caps.names):
        lines += folded(condition, width, label="")
    if kept := most_urgent(pieces, caps.pieces):
        lines += [Line(), Line("What to do, worst first", "heading")]
    return lines + [line for piece in kept for line in _piece(audit, piece, caps, width)]


def _asides(audit: AuditResults, width: int, pointer: str = "") -> list[Line]:
    asides = [*wording.run_notes(audit), *wording.left_out(audit), pointer]
    return [Line(), *(line for aside in asides for line in folded(aside, width, "aside"))]


def _targets(audit: AuditResults, caps: _Caps, width: int) -> list[Line]:
    lines = []
    for answer in answers(audit, caps.effects):
        groups = by_processor(audit, answer.targets)
        names = [f"{names} [{processor}]" if processor else names for names, processor in groups]
        lines += folded(f"{answer.words}: {'; '.join(names)}", width, "targets", answer.grade)
    return lines


def _piece(audit: AuditResults, piece: Advice, caps: _Caps, width: int) -> list[Line]:
    where = wording.covered(audit, piece.layers, caps.names)
    if piece.targets:
        # Targets' names are the shorter, so one more of them fits.
        most = caps.names + 1 if caps.names else None
        where += f" on {wording.listed(piece.targets, most)}"
    sample = f" {piece.sample}." if piece.sample else ""
    lines = folded(f"{where}: {piece.fault}.{sample}", width, label=piece.label)
    lines += folded(piece.change, width, "action", "")
    for edit in piece.edits[: caps.edits]:
        lines += folded(edit, width, label="")
    if hidden := len(piece.edits[caps.edits :]) if caps.edits else 0:
        lines += folded(f"--details lists {hidden} more.", width, "aside", "")
    if piece.command:
        lines.append(Line(printable(piece.command), "action", ""))  # unfolded, to be copied
    return lines


def _gate(gate: Gate, caps: _Caps, width: int) -> list[Line]:
    lines = folded(gate.words, width, label=gate.label)
    shown = gate.new_failures[: caps.failures]
    for failure in shown:
        lines += folded(failure, width, label="")
    if hidden := len(gate.new_failures) - len(shown):
        lines += folded(f"--details lists {hidden} more.", width, "aside", "")
    return lines
