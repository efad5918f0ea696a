"""Values as text that is safe to print or to put on a page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

_FINEST_SHARE = 0.001  # what one decimal of a percentage can show
_LEAST_SHOWN_SHARE = 1e-6


def printable(value: object) -> str:
    """`value` with control characters as escapes, so that a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c).strip("'") for c in str(value))


def percent(share: float) -> str:
    """A share as a percentage, which never rounds a few to none, or most to all."""
    if not 0 < share < 1:
        return f"{share:.0%}"
    if share < _LEAST_SHOWN_SHARE:
        return "<0.0001%"
    if share < _FINEST_SHARE:
        return f"{100 * share:.1g}%"
    return f"{min(share, 1 - _FINEST_SHARE):.1%}"


def abridged(items: Sequence[object], most: int, separator: str = ", ") -> str:
    """The first `most` items, and "..." if there are more."""
    shown = [str(item) for item in items[:most]]
    if len(items) > most:
        shown.append("...")
    return separator.join(shown)


def alternatives(names: Iterable[object]) -> str:
    """The names as alternatives in a sentence: "a, b or c"."""
    *others, last = map(str, names)
    return f"{', '.join(others)} or {last}" if others else last


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def shape_text(shape: Sequence[int | None]) -> str:
    """A shape as the command line takes it: ?x7x7x512."""
    return "x".join("?" if size is None else str(size) for size in shape)


def processor_lines(processors: Mapping[str, str]) -> list[str]:
    """Which processor each runtime's name stands for, with a line for each processor."""
    names_on: dict[str, list[str]] = {}
    for name, processor in processors.items():
        if processor != "any":
            names_on.setdefault(processor, []).append(name)
    return [f"On {processor}: {', '.join(names)}" for processor, names in names_on.items()]
