"""Arm's Ethos-U55 and Ethos-U85: whether Vela 5.2 places a .tflite operator on the NPU.

Vela emits commands and cannot run them, so the NPU's bytes are not known.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from qpool.models import PoolingNode, Step
from qpool.runtimes import (
    Axis,
    KernelPath,
    Layer,
    Lowering,
    Problem,
    Problems,
    Runtime,
    checks,
    defects,
)

from .executorch.arm import on_ethos_u
from .litert import LiteRt
from .litert.graphs import ARGMAX_POOL, layer_of_step
from .litert.mean import is_reduce_max
from .litert.micro import natural_shape
from .litert.pool import activation_is_fusable

_NARROW_DTYPES = ("uint8", "int8", "int16")
_IMAGE_RANK = len("NHWC")
_MOST_CHANNELS = 2**16
_PADDED_AVERAGE_KERNEL = 8
_KERNEL_HEIGHT = 256
_KERNEL_ELEMENTS = 2**16
_READ_WIDTH = 2**16  # the most columns that one block of outputs can read
_MEAN_AXIS = 4096
_MEAN_ELEMENTS = {"int16": 2**16, "uint8": 2**23}  # int8's limit is the axes'
_UNPAD = (
    "use 'valid', with a size that the windows fit or a pad in a separate operator (with the "
    "lowest value for a max, and else with the zero point)"
)


class EthosU55(Runtime):
    name = "ethos-u55"
    version = "Vela 5.2.0"
    processor = "Arm Ethos-U55, 128 MACs"
    measured_on = "the compiler alone, with no NPU"
    device_groups = ("micro",)
    formats = (*LiteRt.formats, "pt2")
    ops = LiteRt.ops
    layouts = ("NHWC",)
    lacks = LiteRt.lacks
    converted_as = LiteRt.name
    checks_quantization = False
    verdicts_only = True
    likely_bytes = "tflite-micro"

    npu_dtypes: Collection[str] = _NARROW_DTYPES
    longest_padded_stride: int | None = 3
    block_width = 4  # the most outputs in a row that it may have to compute at once
    limits_zero_points = False
    reduce_max_converts = False
    has_div = False
    is_u55 = True

    def lower(self, node: PoolingNode) -> list[Lowering]:
        if node.graph and node.graph.format == "pt2":
            return [on_ethos_u(self, node, is_u55=self.is_u55)]
        if node.operator == ARGMAX_POOL:
            limit = f"{ARGMAX_POOL} is a custom operator"
            return [Lowering((), [_fallback(self, limit, "Use MAX_POOL_2D, without indices.")])]
        if len(node.operators) == 1 and node.operators[0].kind == "pool":
            return [Lowering(node.as_one_pool())]
        return [Lowering(node.as_one_pool(partial(_Placement, self, node)))]

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        return natural_shape(layer, axis)

    def choose_path(self, layer: Layer) -> _Operator:
        if layer.config.op == "mean":
            return _Mean(self, layer)
        return _ReduceMax(self, layer) if is_reduce_max(layer) else _Pool(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        return self.choose_path(layer).refusals()


class EthosU85(EthosU55):
    name = "ethos-u85"
    processor = "Arm Ethos-U85, 256 MACs"
    npu_dtypes = (*_NARROW_DTYPES, "int32")
    longest_padded_stride = None
    block_width = 128
    limits_zero_points = True
    reduce_max_converts = True
    has_div = True
    is_u55 = False


def _fallback(npu: Runtime, limit: str, hint: str) -> Problem:
    return Problem("cpu-fallback", f"{npu.name} leaves it on the CPU: {limit}", hint)


class _Placement(KernelPath):
    """Whether Vela keeps all the operators of a model's node on the NPU."""

    runtime: EthosU55

    def __init__(self, runtime: EthosU55, node: PoolingNode, layer: Layer) -> None:
        super().__init__(runtime, layer)
        self._operators = node.operators
        self._steps = [(step, layer_of_step(step, layer)) for step in node.steps]

    def refusals(self) -> Problems:
        """Only what is known to leave the NPU. `defects` names the rest."""
        npu = self.runtime
        for step, layer in self._steps:
            sizes = list(step.sizes(self.layer).values())
            if layer.is_float and not self.layer.is_float:  # the model is quantized already
                names = ", ".join(each.operator for each in self._operators)
                is_average = self.layer.op == "avg" and step.operator.kind != "pool"
                pool = "MEAN" if is_average else step.operator.operator
                hint = f"Replace {names} with an int8 {pool}."
                yield _fallback(npu, "it takes no float32, and the file pools floats here", hint)
                return
            if layer.is_float or _has_known_limits(step, layer):
                yield from npu.refusals(layer)
            elif step.operator.kind == "divide" and not npu.has_div:
                yield _fallback(npu, "it has no DIV", "Use MEAN.")
            elif step.operator.operator == "MEAN" and len(sizes) >= _IMAGE_RANK:
                batch, *image = sizes[-_IMAGE_RANK:]
                if batch > 1:
                    limit = (
                        f"MEAN takes a size of 1 on the fourth axis from the end, and it is {batch}"
                    )
                    yield _fallback(npu, limit, "Reshape to one image first.")
                elif (
                    step.layout[-1] in step.reduced and 1 not in image and len(sizes) == _IMAGE_RANK
                ):
                    limit = (
                        "MEAN reduces the last axis only if one of the last three has a size of 1"
                    )
                    yield _fallback(npu, limit, "Convert the model with the channels last.")

    def defects(self) -> Problems:
        for _, layer in self._steps:
            yield from self.runtime.defects(layer)
        known = [step.operator for step, layer in self._steps if _has_known_limits(step, layer)]
        # The limits of these were not worked out, though small ones stayed on the NPU.
        if others := dict.fromkeys(each.operator for each in self._operators if each not in known):
            yield defects.not_modelled(self.runtime, ", ".join(others))


