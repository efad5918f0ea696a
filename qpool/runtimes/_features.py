"""The options that some runtimes have no way to express."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from qpool._core.layer import Layer

# Only the right value leaves a layer's meaning as it is.
PAD_STEP = (
    "pad in a separate operator (with the lowest value for a max, and else with the zero point, "
    "which an average then counts)"
)


class Feature(NamedTuple):
    is_used: Callable[[Layer], bool]
    hint: str  # how to do without it
    values: str = ""  # a template over the layer, for what a message quotes


def _lists_padding(layer: Layer) -> bool:
    return not isinstance(layer.config.padding, str)


def _is_per_channel(layer: Layer) -> bool:
    quants = (layer.src.quant, layer.dst.quant)
    return any(quant is not None and quant.axis is not None for quant in quants)


BY_NAME = {
    "explicit padding": Feature(
        lambda layer: _lists_padding(layer) and layer.is_padded,
        f"Use 'valid' or 'same' where it pads alike, or {PAD_STEP}.",
        " of {layer.config.padding}",
    ),
    "asymmetric padding": Feature(
        lambda layer: _lists_padding(layer) and any(a.before != a.after for a in layer.axes),
        f"Pad both sides alike, or {PAD_STEP}.",
        " {layer.config.padding}",
    ),
    "same padding": Feature(
        lambda layer: layer.config.padding == "same" and not layer.is_global,
        "Spell the padding out as (before, after) per axis.",
    ),
    "same_lower padding": Feature(
        lambda layer: layer.config.padding == "same_lower" and not layer.is_global,
        "Spell the padding out as (before, after) per axis.",
    ),
    "dilation": Feature(
        lambda layer: any(axis.dilation != 1 for axis in layer.axes),
        "Pool each phase of the input on its own, as space-to-batch does.",
        " ({layer.config.dilation})",
    ),
    "ceil_mode": Feature(
        lambda layer: layer.config.ceil_mode and not layer.is_global,
        "Turn it off, and pad at the end instead.",
    ),
    "count_include_pad": Feature(
        lambda layer: layer.config.count_include_pad and layer.op != "max" and layer.is_padded,
        "Pad the input with its zero point in a separate operator.",
    ),
    "activation": Feature(
        lambda layer: layer.config.activation is not None,
        "Apply the activation in a separate operator.",
        " ({layer.config.activation})",
    ),
    "indices": Feature(
        lambda layer: layer.indices is not None,
        "Do not ask for indices.",
    ),
    "requantization": Feature(
        lambda layer: layer.requantizes and layer.dst.dtype.kind != "f",
        "Give the output the input's scale and zero point, and requantize in a separate operator.",
        " (from {layer.src.quant} to {layer.dst.quant})",
    ),
    "per-channel quantization": Feature(
        _is_per_channel,
        "Use one scale and zero point for the whole tensor.",
    ),
    "dtype conversion": Feature(
        lambda layer: layer.dst.dtype != layer.dtype,
        "Give the output the input's dtype, and convert in a separate operator.",
        " (from {layer.dtype} to {layer.dst.dtype})",
    ),
}
FEATURES = tuple(BY_NAME)
