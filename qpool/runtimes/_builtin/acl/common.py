"""What all versions do alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qpool.models import PoolingNode
from qpool.runtimes import (
    Arithmetic,
    Axis,
    Clamp,
    Exact,
    Formula,
    KernelPath,
    Layer,
    Lowering,
    Numbering,
    Problem,
    Problems,
    Reduce,
    Runtime,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, reciprocal, ties_away, wrap

from .mean import Mean
from .requantizer import Requantizer, stored_offset

_FLOATS = ("float16", "float32")
_UNROLLED_KERNELS = ((2, 2), (3, 3))  # NCHW has code of its own for these


class AclRuntime(Runtime):
    processor = "Arm Neoverse N1"
    measured_on = "qemu emulating a Neoverse N1"
    device_groups = ("arm",)
    ops = ("max", "avg", "rms")
    own_nan_ops = ("max", "rms")
    formats = ("tflite",)
    pool_layouts: tuple[str, ...] = ("NHWC", "NCHW")  # a mean takes any
    lacks = ("dilation", "activation", "per-channel quantization", "dtype conversion")
    index_dtype = "uint32"
    checks_quantization = False

    def lower(self, node: PoolingNode) -> list[Lowering]:
        """Arm NN takes the operators as they are, and runs a fused activation by itself."""
        return [replace(way, ops=_with_clamps(way.ops)) for way in super().lower(node)]

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.config.op == "mean":
            return self.mean_path(layer)
        if layer.src.layout not in self.pool_layouts:
            return _OtherLayout(self, layer)
        return self.pool_path(layer)

    def mean_path(self, layer: Layer) -> KernelPath:
        return Mean(self, layer)

    def pool_path(self, layer: Layer) -> KernelPath:
        raise NotImplementedError

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """Ceil mode keeps a last window wherever it starts."""
        axis = axis.padded_as(layer.config.padding)
        return replace(axis, count=axis.count_windows(layer.config.ceil_mode))

    def refusals(self, layer: Layer) -> Problems:
        # The library's sizes are unsigned, so nothing negative can even be asked of it.
        yield from checks.padding_not_negative(layer)
        yield from checks.input_not_empty(layer)
        for option in ("kernel", "stride"):
            if any(getattr(axis, option) < 0 for axis in layer.axes):
                yield from checks.at_least_one(layer, option)
        yield from self.choose_path(layer).refusals()

    def numbering(self, layer: Layer) -> Numbering:
        """An index is an offset into one image, in the tensor's own layout."""
        if layer.channels_last:
            return Numbering(self.index_dtype, per_channel=1, per_position=layer.channels)
        return Numbering(self.index_dtype, per_channel=layer.plane_cells)


class _OtherLayout(KernelPath):
    """A pool in a layout for which the library has no kernel."""

    runtime: AclRuntime

    def refusals(self) -> Problems:
        hint = f"Transpose or reshape the input to {' or '.join(self.runtime.pool_layouts)}."
        yield checks.cannot_express(self.runtime, f"the layout {self.layer.src.layout}", hint)


def _with_clamps(ops: Sequence[Any]) -> list[Any]:
    *earlier, last = ops or [None]
    if not isinstance(last, Reduce) or last.config.activation is None:
        return list(ops)
    bare = replace(last, config=replace(last.config, activation=None))
    return [*earlier, bare, Clamp(last.config.activation)]


