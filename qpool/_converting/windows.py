"""The window of one output: which cells it reads, and what it divides by."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from qpool._converting.layouts import channels_last
from qpool._core.arguments import Array


class WindowEdge(NamedTuple):
    """One output's window along one axis."""

    output: int
    taps: range  # the input positions that it reads
    divisor: int
    is_whole: bool  # no tap falls outside the pool's input
    padded: tuple[int, int] = (0, 0)  # its taps in a pad step's cells, before and after `taps`


class OutputWindow(NamedTuple):
    """One output's window along all the axes."""

    taps: tuple[range, ...]
    cells: int
    divisor: int
    is_whole: bool
    padded: tuple[tuple[int, int], ...]

    @classmethod
    def from_edges(cls, edges: Iterable[WindowEdge]) -> OutputWindow:
        _, taps, divisors, wholes, padded = zip(*edges, strict=True)
        return cls(taps, math.prod(map(len, taps)), math.prod(divisors), all(wholes), padded)

    def with_its_padding(self) -> OutputWindow:
        """A window of the size that the pool sees, after a pad step."""
        sizes = [sum(ends) + len(taps) for ends, taps in zip(self.padded, self.taps, strict=True)]
        return self._replace(taps=tuple(map(range, sizes)), cells=math.prod(sizes))

    def view(self, x: Array, layout: str) -> Array:
        """Its cells in `x`, as [image, *position, channel]."""
        slices = (slice(r.start, r.stop, r.step) if r else slice(0) for r in self.taps)
        return channels_last(x, layout)[(slice(None), *slices)]
