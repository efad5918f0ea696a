"""Checks a layer against what a runtime declares in its attributes."""

from __future__ import annotations

from qpool._core.arguments import as_name
from qpool._core.layer import Layer
from qpool._core.status import Problems
from qpool._core.text import alternatives
from qpool.runtimes import checks
from qpool.runtimes._runtime import Runtime

_MEAN_KERNELS = ("own", "average", "none")


def capability_faults(runtime: Runtime, layer: Layer) -> Problems:
    """All that the layer asks for and the runtime does not have."""
    mean_kernel = as_name(runtime.mean_kernel, _MEAN_KERNELS, f"mean_kernel of {runtime.name}")
    if layer.op not in runtime.ops:
        hint = f"It has {alternatives(runtime.ops)}."
        yield checks.cannot_express(runtime, f"the op {layer.op!r}", hint)
    elif layer.config.op == "mean" and mean_kernel == "none":
        yield checks.cannot_express(runtime, "the op 'mean'", "Use a global 'avg'.")
    if layer.src.layout not in runtime.layouts:
        hint = f"Transpose or reshape the input to {alternatives(runtime.layouts)}."
        yield checks.cannot_express(runtime, f"the layout {layer.src.layout}", hint)
    yield from checks.dtype_among(layer, runtime.dtypes, runtime.name)
    if layer.config.pad_value is not None and not runtime.takes_pad_value:
        hint = f"Pad the input with {layer.config.pad_value} in a separate operator, or convert."
        yield checks.cannot_express(runtime, "padding with a value", hint)
    if layer.is_adaptive and not runtime.takes_adaptive:
        yield checks.needs_plain_pool(runtime, layer, "adaptive pooling")
    if (divisor := layer.config.divisor_override) and not runtime.takes_divisor_override:
        hint = "Take a plain average, and multiply in a separate operator."
        yield checks.cannot_express(runtime, f"divisor_override={divisor}", hint)
    for feature in runtime.lacks:
        yield from checks.feature_unused(runtime, layer, feature)
    if not runtime.can_rescale and layer.rescales and layer.dst.dtype.kind != "f":
        yield checks.cannot_express(
            runtime,
            f"another output scale (from {layer.src.quant} to {layer.dst.quant})",
            "Give the output the input's scale, and rescale in a separate operator.",
        )
