"""Results as JSON's types, as plain text and as HTML."""

from __future__ import annotations

import html
import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from qpool._core.floats import in_standard_floats
from qpool._core.text import printable

_SCREEN = 80


def as_plain(value: Any) -> Any:
    """`value` in the types that JSON has. It has no infinity or NaN, so they become None."""
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if is_dataclass(value):
        return _public_fields(value)
    if isinstance(value, Fraction | np.dtype):
        return float(value) if isinstance(value, Fraction) else value.name
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _public_fields(value: Any) -> dict[str, Any]:
    """Those that are left out of a comparison are details of the implementation."""
    names = (each.name for each in fields(value) if each.compare and each.name[0] != "_")
    return {name: as_plain(getattr(value, name)) for name in names}


class Result:
    """A dataclass, or a mapping, that a function hands to its caller."""

    @in_standard_floats
    def to_dict(self) -> dict[str, Any]:
        """The result in JSON's types. An infinity or a NaN becomes None."""
        if isinstance(self, Mapping):
            return {key: as_plain(item) for key, item in self.items()}
        return _public_fields(self)


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str]


def _folded(row: list[str], widths: list[int]) -> list[str]:
    """A row's lines. Its widest column goes on below, if the table is wider than a screen."""
    widest = widths.index(max(widths))
    room = max(_SCREEN - sum(widths) + widths[widest] - 2 * (len(widths) - 1), _SCREEN // 2)
    widths = [min(width, room) if at == widest else width for at, width in enumerate(widths)]
    first, *more = textwrap.wrap(row[widest], room, break_on_hyphens=False) or [""]
    lines = [[*row[:widest], first, *row[widest + 1 :]], *([""] * widest + [part] for part in more)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


class Tabular(Result, ABC):
    """Prints as a table, in a notebook too."""

    @abstractmethod
    def _table(self) -> Table: ...

    @in_standard_floats
    def __repr__(self) -> str:
        title, headers, rows, notes = self._table()
        cells = [list(map(printable, row)) for row in (headers, *rows)] if rows else []
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [line for row in cells for line in _folded(row, widths)]
        return "\n".join([*map(printable, title.splitlines()), *lines, *map(printable, notes)])

    @in_standard_floats
    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        title, headers, rows, notes = self._table()
        lines = [tagged("th", headers), *(tagged("td", row) for row in rows)] if rows else []
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"{tagged('p', title.splitlines())}<table>{body}</table>{tagged('p', notes)}"
