"""ONNX Runtime's aarch64 build, on a processor with float16 arithmetic."""

from __future__ import annotations

from typing import Any

from qpool.runtimes import Axis, KernelPath, Layer, Problems, defects

from .operators import QLinearAverage, UnquantizedOperator
from .runtime import OnnxRuntime


class Float16Operator(UnquantizedOperator):
    """The max and the average that compute in float16 itself."""

    checks_padding_again = False

    def defects(self) -> Problems:
        name, layer = self.runtime.name, self.layer
        if layer.indices:
            yield defects.warning(
                "indices-missing",
                f"{name} accepts a float16 max with indices, and returns none",
                "Use float32.",
                imitated=False,
            )
        if layer.op == "avg" and layer.largest_window > 1:
            yield defects.warning(
                "float16-sum",
                f"{name} adds {layer.largest_window} cells in float16, where the sum loses "
                "precision, and overflows beyond 65504",
                "Use float32.",
                imitated=False,
            )

    def divisors(self, axis: Axis) -> Any:
        config = self.layer.config
        if config.count_include_pad and not config.ceil_mode:
            return axis.taps
        return super().divisors(axis)


class OnnxRuntimeArm(OnnxRuntime):
    name = "onnxruntime-arm"
    processor = "Arm Neoverse N1"
    measured_on = "qemu emulating a Neoverse N1"
    device_groups = ("arm",)
    windowed_average = QLinearAverage

    def choose_path(self, layer: Layer) -> KernelPath:
        if layer.dtype == "float16" and layer.op != "l2" and layer.src.quant is None:
            return Float16Operator(self, layer)
        return super().choose_path(layer)

    def requantize(self, layer: Layer, values: Any) -> list[Any]:
        """This build's step was not checked."""
        return []
