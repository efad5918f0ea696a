"""Looks for an output scale, near a layer's own, at which a target provably agrees with home."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from qpool._analysis.deployment import Deployment
from qpool._analysis.equivalence import decide
from qpool._analysis.sweep import Sweep, WindowKind, sample_of
from qpool._audit.results import Finding, Fix
from qpool._core.caching import cached_property
from qpool._core.offsets import whole_offset_scales
from qpool._core.tensor import QuantParams, scales_of, value_range, zero_points_of
from qpool._execution.chain import Chain

# Where no offset must be whole, any small nudge may break the ties. These are shares of the scale.
_TIE_BREAKING_ADJUSTMENTS = (5e-5, -5e-5, 3e-4, -1e-3, 3e-3)
_SAME_SCALE = 1e-5  # a converter may take two scales that are this near for one
_SIMPLE_RATIO = 16  # ties are many where the scales' ratio has a denominator up to this
_LARGEST_SCALE = float(np.finfo(np.float32).max)
_SCREENED_SUMS = 2**13
# Near ties are few. Runtimes that part on a larger share of the sums round by different rules.
_NEAR_TIES = 0.02
_MOST_TIES = 0.6  # ties are at most every other sum
# The budgets of one target. They count work and not time, so every machine finds the same scale.
_HOPELESS_SCALES = 2
_SCREENED_SCALES = 12
_PROOFS = 4
_NEAREST_SCALES = 6  # are tried first, and then those whose results keep furthest from a tie
_MARGIN_DECIMALS = 4  # a scale's own rounding to float32 blurs the rest


class ScaleSearch:
    """The search for one layer. The targets share the reference's side of each candidate."""

    def __init__(self, baseline: Deployment) -> None:
        self._baseline, self._spec = baseline, baseline.spec
        self._baselines: dict[QuantParams, Deployment] = {}

    def fix_for(self, finding: Finding, deployed: Deployment) -> Fix | None:
        """The nearest candidate that is proved, and that brings neither side a new problem."""
        if finding.verdict != "different" or not _can_be_adjusted(self._baseline):
            return None
        if self._is_reference_unprovable:
            return None
        known_codes = {problem.code for problem in finding.problems} - {"offset-rounded"}
        reference_codes = {problem.code for problem in self._baseline.status.problems}
        hopeless = screened = proofs = 0
        for quant in self._candidates(finding):
            if hopeless == _HOPELESS_SCALES or screened == _SCREENED_SCALES or proofs == _PROOFS:
                break
            target = deployed.with_spec(replace(self._spec, out_quant=quant))
            new_codes = {problem.code for problem in target.status.problems} - known_codes
            if new_codes == {"offset-rounded"}:  # the offset is not whole, or is truncated
                continue
            if quant not in self._baselines:
                self._baselines[quant] = self._baseline.with_spec(target.spec)
            baseline = self._baselines[quant]
            new_codes |= {problem.code for problem in baseline.status.problems} - reference_codes
            if new_codes or not _are_comparable(baseline, target):
                return None
            screened += 1
            share, may_be_proved = _screen(baseline, target)
            if may_be_proved:
                proofs += 1
                if decide(baseline, target, seeks_difference=False).verdict == "equal":
                    return Fix(scales_of(quant)[0])
            elif share > _NEAR_TIES:
                hopeless += 1
        return None

    @cached_property
    def _is_reference_unprovable(self) -> bool:
        """Whether a sum leaves the reference's output open more often than ties can explain."""
        reference = self._baseline
        return (
            _are_comparable(reference, reference) and _screen(reference, reference)[0] > _MOST_TIES
        )

    def _candidates(self, finding: Finding) -> list[QuantParams]:
        quant, out_quant = self._spec.src.quant, self._spec.out_quant
        (scale,) = scales_of(quant)
        (out_scale,), (out_zero_point,) = scales_of(out_quant), zero_points_of(out_quant)
        problems = (*finding.problems, *self._baseline.status.problems)
        if any(problem.code == "offset-rounded" for problem in problems):
            scales = self._whole_offset_scales
        elif (finding.differing or 0) <= _NEAR_TIES or _is_simple(scale / out_scale):
            scales = [out_scale * (1 + adjustment) for adjustment in _TIE_BREAKING_ADJUSTMENTS]
            scales += self._whole_offset_scales[:2]  # should those bring an offset to round
        else:  # neither an offset nor ties explain so many differences
            scales = []
        return [
            QuantParams(each, out_zero_point)
            for each in scales
            if each < _LARGEST_SCALE and not math.isclose(each, scale, rel_tol=_SAME_SCALE)
        ]

    @cached_property
    def _whole_offset_scales(self) -> list[float]:
        """The scales that leave no offset to round, the likeliest first."""
        spec = self._spec
        (scale,), (zero_point,) = scales_of(spec.src.quant), zero_points_of(spec.src.quant)
        nearest = whole_offset_scales(zero_point, scale, scales_of(spec.out_quant)[0])
        margins = {each: self._margin_to_ties(each) for each in nearest}
        without_ties = [each for each in margins if margins[each] > 0]
        first = without_ties[:_NEAREST_SCALES]
        others = [each for each in margins if each not in first]
        return first + sorted(others, key=lambda each: -margins[each])

    def _margin_to_ties(self, out_scale: float) -> float:
        """How near, in output LSBs, the real result of a whole window comes to a tie."""
        layer = self._baseline.layer
        divisor = layer.config.divisor_override or (layer.kernel_cells if layer.op == "avg" else 1)
        step = layer.scale / out_scale / max(divisor, 1)
        # Results on either side of zero are alike, and one that is clamped does not count.
        low, high = value_range(layer.dst.dtype)
        reach = max(high - layer.out_zero_point, layer.out_zero_point - low)
        results = np.arange(min(reach / step, _SCREENED_SUMS)) * step
        return round(float(np.abs(results % 1 - 0.5).min()), _MARGIN_DECIMALS)


