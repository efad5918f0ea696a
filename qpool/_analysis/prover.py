"""Looks for a window on which two chains differ, and else proves that there is none."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import numpy as np

from qpool._analysis.probes import (
    TooLargeError,
    level_windows,
    striped_windows,
    two_element_windows,
    windows_with_sums,
)
from qpool._analysis.sweep import (
    Kept,
    Sweep,
    WindowFunction,
    WindowKind,
    are_apart,
    sample_with_ties,
)
from qpool._core.arguments import Array
from qpool._core.tensor import value_range

_MAX_EXAMPLE_ELEMENTS = 2**24
_MOST_OPEN_SUMS = 2**16
# What one search among near ties may try.
_SEARCHED_ELEMENTS = 2**18
_SEARCHED_WINDOWS = 8192
_LARGEST_SEARCHED_WINDOW = 2**22
_FEWEST_KEPT_ELEMENTS = 2**10  # fewer are drawn again
_FIRST_SHARE = 16  # one window in so many is tried before the others are made
_LEAST_FIRST_WINDOWS = 16  # fewer take as long as all do
# The budgets of one layer, which keep it to seconds.
_ACCUMULATORS = 2**27  # tried one by one
_SAMPLES = 32  # kinds of window whose accumulators are too many, and are sampled instead
_SEARCHES = 24  # among near ties, that end in doubt
_TWO_ELEMENT_SEARCHES = 24  # among the near ties of sums in an unknown order
_EXTREME_STEPS = 2**30  # for finding the extremes of ordered sums
_CODES = 256  # of an 8-bit element

INEXACT = "an element's place in the tensor decides how it is rounded"


class Prover:
    """Takes the kinds of window of one layer in turn. `doubt` says what it left unproved."""

    def __init__(self, kept: Kept | None = None, *, seeks_difference: bool = True) -> None:
        self.doubt: str | None = None
        self._seeks_difference = seeks_difference  # once it cannot prove that there is none
        self._sweep = Sweep(_ACCUMULATORS, kept, sample_with_ties)
        self._rng = np.random.default_rng(0)
        self._seen: set[object] = set()
        self._searches_left = _SEARCHES
        self._two_element_searches_left = _TWO_ELEMENT_SEARCHES
        self._extreme_steps_left = _EXTREME_STEPS

    @property
    def is_spent(self) -> bool:
        """Whether it has failed to prove, and has no budget left to look for a difference."""
        if not self._seeks_difference:
            return self.doubt is not None
        return self._sweep.samples >= _SAMPLES or self._searches_left <= 0

    @np.errstate(all="ignore")
    def differing_window(self, kind: WindowKind) -> Array | None:
        """Elements on which the two sides differ, if it finds any."""
        _, a, b = kind
        if (a.key, b.key) in self._seen or (a.is_exact and b.is_exact and a.identity == b.identity):
            return None
        self._seen.add((a.key, b.key))
        has_steps = len(a.chain.pools) + len(b.chain.pools) > 2 and not a.is_max
        if has_steps and a.window.cells <= _LARGEST_SEARCHED_WINDOW:
            shape, limits = tuple(map(len, a.window.taps)), value_range(a.chain.read_dtype)
            if (found := _first_apart(kind, striped_windows(shape, *limits))) is not None:
                return found
        open_sums, samples = np.empty(0, np.int64), self._sweep.samples
        is_complete = True
        for chunk in self._sweep.chunks(kind):
            sums = chunk.totals
            if len(apart := sums[chunk.are_apart]):
                return self._windows(a, apart[[len(apart) // 2]]).ravel()
            is_open = np.zeros(len(sums), bool)
            is_hopeless = is_open.copy()  # no search can show what the runtime gives there
            for function, (low, high) in ((a, chunk.ours), (b, chunk.theirs)):
                if low is high or not (is_wide := low < high).any():
                    continue
                is_open |= is_wide
                if not function.knows_each_window:
                    self.doubt, is_hopeless = INEXACT, is_hopeless | is_wide
                    if (found := self._in_any_order(kind, function, sums[is_wide])) is not None:
                        return found
            if len(open_sums) < _MOST_OPEN_SUMS:
                open_sums = np.append(open_sums, sums[is_open & ~is_hopeless])
            else:
                is_complete = False
        if self._sweep.samples > samples:
            count = len(a.accumulators)
            self.doubt = (
                f"its windows have too many sums to try (one has {count:,}); a sample agrees"
            )
        return self._settle(kind, open_sums, is_complete) if len(open_sums) else None

    def _windows(self, function: WindowFunction, sums: Array) -> Array:
        """A row of elements for each accumulator."""
        elements = function.window.cells
        if elements > _MAX_EXAMPLE_ELEMENTS:
            raise TooLargeError(f"qpool makes no window of over {_MAX_EXAMPLE_ELEMENTS:,} elements")
        if function.is_max:
            return np.repeat(sums[:, None], elements, axis=1)
        if elements > _SEARCHED_ELEMENTS:  # shuffling so many takes seconds
            return level_windows(sums, elements)
        limits = value_range(function.chain.read_dtype)
        if not _FEWEST_KEPT_ELEMENTS <= len(sums) * elements <= _SEARCHED_ELEMENTS:
            return windows_with_sums(self._rng, sums, elements, *limits)
        state = json.dumps(self._rng.bit_generator.state)
        windows, self._rng.bit_generator.state = _drawn(state, sums.tobytes(), elements, limits)
        return windows.astype(np.int64)

    def _in_any_order(
        self, kind: WindowKind, unordered: WindowFunction, sums: Array
    ) -> Array | None:
        """A differing window with two terms only, so that their order cannot matter."""
        elements, rest = unordered.window.cells, unordered.neutral_element
        if (
            rest is None
            or not 2 <= elements <= _SEARCHED_ELEMENTS
            or self._two_element_searches_left <= 0
        ):
            return None
        low, high = value_range(unordered.chain.read_dtype)
        pairs = sums - (elements - 2) * rest
        in_reach = sums[(2 * low <= pairs) & (pairs <= 2 * high)]
        if not len(in_reach):
            return None
        self._two_element_searches_left -= 1
        tried = self._rng.choice(in_reach, min(_SEARCHED_ELEMENTS // elements, _SEARCHED_WINDOWS))
        return _first_apart(
            kind, two_element_windows(self._rng, tried, elements, rest, (low, high))
        )

    def _settle(self, kind: WindowKind, sums: Array, is_complete: bool) -> Array | None:
        """A differing window among sums at which the order of the elements may decide."""
        _, a, b = kind
        elements = a.window.cells
        if elements > _LARGEST_SEARCHED_WINDOW:
            self._searches_left -= 1
            self.doubt = "the order of the elements may decide some outputs, in too large a window"
            return None
        affordable = max(_SEARCHED_ELEMENTS // max(elements, 1), 1)
        tried = self._rng.choice(sums, min(affordable, _SEARCHED_WINDOWS))
        few = tried[: len(tried) // _FIRST_SHARE]  # a common difference shows in these already
        is_worth_it = len(few) >= _LEAST_FIRST_WINDOWS
        if is_worth_it and (found := _first_apart(kind, self._windows(a, few))) is not None:
            return found
        if is_complete and self._can_find_extremes(a, b, sums):
            windows = np.concatenate([w for side in (a, b) for w in _extreme_windows(side, sums)])
            if (found := _first_apart(kind, windows)) is not None:
                return found
            # Proved, if each sum's least and greatest float sums all give the same output.
            outputs, _ = a.of_windows(windows)
            if (outputs.reshape(-1, len(sums)) == outputs[: len(sums)]).all():
                return None
        if self._seeks_difference and (rare := self._search(kind, tried)) is not None:
            return rare
        self._searches_left -= 1 + elements // _SEARCHED_ELEMENTS
        self.doubt = "the order of the elements may decide some outputs, and a search found no case"
        if not (a.is_exact and b.is_exact):
            self.doubt = INEXACT
        return None

    def _search(self, kind: WindowKind, sums: Array) -> Array | None:
        """A differing window among random ones with these sums."""
        windows, elements = self._windows(kind.ours, sums), kind.ours.window.cells
        if elements <= _SEARCHED_ELEMENTS and not kind.ours.is_max:
            # Rounding errors pile up most where like elements follow each other.
            level, rising = np.sort(level_windows(sums, elements)), np.sort(windows)
            windows = np.concatenate([windows, level, rising, rising[:, ::-1]])
        return _first_apart(kind, windows)

    def _can_find_extremes(self, a: WindowFunction, b: WindowFunction, totals: Array) -> bool:
        """Whether the least and the greatest sums decide, and the budget pays for finding them."""
        elements = a.window.cells
        if any(
            not side.is_exact or (side.depends_on_elements and not side.ordered) for side in (a, b)
        ):
            return False
        if a.chain.read_dtype.itemsize > 1 or elements == 0:
            return False
        sums = [side.ordered for side in (a, b) if side.ordered]
        if not all(rule.is_bounded(ordered) for rule, ordered, _ in sums):
            return False
        # A table of every partial sum, a walk back for each sum, and a search.
        table, walks = elements**2 * _CODES**2 // 2, 16 * len(totals) * elements * _CODES
        steps = len(sums) * (table + walks) + 32 * _SEARCHED_ELEMENTS
        if steps > self._extreme_steps_left:
            return False
        self._extreme_steps_left -= steps
        return True


@lru_cache(maxsize=32)  # a layer's targets have the same near ties, and search the same windows
def _drawn(state: str, sums: bytes, elements: int, limits: tuple[int, int]) -> tuple[Array, Any]:
    """`windows_with_sums` from a generator in this state, and the state that it leaves."""
    rng = np.random.default_rng(0)
    rng.bit_generator.state = json.loads(state)
    windows = windows_with_sums(rng, np.frombuffer(sums, np.int64), elements, *limits)
    return windows.astype(np.int16 if limits[1] < 2**15 else np.int64), rng.bit_generator.state


def _first_apart(kind: WindowKind, windows: Array) -> Array | None:
    found = windows[are_apart(kind.ours.of_windows(windows), kind.theirs.of_windows(windows))]
    return np.asarray(found[0]) if len(found) else None


def _extreme_windows(function: WindowFunction, sums: Array) -> list[Array]:
    """For each sum, the elements with the least float sum, and those with the greatest.

    Float addition and every later step keep order, so these two decide all the windows between.
    """
    if not function.ordered:
        return []
    rule, ordered, shift = function.ordered
    low, high = value_range(function.chain.read_dtype)
    terms = rule.ordered_terms(ordered, np.arange(low, high + 1) + shift)
    rises = sums - rule.cells * low
    return [low + _greatest(side, rule.cells, rises) for side in (-terms, terms)]


@lru_cache(maxsize=4)  # both extremes of two sides, which no output scale changes
def _greatest_sums(term_bytes: bytes, elements: int) -> list[Array]:
    """Entry [k][t] is the greatest float sum of k terms whose indices add up to t."""
    terms = np.frombuffer(term_bytes, np.float32)
    best = [np.zeros(1, np.float32)]
    for _ in range(elements - 1):
        before, after = best[-1], np.full(len(best[-1]) + len(terms) - 1, -np.inf, np.float32)
        for index, term in enumerate(terms):
            reached = after[index : index + len(before)]
            np.maximum(reached, before + term, out=reached)
        best.append(after)
    return best


def _greatest(terms: Array, cells: int, totals: Array) -> Array:
    """For each sum, the `cells` indices into `terms` that add up to it with the greatest sum."""
    best = _greatest_sums(terms.tobytes(), cells)
    chosen: list[Array] = []
    for before in reversed(best):
        rests = totals[:, None] - np.arange(len(terms))
        sums = before.take(rests, mode="clip") + terms
        is_reachable = (rests >= 0) & (rests < len(before))
        chosen.insert(0, np.where(is_reachable, sums, -np.inf).argmax(axis=1))
        totals = totals - chosen[0]
    return np.stack(chosen, axis=1)
