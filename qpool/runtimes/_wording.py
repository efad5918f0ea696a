"""Phrases for the messages of the shared checks."""

from __future__ import annotations

from collections.abc import Iterable


def listed(names: Iterable[object]) -> str:
    """The names as alternatives in a sentence: "a, b or c"."""
    *others, last = map(str, names)
    return f"{', '.join(others)} or {last}" if others else last


# Only the right value leaves a layer's meaning as it is.
PAD_STEP = (
    "pad in a step of its own (with the lowest value for a max, and else with the zero point, "
    "which an average then counts)"
)
