"""ExecuTorch's portable kernels, and those of its XNNPACK delegate."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool.models import Node
from qpool.runtimes import (
    Arithmetic,
    Axis,
    Exact,
    FloatPool,
    Layer,
    Problem,
    Problems,
    Runtime,
    defects,
)

from ..litert import LiteRtXnnpack
from ..litert.pool import misreads_rows, swapped_rows
from ..pytorch.adaptive import is_whole_plane
from ..pytorch.kernels import AtenKernel
from ..pytorch.pt2e import TorchPt2e

USE_INT8 = "Quantize activations to torch.int8, as get_symmetric_quantization_config() does."
_PT2E, _LITERT = TorchPt2e(), LiteRtXnnpack()


def does_not_lower(runtime: Runtime, what: str, hint: str) -> Problem:
    return Problem("does-not-lower", f"{runtime.name} fails to lower {what}", hint)


def does_not_load(runtime: Runtime, what: str, hint: str) -> Problem:
    return Problem("does-not-load", f"{runtime.name} fails to load or run {what}", hint)


class Portable(AtenKernel):
    """A float kernel that adds row by row, between PT2E's conversions."""

    note = "XNNPACK does not take it, so ExecuTorch's portable kernel runs it in float."

    def refusals(self) -> Problems:
        layer = self.layer
        if len(layer.axes) == 3 and not is_mean(layer):
            hint = "Pool the planes with a 2-D pool, and then the depth with another."
            yield does_not_load(self.runtime, "a 3-D pool, for which it has no kernel", hint)

    def arithmetic(self) -> Arithmetic:
        if self.layer.op == "max" or self.layer.dst.dtype.kind == "f":
            return _PT2E.arithmetic(self.layer)
        return FloatPool(quantize="reciprocal")


class Delegated(Portable):
    """XNNPACK's float kernels, between PT2E's conversions."""

    note = "It is delegated to XNNPACK, in float."

    def defects(self) -> Problems:
        layer = self.layer
        if layer.op != "avg" or is_mean(layer):
            return
        if layer.is_padded and layer.config.divisor_override:
            yield defects.warning(
                "divisor-ignored",
                f"{self.runtime.name} ignores divisor_override={layer.config.divisor_override} in "
                "XNNPACK, which divides a padded window by the number of its input elements",
                "Pass count_include_pad=True in place of divisor_override.",
            )
        if len(layer.axes) == 2 and misreads_rows(rows := layer.axes[0]):
            what = f"an average of {rows.kernel} rows over only {rows.size}"
            yield defects.garbage(self.runtime, what, "Use a kernel no taller than the input.")

    def divisors(self, axis: Axis) -> Any:
        return axis.cells if self.layer.is_padded else super().divisors(axis)

    def arithmetic(self) -> Arithmetic:
        pool = super().arithmetic()
        if self.layer.op == "max" or not isinstance(pool, FloatPool):
            return pool
        axes = self.layer.axes
        if is_mean(self.layer):
            return replace(pool, divide="reciprocal")
        is_open = len(axes) == 2 and swapped_rows(axes[0])
        return replace(pool, add=None if is_open else "trees-of-nine", divide="reciprocal")


class DelegatedIntegers(Portable):
    """XNNPACK's max and mean, which take the dequantize and the quantize in with them."""

    note = "It is delegated to XNNPACK, in integers."

    def refusals(self) -> Problems:
        layer = self.layer
        if layer.dtype.itemsize > 1 or layer.dst.dtype != layer.dtype:
            what = f"a delegated {layer.op} from {layer.dtype} to {layer.dst.dtype}"
            yield does_not_lower(self.runtime, what, USE_INT8)
        elif layer.op == "max" and layer.requantizes:
            what = f"a delegated max from {layer.src.quant} to {layer.dst.quant}"
            hint = "Annotate the pool's output with a SharedQuantizationSpec of its input."
            yield does_not_load(self.runtime, what, hint)
        else:
            yield from (each for each in self.defects() if each.severity == "error")

    def defects(self) -> Problems:
        layer = self.layer
        if layer.dtype == "uint8":
            yield from uint8_faults(self.runtime, max(layer.zero_point, layer.out_zero_point))

    def arithmetic(self) -> Arithmetic:
        if self.layer.op == "max":
            return Exact()
        mean = replace(self.layer, config=type(self.layer.config)("mean", "global"))
        return _LITERT.arithmetic(mean)


def missing_stride(runtime: Runtime, call: Node) -> Problem:
    assert call.config
    name = call.operator.removeprefix("aten.").removesuffix("_with_indices")
    hint = f"Write the stride out: F.{name}(x, {call.config.kernel}, stride={call.config.stride})."
    return does_not_lower(runtime, f"{name} without a stride", hint)


def no_adaptive_max(runtime: Runtime) -> Problem:
    hint = "Use F.max_pool2d with a kernel and a stride, or torch.amax for the whole plane."
    return does_not_lower(runtime, "an adaptive max", hint)


def uint8_faults(runtime: Runtime, zero_point: int) -> Problems:
    """XNNPACK is told that uint8 is int8, and notices only if the zero point does not fit."""
    if zero_point > np.iinfo(np.int8).max:
        yield does_not_load(runtime, f"uint8 with a zero point of {zero_point}", USE_INT8)
    else:
        message = f"{runtime.name} hands uint8 to XNNPACK as int8, so outputs are up to 255 LSB off"
        yield defects.warning("uint8-as-int8", message, USE_INT8, imitated=False)


def is_mean(layer: Layer) -> bool:
    """Return whether the layer is exported as `mean.dim`, as an adaptive average to 1 is."""
    return layer.op == "avg" and (layer.config.op == "mean" or is_whole_plane(layer))


def partitioned(layer: Layer) -> type[Portable]:
    """Choose the kernel as XnnpackPartitioner does, for a pool that is written as PyTorch's own."""
    config, rank = layer.config, len(layer.axes)
    quantized = Delegated if layer.is_float or layer.dst.dtype.kind == "f" else DelegatedIntegers
    if rank == 3 or not layer.has_outputs:
        return Portable
    if is_mean(layer):
        if not (is_whole_plane(layer) and config.keep_dims):
            return Portable
        return quantized if rank == 2 else Delegated
    if layer.is_adaptive:
        return Portable
    if layer.op == "max":
        is_dense = all(axis.stride <= axis.kernel for axis in layer.axes)
        is_plain = rank == 2 and config.keep_dims and not layer.indices
        return quantized if is_dense and is_plain else Portable
    return Delegated if takes_average(config, layer.kernel_cells) else Portable


def takes_average(config: Any, area: int) -> bool:
    """Return whether XNNPACK gets a windowed average with this `PoolConfig`."""
    has_own_divisor = config.divisor_override not in (None, area)
    return not (config.ceil_mode or config.count_include_pad or has_own_divisor)
