"""Finds every rule that gives a device's outputs, and where the device changes its rule."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool._devices.rules import grammar
from qpool._devices.rules.formulas import SUMS, Term, term
from qpool._devices.rules.grammar import Candidate
from qpool._devices.rules.outlines import FINE_COSTS, Evaluator, Outline, outlines_by_cost
from qpool._devices.rules.windows import Windows

_SAMPLES = (160, 1600)  # a rule is tried on about so many windows before it is tried on all
_SEARCHED = 6000
_MOST_TRIED = 3000  # rules that passed the first sample, past which no deeper search starts
_COARSE_BITS, _SURE_KERNELS = 12, 16  # a coarse rule must fit so many kernels, to predict others
_LEAST_KERNELS = 4  # in a table of multipliers
_OFF_THE_LINE = 16  # LSBs: a coarse multiplier is that far off where it multiplies a zero point
_MOST_ROUNDS = 4
_BLOCK = 2**12  # windows, whose terms stay in the cache
_BRIEF_RULES = 8
_LEAST_WINDOWS = 48  # on each side of a condition
_MOST_OUTLINES = 12
_MOST_MULTIPLIER_BITS = 16
_SURE_BITS = 4  # a multiplier is known if one with so many more bits does not fit
_DEEPEST = 2  # conditions in a row


def _in_tail(block: int, place: str, size: str) -> Callable[[Any], Any]:
    return lambda w: w[place] >= w[size] - w[size] % block


def _divides(block: int) -> Callable[[Any], Any]:
    return lambda w: w["channels"] % block == 0


def _has_kernel(*sides: int) -> Callable[[Any], Any]:
    return lambda w: (w["taps_rows"] == w["taps_columns"]) & np.isin(w["taps_rows"], sides)


_PADDED = "the layer is padded"
_BLOCKS = (4, 8, 16, 32)
# Where libraries are known to change their kernel. Each takes the columns of some windows.
CONDITIONS: dict[str, Callable[[Any], Any]] = {
    **{
        f"the channel is past the last block of {n}": _in_tail(n, "channel", "channels")
        for n in _BLOCKS
    },
    **{f"{n} divides the channels": _divides(n) for n in _BLOCKS},
    **{
        f"the column is past the last block of {n}": _in_tail(n, "column", "width") for n in (8, 16)
    },
    _PADDED: lambda w: w["is_padded"] != 0,
    "the layer counts padding": lambda w: w["is_counted"] != 0,
    "the window leaves the input": lambda w: w["cells"] != w["taps"],
    "the kernel is 2x2": _has_kernel(2),
    "the kernel is 3x3": _has_kernel(3),
    "the kernel is 2x2 or 3x3": _has_kernel(2, 3),
    "the kernel's area is a power of two": lambda w: np.frexp(w["taps"])[0] == 0.5,
    "the scales are equal": lambda w: w["scale"] == w["out_scale"],
}


def channel_bands(channels: int) -> tuple[int, ...]:
    """The channels at which a condition may change."""
    return tuple(sorted({0, *(channels - channels % block for block in _BLOCKS)} - {channels}))


class Rule(NamedTuple):
    """A formula in an outline, at each number of `bits` that fits."""

    outline: Outline
    formula: Term
    bits: tuple[float, ...]


class Path(NamedTuple):
    """The rules that fit, for the windows that meet some conditions."""

    conditions: tuple[tuple[str, bool], ...]
    rules: tuple[Rule, ...]
    most_cells: int  # in a window that was seen
    kernels: tuple[tuple[int, int], ...] = ()  # if it holds for these alone

    def holds_for(self, columns: Any) -> Any:
        rows, width = columns["taps_rows"], columns["taps_columns"]
        holds = not self.kernels
        for kernel in self.kernels:
            holds = holds | ((rows == kernel[0]) & (width == kernel[1]))
        for condition, is_met in self.conditions:
            holds = holds & (CONDITIONS[condition](columns) == is_met)
        return holds


def explanations(windows: Windows, *, is_brief: bool = False) -> list[Path]:
    """Every rule that gives all these outputs. With `is_brief`, only the first of each path.

    The search runs on a sample, which takes in the windows that refute what it found.
    """
    chosen = _sample(windows, _SEARCHED) if len(windows) > _SEARCHED else np.arange(len(windows))
    for _ in range(_MOST_ROUNDS):
        paths = Search(windows.take(chosen)).paths(deepest=0 if is_brief else _DEEPEST)
        checked = [_checked(path, windows, is_brief=is_brief) for path in paths]
        if all(path.rules for path, _ in checked):
            return [path for path, _ in checked]
        chosen = np.unique(np.concatenate([chosen, *(misses for _, misses in checked)]))
    return []


def _checked(path: Path, windows: Windows, *, is_brief: bool) -> tuple[Path, Array]:
    """A path with its rules that fit all its windows, and some windows that refute the others."""
    places = np.flatnonzero(np.broadcast_to(path.holds_for(windows.columns), len(windows)))
    rules, misses = path.rules[: _BRIEF_RULES if is_brief else None], [places[:0]]
    for start in range(0, len(places), _BLOCK):
        block = windows.take(places[start : start + _BLOCK])
        kept = []
        for rule, outputs in zip(rules, outputs_of(rules, block), strict=True):
            is_missed = outputs != block["output"]
            misses.append(places[start + np.flatnonzero(is_missed.any(axis=0))[:2]])
            if bits := tuple(itertools.compress(rule.bits, ~is_missed.any(axis=1))):
                kept.append(rule._replace(bits=bits))
        rules = tuple(kept)
    most_cells = int(windows["cells"][places].max())
    checked = path._replace(rules=rules[: 1 if is_brief else None], most_cells=most_cells)
    kernels = _kernels_of(windows.take(places))
    if len(kernels) < _SURE_KERNELS and all(0 < max(r.bits) <= _COARSE_BITS for r in rules):
        checked = checked._replace(kernels=kernels)  # such multipliers often come from a table
    return checked, np.concatenate(misses)


def outputs_of(rules: Iterable[Rule], windows: Windows) -> Iterator[Array]:
    """Each rule's outputs, as [bits, window]."""
    evaluator_for = cache(lambda outline: Evaluator(outline, windows))
    return (evaluator_for(each.outline).outputs(*each[1:], shares=True) for each in rules)


