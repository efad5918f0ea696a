"""Compares one layer on each target with its reference runtime, and grades the difference."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from qpool._analysis.deployment import Deployment
from qpool._analysis.differences import QuarterErrors, count_differences, shares_of, steps_between
from qpool._analysis.equivalence import Equivalence, decide, why_sums_differ
from qpool._analysis.probes import probes, striped_windows, typical_inputs, windows_with_sums
from qpool._analysis.sweep import (
    Chunk,
    Kept,
    Sweep,
    WindowFunction,
    WindowKind,
    sample_of,
    window_kinds,
)
from qpool._audit.results import (
    BIAS_STEPS,
    GRADES,
    Finding,
    Grade,
    Verdict,
    grade_of_distance,
)
from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool._core.status import NOT_MODELLED
from qpool._core.tensor import value_range
from qpool._devices.learned.device import seen_on
from qpool._devices.learned.knowledge import Seen
from qpool._execution.chain import Chain, have_same_windows, paired_edges
from qpool._execution.converting import as_defined, assumed_operators

_MOST_ACCUMULATORS = 2**26  # for one layer on one target. Past it, they are sampled.
_MOST_SAMPLED_KINDS = 2**7
# For one kind of window whose elements matter:
_MOST_DRAWN_WINDOWS, _MOST_DRAWN_ELEMENTS = 2**15, 2**20
_PROBES = 8  # the limits, the borders and noise
_SAMPLED = "as far as a sample shows"
_SEEN = "for the outputs that a probe has seen, which no table of the window's sum gives"
_BOUNDED = "in the best case, since the rounding is not fully known"


class _Grading(NamedTuple):
    """A grade, what it rests on unless it is established, and the mean difference if known."""

    grade: Grade
    condition: str | None = None
    shift: float | None = None
    worst_steps: int | None = None  # over all inputs, if that is known


@dataclass
class _Distance:
    """What is known of two sides. The pairs of fields differ where an output is only bounded."""

    least_steps: float = 0  # the largest difference is at least this
    most_steps: float = 0
    is_biased: bool = False  # either side
    may_be_biased: bool = False
    shift: float = 0  # the mean of target - reference, in the kind of window where it is largest
    is_sampled: bool = False  # so `most_steps` and the biases are of a sample

    @property
    def grading(self) -> _Grading:
        grade = grade_of_distance(self.least_steps, is_biased=self.is_biased)
        is_known = self.least_steps == self.most_steps > 0 and not self.is_sampled
        worst = int(self.least_steps) if is_known else None
        if grade == "wrong":  # one input shows it
            return _Grading(grade, worst_steps=worst)
        return (
            _Grading(grade, _SAMPLED)
            if self.is_sampled
            else _Grading(grade, None, self.shift, worst)
        )

    @property
    def is_settled(self) -> bool:
        """Whether no difference that an image may show could change the grade."""
        least, most = (
            grade_of_distance(steps, is_biased=self.is_biased)
            for steps in (self.least_steps, self.most_steps)
        )
        return least == "wrong" or (least == most and not self.is_sampled)

    def add_steps(self, chunk: Chunk) -> None:
        _, (a_low, a_high), (b_low, b_high) = chunk
        if a_low is a_high and b_low is b_high:
            above = b_low - a_low
            steps = max(above.max(), -above.min())
            self.least_steps = max(self.least_steps, steps)
            self.most_steps = max(self.most_steps, steps)
            return
        least_above, most_above = b_low - a_high, b_high - a_low
        self.least_steps = max(self.least_steps, least_above.max(), -most_above.min())
        self.most_steps = max(self.most_steps, most_above.max(), -least_above.min())

    def add(self, chunks: Iterable[Chunk], ideal: WindowFunction) -> None:
        """Take in one size of window and band of channels."""
        output_range = value_range(ideal.chain.out.dtype)
        ours, theirs = QuarterErrors(output_range), QuarterErrors(output_range)
        for chunk in chunks:
            self.add_steps(chunk)
            if self.least_steps > BIAS_STEPS:  # so a bias no longer matters
                continue
            # Saturated outputs have no rounding error, and would hide that of the others.
            values, (lowest, highest) = ideal.ideal(chunk.totals), ideal.limits
            inside = slice(values.searchsorted(lowest), values.searchsorted(highest, "right"))
            for errors, (low, high) in ((ours, chunk.ours), (theirs, chunk.theirs)):
                least = low[inside]
                errors.add(values[inside], least, least if high is low else high[inside])
        self.is_biased |= ours.is_biased or theirs.is_biased
        self.may_be_biased |= ours.may_be_biased or theirs.may_be_biased
        self.shift = max(self.shift, theirs.mean - ours.mean, key=abs)


class Grader:
    """Makes the findings of one layer. Its targets share a sample, and the reference's side.

    With `grades_only`, findings have no `differences`: a sample is pooled only to settle a grade.
    """

    def __init__(self, reference: Deployment, *, grades_only: bool = False) -> None:
        self._reference, self._grades_only = reference, grades_only
        self._kept: Kept = {}

    def finding_for(self, target: Deployment) -> Finding:
        verdict: Verdict
        differences: dict[int, float] = {}
        if target.refusal:
            verdict = "fails" if target.status.accepted else "refused"
            reason, grading = target.refusal, _Grading("refused")
        else:
            result = decide(self._reference, target, self._kept)
            verdict, reason = "close" if result._is_close else result.verdict, result.reason
            if result.index is not None and target.spec.is_integer and not self._grades_only:
                differences = self._differences(target)
            if result._is_unproved_agreement:
                verdict, grading = "agrees", _Grading("same")
            elif verdict == "unknown":
                verdict, grading = self._grade_unproved(target)
            elif verdict != "different":
                grading = _Grading("same", result.condition)
            elif (grading := self._grade(target, result, differences)).grade == "unknown":
                reason += ", and too little is known of the rounding to rule out a bias"
        if grading.grade != "unknown" and (evidence := target.evidence or self._reference.evidence):
            conditions = filter(None, [evidence, grading.condition])
            grading = grading._replace(condition=", and ".join(conditions))
        notes = () if target is self._reference else target.notes
        return Finding(
            target.name,
            verdict,
            reason,
            target.status.problems,
            target.translations,
            differences,
            target.runtime.processor,
            notes,
            grading.grade,
            condition=grading.condition,
            ops=tuple(op.role for op in target.ops),
            via_converter=not target.is_native,
            assumes=() if target.is_native else assumed_operators(target),
            _bias_over_sums=grading.shift,
            _worst_steps=grading.worst_steps,
        )

    def _grade_unproved(self, target: Deployment) -> tuple[Verdict, _Grading]:
        """Without a proof or a counterexample, bounds or a known defect may still give a grade."""
        reference = self._reference
        if seen := seen_on(target):
            return self._grade_by_sight(seen)
        doubts = [each for each in target.warnings if not (each.imitated or each.condition)]
        if any(each.imitated is False and each.code != NOT_MODELLED for each in doubts):
            return "unknown", _Grading("wrong")
        if target.runtime.verdicts_only:
            return "unknown", _Grading("unknown" if doubts else "runs")
        is_in_doubt = doubts or not all(each.imitated for each in reference.warnings)
        if is_in_doubt or not _can_be_swept(reference, target):
            return "unknown", _Grading("unknown")
        found = self._distance(target, draws_elements=False)
        if found.least_steps:  # an image that shows it would be too large
            return "different", self._grade_by_sums(target, found)
        is_near = grade_of_distance(found.most_steps, is_biased=found.may_be_biased) == "rounding"
        if is_near or len(reference.pools) == len(target.pools) == 1:
            return "unknown", found.grading if is_near else _Grading("unknown")
        grading = self._grade_by_sums(target, found)
        return "different" if grading.grade == "wrong" else "unknown", grading

    def _grade_by_sight(self, seen: Seen) -> tuple[Verdict, _Grading]:
        """A device's distance from the exact bytes, unless the reference runtime's is greater."""
        own = self.finding_for(Deployment(self._reference.spec, "exact")).grade
        grade = grade_of_distance(seen.steps, is_biased=seen.is_biased)
        return "unknown", _Grading(max(own, grade, key=GRADES.index), _SEEN)

    def _differences(self, target: Chain) -> dict[int, float]:
        return shares_of(count_differences(self._sample_of(target), self._own_sample))

    def _sample_of(self, side: Chain) -> Array:
        if side.depends_on_batch:
            return np.concatenate([side.output(image[None]) for image in self._images])
        return side.output(self._images, is_once=True)

    @cached_property
    def _images(self) -> Array:
        return np.concatenate(list(typical_inputs(self._reference)))

    @cached_property
    def _own_sample(self) -> Array:
        return self._sample_of(self._reference)

    @cached_property
    def _ideal(self) -> Chain:
        """The layer as it is defined, unless the reference runtime puts its windows elsewhere."""
        exact = as_defined(self._reference.spec)
        is_alike = exact.status and have_same_windows(self._reference, exact, and_divisors=False)
        return exact if is_alike else self._reference

    def _grade(self, target: Chain, result: Equivalence, differences: dict[int, float]) -> _Grading:
        """Grade outputs that are known to differ. Floats do so only beyond rounding error."""
        reference = self._reference
        has_bounds_only = reference.has_bounds_only or target.has_bounds_only
        has_other_shape = result.index is None
        if has_other_shape or target.spec.result_dtype.kind == "f":
            return _Grading("wrong")
        can_be_swept = _can_be_swept(reference, target)
        found = self._distance(target, draws_elements=False) if can_be_swept else None
        is_settled = has_bounds_only or (found and found.is_settled)
        if self._grades_only and target.spec.is_integer and not is_settled:
            differences = self._differences(target)
        steps_seen = 0 if has_bounds_only else max(map(abs, differences), default=0)
        if found:
            found.least_steps = max(found.least_steps, steps_seen)
            return self._grade_by_sums(target, found)
        if steps_seen > BIAS_STEPS:
            return _Grading("wrong")
        assert result.counterexample is not None
        return self._distance_on_images(target, result.counterexample).grading

    def _grade_by_sums(self, target: Chain, found: _Distance) -> _Grading:
        best = grade_of_distance(found.least_steps, is_biased=found.is_biased)
        worst = grade_of_distance(found.most_steps, is_biased=found.may_be_biased)
        if best in ("wrong", worst):
            return found.grading
        sides = self._reference, target
        is_bounded = any(side.has_bounds_only for side in sides)
        if not is_bounded or any(len(side.pools) > 1 for side in sides):
            drawn = self._distance(target, draws_elements=True)
            drawn.least_steps = max(drawn.least_steps, found.least_steps)
            drawn.is_biased |= found.is_biased
            best = drawn.grading.grade
            worst = grade_of_distance(drawn.most_steps, is_biased=drawn.may_be_biased)
            if not is_bounded or best in ("wrong", worst):
                return drawn.grading
        return _Grading("unknown") if best == "rounding" else _Grading(best, _BOUNDED)

    @np.errstate(all="ignore")
    def _distance(self, target: Chain, *, draws_elements: bool) -> _Distance:
        """Sweep the layer for the distance between the two.

        Where an accumulator leaves an output open, its bounds are used, or with `draws_elements`,
        the output of one random window that has it.
        """
        found, sweep, seen = _Distance(), Sweep(_MOST_ACCUMULATORS, self._kept), set()
        for kind in window_kinds(self._reference, target):
            ideal = WindowFunction(self._ideal, kind.position, kind.ours.channel)
            if (key := (kind.ours.key, kind.theirs.key, ideal.key)) in seen:
                continue
            seen.add(key)
            found.add([_of_drawn_windows(kind)] if draws_elements else sweep.chunks(kind), ideal)
            if draws_elements and len(self._reference.pools) + len(target.pools) > 2:
                found.add_steps(_of_stripes(kind))
            sampled = len(seen) if draws_elements else sweep.samples
            found.is_sampled = sampled > 0
            if sampled >= (1 if found.least_steps > BIAS_STEPS else _MOST_SAMPLED_KINDS):
                break
        return found

    def _distance_on_images(self, target: Chain, counterexample: Array) -> _Distance:
        """Where no accumulator decides both outputs. `exact`'s bytes stand for the ideal values."""
        found, reference = _Distance(is_sampled=True), self._reference
        aimed = (
            x for _, x in itertools.islice(probes(reference, np.random.default_rng(0)), _PROBES)
        )
        for x in itertools.chain([counterexample], aimed):
            steps = np.abs(steps_between(target.output(x), reference.output(x))).max()
            found.least_steps = max(found.least_steps, steps)
            if found.least_steps > BIAS_STEPS:
                return found
        ideal = self._sample_of(self._ideal).ravel().astype(np.float64)
        order = ideal.argsort()
        for side in (reference, target):
            errors = QuarterErrors(value_range(side.out.dtype))
            y = self._sample_of(side).ravel()[order].astype(np.float64)
            errors.add(ideal[order], y, y)
            found.is_biased |= errors.is_biased
        return found


