"""The pools of one kernel and one stride that can stand for an adaptive one.

Each function takes the adaptive layer, and its input as the user gave it. Where that has an
unknown size, the layer has a made-up one, which proves nothing.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from qpool._core.config import PoolConfig
from qpool._core.geometry import Axis
from qpool._core.layer import Layer
from qpool._core.tensor import TensorInfo, spatial_axes


def plain_pools(layer: Layer, src: TensorInfo) -> list[PoolConfig]:
    """The configurations with the layer's windows and divisors, the most usual first."""
    pools = []
    if all(axis.count == 1 and not axis.is_regular for axis in layer.axes):
        pools.append(PoolConfig(layer.config.op, "global", activation=layer.config.activation))
    if not _unknown_axes(layer, src) and (plain := layer.plain_config):
        pools.append(_in_brief(plain))
    return pools


def plain_pool_hint(layer: Layer, src: TensorInfo) -> str:
    """What to use in place of the layer, on a runtime that has no kernel for it."""
    if pools := plain_pools(layer, src):
        return f"Use {pools[0]!r}, which has the same windows, or convert."
    if unknown := _unknown_axes(layer, src):
        return (
            f"No plain pool has its windows at every {unknown[0].name}. Give the input a fixed "
            "size, at which one may."
        )
    axis = next(axis for axis in layer.axes if axis.as_regular() is None)
    if min(axis.size, axis.count) < 1:
        return f"No plain pool takes a {axis.name} of {axis.size} to {axis.count}. Use 1 or more."
    below = axis.size - axis.size % axis.count
    multiples = " or ".join(str(size) for size in (below, below + axis.count) if size)
    return (
        f"No plain pool has the windows that take a {axis.name} of {axis.size} to {axis.count}. "
        f"Give the pool a {axis.name} of {multiples}, or an output size that divides {axis.size}, "
        "and fine-tune. To keep the results, slice each window out and pool it globally."
    )


def _unknown_axes(layer: Layer, src: TensorInfo) -> list[Axis]:
    """Those whose windows depend on an unknown size. The windows of an axis that is kept do not."""
    sizes = (src.shape[axis] for axis in spatial_axes(src.layout))
    pairs = zip(layer.axes, sizes, strict=True)
    return [axis for axis, size in pairs if size is None and not axis.is_regular]


def _in_brief(config: PoolConfig) -> PoolConfig:
    """As a user would write it: one number for axes that are alike, and no default."""

    def one_if_alike(sizes: Any) -> Any:
        return sizes[0] if isinstance(sizes, tuple) and len(set(sizes)) == 1 else sizes

    stride = None if config.stride == config.kernel else one_if_alike(config.stride)
    kernel, padding = one_if_alike(config.kernel), one_if_alike(config.padding)
    return replace(config, kernel=kernel, stride=stride, padding=padding)
