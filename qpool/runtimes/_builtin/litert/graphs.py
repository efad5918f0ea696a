"""The ops that LiteRT runs for a node of a .tflite file: its operators, each by its own rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qpool.models import PoolingNode, Step
from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    FloatPool,
    FloatStep,
    Formula,
    KernelPath,
    Layer,
    Lowering,
    Problem,
    Problems,
    Runtime,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, reciprocal

from . import sum_and_factor
from .pool import swapped_rows

ARGMAX_POOL = "MaxPoolingWithArgmax2D"  # MediaPipe's, a custom operator
_REGISTER = "Register MediaPipe's kernel with the interpreter, or use MAX_POOL_2D."
_NEWEST_VERSIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "REDUCE_MAX", "RELU", "RELU6"), 3),
    **{"L2_POOL_2D": 1, "RESHAPE": 1, "SUM": 2, "DIV": 2, "MUL": 8, "TRANSPOSE": 9},
    **{"PAD": 6, "PADV2": 6, "QUANTIZE": 6, "DEQUANTIZE": 10},
}
_LANES = 8  # the builtin conversions take a flat tensor in vectors of this many, and then the rest


def lower_node(runtime: Runtime, kernels: str, node: PoolingNode) -> Lowering:
    """`kernels` is "builtin", "xnnpack" or "micro"."""
    operators = [each.operator for each in node.operators]
    notes = [f"{runtime.name} gets the file's operators as they are: {', '.join(operators)}."]
    notes = notes if len(operators) > 1 else []
    if faults := list(_file_faults(runtime, kernels, node)):
        return Lowering((), faults)
    if node.operator == ARGMAX_POOL:
        return Lowering(node.as_one_pool(partial(_ArgmaxPool, runtime, kernels)))
    if node.is_qdq and node.spec.is_integer:
        return Lowering(node.as_one_pool(partial(_FloatIsland, runtime, kernels, node)), (), notes)
    if node.steps[0].operator.kind == "pool" and not node.is_qdq:
        return Lowering(node.as_one_pool(), (), notes)
    ops = node.as_steps(
        lambda step, layer: Operators(runtime, kernels, [step], layer),
        partial(sum_and_factor.scaled, kernels),
    )
    whole = partial(Operators, runtime, kernels, node.steps)
    if ops is None or len(node.steps) == 1:
        is_open = len(node.steps) > 1 and node.spec.is_integer and node.spec.config.op != "max"
        problems = [
            defects.not_modelled(runtime, "a mean in several steps of int32 or of dynamic sizes")
        ]
        return Lowering(node.as_one_pool(whole), problems if is_open else (), notes)
    factors = [step for step in node.steps if not step.reduced]
    problems = [each for step in factors for each in _factor_faults(runtime, kernels, step)]
    return Lowering(node.as_one_pool(whole) if problems else ops, problems, notes)


def _file_faults(runtime: Runtime, kernels: str, node: PoolingNode) -> Problems:
    """What the file says of the node's operators, beyond the layer that they stand for."""

    def does_not_load(what: str, hint: str) -> Problem:
        return Problem("does-not-load", f"{runtime.name} does not take {what}", hint)

    for each in node.operators:
        name, version = each.operator, each.attributes["version"]
        if kernels != "micro" and not 1 <= version <= _NEWEST_VERSIONS.get(name, version):
            yield does_not_load(f"version {version} of {name}", "Convert the model again.")
        if each.kind == "reduce" and each.inputs[1].dtype != "int32":
            yield does_not_load(f"{name} with {each.inputs[1].dtype} axes", "Store them as int32.")
        is_offset = each.x.dtype == "int16" and each.x.quant and np.any(each.x.quant.zero_point)
        if each.kind == "dequantize" and is_offset and kernels != "micro":
            yield does_not_load("DEQUANTIZE of int16 with a zero point", "Make the zero point 0.")
    stored, wanted = node.operators[-1].y.shape, node.dst.shape if node.dst else ()
    sizes = [[size for size in shape or () if size != 1] for shape in (stored, wanted)]
    is_known = stored and None not in (*stored[1:], *wanted[1:])
    if (
        kernels == "micro"
        and is_known
        and sorted(filter(None, sizes[0])) != sorted(filter(None, sizes[1]))
    ):
        yield defects.warning(
            "shape-trusted",
            f"{runtime.name} trusts the file's output shape {stored}, and the layer gives {wanted}",
            "Convert the model again, so that its shapes are right.",
            imitated=False,
        )


def _factor_faults(runtime: Runtime, kernels: str, step: Step) -> Problems:
    if (
        step.operator.kind == "divide"
        and kernels == "micro"
        and step.dtype.name not in ("int8", "float32")
    ):
        yield checks.cannot_express(runtime, f"a DIV of {step.dtype}", "Use MEAN.")
    if not sum_and_factor.is_modelled(runtime, kernels, step, cells=1):
        yield defects.not_modelled(runtime, f"this {step.operator.operator}")


