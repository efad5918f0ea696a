"""Why a session of ONNX Runtime does not load a pool, or does not run it."""

from __future__ import annotations

from qpool._core.layer import LayerSpec
from qpool._core.tensor import scales_of
from qpool._homes.onnx.optimizer import FUSED_AVERAGES, INTEGER_MAX_OPSET
from qpool.models._onnx.surroundings import Surroundings
from qpool.runtimes import Problem, Problems

_NO_GLOBAL_LP_OPSET = 22


def does_not_load(name: str, why: str, hint: str) -> Problem:
    return Problem("does-not-load", f"{name} does not load the file: {why}", hint)


def operator_failures(name: str, around: Surroundings, spec: LayerSpec) -> Problems:
    """The failures of the operator as it is written."""
    operator, opset = around.operators[0], around.opset
    if operator == "QLinearReduceMean":
        hint = "Use QLinearGlobalAveragePool, or ReduceMean between QDQ operators."
        yield does_not_load(name, "it has no kernel for QLinearReduceMean", hint)
    if operator == "GlobalLpPool" and opset >= _NO_GLOBAL_LP_OPSET:
        hint = "Use an LpPool of the input's size, or an opset below 22."
        yield does_not_load(name, f"it has no kernel for GlobalLpPool at opset {opset}", hint)
    is_on_bytes = around.before is None and spec.src.dtype.name in ("uint8", "int8")
    if operator in ("MaxPool", "ReduceMax") and is_on_bytes and opset < INTEGER_MAX_OPSET:
        why = f"{operator} takes no {spec.src.dtype} at opset {opset}"
        yield does_not_load(name, why, f"Use opset {INTEGER_MAX_OPSET} or later.")
    if operator in FUSED_AVERAGES.values():
        yield from _scale_failures(name, operator, around, spec)


def fusion_failures(name: str, around: Surroundings, spec: LayerSpec) -> Problems:
    """The failures of an average that is fused, with no look at whether the kernel can take it."""
    kernel = FUSED_AVERAGES.get(around.operators[0])
    if kernel is None:
        return
    if around.has_half_scales:
        why = f"it fuses the pool into {kernel}, which takes no float16 scales"
        yield does_not_load(name, why, "Use float32 scales.")
    if around.has_dilations:
        why = f"it fuses the pool into {kernel}, which has no attribute `dilations`"
        yield does_not_load(name, why, "Remove the attribute, if it is all ones.")
    if around.after and around.after.zero_point_rank is None and spec.result_dtype == "int8":
        why = f"it fuses the pool into {kernel}, and takes the missing zero point for uint8"
        yield does_not_load(name, why, "Give the QuantizeLinear an int8 zero point.")
    yield from _scale_failures(name, kernel, around, spec)


def _scale_failures(name: str, kernel: str, around: Surroundings, spec: LayerSpec) -> Problems:
    hint = "Give each end one scale and one zero point, of shape []."
    if kernel == "QLinearAveragePool":
        ends = [end for end in (around.before, around.after) if end]
        if any(end.scale_rank or end.zero_point_rank for end in ends):
            yield does_not_load(name, f"{kernel} needs scalar scales and zero points", hint)
    elif any(len(scales_of(quant)) > 1 for quant in (spec.src.quant, spec.out_quant)):
        message = f"{name} fails when it runs {kernel}, which takes no per-axis scales"
        yield Problem("does-not-run", message, hint)