def _has_known_limits(step: Step, layer: Layer) -> bool:
    if step.operator.kind == "pool" or layer.op == "max":
        return True
    if step.operator.operator != "MEAN" or not step.layout.endswith("C"):
        return False
    is_one_row = len(step.layout) < _IMAGE_RANK and layer.batch == 1
    return is_one_row or len(step.layout) == _IMAGE_RANK


class _Operator(KernelPath):
    """Vela checks the model, leaves on the CPU what breaks a limit, and compiles the rest."""

    runtime: EthosU55

    def refusals(self) -> Problems:
        return (
            list(self.invalid_model())
            or [*self.tensor_limits(), *self.operator_limits()]
            or list(self.compile_failures())
        )

    def invalid_model(self) -> Problems:
        return checks.feature_unused(self.runtime, self.layer, "activation", "a reduction")

    def operator_limits(self) -> Problems:
        return ()

    def compile_failures(self) -> Problems:
        channels = self.layer.channels
        if channels > _MOST_CHANNELS:
            hint = f"Split them into groups of at most {_MOST_CHANNELS}."
            yield self.no_model(f"{channels} channels", hint)

    def defects(self) -> Problems:
        layer = self.layer
        if not layer.has_outputs:
            hint = "Make every size, kernel and stride 1 or more, and let the kernel fit the input."
            what = f"a layer whose output has shape {layer.output_shape()}"
            yield defects.crash(self.runtime, what, hint)
        yield from defects.empty_windows(layer, "Vela crashes, or compiles it regardless")

    def tensor_limits(self) -> Problems:
        layer = self.layer
        for dtype in (layer.dtype, layer.dst.dtype):
            if dtype.name not in self.runtime.npu_dtypes:
                limit = f"it takes {', '.join(self.runtime.npu_dtypes)}, and a tensor is {dtype}"
                yield _fallback(self.runtime, limit, "Quantize the model to int8 or int16.")
        if layer.dtype.name in _NARROW_DTYPES and not layer.src.quant:
            limit = f"it needs quantized tensors, and this {layer.dtype} input has no scale"
            yield _fallback(self.runtime, limit, "Give quantization, such as QuantParams(1, 0).")
        if self.runtime.limits_zero_points and layer.config.op != "avg":
            yield from self._zero_point_limits()

    def no_model(self, what: str, hint: str) -> Problem:
        message = f"Vela writes no model for {what} on {self.runtime.name}, and does not fall back"
        return Problem("compile-fails", message, hint)

    def _zero_point_limits(self) -> Problems:
        layer, hint = self.layer, "Calibrate with symmetric=True."
        if layer.dtype.name in ("int16", "int32") and layer.zero_point:
            limit = f"an {layer.dtype} input needs a zero point of 0, and has {layer.zero_point}"
            yield _fallback(self.runtime, limit, hint)
        if layer.dst.dtype.kind == "i" and not -128 <= layer.out_zero_point <= 127:
            limit = f"the output needs a zero point in -128..127, and has {layer.out_zero_point}"
            yield _fallback(self.runtime, limit, hint)