def _can_be_swept(a: Chain, b: Chain) -> bool:
    """Whether one accumulator of integers decides, or at least bounds, both outputs."""
    if not (a.has_bytes and b.has_bytes) or None in a.spec.src.shape[1:] or a.counts != b.counts:
        return False
    if not (a.layer.has_outputs and a.has_few_windows and b.has_few_windows):
        return False
    if a.plan.reduction == "squares" or a.read_dtype != a.spec.src.dtype:
        return False
    return a.spec.is_integer and why_sums_differ(a, b, paired_edges(a, b)) is None


def _of_drawn_windows(kind: WindowKind) -> Chunk:
    """As many accumulators as can be afforded, and each side's output for one window of each."""
    _, ours, theirs = kind
    elements = ours.window.cells
    sums = np.random.default_rng(0).permutation(sample_of(ours, _MOST_DRAWN_WINDOWS))
    sums = np.sort(sums[: max(_MOST_DRAWN_ELEMENTS // max(elements, 1), 1)])
    if ours.is_max:
        return Chunk(sums, ours.bounds(sums), theirs.bounds(sums))
    rows = _windows_for(sums.tobytes(), elements, ours.chain.read_dtype)
    sides = (
        side.of_windows(rows) if side.depends_on_elements else side.bounds(sums)
        for side in kind[1:]
    )
    return Chunk(sums, *sides)


def _of_stripes(kind: WindowKind) -> Chunk:
    shape, limits = tuple(map(len, kind.ours.window.taps)), value_range(kind.ours.chain.read_dtype)
    rows = striped_windows(shape, *limits)
    return Chunk(rows.sum(axis=1), kind.ours.of_windows(rows), kind.theirs.of_windows(rows))


@lru_cache(maxsize=4)  # a layer's targets ask for the same ones
def _windows_for(sums: bytes, elements: int, dtype: np.dtype[Any]) -> Array:
    rng = np.random.default_rng(0)
    return windows_with_sums(rng, np.frombuffer(sums, np.int64), elements, *value_range(dtype))
