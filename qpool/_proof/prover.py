"""Holds two window functions against each other over every total."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qpool._descriptions.arguments import Array
from qpool._descriptions.tensor import value_range
from qpool._proof.probes import TooLargeError, level_windows, windows_with_sums
from qpool._proof.window_function import WindowFunction

_CHUNK = 2**16  # totals that are evaluated at once
_MAX_EXAMPLE_CELLS = 2**24
# What one search among near ties may try.
_SEARCHED_CELLS = 2**18
_SEARCHED_WINDOWS = 8192
# The budgets of one layer, which keep it to seconds.
_TOTALS = 2**27  # tried one by one
_SAMPLES = 256  # windows whose totals are too many, and are sampled instead
_SQUARED_CELLS = 2**14  # finding the extremes of an ordered sum takes time in cells squared


class Prover:
    """Looks for a window on which two functions differ. `doubt` says what it left unproved."""

    def __init__(self) -> None:
        self.doubt: str | None = None
        self._rng = np.random.default_rng(0)
        self._seen: set[object] = set()
        self._totals_left = _TOTALS
        self._samples_left = _SAMPLES
        self._squared_cells_left = _SQUARED_CELLS

    def differing_window(self, a: WindowFunction, b: WindowFunction) -> Array | None:
        """Cells on which the two differ, if it finds any."""
        if a.key == b.key or (a.key, b.key) in self._seen:
            return None
        self._seen.add((a.key, b.key))
        open_totals = np.empty(0, np.int64)
        with np.errstate(all="ignore"):
            for totals in self._totals(a):
                (a_low, a_high), (b_low, b_high) = a.bounds(totals), b.bounds(totals)
                apart = totals[(a_high < b_low) | (b_high < a_low)]
                if len(apart):
                    middle = apart[[len(apart) // 2]]
                    return self._windows(a, middle).ravel()
                if (a.depends_on_cells or b.depends_on_cells) and len(open_totals) < _CHUNK:
                    is_open = (a_low < a_high) | (b_low < b_high)
                    open_totals = np.append(open_totals, totals[is_open])
            return self._settle(a, b, open_totals) if len(open_totals) else None

    def _totals(self, function: WindowFunction) -> Iterator[Array]:
        """Every total in chunks, from the middle outwards; or past the budget, a sample."""
        cells = function.window.cells
        low, high = function.plan.total_range(cells)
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
            # Shifted at random, so that small totals are tried as often as large ones.
            yield drawn >> self._rng.integers(0, int(high - low).bit_length(), _CHUNK)
            yield np.append(drawn, (low, high))

    def _windows(self, function: WindowFunction, totals: Array) -> Array:
        """A row of cells for each total."""
        cells = function.window.cells
        if cells > _MAX_EXAMPLE_CELLS:
            raise TooLargeError(f"qpool makes no window of over {_MAX_EXAMPLE_CELLS:,} cells")
        if function.plan.reduction == "max":
            return np.repeat(totals[:, None], cells, axis=1)
        return windows_with_sums(self._rng, totals, cells, *value_range(function.plan.dtype))

    def _settle(self, a: WindowFunction, b: WindowFunction, totals: Array) -> Array | None:
        """Cells on which the two differ, among totals where the order of the cells may decide."""
        cells = a.window.cells
        affordable = max(_SEARCHED_CELLS // max(cells, 1), 1)
        tried = self._rng.choice(totals, min(affordable, _SEARCHED_WINDOWS))
        windows = self._windows(a, tried)
        # Rounding errors pile up most where like cells follow each other.
        level, rising = np.sort(level_windows(tried, cells)), np.sort(windows)
        windows = np.concatenate([windows, level, rising, rising[:, ::-1]])
        if len(found := windows[a.of_windows(windows) != b.of_windows(windows)]):
            return np.asarray(found[0])
        ordered = [function.ordered for function in (a, b) if function.ordered]
        self._squared_cells_left -= len(ordered) * cells**2
        is_bounded = all(np.isfinite(each.bounds(totals[:1])).all() for each in ordered)
        has_extremes = all(each.ordered or not each.depends_on_cells for each in (a, b))
        is_affordable = a.plan.dtype.itemsize == 1 and self._squared_cells_left >= 0
        if has_extremes and is_affordable and is_bounded and cells:
            windows = np.concatenate([w for each in ordered for w in each.extreme_windows(totals)])
            outputs = a.of_windows(windows)
            if len(found := windows[outputs != b.of_windows(windows)]):
                return np.asarray(found[0])
            # Proved, if each total's least and greatest sums all give the same output.
            if (outputs.reshape(-1, len(totals)) == outputs[: len(totals)]).all():
                return None
        self.doubt = "the order of the cells may decide some outputs, and a search found no case"
        return None
