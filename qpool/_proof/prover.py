"""Holds two window functions against each other over every total."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qpool._core.arguments import Array
from qpool._core.tensor import value_range
from qpool._proof.chain_function import OutputFunction
from qpool._proof.probes import TooLargeError, level_windows, two_cell_windows, windows_with_sums

_CHUNK = 2**16  # totals that are evaluated at once
_MAX_EXAMPLE_CELLS = 2**24
# What one search among near ties may try.
_SEARCHED_CELLS = 2**18
_SEARCHED_WINDOWS = 8192
_LARGEST_SEARCHED_WINDOW = 2**22
_FIRST_SHARE = 16  # one window in so many is tried before the others are made
_LEAST_FIRST_WINDOWS = 16  # fewer take as long as all do
# The budgets of one layer, which keep it to seconds. They count work and not time, so that a
# verdict is the same on every machine.
_TOTALS = 2**27  # tried one by one
_SAMPLES = 32  # windows whose totals are too many, and are sampled instead
_SEARCHES = 24  # among near ties, that end in doubt
_TWO_CELL_SEARCHES = 24  # among the near ties of sums in an unknown order
_EXTREME_STEPS = 2**30  # for finding the extremes of ordered sums
# Work, as a number of a formula's totals: to start on a window, and for a total with error bounds.
_COST_OF_A_WINDOW = 2**13
_COST_OF_BOUNDS = 3
_CODES = 256  # of an 8-bit cell
INEXACT = "an element's place in the tensor decides how it is rounded"


class Prover:
    """Looks for a window on which two functions differ. `doubt` says what it left unproved."""

    def __init__(self, *, seeks_difference: bool = True) -> None:
        self.doubt: str | None = None
        self._seeks_difference = seeks_difference  # once it cannot prove that there is none
        self._rng = np.random.default_rng(0)
        self._seen: set[object] = set()
        self._totals_left = _TOTALS
        self._samples_left = _SAMPLES
        self._searches_left = _SEARCHES
        self._two_cell_searches_left = _TWO_CELL_SEARCHES
        self._extreme_steps_left = _EXTREME_STEPS

    @property
    def is_spent(self) -> bool:
        """Whether it has failed to prove, and has no budget left to look for a difference."""
        if not self._seeks_difference:
            return self.doubt is not None
        return self._samples_left <= 0 or self._searches_left <= 0

    def differing_window(self, a: OutputFunction, b: OutputFunction) -> Array | None:
        """Cells on which the two differ, if it finds any."""
        is_one_function = (a.rule, a.key) == (b.rule, b.key) and a.is_exact and b.is_exact
        if is_one_function or (a.key, b.key) in self._seen:
            return None
        self._seen.add((a.key, b.key))
        open_totals = np.empty(0, np.int64)
        with np.errstate(all="ignore"):
            for totals in self._totals(a, a.depends_on_cells or b.depends_on_cells):
                (a_low, a_high), (b_low, b_high) = a.bounds(totals), b.bounds(totals)
                apart = totals[(a_high < b_low) | (b_high < a_low)]
                if len(apart):
                    middle = apart[[len(apart) // 2]]
                    return self._windows(a, middle).ravel()
                is_open = (a_low < a_high) | (b_low < b_high)
                for function, low, high in ((a, a_low, a_high), (b, b_low, b_high)):
                    if not function.is_exact and (low < high).any():
                        self.doubt = INEXACT
                        found = self._in_any_order(a, b, function, totals[low < high])
                        if found is not None:
                            return found
                        is_open &= low == high  # no search can show what it gives for the others
                if len(open_totals) < _CHUNK:
                    open_totals = np.append(open_totals, totals[is_open])
            return self._settle(a, b, open_totals) if len(open_totals) else None

    def _totals(self, function: OutputFunction, has_bounds: bool) -> Iterator[Array]:
        """Every total in chunks, from the middle outwards; or past the budget, a sample."""
        cells = function.window.cells
        low, high = function.plan.total_range(cells)
        high = high if cells else low
        count = high - low + 1
        cost = max(count * _COST_OF_BOUNDS if has_bounds else count, _COST_OF_A_WINDOW)
        if cost <= self._totals_left:
            self._totals_left -= cost
            starts = sorted(range(low, high + 1, _CHUNK), key=lambda at: abs(2 * at - low - high))
            yield from (np.arange(at, min(at + _CHUNK, high + 1)) for at in starts)
            return
        self.doubt = f"its windows have too many totals to try (one has {count:,}); a sample agrees"
        self._samples_left -= 1
        drawn = self._rng.integers(low, high, _CHUNK, endpoint=True)
        # Shifted at random, so that small totals are tried as often as large ones.
        yield drawn >> self._rng.integers(0, count.bit_length(), _CHUNK)
        yield np.append(drawn, (low, high))

    def _windows(self, function: OutputFunction, totals: Array) -> Array:
        """A row of cells for each total."""
        cells = function.window.cells
        if cells > _MAX_EXAMPLE_CELLS:
            raise TooLargeError(f"qpool makes no window of over {_MAX_EXAMPLE_CELLS:,} cells")
        if function.plan.reduction == "max":
            return np.repeat(totals[:, None], cells, axis=1)
        if cells > _SEARCHED_CELLS:  # shuffling so many takes seconds
            return level_windows(totals, cells)
        return windows_with_sums(self._rng, totals, cells, *value_range(function.plan.dtype))

    def _in_any_order(
        self, a: OutputFunction, b: OutputFunction, unordered: OutputFunction, totals: Array
    ) -> Array | None:
        """Cells on which the two differ, with two terms only, so that their order cannot matter."""
        cells, rest = a.window.cells, unordered.neutral_cell
        if rest is None or not 2 <= cells <= _SEARCHED_CELLS or self._two_cell_searches_left <= 0:
            return None
        low, high = value_range(a.plan.dtype)
        pairs = totals - (cells - 2) * rest
        in_reach = totals[(2 * low <= pairs) & (pairs <= 2 * high)]
        if not len(in_reach):
            return None
        self._two_cell_searches_left -= 1
        tried = self._rng.choice(in_reach, min(_SEARCHED_CELLS // cells, _SEARCHED_WINDOWS))
        windows = two_cell_windows(self._rng, tried, cells, rest, (low, high))
        (a_low, a_high), (b_low, b_high) = (each.bounds_of_windows(windows) for each in (a, b))
        found = windows[(a_high < b_low) | (b_high < a_low)]
        return np.asarray(found[0]) if len(found) else None

    def _settle(self, a: OutputFunction, b: OutputFunction, totals: Array) -> Array | None:
        """Cells on which the two differ, among totals where the order of the cells may decide."""
        cells = a.window.cells
        if cells > _LARGEST_SEARCHED_WINDOW:
            self._searches_left -= 1
            self.doubt = "the order of the cells may decide some outputs, in too large a window"
            return None
        affordable = max(_SEARCHED_CELLS // max(cells, 1), 1)
        tried = self._rng.choice(totals, min(affordable, _SEARCHED_WINDOWS))
        if (common := _difference_in_a_few(a, b, tried)) is not None:
            return common
        if self._can_find_extremes(a, b, totals):
            ordered = [function.ordered for function in (a, b) if function.ordered]
            windows = np.concatenate([w for each in ordered for w in each.extreme_windows(totals)])
            outputs = a.of_windows(windows)
            if len(found := windows[outputs != b.of_windows(windows)]):
                return np.asarray(found[0])
            # Proved, if each total's least and greatest sums all give the same output.
            if (outputs.reshape(-1, len(totals)) == outputs[: len(totals)]).all():
                return None
        if self._seeks_difference and (rare := self._search(a, b, tried)) is not None:
            return rare
        self._searches_left -= 1 + cells // _SEARCHED_CELLS
        self.doubt = "the order of the cells may decide some outputs, and a search found no case"
        return None

    def _search(self, a: OutputFunction, b: OutputFunction, totals: Array) -> Array | None:
        """Cells on which the two differ, among random windows with these totals."""
        windows, cells = self._windows(a, totals), a.window.cells
        if cells <= _SEARCHED_CELLS:
            # Rounding errors pile up most where like cells follow each other.
            level, rising = np.sort(level_windows(totals, cells)), np.sort(windows)
            windows = np.concatenate([windows, level, rising, rising[:, ::-1]])
        if len(found := windows[a.of_windows(windows) != b.of_windows(windows)]):
            return np.asarray(found[0])
        return None

    def _can_find_extremes(self, a: OutputFunction, b: OutputFunction, totals: Array) -> bool:
        """Whether the least and the greatest sums decide, and the budget pays for finding them."""
        cells = a.window.cells
        ordered = [function.ordered for function in (a, b) if function.ordered]
        if any(each.depends_on_cells and not each.ordered for each in (a, b)):
            return False
        if a.plan.dtype.itemsize > 1 or cells == 0:
            return False
        if not all(np.isfinite(each.bounds(totals[:1])).all() for each in ordered):
            return False
        # A table of every partial total, a walk back for each total, and a search.
        table, walks = cells**2 * _CODES**2 // 2, 16 * len(totals) * cells * _CODES
        steps = len(ordered) * (table + walks) + 32 * _SEARCHED_CELLS
        if steps > self._extreme_steps_left:
            return False
        self._extreme_steps_left -= steps
        return True


def _difference_in_a_few(a: OutputFunction, b: OutputFunction, totals: Array) -> Array | None:
    """Cells on which the two differ, if that is so common that a few of the totals show it."""
    few = totals[: len(totals) // _FIRST_SHARE]
    if len(few) < _LEAST_FIRST_WINDOWS or a.plan.reduction == "max":
        return None
    rng = np.random.default_rng(0)
    windows = windows_with_sums(rng, few, a.window.cells, *value_range(a.plan.dtype))
    found = windows[a.of_windows(windows) != b.of_windows(windows)]
    return np.asarray(found[0]) if len(found) else None
