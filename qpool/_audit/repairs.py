"""Looks for the edits of a pool after which a target no longer harms it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qpool._analysis.deployment import Deployment
from qpool._audit.results import Finding, Grade, Repair, is_worse
from qpool._audit.sizes import AnySizeGrader
from qpool._core.layer import LayerSpec
from qpool._core.tensor import QuantParams, is_per_channel, of_channel, real_range
from qpool.models._editing import Rewrite, rewrites_of

_WHOLE_OFFSETS = 3  # how many are tried
_JUST_BELOW = np.float32(1 - 2**-22)
_HARMLESS_OFFSET = 0.2  # in LSBs: what may be dropped without a bias


class RepairSearch:
    """The search for one layer. The targets share the reference's side of each edit."""

    def __init__(self, reference: Deployment) -> None:
        self._reference = reference
        self._graders: dict[LayerSpec, AnySizeGrader] = {}

    def repair_for(
        self, target: Deployment, finding: Finding, goal: Grade = "rounding"
    ) -> Repair | None:
        """The first edits that leave no more than rounding, or else those that come nearest.

        For the `goal` "same", a rewrite that costs nothing is made too, since a proof may need it.
        """
        if not is_worse(finding.grade, than=goal) or finding.grade == "runs":
            return None
        reference, best = self._reference, None
        grade: Grade = finding.grade
        for rewrite, edited in _edited_targets(reference, target):
            if (spec := edited.spec) not in self._graders:
                self._graders[spec] = AnySizeGrader(reference.with_spec(spec), grades_only=True)
            after = self._graders[spec].finding_for(edited).grade
            if is_worse(grade, than=after) or (rewrite and after == grade == "rounding"):
                old, new = (of_channel(each.out_quant, 0)[0] for each in (reference.spec, spec))
                best, grade = Repair(rewrite, old, new, after), after
                if not is_worse(after, than="rounding"):
                    break
        return best


def _edited_targets(
    reference: Deployment, target: Deployment
) -> Iterator[tuple[Rewrite | None, Deployment]]:
    """The smallest edits first. A rewrite is tried only if it ends one of the target's problems."""
    spec = reference.spec
    if not (reference.node and spec.is_integer and spec.src.quant and spec.out_quant):
        return
    if is_per_channel(spec.src.quant, spec.out_quant) or reference.node.gain:
        return
    for rewrite, config in [(None, spec.config), *rewrites_of(reference.node, spec)]:
        edited = replace(spec, config=config)
        deployed = target.with_spec(edited)
        if rewrite:
            if not deployed.status or not _runs_otherwise(target, deployed):
                continue
            yield rewrite, deployed
        if "offset-rounded" in _codes(deployed) | _codes(reference.with_spec(edited)):
            for quant in _unbiased(edited):
                rescaled = target.with_spec(replace(edited, out_quant=quant))
                if _codes(rescaled) <= _codes(deployed):
                    yield rewrite, rescaled


def _runs_otherwise(before: Deployment, after: Deployment) -> bool:
    return bool(_codes(before) - _codes(after)) or len(after.pools) < len(before.pools)


def _codes(deployment: Deployment) -> set[str]:
    return {problem.code for problem in deployment.status.problems}


def _unbiased(spec: LayerSpec) -> Iterator[QuantParams]:
    """Output scales at which the input's zero point is a whole number of LSBs, the finest first.

    They are coarser than the old, unless the offset is below one LSB and no more results saturate.
    """
    (scale, zero_point), (old, out_zero_point) = (
        of_channel(quant, 0) for quant in (spec.src.quant, spec.out_quant)
    )
    offset = abs(zero_point * scale)
    if not 0 < offset / old < 2**24:
        return
    most = math.floor(offset / old)
    needed = np.clip(
        real_range(spec.src.dtype, spec.src.quant), *real_range(spec.result_dtype, spec.out_quant)
    )
    for whole in range(most, 0, -1)[:_WHOLE_OFFSETS] or (1, _HARMLESS_OFFSET):
        nearest = np.float32(offset / whole)
        for each in (nearest, nearest * _JUST_BELOW):  # since a library may truncate the quotient
            quant = QuantParams(float(each), out_zero_point)
            low, high = real_range(spec.result_dtype, quant)
            if low - old / 2 <= needed[0] and needed[1] <= high + old / 2:
                yield quant
