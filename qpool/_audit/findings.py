"""Holds one layer on one target against its baseline."""

from __future__ import annotations

import numpy as np

from qpool._audit.results import Finding, Grade, Verdict
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._descriptions.arguments import Array
from qpool._proof.differences import steps_between
from qpool._proof.equivalence import decide
from qpool._proof.probes import typical_input

# A sample ends at the first of these that it reaches.
_SAMPLED_OUTPUTS = 2**14
_SAMPLED_INPUTS = 2**21
_SAMPLED_IMAGES = 256

_GRADE_OF_VERDICT: dict[Verdict, Grade] = {
    "equal": "same",
    "close": "same",
    "refused": "refused",
    "fails": "refused",
}


def finding_for(
    baseline: RuntimeLayer, target: RuntimeLayer, notes: tuple[str, ...] = ()
) -> Finding:
    verdict: Verdict
    differences: dict[int, float] = {}
    if target.refusal:
        verdict = "fails" if target.status.accepted else "refused"
        reason = target.refusal
    else:
        result = decide(baseline, target)
        verdict = "close" if result._is_close else result.verdict
        reason = result.reason
        if result.index is not None and target.spec.is_integer:
            differences = _sampled_differences(baseline, target)
    problems = target.status.problems
    return Finding(
        target.name,
        verdict,
        reason,
        problems,
        target.translations,
        differences,
        target.runtime.processor,
        notes,
        _GRADE_OF_VERDICT.get(verdict, "unknown"),
    )


def _sampled_differences(baseline: RuntimeLayer, target: RuntimeLayer) -> dict[int, float]:
    """The share of outputs at each difference, on seeded inputs."""
    rng = np.random.default_rng(0)
    inputs = outputs = 0
    images: list[Array] = []
    while inputs < _SAMPLED_INPUTS and outputs < _SAMPLED_OUTPUTS and len(images) < _SAMPLED_IMAGES:
        x = typical_input(baseline, rng)
        images.append(steps_between(target.run(x), baseline.run(x)).ravel())
        inputs += x.size
        outputs += images[-1].size
    steps, counts = np.unique(np.concatenate(images).astype(np.int64), return_counts=True)
    return dict(zip(steps.tolist(), (counts / outputs).tolist(), strict=True))
