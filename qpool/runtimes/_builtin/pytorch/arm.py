"""PyTorch 2.13 with the qnnpack engine, in its aarch64 build."""

from __future__ import annotations

from typing import Any

from qpool.runtimes import Arithmetic, Formula, Layer, Problem, Problems, Windows, defects
from qpool.runtimes.rounding import fma, reciprocal, ties_even

from .adaptive import is_adaptive_operator, runs_as_mean
from .kernels import AtenKernel, ChannelsFirstAdaptiveAverage, QuantizedMean, WrappingAverage
from .qnnpack import TorchQnnpack
from .x86 import runs_channels_last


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
