"""Moves a layer, and its arrays, to another layout."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.config import PoolConfig
from qpool._core.layer import LayerSpec
from qpool._core.tensor import CHANNELS_FIRST, CHANNELS_LAST, QuantParams, TensorInfo
from qpool.runtimes import Runtime

_IMAGE_RANK = len("NHWC")
# A window that leaves an axis as it is.
_IDENTITY_WINDOW = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0, "output_size": 1}


def channels_last(x: Array, layout: str) -> Array:
    """A view of `x`, as [image, *position, channel]."""
    return np.moveaxis(x, 1, -1) if layout.startswith("NC") else x


def to_layout(x: Array, layout: str, wanted: str) -> Array:
    """A view of `x` in the layout `wanted`, which may add or drop a leading axis of size 1."""
    if layout == wanted:
        return x
    x = channels_last(x, layout)
    if len(wanted) > len(layout):
        x = np.expand_dims(x, 1)
    elif len(wanted) < len(layout):
        x = x.squeeze(1)
    return np.moveaxis(x, -1, wanted.index("C"))


def layouts_to_try(layout: str, runtime: Runtime) -> list[str]:
    """The runtime's layouts for a tensor of this rank, the preferred one first.

    An image of one row comes last, for a runtime without this operation in 1-D.
    """
    if runtime.prefers_channels_last:
        by_preference = CHANNELS_LAST + CHANNELS_FIRST
    else:
        by_preference = CHANNELS_FIRST + CHANNELS_LAST
    ranks = dict.fromkeys((len(layout), max(len(layout), _IMAGE_RANK)))
    of_those_ranks = (each for rank in ranks for each in by_preference if len(each) == rank)
    return [each for each in of_those_ranks if each in runtime.layouts] or [layout]


def in_layout(spec: LayerSpec, layout: str) -> LayerSpec:
    """The same layer, on tensors in another layout."""

    def on_channels(quant: QuantParams | None) -> QuantParams | None:
        axis = -1 if layout.endswith("C") else 1
        return None if quant is None else QuantParams(quant.scale, quant.zero_point, axis=axis)

    src, config = spec.src, spec.config
    if len(layout) > len(src.layout) and config.kernel != "global":
        config = _with_leading_axis(config)
    sizes = dict(zip(src.layout, src.shape, strict=True))
    shape = [sizes.get(letter, 1) for letter in layout]
    src = TensorInfo(shape, src.dtype, layout, on_channels(src.quant))
    return replace(spec, src=src, config=config, out_quant=on_channels(spec.out_quant))


def _with_leading_axis(config: PoolConfig) -> PoolConfig:
    """A 1-D window as a 2-D one, for an image of one row."""
    changes: dict[str, Any] = {}
    for name, identity in _IDENTITY_WINDOW.items():
        value = getattr(config, name)
        if isinstance(value, int):
            changes[name] = (identity, value)
        elif isinstance(value, tuple):
            changes[name] = (identity, *value)
    return replace(config, **changes)
