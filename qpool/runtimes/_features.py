"""The options that some runtimes have no way to express."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qpool._descriptions.errors import InputValueError
from qpool._descriptions.layer import Layer
from qpool._descriptions.status import Problem
from qpool.runtimes._rules import Problems, dtype_among, listed
from qpool.runtimes._runtime import Runtime


class _Feature(NamedTuple):
    is_used: Callable[[Layer], object]
    hint: str


def _is_listed(layer: Layer) -> bool:
    return not isinstance(layer.config.padding, str)


_FEATURES = {
    "explicit padding": _Feature(
        lambda layer: _is_listed(layer) and layer.is_padded,
        "Use 'valid' or 'same' where it pads alike, or pad the input in a step of its own.",
    ),
    "asymmetric padding": _Feature(
        lambda layer: _is_listed(layer) and any(a.before != a.after for a in layer.axes),
        "Pad the input in a step of its own.",
    ),
    "same padding": _Feature(
        lambda layer: layer.config.padding == "same" and not layer.is_global,
        "Spell the padding out as (before, after) per axis.",
    ),
    "same_lower padding": _Feature(
        lambda layer: layer.config.padding == "same_lower" and not layer.is_global,
        "Spell the padding out as (before, after) per axis.",
    ),
    "dilation": _Feature(
        lambda layer: any(axis.dilation != 1 for axis in layer.axes),
        "Pool each phase of the input on its own, as space-to-batch does.",
    ),
    "ceil_mode": _Feature(
        lambda layer: layer.config.ceil_mode and not layer.is_global,
        "Turn it off, and pad at the end instead.",
    ),
    "count_include_pad": _Feature(
        lambda layer: layer.config.count_include_pad and layer.op != "max" and layer.is_padded,
        "Pad the input with its zero point in a step of its own.",
    ),
    "activation": _Feature(
        lambda layer: layer.config.activation,
        "Apply the activation in a step of its own.",
    ),
    "indices": _Feature(
        lambda layer: layer.indices,
        "Do not ask for indices.",
    ),
    "requantization": _Feature(
        lambda layer: layer.requantizes and layer.dst.dtype.kind != "f",
        "Give the output the input's scale and zero point, and requantize in a step of its own.",
    ),
    "per-channel quantization": _Feature(
        lambda layer: any(t.quant and t.quant.axis is not None for t in (layer.src, layer.dst)),
        "Use one scale and zero point for the whole tensor.",
    ),
    "dtype conversion": _Feature(
        lambda layer: layer.dst.dtype != layer.dtype,
        "Give the output the input's dtype, and convert in a step of its own.",
    ),
}
FEATURES = tuple(_FEATURES)


def cannot_express(runtime: Runtime, what: str, hint: str) -> Problem:
    return Problem("not-expressible", f"{runtime.name} cannot express {what}", hint)


def capability_faults(runtime: Runtime, layer: Layer) -> Problems:
    """Holds the layer against what the runtime declares."""
    if layer.op not in runtime.ops:
        yield cannot_express(runtime, f"the op {layer.op!r}", f"It has {listed(runtime.ops)}.")
    if layer.src.layout not in runtime.layouts:
        hint = f"Transpose or reshape the input to {listed(runtime.layouts)}."
        yield cannot_express(runtime, f"the layout {layer.src.layout}", hint)
    yield from dtype_among(layer, runtime.dtypes, runtime.name)
    for name in runtime.lacks:
        if name not in _FEATURES:
            raise InputValueError(f"{runtime.name} lacks {name!r}, which is not among {FEATURES}")
        yield from lacked(runtime, layer, name)


def lacked(runtime: Runtime, layer: Layer, feature: str, of: str = "") -> Problems:
    """A fault if the layer uses the feature. `of` names the kind of layer that lacks it."""
    if _FEATURES[feature].is_used(layer):
        what = feature + _values_seen(feature, layer) + (of and f" for {of}")
        yield cannot_express(runtime, what, _FEATURES[feature].hint)


def _values_seen(feature: str, layer: Layer) -> str:
    return {
        "explicit padding": f" of {layer.config.padding}",
        "asymmetric padding": f" {layer.config.padding}",
        "dilation": f" ({layer.config.dilation})",
        "activation": f" ({layer.config.activation})",
        "requantization": f" (from {layer.src.quant} to {layer.dst.quant})",
        "dtype conversion": f" (from {layer.dtype} to {layer.dst.dtype})",
    }.get(feature, "")