class Search:
    """Tries rules on parts of some windows. It keeps what it has worked out for the next part."""

    def __init__(self, windows: Windows, *, is_exact_only: bool = False) -> None:
        self.windows, self._is_exact_only = windows, is_exact_only
        self.everywhere = np.ones(len(windows), bool)
        self._samples = [_sample(windows, size) for size in _SAMPLES if size < len(windows) / 2]
        self._samples.append(np.arange(len(windows)))
        self._tiers = [*map(windows.take, self._samples[:-1]), windows]
        self._outlines: list[list[Outline]] = list(outlines_by_cost(windows))
        self._far: dict[tuple[Outline, int], Array] = {}
        self._evaluators: dict[object, Evaluator] = {}
        self._screens: dict[Outline, tuple[list[tuple[Candidate, float]], Array]] = {}
        self._misses: dict[object, Array] = {}
        self._has_rules: dict[bytes, bool] = {}
        self._fitting: dict[bytes, tuple[Rule, ...]] = {}

    def fitting(self, part: Array) -> tuple[Rule, ...]:
        """Every rule that gives these windows' outputs, in the plainest outlines that have any."""
        key = np.packbits(part).tobytes()
        if key not in self._fitting:
            found = (
                tuple(rule for outline in outlines for rule in self._rules_in(outline, part))
                for outlines in self.near_outlines(part)
            )
            self._fitting[key] = next(filter(None, found), ())
        return self._fitting[key]

    def near_outlines(self, part: Array) -> Iterator[list[Outline]]:
        """For each cost, the outlines in which some formula might fit."""
        has_near = False
        for cost, outlines in enumerate(self._outlines):
            passing = (each for each in outlines if self._is_near(each, part))
            near = list(itertools.islice(passing, _MOST_OUTLINES))
            yield near
            has_near |= bool(near)
            if has_near and cost >= FINE_COSTS - 1:
                return

    def _is_near(self, outline: Outline, part: Array) -> bool:
        for tier, sample in enumerate(self._samples):
            if (outline, tier) not in self._far:
                is_near = outline.is_near(self._tiers[tier])
                self._far[outline, tier] = sample[~is_near]
            if part[self._far[outline, tier]].any():
                return False
        return True

    def candidates(self, outline: Outline) -> Sequence[Candidate]:
        requantizes = self._evaluator(outline, 0).requantizes
        found = grammar.candidates(divides=self.windows.op == "avg", requantizes=requantizes)
        return [each for each in found if each.is_exact] if self._is_exact_only else found

    def _evaluator(self, outline: Outline, tier: int) -> Evaluator:
        if (outline, tier) not in self._evaluators:
            self._evaluators[outline, tier] = outline.evaluator(self._tiers[tier])
        return self._evaluators[outline, tier]

    def _rules_in(self, outline: Outline, part: Array) -> Iterator[Rule]:
        if outline not in self._screens:
            evaluator, candidates = outline.evaluator(self._tiers[0]), self.candidates(outline)
            outputs = [
                evaluator.outputs(each.formula, each.bits, shares=True) for each in candidates
            ]
            rows = [(each, bits) for each in candidates for bits in each.bits]
            self._screens[outline] = rows, np.concatenate(outputs) != self._tiers[0]["output"]
        rows, misses = self._screens[outline]
        bits_of: dict[Term, list[float]] = {}
        for row in np.flatnonzero(~misses[:, part[self._samples[0]]].any(axis=1)):
            bits_of.setdefault(rows[row][0].formula, []).append(rows[row][1])
        is_function = bool(bits_of) and self._is_function_of_total(part)
        for formula, bits in bits_of.items():
            if not is_function and formula.names.isdisjoint(SUMS):
                continue
            for tier in range(1, len(self._tiers)):
                bits = [b for b in bits if not part[self._missed(outline, formula, b, tier)].any()]
            if bits:
                yield Rule(outline, formula, tuple(bits))

    @cached_property
    def _twins(self) -> Array:
        """One number for all the windows that a formula of the total cannot tell apart."""
        names = "kind", "stored", "scale", "out_scale", "zero_point", "out_zero_point"
        keys = np.array([self.windows[name] for name in names])
        order = np.lexsort(keys)
        numbers = np.append(0, np.diff(keys[:, order]).any(axis=0).cumsum())
        return np.asarray(numbers[order.argsort()])

    def _is_function_of_total(self, part: Array) -> bool:
        twins, outputs = self._twins[part], self.windows["output"][part]
        by_twin = np.empty(len(part))
        by_twin[twins] = outputs
        return bool((by_twin[twins] == outputs).all())

    def _missed(self, outline: Outline, formula: Term, bits: float, tier: int) -> Array:
        """The windows of a sample on which one rule fails."""
        key = outline, formula, bits, tier
        if key not in self._misses:
            (outputs,) = self._evaluator(outline, tier).outputs(formula, (bits,), shares=not bits)
            self._misses[key] = self._samples[tier][outputs != self._tiers[tier]["output"]]
        return self._misses[key]

    def paths(self, deepest: int = _DEEPEST) -> list[Path]:
        """Rules for all the windows, or none. Where several explanations fit, all are kept."""
        found = self._paths((), self.everywhere, 0)
        if found or not deepest:
            return found
        if not all(map(self._has_rule, self._undivided_parts())):
            return self._by_kernel() or self._unpadded()
        found = self._by_kernel() or self._paths((), self.everywhere, 1)
        if not found and len(self._misses) < _MOST_TRIED:
            found = self._paths((), self.everywhere, deepest)
        return list(dict.fromkeys(found)) or self._unpadded()

    def _unpadded(self) -> list[Path]:
        """Libraries are at their oddest in the borders, so a rule may hold for all other layers."""
        part = ~np.broadcast_to(CONDITIONS[_PADDED](self.windows.columns), len(self.windows))
        is_enough = not part.all() and len(np.unique(self.windows["layer"][part])) >= _LEAST_KERNELS
        return self._paths(((_PADDED, False),), part, 0) if is_enough else []

    def _undivided_parts(self) -> Iterator[Array]:
        """Windows that no condition tells apart, the most numerous first."""
        tests = enumerate(CONDITIONS.values())
        codes = sum((test(self.windows.columns) * 2**at for at, test in tests), self.everywhere * 0)
        values, counts = np.unique(codes, return_counts=True)
        return (codes == value for value in values[np.argsort(-counts)])

    def _has_rule(self, part: Array) -> bool:
        key = np.packbits(part).tobytes()
        if key not in self._has_rules:
            outlines = itertools.chain.from_iterable(self.near_outlines(part))
            windows = self.windows.take(part)  # on which many treatments of a border are alike
            distinct = {
                (each[1:], each.ideal(windows).tobytes()): each for each in [*outlines][::-1]
            }
            self._has_rules[key] = any(
                any(self._rules_in(o, part)) for o in [*distinct.values()][::-1]
            )
        return self._has_rules[key]

    def _paths(
        self, conditions: tuple[tuple[str, bool], ...], part: Array, depth: int
    ) -> list[Path]:
        if self._has_rule(part):
            return [Path(conditions, self.fitting(part), int(self.windows["cells"][part].max()))]
        found = []
        for condition, is_met, side in self.sides(part) if depth else ():
            if self._has_rule(side):
                rest = self._paths((*conditions, (condition, not is_met)), part & ~side, depth - 1)
                found += rest and [*self._paths((*conditions, (condition, is_met)), side, 0), *rest]
        return found

    def sides(self, part: Array) -> Iterator[tuple[str, bool, Array]]:
        """Each side of each condition that divides a part."""
        for condition, test in CONDITIONS.items():
            holds = np.broadcast_to(test(self.windows.columns), part.shape)
            if min((part & holds).sum(), (part & ~holds).sum()) >= _LEAST_WINDOWS:
                yield from ((condition, True, part & holds), (condition, False, part & ~holds))

    def _by_kernel(self) -> list[Path]:
        """For a device with a table of multipliers, and perhaps one rule for the other kernels."""
        rows, columns = self.windows["taps_rows"], self.windows["taps_columns"]
        kernels, paths = _kernels_of(self.windows), []
        for kernel in kernels:
            part = (rows == kernel[0]) & (columns == kernel[1])
            if self._is_function_of_total(part) and (
                rules := self.by_multiplier(part, is_sure=False)
            ):
                paths.append(Path((), rules, math.prod(kernel), (kernel,)))
            elif len(paths) < kernels.index(kernel) - len(kernels) // 4:
                return []
        # They must differ in the multiplier alone, or else something other than the kernel may
        # matter.
        shared = [{_manner(rule) for rule in path.rules} for path in paths]
        manners = set.intersection(*shared) if len(paths) >= _LEAST_KERNELS else set()
        kept = (
            path._replace(rules=tuple(r for r in path.rules if _manner(r) in manners))
            for path in paths
        )
        return list(kept) if manners else []

    def by_multiplier(self, part: Array, *, is_sure: bool) -> tuple[Rule, ...]:
        """The rules with the shortest multiplier that gives these outputs, in place of `1 / n`."""
        windows, found = self.windows.take(part), []
        sample = windows.take(_sample(windows, _SAMPLES[0]))
        for outline in self._outlines[0] if windows.op == "avg" else ():
            if np.ptp(outline.variables(windows)["n"]) == 0 and _is_on_a_line(outline, windows):
                found += _with_shortest_multiplier(outline, sample, windows, is_sure=is_sure)
        return tuple(found)


