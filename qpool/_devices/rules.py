"""The rules that a device may follow, and the search for those that give its outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.config import activation_bounds
from qpool._core.layer import LayerSpec
from qpool._core.tensor import value_range
from qpool._devices.window_totals import Windows

OTHER = "other"  # as the value of an aspect: none of the named ones gives the outputs
_SCREENED = 256  # a rule is tried on about so many windows before it is tried on all
# A loose or far-fetched rule fits a few outputs by chance, so it needs this many, and this varied.
_ENOUGH_WINDOWS, _ENOUGH_VALUES = 16, 4
# A device holds a ratio of scales to about float32's precision, which decides a value that
# is all but a tie or a whole number. Either result is accepted there.
_RATIO_ERROR, _MAX_SLACK = 2.0**-22, 0.01

# Whether a value between the whole number `below` and the next goes up. Both count from the zero
# point, so `below + zero_point` is what would be stored.
_GOES_UP: dict[str, Callable[[Array, Array], Array]] = {
    "even": lambda below, zero_point: below % 2 == 1,
    "up": lambda below, zero_point: np.ones_like(below, bool),
    "down": lambda below, zero_point: np.zeros_like(below, bool),
    "away-from-zero": lambda below, zero_point: below >= 0,
    "toward-zero": lambda below, zero_point: below < 0,
    "stored-even": lambda below, zero_point: (below + zero_point) % 2 == 1,
    "away-from-stored-zero": lambda below, zero_point: below + zero_point >= 0,
    "toward-stored-zero": lambda below, zero_point: below + zero_point < 0,
}
# The roundings that send every fraction one way, and so their ties too.
_DIRECTED = {
    "floor": "down",
    "ceiling": "up",
    "truncate": "toward-zero",
    "truncate-stored": "toward-stored-zero",
}


class Accumulator(NamedTuple):
    """A sum in too few bits."""

    dtype: str
    saturates: bool
    is_centred: bool  # whether the zero point is taken from each element before it is added

    @property
    def name(self) -> str:
        return f"{self.dtype}-saturating" if self.saturates else self.dtype


@dataclass(frozen=True)
class Rule:
    """One way from a window's sum to its output. `Fingerprint` describes the values."""

    borders: str
    requantization: str
    overflow: str
    accumulator: Accumulator | None
    rounding: str = OTHER
    ties: str = OTHER

    @property
    def looseness(self) -> int:
        """How much the rule leaves open or assumes. Only the tightest that fit are reported."""
        costs = (
            (self.accumulator is not None, 1),
            (self.ties == OTHER, 2),
            (self.rounding == OTHER, 2),
            (self.borders == OTHER, 5),
            (self.overflow == OTHER, 5),
        )
        return sum(cost for applies, cost in costs if applies)


