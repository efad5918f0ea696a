"""Holds one layer on each target against its baseline."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from qpool._audit.distances import KeptBounds
from qpool._audit.grades import GRADE_OF_VERDICT, Verdict
from qpool._audit.grading import Grading, grade_difference
from qpool._audit.results import Finding
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._core.arguments import Array
from qpool._proof.equivalence import Equivalence, decide
from qpool._proof.probes import typical_inputs


class SharedWork:
    """What is made once for all of a layer's targets: a seeded sample, and the baseline's side."""

    def __init__(self, baseline: RuntimeLayer) -> None:
        self._baseline = baseline
        self.bounds = KeptBounds()

    def differences(self, target: RuntimeLayer) -> dict[int, float]:
        """The share of the target's outputs at each difference from the baseline's."""
        outputs, wanted = self._outputs_of(target), self._baseline_outputs
        differs = outputs != wanted
        apart = np.subtract(outputs[differs], wanted[differs], dtype=np.int64)
        counts = dict(zip(*np.unique(apart, return_counts=True), strict=True))
        if len(apart) < differs.size:
            counts[0] = differs.size - len(apart)
        return {int(steps): float(counts[steps] / differs.size) for steps in sorted(counts)}

    def _outputs_of(self, side: RuntimeLayer) -> Array:
        if side.depends_on_batch:
            return np.concatenate([side.run(image[None]) for image in self._images])
        return side.run_once(self._images)

    @cached_property
    def _images(self) -> Array:
        return np.concatenate(list(typical_inputs(self._baseline)))

    @cached_property
    def _baseline_outputs(self) -> Array:
        return self._outputs_of(self._baseline)


def finding_for(
    baseline: RuntimeLayer,
    target: RuntimeLayer,
    notes: tuple[str, ...] = (),
    shared: SharedWork | None = None,
) -> Finding:
    shared = shared or SharedWork(baseline)
    verdict: Verdict
    differences: dict[int, float] = {}
    if target.refusal:
        verdict = "fails" if target.status.accepted else "refused"
        reason, grading = target.refusal, Grading("refused")
    else:
        result = decide(baseline, target)
        verdict = "close" if result._is_close else result.verdict
        reason = result.reason
        if result.index is not None and target.spec.is_integer:
            differences = shared.differences(target)
        if verdict == "different":
            grading = _grading_of_difference(baseline, target, result, differences, shared.bounds)
            if grading.grade == "unknown":
                reason += ", and too little is known of the rounding to rule out a bias"
        else:
            grading = Grading(GRADE_OF_VERDICT[verdict], result.condition)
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
        _bias_over_totals=grading.shift,
    )


def _grading_of_difference(
    baseline: RuntimeLayer,
    target: RuntimeLayer,
    result: Equivalence,
    differences: dict[int, float],
    kept: KeptBounds,
) -> Grading:
    has_other_shape = result.index is None
    # Floats are "different" only beyond rounding error.
    if has_other_shape or target.spec.result_dtype.kind == "f":
        return Grading("wrong")
    assert result.counterexample is not None
    steps_seen = max(map(abs, differences), default=0)
    return grade_difference(baseline, target, result.counterexample, steps_seen, kept)
