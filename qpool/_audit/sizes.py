"""Grades a layer whose sizes are open, or too large to make inputs for, at other sizes.

Away from the borders a windowed pool repeats itself with its stride. So a plane with the same
remainder has the same kinds of window, however large it is.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from qpool._analysis.deployment import Deployment
from qpool._audit.grading import Grader
from qpool._audit.results import GRADES, Finding, is_worse
from qpool._core.geometry import Axis, requested_axes
from qpool._core.layer import LayerSpec
from qpool._core.tensor import scales_of, spatial_axes
from qpool._core.text import shape_text
from qpool._execution.reviewing import roomy_size

_LARGE_IMAGE = 2**22  # elements
_SMALLER_SIDE = 32  # windows
_MOST_REMAINDERS = 16
_GLOBAL_SIDES = (7, 8, 14, 56)
_OPEN_CHANNELS = 19  # a vector and a tail
_NAME_THE_SIZES = "give the input's shape with --input-shape"


class AnySizeGrader:
    """Makes the findings of one layer, as `Grader` does, whatever its sizes."""

    def __init__(self, reference: Deployment, *, grades_only: bool = False) -> None:
        spec, self._grader = reference.spec, Grader(reference, grades_only=grades_only)
        self._is_open = None in spec.src.shape[1:]
        others = _with_sizes_filled(spec) if self._is_open else _smaller(spec)
        self._others = {
            each: Grader(reference.with_spec(each), grades_only=grades_only)
            for each in others
            if reference.status
        }

    def finding_for(self, target: Deployment) -> Finding:
        found = {
            spec: each.finding_for(target.with_spec(spec)) for spec, each in self._others.items()
        }
        if self._is_open and found:
            return self._for_all_sizes(target, found)
        for finding in found.values():
            if finding.verdict == "different" and target.status:
                return replace(finding, problems=target.status.problems)
        return self._grader.finding_for(target)

    def _for_all_sizes(self, target: Deployment, found: dict[LayerSpec, Finding]) -> Finding:
        spec, worst = max(found.items(), key=lambda each: GRADES.index(each[1].grade))
        as_open = self._grader.finding_for(target)
        if as_open.verdict == "equal" or (as_open.grade == worst.grade == "refused"):
            return as_open
        if is_worse(worst.grade, than="unknown"):
            is_everywhere = all(each.grade == worst.grade for each in found.values())
            return _under(
                worst, None if is_everywhere else f"for some sizes, such as {_plane(spec)}"
            )
        if _is_covered(target.spec):
            return _under(worst, f"for a plane of {_plane(next(iter(found)))} or more")
        if worst.grade == "runs":
            return replace(as_open, grade="unknown") if as_open.problems else as_open
        reason = f"it depends on the open sizes in {shape_text(target.spec.src.shape)}"
        return replace(
            as_open, verdict="unknown", grade="unknown", reason=f"{reason}: {_NAME_THE_SIZES}"
        )


def _under(finding: Finding, condition: str | None) -> Finding:
    conditions = filter(None, [finding.condition, condition])
    return replace(finding, condition=", and ".join(conditions) or None)


def _plane(spec: LayerSpec) -> str:
    return shape_text([spec.src.shape[axis] for axis in spatial_axes(spec.src.layout)])


def _axes(spec: LayerSpec) -> tuple[Axis, ...]:
    """The spatial axes, with 0 for an open size."""
    sizes = (spec.src.shape[axis] or 0 for axis in spatial_axes(spec.src.layout))
    return requested_axes(spec.config, tuple(sizes))


def _has_windows(spec: LayerSpec) -> bool:
    is_regular = spec.config.kernel not in ("global", "adaptive")
    return is_regular and all(min(a.kernel, a.stride, a.dilation) >= 1 for a in _axes(spec))


def _is_covered(spec: LayerSpec) -> bool:
    """Whether the sizes that are tried have every kind of window that a larger one has."""
    if spec.src.shape[spec.src.layout.index("C")] is None and spec.is_integer:
        return spec.config.op == "max" and spec.out_quant in (None, spec.src.quant)
    if _has_windows(spec):
        return all(axis.size or axis.stride <= _MOST_REMAINDERS for axis in _axes(spec))
    return spec.config.kernel == "global" and (spec.config.op == "max" or not spec.is_integer)


def _with_sizes_filled(spec: LayerSpec) -> list[LayerSpec]:
    """The layer at each remainder of its strides, the smallest first, and at one larger size."""
    sizes = [spec.src.shape[axis] for axis in spatial_axes(spec.src.layout)]
    planes = [[size or side for size in sizes] for side in _GLOBAL_SIDES]
    if _has_windows(spec):
        choices = [
            [a.size]
            if a.size
            else range(roomy_size(a), roomy_size(a) + a.stride)[:_MOST_REMAINDERS]
            for a in _axes(spec)
        ]
        planes = list(map(list, itertools.product(*choices)))
        if len(planes) > _MOST_REMAINDERS:  # then each remainder of each axis, but not each pair
            turns = range(max(map(len, choices)))
            planes = [[each[turn % len(each)] for each in choices] for turn in turns]
        planes.append([a.size or roomy_size(a) + _SMALLER_SIDE * a.stride for a in _axes(spec)])
    return list(dict.fromkeys(_with_plane(spec, plane) for plane in planes))


def _smaller(spec: LayerSpec) -> list[LayerSpec]:
    if math.prod(size or 1 for size in spec.src.shape[1:]) <= _LARGE_IMAGE or not _has_windows(
        spec
    ):
        return []
    plane = []
    for axis in _axes(spec):
        spare_windows = max((axis.size - roomy_size(axis)) // axis.stride - _SMALLER_SIDE, 0)
        plane.append(axis.size - spare_windows * axis.stride)
    smaller = _with_plane(spec, plane)
    return [smaller] if smaller != spec else []


def _with_plane(spec: LayerSpec, plane: list[int]) -> LayerSpec:
    shape, channel_axis = list(spec.src.shape), spec.src.layout.index("C")
    for axis, size in zip(spatial_axes(spec.src.layout), plane, strict=True):
        shape[axis] = size
    scales = max(len(scales_of(quant)) for quant in (spec.src.quant, spec.out_quant))
    if shape[channel_axis] is None:
        shape[channel_axis] = scales if scales > 1 else _OPEN_CHANNELS
    return replace(spec, src=replace(spec.src, shape=shape))  # type: ignore[arg-type]
