"""Which kernel a default session of ONNX Runtime 1.32 gives a pool between QDQ operators.

Each function follows one of its graph rewrites; docs/graphs.md names their sources. Where the
outcome depends on more of the graph than `Surroundings` holds, all the possible ones are given.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from enum import Enum

import numpy as np

from qpool._core.layer import LayerSpec
from qpool._core.tensor import scales_of, zero_points_of
from qpool.models._onnx.surroundings import PROPAGATING, QuantizedEnd, Step, Surroundings

FUSED_AVERAGES = {
    "AveragePool": "QLinearAveragePool",
    "GlobalAveragePool": "QLinearGlobalAveragePool",
}
INTEGER_MAX_OPSET = 12  # the first in which MaxPool and ReduceMax take 8-bit integers
_OUTPUT_DTYPE_OPSET = 21
_EIGHT_BITS = ("uint8", "int8")
_CLIP_TOLERANCE = np.finfo(np.float32).eps


class Kernel(Enum):
    FLOAT = "the float operator"
    INTEGER = "the integer kernel"
    UNSIGNED = "the integer kernel, on int8 rewritten as uint8"


@dataclass(frozen=True)
class Outcome:
    """What may run a pool. `obstacle` says why it stays in float."""

    kernel: Kernel
    obstacle: str = ""


@dataclass(frozen=True)
class _Side:
    """One end of the pool after the rewrites: the dtype that it meets, or what keeps them apart."""

    dtype: str = ""
    obstacle: str = ""


def possible_outcomes(around: Surroundings, spec: LayerSpec, is_arm: bool) -> list[Outcome]:
    """One outcome for each kernel that may run the pool."""
    if obstacle := _own_obstacle(around, spec, is_arm):
        return [Outcome(Kernel.FLOAT, obstacle)]
    inputs = _input_sides(around, spec, keeps_int8=is_arm)
    outputs = _output_sides(around, spec, keeps_int8=is_arm)
    outcomes = (_outcome(spec, *sides) for sides in itertools.product(inputs, outputs))
    return list({outcome.kernel: outcome for outcome in outcomes}.values())


def breaks_output_dtype(around: Surroundings) -> bool | None:
    """Whether a pair is rewritten as uint8 while its QuantizeLinear goes on asking for int8.

    The file may have that `output_dtype`, and so does each copy of a DequantizeLinear's pair.
    None if it depends on other rewrites.
    """
    broken: list[bool | None] = []
    for end in (around.before, around.after):
        if end is None or end.dtype != "int8" or end.zero_point_rank is None:
            continue
        if end.has_output_dtype:
            broken.append(end.is_lone_pair)
        if around.opset >= _OUTPUT_DTYPE_OPSET and not end.is_per_axis and not end.is_contrib:
            copies = _copies_of_input_pair(around) if end is around.before else end.copies_beyond
            broken += [None if is_shared is None else not is_shared for is_shared in copies]
    if any(broken):
        return True
    return None if None in broken else False


def loses_sign(around: Surroundings) -> bool:
    """Whether an int8 input is copied into a QuantizeLinear that has no way to say int8."""
    before = around.before
    if before is None or before.zero_point_rank is not None or before.dtype != "int8":
        return False
    return around.opset < _OUTPUT_DTYPE_OPSET and bool(_copies_of_input_pair(around))


def _copies_of_input_pair(around: Surroundings) -> list[bool | None]:
    """For each copy that is made of the input's pair, whether it has a second reader.

    A copy goes after each step that only moves values, unless a QuantizeLinear is there already.
    """
    before, after = around.before, around.after
    assert before
    chain = list(before.steps)
    chain += [Step(around.operators[0], around.is_result_shared), *(after.steps if after else ())]
    quantized = len(chain)  # the first step whose result goes to a QuantizeLinear
    if after:
        quantized -= 1
        while quantized > 0 and _propagates(chain[quantized], around, after):
            if chain[quantized].is_shared or chain[quantized - 1].is_shared:
                break
            quantized -= 1
    moving = itertools.takewhile(lambda step: _propagates(step, around, before), chain[:quantized])
    return [step.is_shared for step in moving]


def _own_obstacle(around: Surroundings, spec: LayerSpec, is_arm: bool) -> str | None:
    """What keeps the pool in float, whatever its neighbours are."""
    operator = around.operators[0]
    if len(around.operators) > 1 or operator not in (*FUSED_AVERAGES, "MaxPool"):
        return f"it has no integer kernel to put in the place of {' and '.join(around.operators)}"
    for dtype in (spec.src.dtype.name, spec.result_dtype.name):
        if dtype not in _EIGHT_BITS:
            return "its integer kernels take 8 bits only"
    # Only an operator that has a kernel is fused, and only Arm's build has float16 averages.
    if around.has_half_scales and (operator == "MaxPool" or not is_arm):
        return "the scales are float16"
    if operator != "MaxPool":
        return None
    if around.opset < INTEGER_MAX_OPSET:
        return f"MaxPool takes no integers at opset {around.opset}"
    if spec.return_indices:
        return "its indices are used"
    assert around.before
    if around.before.is_per_axis or spec.out_quant not in (None, spec.src.quant):
        return "its two ends do not share one scale and zero point"
    return None


def _outcome(spec: LayerSpec, before: _Side, after: _Side) -> Outcome:
    if obstacle := before.obstacle or after.obstacle:
        return Outcome(Kernel.FLOAT, obstacle)
    if before.dtype != after.dtype:
        signed = "input" if before.dtype == "int8" else "output"
        return Outcome(
            Kernel.FLOAT,
            f"one end is uint8 or is rewritten as such, and the {signed} stays int8, as it does "
            "with a second reader, or outside a QuantizeLinear and DequantizeLinear pair",
        )
    is_rewritten = before.dtype == "uint8" and "int8" in (spec.src.dtype, spec.result_dtype)
    return Outcome(Kernel.UNSIGNED if is_rewritten else Kernel.INTEGER)


def _input_sides(around: Surroundings, spec: LayerSpec, keeps_int8: bool) -> list[_Side]:
    end, dtype = around.before, spec.src.dtype.name
    assert end
    if not end.steps:
        return _sides(dtype, end.is_lone_pair, keeps_int8)
    is_shared = end.steps[-1].is_shared
    is_lone_pair = None if is_shared is None else not is_shared
    copied = _sides(dtype, end.zero_point_rank is not None and is_lone_pair, keeps_int8)
    fixed = [step for step in end.steps if not _propagates(step, around, end)]
    apart = [_Side(obstacle=f"a {step.operator} comes before it") for step in fixed[-1:]]
    transposes = [step for step in end.steps if step.operator == "Transpose"]
    if len(transposes) > 1:  # they may cancel out
        return [*apart, *_sides(dtype, None, keeps_int8)]
    return apart or copied


def _output_sides(around: Surroundings, spec: LayerSpec, keeps_int8: bool) -> list[_Side]:
    end, dtype = around.after, spec.result_dtype.name
    if end is None:  # a max, to whose output the input's pair is copied
        return _sides(dtype, None, keeps_int8)
    sharing = [around.is_result_shared, *(step.is_shared for step in end.steps)]
    shared = _Side(obstacle="its float result has a second reader, or is an output")
    sides = _sides_after_steps(around, end, spec, keeps_int8)
    if any(sharing):
        return [shared]
    return [shared, *sides] if None in sharing else sides


def _sides_after_steps(
    around: Surroundings, end: QuantizedEnd, spec: LayerSpec, keeps_int8: bool
) -> list[_Side]:
    """The QuantizeLinear moves up past the steps that only move values. Idle clamps then go."""
    dtype, steps = spec.result_dtype.name, list(end.steps)
    is_lone_pair = end.is_lone_pair
    while steps and _propagates(steps[-1], around, end):
        steps.pop()
        is_lone_pair = end.zero_point_rank is not None
    kept = [step for step in steps if not _is_dropped(step, end, spec)]
    apart = [_Side(obstacle=f"a {step.operator} comes after it") for step in kept[:1]]
    transposes = [step for step in end.steps if step.operator == "Transpose"]
    is_only_transposed = bool(kept) and all(step.operator == "Transpose" for step in kept)
    if is_only_transposed or len(transposes) > 1:  # they may move past a clamp, or cancel out
        return [*apart, *_sides(dtype, None, keeps_int8)]
    return apart or _sides(dtype, is_lone_pair, keeps_int8)


def _sides(dtype: str, is_lone_pair: bool | None, keeps_int8: bool) -> list[_Side]:
    """On x86, a lone int8 pair becomes uint8."""
    if dtype != "int8" or keeps_int8:
        return [_Side(dtype)]
    if is_lone_pair is None:
        return [_Side("uint8"), _Side("int8")]
    return [_Side("uint8" if is_lone_pair else "int8")]


def _propagates(step: Step, around: Surroundings, end: QuantizedEnd) -> bool:
    if step.operator == "MaxPool" and around.opset < INTEGER_MAX_OPSET:
        return False
    return step.operator in PROPAGATING and not end.is_per_axis


def _is_dropped(step: Step, end: QuantizedEnd, spec: LayerSpec) -> bool:
    """Whether a step is a clamp that the QuantizeLinear's own saturation makes idle."""
    if step.bounds is None or end.is_per_axis:
        return False
    limits = np.iinfo(spec.result_dtype)
    quant = spec.out_quant or spec.src.quant
    scale, zero_point = np.float32(scales_of(quant)[0]), zero_points_of(quant)[0]
    if step.operator == "Relu":
        return zero_point == limits.min
    if end.scale_rank != 0 or end.zero_point_rank != 0:
        return False
    lowest, highest = (scale * np.float32(limit - zero_point) for limit in (limits.min, limits.max))
    low, high = np.float32(step.bounds[0]), np.float32(step.bounds[1])
    return bool(low - lowest <= _CLIP_TOLERANCE and highest - high <= _CLIP_TOLERANCE)
