"""Lines of plain text with a label in the margin, folded to a width."""

from __future__ import annotations

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Literal, NamedTuple

from qpool._io.text import printable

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


def height(lines: Iterable[Line], width: int) -> int:
    """The rows that a terminal needs, where it has to fold a long command itself."""
    return sum(max(math.ceil(_columns(str(line)) / width), 1) for line in lines)


def _columns(words: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in words)
