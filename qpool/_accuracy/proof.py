"""Holds two responses against each other over every total."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qpool._accuracy.job import TooLargeError
from qpool._accuracy.probes import windows_with_sums
from qpool._accuracy.response import Response
from qpool._descriptions.arguments import Array
from qpool._descriptions.tensor import value_range

_CHUNK = 1 << 16
_SEARCHED_CELLS = 1 << 18
_MAX_EXAMPLE_CELLS = 1 << 24


class Prover:
    """Works within budgets that keep one layer to seconds. `doubt` says what it left unproved."""

    def __init__(self) -> None:
        self.doubt: str | None = None
        self._rng = np.random.default_rng(0)
        self._seen: set[object] = set()
        self._totals_left = 2**27
        self._samples_left = 256
        self._squared_cells_left = 2**14  # for finding the extremes of ordered sums

    def differing_window(self, a: Response, b: Response) -> Array | None:
        """Cells on which the two differ, if it finds any."""
        if a.key == b.key or (a.key, b.key) in self._seen:
            return None
        self._seen.add((a.key, b.key))
        open_totals = np.empty(0, np.int64)
        with np.errstate(all="ignore"):
            for totals in self._totals(a):
                (a_low, a_high), (b_low, b_high) = a.bounds(totals), b.bounds(totals)
                if len(apart := totals[(a_high < b_low) | (b_high < a_low)]):
                    return self._windows(a, apart[[len(apart) // 2]]).ravel()
                if (a.ordered or b.ordered) and len(open_totals) < _CHUNK:
                    open_totals = np.append(
                        open_totals, totals[(a_low < a_high) | (b_low < b_high)]
                    )
            return self._settle(a, b, open_totals) if len(open_totals) else None

    def _totals(self, response: Response) -> Iterator[Array]:
        cells = response.window.cells
        low, high = response.plan.total_range(cells)
        high = high if cells else low
        if high - low < self._totals_left:
            self._totals_left -= high - low + 1
            starts = sorted(range(low, high + 1, _CHUNK), key=lambda at: abs(2 * at - low - high))
            yield from (np.arange(at, min(at + _CHUNK, high + 1)) for at in starts)
            return
        self.doubt = f"a window has {high - low + 1:,} totals, too many to try; a sample agrees"
        if self._samples_left:
            self._samples_left -= 1
            drawn = self._rng.integers(low, high, _CHUNK, endpoint=True)
            yield drawn >> self._rng.integers(0, int(high - low).bit_length(), _CHUNK)
            yield np.append(drawn, (low, high))

    def _windows(self, response: Response, totals: Array) -> Array:
        cells = response.window.cells
        if cells > _MAX_EXAMPLE_CELLS:
            raise TooLargeError(f"qpool makes no window of over {_MAX_EXAMPLE_CELLS:,} cells")
        if response.plan.reduction == "max":
            return np.repeat(totals[:, None], cells, axis=1)
        return windows_with_sums(self._rng, totals, cells, *value_range(response.plan.dtype))

    def _settle(self, a: Response, b: Response, totals: Array) -> Array | None:
        """For totals so near a tie that the order of the cells may decide."""
        cells = a.window.cells
        tried = self._rng.choice(totals, min(max(_SEARCHED_CELLS // max(cells, 1), 1), 8192))
        windows = self._windows(a, tried)
        # Rounding errors pile up most where like cells follow each other.
        level = (tried[:, None] + np.arange(cells)) // max(cells, 1)
        windows = np.concatenate([windows, level, rising := np.sort(windows), rising[:, ::-1]])
        if len(found := windows[a.of_windows(windows) != b.of_windows(windows)]):
            return np.asarray(found[0])
        ordered = [response.ordered for response in (a, b) if response.ordered]
        self._squared_cells_left -= len(ordered) * cells**2
        is_bounded = all(np.isfinite(each.bounds(totals[:1])).all() for each in ordered)
        if a.plan.dtype.itemsize == 1 and self._squared_cells_left >= 0 and is_bounded and cells:
            windows = np.concatenate([w for each in ordered for w in each.extreme_windows(totals)])
            outputs = a.of_windows(windows)
            if len(found := windows[outputs != b.of_windows(windows)]):
                return np.asarray(found[0])
            if (outputs.reshape(-1, len(totals)) == outputs[: len(totals)]).all():
                return None
        self.doubt = "near ties the order of a float sum may decide, and a search found no case"
        return None