class _Pool(_Operator):
    """AVERAGE_POOL_2D, MAX_POOL_2D and L2_POOL_2D. A 'same' that adds nothing counts as 'valid'."""

    def refusals(self) -> Problems:
        has_zero_stride = any(axis.stride == 0 for axis in self.layer.axes)
        if has_zero_stride and self.layer.config.padding == "same":
            return ()  # it crashes before it looks at any limit
        return super().refusals()

    def invalid_model(self) -> Problems:
        yield from activation_is_fusable(self.runtime, self.layer)
        if self.layer.op != "rms":
            yield from checks.feature_unused(self.runtime, self.layer, "dtype conversion")

    def operator_limits(self) -> Problems:
        layer = self.layer
        if layer.op == "rms":
            yield _fallback(self.runtime, "it has no L2_POOL_2D", "Use 'avg' or 'max'.")
        elif len(layer.axes) == 2:  # any other layout is refused already
            yield from self._kernel_limits()
            yield from self._stride_limits()
            if layer.plane_cells and all(a.is_well_formed and not a.count for a in layer.axes):
                limit = f"the kernel {layer.kernel} fits neither axis, and Vela drops the operator"
                yield _fallback(self.runtime, limit, "Use a smaller kernel, or 'same'.")

    def compile_failures(self) -> Problems:
        layer, width = self.layer, self.layer.axes[-1]
        yield from super().compile_failures()
        if layer.dtype == "int32":
            yield self.no_model("an int32 pool", "Quantize the model to int8 or int16.")
        block_span = (self.runtime.block_width - 1) * width.stride + width.kernel
        is_near_limit = width.kernel > _READ_WIDTH // 2  # the only case that was measured
        if is_near_limit and min(width.size, block_span) > _READ_WIDTH:
            what = f"a kernel {width.kernel} wide on a width of {width.size}"
            yield self.no_model(what, "Pool in two steps.")

    def _kernel_limits(self) -> Problems:
        layer = self.layer
        height, width = layer.kernel
        actual = f"this one is {height}x{width}"
        if layer.op == "avg" and layer.is_padded:
            most = _PADDED_AVERAGE_KERNEL
            if max(height, width) > most:
                limit = f"a padded average takes a kernel of at most {most}x{most}, and {actual}"
                yield _fallback(self.runtime, limit, f"Use a smaller kernel, or {_UNPAD}.")
        hint = "Pool in two steps."
        if layer.is_global:
            other = "MEAN" if layer.op == "avg" else "REDUCE_MAX (keep_dims=False)"
            hint = f"Use {other}, or pool in two steps."
        if height < 1:
            yield _fallback(
                self.runtime, f"a kernel needs a row, and {actual}", "Use a kernel of 1 or more."
            )
        elif height > _KERNEL_HEIGHT:
            yield _fallback(
                self.runtime, f"a kernel has at most {_KERNEL_HEIGHT} rows, and {actual}", hint
            )
        elif height * width > _KERNEL_ELEMENTS:
            yield _fallback(
                self.runtime,
                f"a kernel has at most {_KERNEL_ELEMENTS} elements, and {actual}",
                hint,
            )

    def _stride_limits(self) -> Problems:
        most = self.runtime.longest_padded_stride
        if most is None or not self.layer.is_padded:
            return
        for axis in self.layer.axes:
            if axis.stride > most and axis.count > 1:
                yield _fallback(
                    self.runtime,
                    f"a padded pool takes a stride of at most {most}, and along the {axis.name} it "
                    f"is {axis.stride}",
                    f"Use a shorter stride, or {_UNPAD}.",
                )


class _Mean(_Operator):
    def operator_limits(self) -> Problems:
        layer, in_two_steps = self.layer, "Average in two steps."
        if layer.dtype == "int32":
            limit = "MEAN takes uint8, int8 and int16, and the input is int32"
            yield _fallback(self.runtime, limit, "Quantize the model to int8 or int16.")
        if layer.batch > 1:
            limit = f"MEAN takes a batch of 1, and it is {layer.batch}"
            yield _fallback(self.runtime, limit, "Convert the model with a batch of 1.")
        for axis in layer.axes:
            if axis.size > _MEAN_AXIS:
                limit = f"MEAN takes a {axis.name} of at most {_MEAN_AXIS}, and it is {axis.size}"
                yield _fallback(self.runtime, limit, in_two_steps)
        most = _MEAN_ELEMENTS.get(layer.dtype.name)
        if most is not None and layer.plane_cells > most:
            limit = f"MEAN takes {most} {layer.dtype} elements at most, and has {layer.plane_cells}"
            yield _fallback(self.runtime, limit, in_two_steps)

    def compile_failures(self) -> Problems:
        yield from super().compile_failures()
        if self.layer.batch == 0:
            yield self.no_model("a MEAN with a batch of 0", "Convert the model with a batch of 1.")


class _ReduceMax(_Operator):
    """It has no limit on its plane or its channels."""

    def compile_failures(self) -> Problems:
        layer = self.layer
        if layer.dst.dtype != layer.dtype and not self.runtime.reduce_max_converts:
            what = f"a REDUCE_MAX from {layer.dtype} to {layer.dst.dtype}"
            yield self.no_model(what, "Give the output the input's dtype.")
