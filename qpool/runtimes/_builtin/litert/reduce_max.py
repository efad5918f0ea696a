"""REDUCE_MAX, which converters emit for a global max. Its rules are not MAX_POOL_2D's."""

from __future__ import annotations

from qpool.runtimes import (
    Arithmetic,
    Exact,
    KernelPath,
    Layer,
    Problem,
    Problems,
    checks,
    defects,
)

from .mean import int16_is_symmetric
from .pool import ignored_quantization


def is_reduce_max(layer: Layer) -> bool:
    """Whether the layer is a global max that MAX_POOL_2D cannot give the shape of."""
    is_image_to_image = layer.config.keep_dims and len(layer.axes) == 2
    return layer.op == "max" and layer.is_global and not is_image_to_image


class ReduceMax(KernelPath):
    """The builtin kernel. It compares the two quantizations, but for int32."""

    def dtypes(self) -> tuple[str, ...]:
        return ("uint8", "int8", "int16", "int32", "float32")

    def refusals(self) -> Problems:
        runtime, layer = self.runtime, self.layer
        yield from checks.dtype_among(layer, self.dtypes(), f"{runtime.name}'s REDUCE_MAX")
        yield from checks.feature_unused(runtime, layer, "dtype conversion")
        yield from int16_is_symmetric(runtime, layer)
        if layer.requantizes and self.compares_quantization():
            yield cannot_requantize(self, "REDUCE_MAX")

    def compares_quantization(self) -> bool:
        return self.layer.dtype != "int32"

    def defects(self) -> Problems:
        yield from defects.empty_windows(self.layer, "the result is undefined")
        if self.layer.requantizes:
            yield ignored_quantization(self.runtime, self.layer)

    def arithmetic(self) -> Arithmetic:
        return Exact()


def cannot_requantize(path: KernelPath, operator: str) -> Problem:
    layer = path.layer
    return checks.cannot_express(
        path.runtime,
        f"requantization (from {layer.src.quant} to {layer.dst.quant}) for {operator}",
        "Give the output the input's scale and zero point, and requantize in a step of its own.",
    )