def _kernels_of(windows: Windows) -> tuple[tuple[int, int], ...]:
    codes = np.unique(windows["taps_rows"] + 1j * windows["taps_columns"])
    return tuple((int(code.real), int(code.imag)) for code in codes)


def _manner(rule: Rule) -> object:
    """A rule without its multiplier."""
    return rule.outline, re.sub(r"( \* \d+)?( / 2\*\*\d+)", "", str(rule.formula))


def _with_shortest_multiplier(
    outline: Outline, sample: Windows, windows: Windows, *, is_sure: bool
) -> list[Rule]:
    evaluators = [(outline.evaluator(each), each["output"]) for each in (sample, windows)]
    requantizes = evaluators[1][0].requantizes

    def fitting(multipliers: Iterable[int], shift: int) -> list[Rule]:
        return [
            Rule(outline, each.formula, each.bits)
            for multiplier in multipliers
            for each in grammar.by_multiplier(multiplier, shift, requantizes=requantizes)
            if all((way.outputs(each.formula, each.bits) == y).all() for way, y in evaluators)
        ]

    slope = _slope(outline, windows)
    if not 2**-20 < slope <= 1:
        return []
    # With `b` in the multiplier's place, one pass over the sample rules most of them out.
    near, (on_sample, outputs) = list(_multipliers_near(slope)), evaluators[0]
    factors = tuple(multiplier / 2**shift for multiplier, shift in near)
    passes = [
        (on_sample.outputs(each.formula, factors) == outputs).all(axis=1)
        for each in grammar.by_multiplier(term("b"), 0, requantizes=requantizes)
    ]
    for multiplier, shift in itertools.compress(near, np.any(passes, axis=0)):
        if rules := fitting([multiplier], shift):
            finer = [multiplier * 2**_SURE_BITS + step for step in (-1, 1)]
            is_loose = multiplier > 1 and len(fitting(finer, shift + _SURE_BITS)) > 0
            return [] if is_sure and is_loose else rules
    return []


