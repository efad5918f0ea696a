"""An audit as text: the first screen, which is the answer, and the details."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from qpool import AuditReport
from qpool._io.text import printable
from qpool._report import wording
from qpool._report.advice import HOME, MINOR, UNREAD, Advice, advice, most_urgent
from qpool._report.answers import answers, by_processor
from qpool._report.gate import Gate
from qpool._report.lines import Line, folded, height

WIDTH = 80
_HEIGHT = 23  # a terminal's 24 lines, less the prompt's
_LEAST_ADVICE = 3  # pieces that stay, while anything else can give way


class _Form(NamedTuple):
    """How much a screen says. None stands for all."""

    names: int | None = None  # how many layers and targets a piece of advice names
    notes: int | None = None
    effects: int | None = None
    failures: int | None = None  # of those that a baseline does not accept
    explained: int | None = None  # how many pieces of advice tell their fault in full
    pieces: int | None = None
    is_brief: bool = False  # no samples' figures, and short names for processors
    has_blank_lines: bool = True


def first_screen(audit: AuditReport, gate: Gate, width: int = WIDTH) -> list[Line]:
    """The fullest form of the answer that fits a screen, or else the shortest."""
    pieces = advice(audit)
    for form in _ever_shorter_forms(audit, pieces):
        lines = _answer(audit, pieces, form, width)
        lines += _asides(audit, form, width, _pointer(audit, pieces, form))
        lines += _gate(gate, form, width)
        if height(lines, width) <= _HEIGHT:
            break
    return lines


def details(audit: AuditReport, gate: Gate, width: int = WIDTH) -> list[Line]:
    """The answer with nothing left out, and then each layer on each target."""
    lines = _answer(audit, advice(audit), _Form(), width)
    for layer in audit.layers:
        lines += [Line(), *folded(wording.title(layer), width, "heading")]
        for words in wording.description(layer):
            lines += folded(words, width, "aside")
        for group in wording.grouped(layer.findings.values()):
            lines += folded(", ".join(each.target for each in group), width, label=group[0].grade)
            for words in wording.detail(group[0]):
                lines += folded(words, width, "aside", "")
    return [*lines, *_asides(audit, _Form(), width), *_gate(gate, _Form(), width)]


def _ever_shorter_forms(audit: AuditReport, pieces: list[Advice]) -> Iterator[_Form]:
    """Each form gives up what matters least of all that the one before it has."""
    form = _Form(names=4, failures=5)
    yield form
    yield (form := form._replace(names=2, notes=2, failures=3, is_brief=True))
    major = sum(piece.label not in MINOR for piece in pieces)
    most = min(max(major, _LEAST_ADVICE), _HEIGHT)
    yield (form := form._replace(pieces=most))
    for explained in (3, 2, 1, 0):
        yield (form := form._replace(explained=explained))
    for count in range(most, _LEAST_ADVICE - 1, -1):
        yield (form := form._replace(pieces=count))
    yield (form := form._replace(names=1, failures=1))
    for effects in (6, 4):
        yield (form := form._replace(effects=effects, notes=1))
    yield (form := form._replace(has_blank_lines=False))
    yield (form := form._replace(pieces=2))
    for effects in (3, 2, 1, 0):
        yield (form := form._replace(effects=effects))
    yield (form := form._replace(pieces=1))
    if not audit.notes:  # these say how far to trust all the figures, and so go last
        yield (form := form._replace(notes=0))
    yield (form := form._replace(pieces=0))
    yield (form := form._replace(failures=0))
    yield form._replace(notes=0)


def _answer(audit: AuditReport, pieces: list[Advice], form: _Form, width: int) -> list[Line]:
    gap = [Line()] if form.has_blank_lines else []
    lines = folded(wording.headline(audit), width, "heading")
    if rows := _targets(audit, form, width):
        lines += [*gap, *folded(wording.effects_heading(audit), width, "heading"), *rows]
    for condition in wording.conditions(audit, form.names):
        lines += folded(condition, width, label="")
    if kept := most_urgent(pieces, form.pieces):
        lines += [*gap, Line("What to do, worst first", "heading")]
    for position, piece in enumerate(kept):
        is_explained = form.explained is None or position < form.explained
        lines += _piece(audit, piece, form, width, is_explained=is_explained)
    return lines


def _asides(audit: AuditReport, form: _Form, width: int, pointer: str = "") -> list[Line]:
    asides = [*wording.run_notes(audit)[: form.notes], *wording.left_out(audit), pointer]
    gap = [Line()] if form.has_blank_lines else []
    return gap + [line for aside in asides for line in folded(aside, width, "aside")]


def _targets(audit: AuditReport, form: _Form, width: int) -> list[Line]:
    lines = []
    for answer in answers(audit, form.effects):
        groups = by_processor(audit, answer.targets, is_brief=form.is_brief)
        names = [f"{names} [{processor}]" if processor else names for names, processor in groups]
        lines += folded(f"{answer.words}: {'; '.join(names)}", width, "targets", answer.grade)
    return lines


def _piece(
    audit: AuditReport, piece: Advice, form: _Form, width: int, *, is_explained: bool
) -> list[Line]:
    where = wording.covered(audit, piece.layers, form.names)
    if piece.targets:
        # Targets' names are the shorter, so one more of them fits.
        most = form.names + 1 if form.names else None
        where += f" on {wording.listed(piece.targets, most)}"
    fault = piece.fault if is_explained or piece.label in (HOME, UNREAD) else piece.summary
    sample = f" {piece.sample}." if piece.sample and not form.is_brief else ""
    lines = folded(f"{where}: {fault}.{sample}", width, label=piece.label)
    lines += folded(piece.change, width, "action", "")
    if piece.command:
        lines.append(Line(printable(piece.command), "action", ""))  # unfolded, to be copied
    return lines


def _pointer(audit: AuditReport, pieces: list[Advice], form: _Form) -> str:
    """What the screen leaves to `--details`."""
    notes = wording.run_notes(audit)
    hidden = []
    if count := len(pieces) - len(most_urgent(pieces, form.pieces)):
        hidden.append(f"{wording.counted(count, 'more piece')} of advice, ")
    if count := len(notes) - len(notes[: form.notes]):
        hidden.append(f"{wording.counted(count, 'more note')}, ")
    if hidden:
        return f"--details has {''.join(hidden)}and every layer."
    return "--details has each layer on each target." if audit.layers else ""


def _gate(gate: Gate, form: _Form, width: int) -> list[Line]:
    lines = folded(gate.words, width, label=gate.label)
    shown = gate.new_failures[: form.failures]
    for failure in shown:
        lines += folded(failure, width, label="")
    if hidden := len(gate.new_failures) - len(shown):
        lines += folded(f"--details lists {hidden} more.", width, "aside", "")
    return lines
