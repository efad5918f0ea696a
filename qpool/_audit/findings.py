"""Holds one layer on each target against its baseline."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from qpool._audit.grades import GRADE_OF_VERDICT, Verdict
from qpool._audit.grading import Grading, grade_difference
from qpool._audit.results import Finding
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._descriptions.arguments import Array
from qpool._proof.differences import steps_between
from qpool._proof.equivalence import Equivalence, decide
from qpool._proof.probes import typical_inputs


class SeededSample:
    """Typical inputs of a layer and the baseline's outputs, made once for all the targets."""

    def __init__(self, baseline: RuntimeLayer) -> None:
        self._baseline = baseline

    def differences(self, target: RuntimeLayer) -> dict[int, float]:
        """The share of the target's outputs at each difference from the baseline's."""
        images = [steps_between(target.run(x), y).ravel() for x, y in self._inputs_and_outputs]
        steps, counts = np.unique(np.concatenate(images).astype(np.int64), return_counts=True)
        return dict(zip(steps.tolist(), (counts / counts.sum()).tolist(), strict=True))

    @cached_property
    def _inputs_and_outputs(self) -> list[tuple[Array, Array]]:
        return [(x, self._baseline.run(x)) for x in typical_inputs(self._baseline)]


def finding_for(
    baseline: RuntimeLayer,
    target: RuntimeLayer,
    notes: tuple[str, ...] = (),
    sample: SeededSample | None = None,
) -> Finding:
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
            differences = (sample or SeededSample(baseline)).differences(target)
        if verdict == "different":
            grading = _grading_of_difference(baseline, target, result, differences)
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
    baseline: RuntimeLayer, target: RuntimeLayer, result: Equivalence, differences: dict[int, float]
) -> Grading:
    has_other_shape = result.index is None
    # Floats are "different" only beyond rounding error.
    if has_other_shape or target.spec.result_dtype.kind == "f":
        return Grading("wrong")
    assert result.counterexample is not None
    steps_seen = max(map(abs, differences), default=0)
    return grade_difference(baseline, target, result.counterexample, steps_seen)