def fitting_rules(spec: LayerSpec, windows: Windows) -> list[Rule]:
    """The tightest rules that give every output."""
    sample = windows.take(slice(None, None, len(windows) // _SCREENED + 1))

    def fits(rule: Rule) -> bool:
        return _gives(rule, spec, sample) and _gives(rule, spec, windows, needs_evidence=True)

    # First all but the rounding, to within one LSB. That leaves few rules to round in every way.
    outlines = itertools.starmap(
        Rule,
        itertools.product(
            [*border_choices(spec, windows), OTHER],
            requantization_choices(windows),
            ["saturate", "wrap", OTHER],
            [None, *_narrow_accumulators(spec, windows)],
        ),
    )
    roundings = [*rounding_choices(windows), ("nearest", OTHER), (OTHER, OTHER)]
    rules = [
        replace(outline, rounding=rounding, ties=ties)
        for outline in outlines
        if _gives(outline, spec, sample)
        for rounding, ties in roundings
    ]
    rules.sort(key=lambda rule: rule.looseness)
    for _, equally_loose in itertools.groupby(rules, lambda rule: rule.looseness):
        if fitting := list(filter(fits, equally_loose)):
            return fitting
    return []


def border_choices(spec: LayerSpec, windows: Windows) -> list[str]:
    """The treatments of a border that differ on this layer."""
    extents = []
    if (windows.padded != windows.cells).any():
        extents.append("padding")
    if (windows.taps != windows.padded).any():
        extents.append("kernel")
    fills = [] if spec.config.op == "sum" else ["zero"]  # real zeros leave a sum as it is
    if windows.zero_point.any():
        fills.append("stored-zero")
    return ["input-cells", *(f"{extent}-as-{fill}" for extent in extents for fill in fills)]


def requantization_choices(windows: Windows) -> list[str]:
    """What a device could ignore of the output's parameters, where they are not the input's."""
    ignorable = []
    if (windows.scale != windows.out_scale).any():
        ignorable.append("scale-ignored")
    if (windows.zero_point != windows.out_zero_point).any():
        ignorable.append("zero-point-ignored")
    if len(ignorable) == 2:
        ignorable.append("both-ignored")
    return ["applied", *ignorable]


def rounding_choices(windows: Windows) -> list[tuple[str, str]]:
    """Pairs of a rounding and its ties, without those that the zero points make the same."""
    zero_points = np.union1d(windows.zero_point, windows.out_zero_point)
    directions = list(_GOES_UP)
    if not (zero_points % 2).any():
        directions.remove("stored-even")
    if not zero_points.any():
        directions = [each for each in directions if "stored" not in each]
    directed = [(name, ties) for name, ties in _DIRECTED.items() if ties in directions]
    return [*(("nearest", ties) for ties in directions), *directed]


def _narrow_accumulators(spec: LayerSpec, windows: Windows) -> list[Accumulator]:
    """Those that some window overflows."""
    if spec.config.op == "max":
        return []
    sums = {False: windows.total}
    if windows.zero_point.any():
        sums[True] = windows.total - windows.cells * windows.zero_point
    return [
        Accumulator(dtype, saturates, is_centred)
        for dtype in ("int8", "uint8", "int16", "uint16", "int32")
        for is_centred, total in sums.items()
        if (_narrowed(total, dtype, saturates=True) != total).any()
        for saturates in (False, True)
    ]


def _gives(rule: Rule, spec: LayerSpec, windows: Windows, needs_evidence: bool = False) -> bool:
    """Whether the rule gives each output that it speaks of."""
    steps, zero_point = _real_outputs(rule, spec.config.op, windows)
    low, high = (
        np.rint(bound / windows.out_scale) + windows.out_zero_point
        for bound in activation_bounds(spec.config)
    )
    dtype = spec.result_dtype.name
    agrees, overflows = np.zeros((2, len(windows)), bool)
    for rounded in _roundings(rule, steps, zero_point, windows):
        wide = np.clip(rounded + zero_point, low, high)
        stored = _narrowed(wide, dtype, saturates=rule.overflow != "wrap")
        agrees |= stored == windows.output
        overflows |= stored != wide
    is_covered = np.ones(len(windows), bool)
    if rule.borders == OTHER:
        is_covered &= windows.cells == windows.taps
    if rule.overflow == OTHER:
        is_covered &= ~overflows
    if not agrees[is_covered].all():
        return False
    if not needs_evidence or rule.looseness == 0:
        return True
    covered = windows.output[is_covered]
    return len(covered) >= _ENOUGH_WINDOWS and len(np.unique(covered)) >= _ENOUGH_VALUES


def _real_outputs(rule: Rule, op: str, windows: Windows) -> tuple[Array, Array]:
    """Each output before rounding, in LSBs from the zero point, and that zero point."""
    extent, _, fill = rule.borders.partition("-as-")
    counted = {"padding": windows.padded, "kernel": windows.taps}.get(extent, windows.cells)
    filler = -windows.zero_point if fill == "stored-zero" else np.zeros(len(windows))
    if op == "max":
        total = windows.total - windows.zero_point
        total = np.where(counted > windows.cells, np.maximum(total, filler), total)
    else:
        total = _centred_sum(rule.accumulator, windows) + (counted - windows.cells) * filler
    divisor = counted if op in ("avg", "mean") else np.ones(len(windows))
    steps = total / divisor
    if rule.requantization in ("applied", "zero-point-ignored"):
        # One division of two exact products, so that a tie comes out as a tie.
        rescaled = (total * windows.scale) / (divisor * windows.out_scale)
        steps = np.where(windows.scale == windows.out_scale, steps, rescaled)
    keeps_zero_point = rule.requantization in ("zero-point-ignored", "both-ignored")
    return steps, windows.zero_point if keeps_zero_point else windows.out_zero_point


def _centred_sum(accumulator: Accumulator | None, windows: Windows) -> Array:
    """The sum of the elements' distances from the zero point, as that accumulator gives it."""
    offset = windows.cells * windows.zero_point
    centred: Array = windows.total - offset
    if accumulator is None:
        return centred
    if accumulator.is_centred:
        return _narrowed(centred, accumulator.dtype, accumulator.saturates)
    return np.asarray(_narrowed(windows.total, accumulator.dtype, accumulator.saturates) - offset)


def _roundings(rule: Rule, steps: Array, zero_point: Array, windows: Windows) -> list[Array]:
    """The whole numbers that the rule allows for each value."""
    if rule.rounding == OTHER:  # any that is within one LSB
        return [np.ceil(steps - 1), np.rint(steps), np.floor(steps + 1)]
    is_sure = (windows.scale == windows.out_scale) | (steps % 0.5 == 0)
    slack = np.where(is_sure, 0, np.minimum(np.abs(steps) * _RATIO_ERROR, _MAX_SLACK))
    directions = ["down", "up"] if rule.ties == OTHER else [rule.ties]
    allowed = []
    for value, direction in itertools.product((steps - slack, steps + slack), directions):
        below = np.floor(value)
        fraction = value - below
        goes_up = _GOES_UP[direction](below, zero_point)
        if rule.rounding == "nearest":
            goes_up = np.where(fraction == 0.5, goes_up, fraction > 0.5)
        allowed.append(np.where(goes_up & (fraction > 0), below + 1, below))
    return allowed


def _narrowed(values: Array, dtype: str, saturates: bool) -> Array:
    low, high = value_range(np.dtype(dtype))
    return np.clip(values, low, high) if saturates else (values - low) % (high - low + 1) + low