def layer_of_step(step: Step, layer: Layer) -> Layer:
    """An NHWC layer for which a runtime picks the kernel that it does for the step's operator.

    Only a MEAN that keeps the two middle axes of four has a kernel to itself, and a global max
    without its axes is REDUCE_MAX. A sum shares a mean's checks, and a factor is a mean of one.
    """
    sizes, config = step.sizes(layer), step.operator.config or layer.config
    if step.operator.kind == "pool":
        plane = [sizes[letter] for letter in step.layout[1:-1]]
    else:
        *outer, inner = [1, *(sizes[letter] for letter in step.reduced)]
        plane = [math.prod(outer), inner]
        is_image = len(step.layout) == len("NHWC") and step.reduced == step.layout[1:3]
        op = "max" if config.op == "max" else "mean"
        config = type(config)(op, "global", keep_dims=config.keep_dims and is_image and op != "max")
    shape = (layer.batch, *plane, layer.channels)
    layout = "NHWC" if len(plane) == 2 else step.layout
    src = replace(layer.src, shape=shape, dtype=step.dtype, layout=layout, quant=step.quant)
    alone = Layer.of(src, config)
    return replace(alone, dst=replace(alone.dst, dtype=step.out_dtype, quant=step.out_quant))


class Operators(KernelPath):
    """Some of a node's operators. They fail if one does, and have the defects of them all."""

    def __init__(self, runtime: Runtime, kernels: str, steps: Sequence[Step], layer: Layer) -> None:
        super().__init__(runtime, layer)
        self.kernels = kernels
        self.steps = [(step, layer_of_step(step, layer)) for step in steps]

    def refusals(self) -> Problems:
        for _, layer in self.steps:
            yield from checks.dtype_among(layer, self.runtime.dtypes, self.runtime.name)
            yield from checks.feature_unused(self.runtime, layer, "per-channel quantization")
            yield from self.runtime.refusals(layer)

    def defects(self) -> Problems:
        for step, layer in self.steps:
            if not _is_sum_or_factor(step):
                yield from self.runtime.defects(layer)
            elif not (layer.is_float or self._is_known_sum(step, layer) or not step.reduced):
                yield defects.not_modelled(self.runtime, "this SUM")

    def divisors(self, axis: Axis) -> Any:
        return axis.cells

    def arithmetic(self) -> Arithmetic:
        step, layer = self.steps[-1]
        if len(self.steps) > 1 and self.layer.op != "max":
            return super().arithmetic()
        if not _is_sum_or_factor(step):
            return self.runtime.arithmetic(layer)
        if self._is_known_sum(step, layer):
            return Formula(partial(sum_and_factor.summed, self.kernels, layer))
        return super().arithmetic()

    def _is_known_sum(self, step: Step, layer: Layer) -> bool:
        return sum_and_factor.is_modelled(self.runtime, self.kernels, step, layer.kernel_cells)


def _is_sum_or_factor(step: Step) -> bool:
    return step.operator.config is None or step.operator.config.op == "sum"