def _multipliers_near(slope: float) -> Iterator[tuple[int, int]]:
    """Odd multipliers with their shifts, the shortest first."""
    first = max(-math.frexp(slope)[1], 0)
    for shift in range(first, first + _MOST_MULTIPLIER_BITS + 1):
        middle, reach = slope * 2**shift, 1 + 2 ** (shift - first) // 2**12
        for multiplier in range(max(round(middle) - reach, 1) | 1, round(middle) + reach + 1, 2):
            if abs(multiplier - middle) <= middle / 50:
                yield multiplier, shift


def _is_on_a_line(outline: Outline, windows: Windows) -> bool:
    """Whether the outputs are near one multiple of the totals."""
    values = outline.variables(windows)
    ratio = _slope(outline, windows) * values["scale"] / values["out_scale"]
    line = (values["total"] - values["n"] * values["zero_point"]) * ratio + values["out_zero_point"]
    return bool((abs(outline.stored(line, windows) - windows["output"]) < _OFF_THE_LINE).all())


def _slope(outline: Outline, windows: Windows) -> float:
    """By least squares, what the totals are multiplied by in place of `1 / n`."""
    values, y = outline.variables(windows), windows["output"]
    inner = (windows["lowest"] + 1 < y) & (y < windows["highest"])
    if len(np.unique(y[inner])) < 2:
        return math.nan
    ratio = values["scale"] / values["out_scale"]
    totals = ((values["total"] - values["n"] * values["zero_point"]) * ratio)[inner]
    totals -= totals.mean()
    with np.errstate(all="ignore"):
        return float(totals @ (y - values["out_zero_point"])[inner] / (totals @ totals))


def _sample(windows: Windows, size: int) -> Array:
    """Seeded windows, with as many from a small layer as from a large one."""
    layers = windows["layer"].astype(np.intp)
    weights = np.random.default_rng(0).random(len(windows)) * np.bincount(layers)[layers]
    return np.sort(np.argpartition(weights, min(size, len(windows) - 1))[:size])
