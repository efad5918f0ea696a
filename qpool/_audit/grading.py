"""How much it matters that two integer layers differ."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from qpool._audit.distances import Distance, KeptBounds, QuarterErrors, distance_over_totals
from qpool._audit.grades import BIAS_STEPS, Grade, grade_of_distance
from qpool._converting.converter import as_defined, have_same_windows
from qpool._converting.runtime_layer import RuntimeLayer, paired_edges
from qpool._core.arguments import Array
from qpool._core.tensor import value_range
from qpool._proof.differences import steps_between
from qpool._proof.equivalence import why_totals_differ
from qpool._proof.probes import probes, typical_inputs

_PROBES = 8  # the limits, the borders and noise
_SAMPLED = "as far as a sample shows"
_BOUNDED = "at the best, since the bytes are only bounded"


class Grading(NamedTuple):
    """A grade, what it rests on unless it is established, and the mean difference if known."""

    grade: Grade
    condition: str | None = None
    shift: float | None = None


def grade_difference(
    baseline: RuntimeLayer,
    target: RuntimeLayer,
    counterexample: Array,
    steps_seen: int,
    kept: KeptBounds,
) -> Grading:
    """Grade integer outputs of one shape that are known to differ, by `steps_seen` or more."""
    has_bounds_only = baseline.has_bounds_only or target.has_bounds_only
    if steps_seen > BIAS_STEPS and not has_bounds_only:
        return Grading("wrong")
    reference = _reference_for(baseline)
    if not _are_functions_of_one_total(baseline, target):
        return _grading(_distance_on_images(baseline, target, reference, counterexample))
    with np.errstate(all="ignore"):
        found = distance_over_totals(baseline, target, reference, kept, draws_cells=False)
        found.least_steps = max(found.least_steps, 0 if has_bounds_only else steps_seen)
        best = grade_of_distance(found.least_steps, is_biased=found.is_biased)
        worst = grade_of_distance(found.most_steps, is_biased=found.may_be_biased)
        if best in ("wrong", worst):
            return _grading(found)
        if has_bounds_only:
            return Grading("unknown") if best == "rounding" else Grading(best, _BOUNDED)
        drawn = distance_over_totals(baseline, target, reference, kept, draws_cells=True)
    drawn.least_steps = max(drawn.least_steps, found.least_steps)
    drawn.is_biased |= found.is_biased
    return _grading(drawn)


def _grading(found: Distance) -> Grading:
    grade = grade_of_distance(found.least_steps, is_biased=found.is_biased)
    if grade == "wrong":  # one input shows it
        return Grading(grade)
    return Grading(grade, _SAMPLED) if found.is_sampled else Grading(grade, shift=found.shift)


def _reference_for(baseline: RuntimeLayer) -> RuntimeLayer:
    """The layer as it is defined, unless the home runtime puts its windows elsewhere."""
    exact = as_defined(baseline.spec)
    if exact.status and have_same_windows(baseline, exact, and_divisors=False):
        return exact
    return baseline


def _are_functions_of_one_total(a: RuntimeLayer, b: RuntimeLayer) -> bool:
    if a.plan.reduction == "squares" or a.plan.dtype != a.spec.src.dtype:
        return False
    return a.spec.is_integer and why_totals_differ(a, b, paired_edges(a, b)) is None


def _distance_on_images(
    baseline: RuntimeLayer, target: RuntimeLayer, reference: RuntimeLayer, counterexample: Array
) -> Distance:
    """Where no total decides both outputs. The reference's bytes stand for the real values."""
    found = Distance(is_sampled=True)
    aimed = (x for _, x in itertools.islice(probes(baseline, np.random.default_rng(0)), _PROBES))
    for x in itertools.chain([counterexample], aimed):
        steps = np.abs(steps_between(target.run(x), baseline.run(x))).max()
        found.least_steps = max(found.least_steps, steps)
        if found.least_steps > BIAS_STEPS:
            return found
    for side in (baseline, target):
        errors = QuarterErrors(value_range(side.layer.dst.dtype))
        for x in typical_inputs(baseline):
            real = reference.run(x).ravel().astype(np.float64)
            order = real.argsort()
            y = side.run(x).ravel()[order].astype(np.float64)
            errors.add(real[order], y, y)
        found.is_biased |= errors.is_biased
    return found