class _FloatIsland(Operators):
    """Float32 operators between DEQUANTIZE and QUANTIZE, as measured on x86-64."""

    depends_on_batch = True

    def __init__(self, runtime: Runtime, kernels: str, node: PoolingNode, layer: Layer) -> None:
        super().__init__(runtime, kernels, node.steps, layer)
        self._node = node
        self._is_quantized_again = node.spec.out_quant is not None

    def refusals(self) -> Problems:
        yield from super().refusals()
        if self.kernels == "micro" and self._is_quantized_again and self.layer.dst.dtype == "uint8":
            hint = "Quantize the model to int8."
            yield checks.cannot_express(self.runtime, "a QUANTIZE from float32 to uint8", hint)

    def defects(self) -> Problems:
        yield from super().defects()
        layer = self.layer
        if not self._is_quantized_again:
            return
        is_float32 = all(step.dtype == "float32" for step, _ in self.steps)
        is_per_tensor = all(end.quant and end.quant.axis is None for end in (layer.src, layer.dst))
        if (
            self.runtime.processor != "x86-64"
            or self._node.gain
            or layer.op == "rms"
            or not (is_float32 and is_per_tensor)
        ):
            yield defects.not_modelled(self.runtime, "this pool between DEQUANTIZE and QUANTIZE")
        elif self._float_pool().is_maximum_open(layer):
            yield defects.not_modelled(self.runtime, "a max whose rounding depends on its place")

    def arithmetic(self) -> Arithmetic:
        if not self._is_quantized_again or self.layer.op == "rms":
            return Exact(self.layer.src.quant, self.layer.dst.quant)
        return self._float_pool()

    def _float_pool(self) -> FloatPool:
        tail_start = self.layer.channels - self.layer.channels % _LANES
        body, tail = self._pool_at(0), self._pool_at(self.layer.channels - 1)
        return body if body == tail else replace(body, tail=(tail_start, tail))

    def _pool_at(self, channel: int) -> FloatPool:
        conversions = FloatPool(
            quantize=self._quantizers(channel), dequantize=self._dequantizers(channel)
        )
        (first, layer), *_ = self.steps
        if first.operator.kind != "pool":
            return replace(conversions, steps=tuple(self._float_step(*each) for each in self.steps))
        if self.kernels != "xnnpack" or any(axis.stride > axis.kernel for axis in layer.axes):
            return conversions
        is_open = layer.op == "avg" and swapped_rows(layer.axes[0])
        return replace(conversions, add=None if is_open else "trees-of-nine", divide="reciprocal")

    def _float_step(self, step: Step, layer: Layer) -> FloatStep:
        operator, is_delegated = step.operator, self.kernels == "xnnpack"
        if operator.constant is not None and operator.kind == "multiply":
            return FloatStep((), multiply_by=operator.constant)
        if operator.constant is not None:
            return FloatStep((), divide_by=operator.constant)
        longer_than_one = [letter for letter, size in step.sizes(self.layer).items() if size > 1]
        reduces_rows = bool(longer_than_one) and longer_than_one[-1] in step.reduced
        is_sum = _is_sum_or_factor(step)
        is_in_order = self.kernels == "micro" or (is_sum and not is_delegated)
        is_in_order = is_in_order or (step.reduced in step.layout and not reduces_rows)
        added = FloatStep(step.axes(self.layer), "row-major" if is_in_order else None)
        if is_sum:
            return added
        if is_delegated:
            return replace(added, multiply_by=float(reciprocal(layer.kernel_cells)))
        return replace(added, divide_by=layer.kernel_cells)

    def _dequantizers(self, channel: int) -> tuple[str, ...]:
        layer, limits = self.layer, np.iinfo(self.layer.dtype)
        values, scale = np.arange(limits.min, limits.max + 1), f32(layer.scale)
        with np.errstate(all="ignore"):
            scaled_first = f32(values) * scale + f32(-layer.zero_point) * scale
            are_alike = np.array_equal(f32(values - layer.zero_point) * scale, scaled_first)
        if self.kernels != "builtin" or are_alike:
            return ("subtract-first",)
        src = self._node.spec.src
        plane = [size for size, at in zip(src.shape, src.layout, strict=True) if at not in "NC"]
        is_known = self._node.operators[0].kind == "dequantize"
        pixels = math.prod(size or 0 for size in plane) if is_known else 0
        return self._by_place(pixels, channel, "scale-first", "subtract-first")

    def _quantizers(self, channel: int) -> tuple[str, ...]:
        if self.kernels == "micro":
            return ("ties-away",)
        if self.kernels == "xnnpack" and self.layer.dst.dtype.itemsize == 1:
            return ("reciprocal",)
        is_known = self._node.operators[-1].kind == "quantize"
        pixels = math.prod(axis.count for axis in self.layer.axes) if is_known else 0
        return self._by_place(pixels, channel, "reciprocal", "ties-away-float64")

    def _by_place(
        self, pixels: int, channel: int, in_vectors: str, in_tail: str
    ) -> tuple[str, ...]:
        """The conversions that a channel may get in images of so many pixels, or 0 if not known."""
        channels, is_batch_fixed = self.layer.channels, self._node.spec.src.shape[0] is not None
        rows = pixels * (self.layer.batch if is_batch_fixed else 1)
        if pixels and rows * channels % _LANES == 0:
            return (in_vectors,)
        if pixels and is_batch_fixed and (rows == 1 or rows * channels < _LANES):
            return (
                (in_tail,) if rows > 1 or channel >= channels - channels % _LANES else (in_vectors,)
            )
        return (in_vectors, in_tail)


class _ArgmaxPool(KernelPath):
    """No stock interpreter has its kernel, but the XNNPACK delegate takes the usual case."""

    def __init__(self, runtime: Runtime, kernels: str, layer: Layer) -> None:
        super().__init__(runtime, layer)
        self._is_delegated = kernels == "xnnpack"

    def refusals(self) -> Problems:
        layer = self.layer
        tiles = all(axis.kernel == axis.stride for axis in layer.axes)
        if not self._is_delegated:
            yield checks.cannot_express(
                self.runtime, f"the custom operator {ARGMAX_POOL}", _REGISTER
            )
        elif not (tiles and layer.dtype == "float32" and layer.config.activation is None):
            what = f"{ARGMAX_POOL}, but in float32 with its kernel as its stride and no activation"
            yield checks.cannot_express(self.runtime, what, _REGISTER)
        else:
            yield from checks.standard_refusals(layer)

    def defects(self) -> Problems:
        if self.layer.indices:
            yield defects.not_modelled(self.runtime, f"the indices of {ARGMAX_POOL}")