class AclPath(KernelPath):
    """The checks of validate(), and the faults that every kernel has."""

    def refusals(self) -> Problems:
        layer, name = self.layer, self.runtime.name
        yield from checks.at_least_one(layer, "kernel")
        yield from checks.indices_need_max(layer)
        if layer.indices:
            yield from checks.dtype_among(layer, _FLOATS, "a max with indices")
            if layer.kernel != (2, 2):
                message = f"{name} gives indices for a 2x2 kernel only, not {layer.kernel}"
                yield Problem("indices-kernel", message, "Use a 2x2 kernel, or no indices.")
        if layer.op == "rms":
            yield from checks.dtype_among(layer, _FLOATS, f"{name}'s rms (L2)")
        counts_padding = layer.op == "avg" and layer.config.count_include_pad and layer.is_padded
        if counts_padding and layer.channels_last and not layer.is_float:
            yield Problem(
                "counted-padding",
                f"{name} cannot count padding in this quantized NHWC average",
                "Pad with the zero point in a separate operator.",
            )

    def defects(self) -> Problems:
        layer, name = self.layer, self.runtime.name
        if bad_strides := list(checks.at_least_one(layer, "stride")):  # validate() never looks
            yield from bad_strides
            return
        if layer.op == "max":
            yield from defects.as_warnings(defects.empty_windows(layer, "it has no maximum"))
        else:
            for axis in layer.axes:
                if not layer.standard_divisors(axis).all():
                    yield checks.empty_window(axis, f"{name} divides by zero")
        if layer.indices and self._loses_indices():
            yield defects.warning(
                "indices-wrong",
                f"{name}'s indices can miss the maxima in windows at the borders",
                "Pad in a separate operator, so that every window lies inside the input: with the "
                "lowest value for a max, and else with the zero point.",
                imitated=False,
            )
        if not layer.is_float:
            yield from self.quantized_defects()

    def quantized_defects(self) -> Problems:
        """What goes wrong with integers only."""
        if self.layer.requantizes:
            yield from defects.rounded_offset(
                self.runtime, self.layer, stored_offset(self.layer), stored_for=stored_offset
            )

    def arithmetic(self) -> Arithmetic:
        if self.layer.op == "max" and not self.layer.requantizes:
            return Exact()
        return self.formula()

    def formula(self) -> Formula:
        """The arithmetic of an average, or of a max that requantizes."""
        raise NotImplementedError

    def _loses_indices(self) -> bool:
        axes = self.layer.axes
        if self.layer.channels_last and self.layer.is_padded:  # even if no window reaches it
            return True
        if self.layer.channels_last or self.layer.dtype == "float16":
            return any(axis.has_borders for axis in axes)
        return any(axis.before or not axis.cells.all() for axis in axes)


class NchwPath(AclPath):
    """Pools to the input's dtype, and then requantizes that."""

    @property
    def is_unrolled(self) -> bool:
        """Whether the kernel size has code of its own."""
        layer = self.layer
        if layer.is_float:
            return layer.kernel in (*_UNROLLED_KERNELS, (7, 7))
        return layer.kernel in _UNROLLED_KERNELS and layer.axes[1].stride <= 2

    @property
    def outside_value(self) -> int:
        """What an average adds for each tap outside the input."""
        return 0

    def requantize_unrolled(self, pooled: Any) -> Any:
        return Requantizer.of(self.layer).offset_first(pooled)

    def quantized_defects(self) -> Problems:
        layer, width = self.layer, self.layer.axes[1]
        if layer.kernel in _UNROLLED_KERNELS and width.stride > 2 and width.count > 1:
            what = f"a quantized NCHW kernel of {layer.kernel} with a stride of {width.stride}"
            hint = "Use NHWC, or a stride of 1 or 2 along the width."
            yield defects.garbage(self.runtime, what, hint)
        if layer.op == "avg" and self.is_unrolled:
            how = "truncates quantized NCHW 2x2 and 3x3 averages toward a stored 0"
            yield defects.biased_mean(self.runtime, how, "Use NHWC.")
        if layer.op == "avg" and layer.requantizes:
            yield defects.warning(
                "rounded-twice",
                f"{self.runtime.name} rounds an NCHW average to the input's scale before it "
                "requantizes",
                "Use NHWC.",
            )
        if self.is_unrolled:
            yield from super().quantized_defects()

    def formula(self) -> Formula:
        return Formula(self._output)

    def _output(self, windows: Windows) -> Any:
        layer = self.layer
        pooled = self._average(windows) if layer.op == "avg" else windows.total
        if not layer.requantizes:
            return pooled
        if self.is_unrolled:
            return self.requantize_unrolled(pooled)
        real = f32(pooled - layer.zero_point) * f32(layer.scale)
        return ties_away(real / f32(layer.out_scale)) + layer.out_zero_point

    def _average(self, windows: Windows) -> Any:
        outside_taps = self.layer.kernel_cells - windows.cells
        total = windows.total + self.outside_value * outside_taps
        mean = f32(total) * reciprocal(windows.divisor)
        return wrap(np.trunc(mean) if self.is_unrolled else ties_away(mean), self.layer.dtype)
