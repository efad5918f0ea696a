"""MNN 3.6: the Pooling operator on the CPU backend.

It has an 8-bit kernel for equal quantization on both sides, and a float32 one for all else.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool._descriptions.geometry import Axis, Ints, pad_as_named, requested_axes
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Exact, Formula, OrderedSum, Outside, Windows
from qpool._descriptions.status import warning
from qpool.runtimes import _defects, _rules
from qpool.runtimes._features import cannot_express
from qpool.runtimes._mnn_operator import Pair, PoolFields, accepts, flops, output_sizes
from qpool.runtimes._numbers import f32, inverse
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime

_MAX_FLOOR = -(2**24)  # where the float max starts


class Mnn(Runtime):
    name = "mnn"
    version = "MNN 3.6.1"
    processor = "x86-64"
    ops = ("max", "avg")
    dtypes = ("uint8", "int8", "int32", "float32")
    layouts = ("NHWC", "NCHW", "NWC", "NCW")
    lacks = (
        *("same_lower padding", "dilation", "activation"),
        *("per-channel quantization", "dtype conversion"),
    )
    index_dtype = "int32"
    checks_quantization = False
    mean_kernel = "average"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        count = output_sizes(*_operator(layer))[axis is not layer.axes[0]]
        kernel = min(axis.kernel, axis.size) if _runs_8_bits(layer) else axis.kernel
        return pad_as_named(replace(axis, kernel=kernel, count=count), layer.config.padding)

    def refusals(self, layer: Layer) -> Problems:
        yield from _rules.at_least_one(layer, "kernel")
        yield from _rules.padding_not_negative(layer)
        yield from _rules.input_not_empty(layer)
        yield from _rules.indices_need_max(layer)
        if layer.indices:
            yield from _rules.dtype_among(layer, ["float32"], "mnn's max with indices")
        if layer.requantizes and layer.dtype != "int8":
            yield cannot_express(self, f"requantization of {layer.dtype}", "Use int8.")
        if not _divides_by_zero(layer) and not accepts(*_operator(layer)):
            yield from _rules.at_least_one(layer, "stride")

    def defects(self, layer: Layer) -> Problems:
        if _divides_by_zero(layer):
            yield _defects.crash(self, "a stride of 0", "Use a stride of 1 or more.")
            return
        yield from _defects.as_warnings(_rules.at_least_one(layer, "stride"))
        if layer.dtype == "int32":
            yield _defects.garbage(self, "int32, whose bits it pools as floats", "Use float32.")
        if _defects.divides_otherwise(self, layer):
            how = "never counts padding in 8 bits"
            if not _runs_8_bits(layer):
                how = "counts as much trailing padding as there is leading padding"
            hint = "Pad with the zero point in a step of its own."
            yield warning("padding-miscounted", f"mnn {how}", hint)
        yield from self._8_bit_defects(layer) if _runs_8_bits(layer) else _float_defects(layer)

    def _8_bit_defects(self, layer: Layer) -> Problems:
        for axis, asked in zip(layer.axes, _requested(layer), strict=True):
            overlap = np.minimum(axis.starts + axis.kernel, axis.size) - np.maximum(axis.starts, 0)
            if overlap.min() < (layer.op == "avg"):
                what = f"an 8-bit window that misses the input along the {axis.name}"
                yield _defects.crash(self, what, "Use less padding, or turn ceil_mode off.")
            elif not overlap.all():
                yield replace(_rules.empty_window(axis, "it has no maximum"), severity="warning")
            if axis.kernel < asked.kernel and (axis.before or axis.count > 1):
                yield warning(
                    "kernel-shrunk",
                    f"mnn cuts the 8-bit kernel of {asked.kernel} to the {axis.name} of "
                    f"{axis.size}, so that windows lose cells",
                    "Pad the input in a step of its own.",
                )
        if layer.op == "max" and _defects.largest_window(layer) > 1:
            winners = "negative values" if layer.dtype == "int8" else "values under 128"
            yield warning(
                "max-wrong-sign",
                f"on x86, mnn compares {layer.dtype} with the wrong sign, so that stored "
                f"{winners} beat the others",
                "Run the layer in float32, or keep all stored values on one side.",
            )
        if layer.op == "avg" and _defects.largest_window(layer) > 1:
            how = "rounds 8-bit averages down, by half a step on average"
            yield _defects.truncated_mean(self, how, "Run the layer in float32.")

    def divisors(self, layer: Layer, axis: Axis) -> Ints:
        if layer.config.count_include_pad and not _runs_8_bits(layer):
            return axis.taps_within(-(2**62), axis.size + axis.before)
        return axis.cells

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if _runs_8_bits(layer):
            offset = 128 * (layer.dtype == "int8")

            def average(w: Windows) -> Any:
                return ((w.total + offset * w.cells) * (2**24 // w.divisor) >> 24) - offset

            return Exact() if layer.op == "max" else Formula(average)
        quants = (layer.scale, layer.zero_point, layer.out_scale, layer.out_zero_point)
        if layer.op == "avg":
            return OrderedSum(*quants, reciprocals=True, weigh_cells=True, ties_away=True)

        def maximum(w: Windows) -> Any:
            real = np.maximum(f32(w.total - layer.zero_point) * f32(layer.scale), f32(_MAX_FLOOR))
            level = real * inverse(layer.out_scale) + f32(layer.out_zero_point)
            return np.trunc(level + np.copysign(f32(0.5), level))

        return Formula(maximum)

    def _outside(self, layer: Layer) -> Outside:
        return "skip" if _runs_8_bits(layer) or layer.indices else "edge"

    def _compared_as(self, layer: Layer) -> np.dtype[Any]:
        if layer.op == "max" and _runs_8_bits(layer):
            return np.dtype("uint8" if layer.dtype == "int8" else "int8")
        return layer.dtype

    def count_operations(self, layer: Layer) -> int:
        pool, sizes = _operator(layer)
        return flops(pool, layer.batch, layer.channels, sizes)


def _float_defects(layer: Layer) -> Problems:
    outcome = "mnn repeats the edge" if layer.op == "max" else "mnn writes 0"
    if layer.indices:
        outcome = "mnn writes -2**24"
    yield from _defects.as_warnings(_defects.empty_windows(layer, outcome))
    if layer.op == "max" and layer.is_float:
        yield warning(
            "max-floor",
            "mnn's float max starts at -2**24, so it loses lower values, such as -inf in a mask",
            "Keep the values above -16,777,216.",
        )
    if layer.indices and any(axis.before for axis in layer.axes):
        yield warning(
            "indices-wrong",
            "with indices, mnn gives -2**24 and index 0 for windows that start in the padding, "
            "which qpool does not imitate",
            "Pad in a step of its own.",
        )


def _runs_8_bits(layer: Layer) -> bool:
    return layer.dtype.itemsize == 1 and not layer.requantizes


def _divides_by_zero(layer: Layer) -> bool:
    pool, _ = _operator(layer)
    return pool.pad_type == "CAFFE" and 0 in pool.stride


def _requested(layer: Layer) -> tuple[Axis, ...]:
    return requested_axes(layer.config, tuple(axis.size for axis in layer.axes))


def _operator(layer: Layer) -> tuple[PoolFields, Pair]:
    """The layer as MNN's operator, and its input's sizes. A single axis runs as the height."""
    rows, columns, *_ = (*_requested(layer), Axis("width", 1, 1))
    is_named = isinstance(layer.config.padding, str)
    pool = PoolFields(
        kernel=(rows.kernel, columns.kernel),
        stride=(rows.stride, columns.stride),
        pad_type=str(layer.config.padding).upper() if is_named else "CAFFE",
        pads=(rows.before, columns.before, rows.after, columns.after),
        ceil_model=layer.config.ceil_mode,
        is_global=layer.is_global,
    )
    return pool, (rows.size, columns.size)
