"""The windows of an adaptive axis, which may be a million."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


class WindowTable(Sequence[tuple[int, int]]):
    """Each output's first cell and its number of cells: a tuple of pairs, held in two arrays."""

    def __init__(self, starts: NDArray[np.int64], taps: NDArray[np.int64]) -> None:
        self.starts, self.taps = starts, taps

    @classmethod
    def of(cls, pairs: Sequence[tuple[int, int]]) -> WindowTable:
        if isinstance(pairs, cls):
            return pairs
        starts, taps = np.array(pairs, np.int64).reshape(-1, 2).T
        return cls(starts, taps)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(WindowTable(self.starts[index], self.taps[index]))
        return int(self.starts[index]), int(self.taps[index])

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.taps.tolist(), strict=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WindowTable):
            return tuple(self) == other
        return np.array_equal(self.starts, other.starts) and np.array_equal(self.taps, other.taps)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
