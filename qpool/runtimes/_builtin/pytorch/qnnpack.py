"""PyTorch 2.13 with the qnnpack engine, on x86 and Arm. What QNNPACK declines runs in ATen."""

from __future__ import annotations

from typing import Any, Literal

from qpool.runtimes import (
    Arithmetic,
    Axis,
    Formula,
    Layer,
    Problem,
    Problems,
    Windows,
    checks,
    defects,
)
from qpool.runtimes.rounding import f32, fma, reciprocal, ties_even

from .adaptive import is_adaptive_operator, runs_as_mean
from .kernels import AtenKernel, ChannelsFirstAdaptiveAverage, QuantizedMean, WrappingAverage
from .x86 import Torch, runs_channels_last


class TorchQnnpack(Torch):
    name = "torch-qnnpack"
    version = "PyTorch 2.13.0, qnnpack engine"

    def choose_path(self, layer: Layer) -> AtenKernel:
        if layer.is_adaptive:
            is_taken = _is_plain_pool(layer)
        else:
            is_taken = layer.is_global or not layer.config.ceil_mode
        if is_taken and _is_offered(layer):
            return _QnnpackKernel(self, layer)
        return super().choose_path(layer)

    def refusals(self, layer: Layer) -> Problems:
        yield from super().refusals(layer)
        if layer.src.quant and layer.op == "max" and len(layer.axes) == 3:
            hint = "Use the x86 engine, or floats."
            yield checks.cannot_express(self, "a quantized 3-D max", hint)

    def defects(self, layer: Layer) -> Problems:
        if layer.is_adaptive and _is_offered(layer):
            # It asks of each axis in turn whether the outputs divide it, up to the first no.
            uneven = (axis for axis in layer.axes if not _divides(axis))
            if (axis := next(uneven, None)) and axis.count == 0:
                yield self.division_by_zero()
        yield from super().defects(layer)

    def division_by_zero(self) -> Problem:
        message = f"{self.name} divides by the output size of 0, and the process dies"
        return Problem("crash", message, "Use an output size of 1 or more.")


def _is_offered(layer: Layer) -> bool:
    """Whether QNNPACK is asked at all: of quint8, in 1-D or 2-D."""
    return layer.dtype == "uint8" and layer.src.quant is not None and len(layer.axes) < 3


def _is_plain_pool(layer: Layer) -> bool:
    """Whether adaptive windows tile the input, and hold more than one element."""
    return all(map(_divides, layer.axes)) and any(axis.count != axis.size for axis in layer.axes)


def _divides(axis: Axis) -> bool:
    return axis.count > 0 and axis.size % axis.count == 0


class _QnnpackKernel(AtenKernel):
    """It reads something for every tap: the zero point in an average, and the edge in a max."""

    def refusals(self) -> Problems:
        yield from super().refusals()
        if set(self.layer.kernel) == {1}:
            hint = "Slice the input instead."
            yield checks.cannot_express(self.runtime, "a window of one element", hint)

    def most_padding(self, axis: Axis) -> int:
        if self.layer.op == "max" and len(self.layer.axes) == 2:
            return axis.span // 2
        return super().most_padding(axis)

    def defects(self) -> Problems:
        layer, name = self.layer, self.runtime.name
        if (divisor := layer.config.divisor_override) is not None:
            if divisor != layer.kernel_cells:
                yield defects.warning(
                    "divisor-ignored",
                    f"{name} ignores divisor_override={divisor}, and divides by the kernel's "
                    f"{layer.kernel_cells} elements",
                    "Take a plain average and multiply afterwards, or use the x86 engine.",
                )
        elif defects.divides_otherwise(self.runtime, layer):
            yield defects.warning(
                "padding-miscounted",
                f"{name} ignores count_include_pad=False: padding counts, as real zero",
                "Train with count_include_pad=True, or use the x86 engine.",
            )
        if layer.op == "max" and any(a.dilation > 1 and a.has_borders for a in layer.axes):
            yield defects.warning(
                "edge-read",
                f"{name} reads the nearest edge element in place of padding, so a dilated max can "
                "return an element that is not in its window",
                "Pad with the lowest value in a separate operator, or use the x86 engine.",
            )

    def divisors(self, axis: Axis) -> Any:
        return axis.taps

    def outside_taps(self) -> Literal["edge"]:
        return "edge"

    def arithmetic(self) -> Arithmetic:
        return Formula(self._average) if self.layer.op == "avg" else super().arithmetic()

    def _average(self, windows: Windows) -> Any:
        scale = f32(self.layer.scale)
        multiplier = scale / (scale * f32(windows.divisor))
        return ties_even(self.centred(windows) * multiplier) + self.layer.zero_point


class TorchArm(TorchQnnpack):
    name = "torch-arm"
    processor = "Arm Neoverse N1"
    measured_on = "qemu emulating a Neoverse N1"
    device_groups = ("arm",)

    def choose_quantized_average(self, layer: Layer) -> AtenKernel:
        if runs_as_mean(layer):
            return _Global3dAverage(self, layer)
        if is_adaptive_operator(layer) and not runs_channels_last(layer):
            return _ChannelsFirstAdaptiveAverage(self, layer)
        return _FusedAverage(self, layer)

    def division_by_zero(self) -> Problem:
        """Arm does not trap it, and what follows was not measured."""
        return defects.not_modelled(self, "a quint8 average with an output size of 0")

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        """This build's step was not checked."""
        return []


class _FusedAverage(WrappingAverage):
    """There is no vector part, so every channel rounds alike."""

    def arithmetic(self) -> Arithmetic:
        return Formula(self._output)

    def _output(self, windows: Windows) -> Any:
        multiplier = reciprocal(windows.divisor)
        return ties_even(fma(self.centred(windows), multiplier, self.layer.zero_point))


class _ChannelsFirstAdaptiveAverage(ChannelsFirstAdaptiveAverage):
    def cast(self, values: Any) -> Any:
        return values  # Arm's conversion saturates


class _Global3dAverage(QuantizedMean):
    def defects(self) -> Problems:
        yield defects.not_modelled(self.runtime, "a quantized 3-D global average")
