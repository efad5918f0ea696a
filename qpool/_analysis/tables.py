"""Results as plain text and as HTML, with NumPy as the only dependency."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from typing import NamedTuple

from qpool._core.floats import in_standard_floats
from qpool._io.text import printable


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str]


class Tabular(ABC):
    """Prints as a table, in a notebook too."""

    @abstractmethod
    def _table(self) -> Table: ...

    @in_standard_floats
    def __repr__(self) -> str:
        title, headers, rows, notes = self._table()
        elements = [list(map(printable, row)) for row in (headers, *rows)] if rows else []
        widths = [max(map(len, column)) for column in zip(*elements, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in elements]
        return "\n".join([*map(printable, title.splitlines()), *lines, *map(printable, notes)])

    @in_standard_floats
    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        title, headers, rows, notes = self._table()
        lines = [tagged("th", headers), *(tagged("td", row) for row in rows)] if rows else []
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"{tagged('p', title.splitlines())}<table>{body}</table>{tagged('p', notes)}"