def _can_be_adjusted(layer: Deployment) -> bool:
    spec, node = layer.spec, layer.node
    quant, out_quant = spec.src.quant, spec.out_quant
    if not (spec.is_integer and quant and out_quant) or None in spec.src.shape[1:]:
        return False
    if spec.config.op == "max" and quant == out_quant:  # another scale would only add a rounding
        return False
    if node and (node.gain or any(step.dtype == "float16" for step in node.steps)):
        return False
    return quant.axis is None and out_quant.axis is None and out_quant.scale != 0


def _is_simple(ratio: float) -> bool:
    return math.isclose(
        ratio, Fraction(ratio).limit_denominator(_SIMPLE_RATIO), rel_tol=_SAME_SCALE
    )


def _are_comparable(a: Chain, b: Chain) -> bool:
    if not (a.has_bytes and b.has_bytes) or a.counts != b.counts or 0 in a.counts:
        return False
    return a.read_dtype == b.read_dtype and "squares" not in (a.plan.reduction, b.plan.reduction)


def _screen(a: Chain, b: Chain) -> tuple[float, bool]:
    """The share of the middle window's sums that are in doubt, and whether to try a proof."""
    kind = WindowKind.at(a, b, [count // 2 for count in a.counts], 0)
    _, ours, theirs = kind
    with np.errstate(all="ignore"):
        (chunk,) = Sweep(0, sample=partial(sample_of, size=_SCREENED_SUMS)).chunks(kind)
    _, (a_low, a_high), (b_low, b_high) = chunk
    in_doubt = (a_low != b_high) | (a_high != b_low)
    # Clamped outputs agree under any rule, and would hide how often the others do not.
    is_inside = (ours.limits[0] < a_high) & (a_low < ours.limits[1])
    share = float(in_doubt.sum() / max(is_inside.sum(), 1))
    # The prover can settle a few near ties, if it knows the order in which the elements are added.
    is_apart = chunk.are_apart.any()
    can_settle = bool(ours.ordered or theirs.ordered) and share <= _NEAR_TIES and not is_apart
    return share, share == 0 or can_settle
