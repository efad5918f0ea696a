"""The patterns that take a pool's neighbours into its node: a flattening, a pad, and transposes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.geometry import has_rank, requested_axes
from qpool._core.graph import Node, Tensor
from qpool._core.ops import Pad
from qpool._core.tensor import layout_of_rank, of_channel, spatial_axes, value_range
from qpool.models._patterns.channels import SEQUENCE_RANK
from qpool.models._patterns.match import End, Match, Mismatch

Widths = tuple[tuple[int, int], ...]


def flattening(match: Match) -> None:
    """Take in a reshape that joins the spatial axes of floats just before they are reduced.

    An integer kernel may depend on the rank, so integers are read on the flattened tensor.
    """
    reshape, layout = match.graph.producer(match.src.tensor, "reshape"), match.layout
    if not (reshape and layout and match.config and match.anchor.kind == "reduce"):
        return
    old, new = reshape.x.shape or (), reshape.y.shape or ()
    wider = layout_of_rank(len(old), layout.endswith("C"))
    if not (wider and reshape.x.is_float and len(old) > len(new) == SEQUENCE_RANK):
        return
    channels = match.channels
    keeps_channels = old[wider.index("C")] == new[layout.index("C")] and old[0] == new[0]
    if not (channels and channels.axis == layout.index("C") and keeps_channels):
        return
    if match.graph.only_reader(reshape.y, "reduce") is None:
        return
    plane = "".join(wider[axis] for axis in spatial_axes(wider))
    match.steps = [
        step._replace(
            layout=wider, reduced=plane if step.reduced else "", earlier=step.earlier and plane
        )
        for step in match.steps
    ]
    match.nodes.insert(0, reshape)
    match.src, match.shape, match.layout = End.of(reshape.x, None), old, wider
    match.notes.append(f"A {reshape.operator} joins its spatial axes into one first.")


def pad(match: Match) -> None:
    """Make the pad before a pooling operator the node's padding."""
    node, config = match.graph.producer(match.src.tensor, "pad"), match.config
    if node is None or match.pad or not _is_sound(match):
        return
    assert config
    try:
        widths, value = _spatial_widths(match, node), _real_value(match, node)
        match.config = _padded(config, widths, value, node.x.is_float)
    except Mismatch as why:
        raise Mismatch(f"The {node.operator} before it is not part of it: {why}.") from None
    match.nodes.insert(0, node)
    match.src, match.shape = replace(match.src, tensor=node.x), node.x.shape
    match.pad = Pad(widths, value)
    match.notes.append(f"Its padding is the {node.operator} before it, of the value {value:g}.")


def _is_sound(match: Match) -> bool:
    """Whether the pool was read in full, and has outputs."""
    config, shape = match.config, match.shape
    if match.problem or not (config and shape) or not has_rank(config, len(shape) - 2):
        return False
    is_well_formed = all(a.is_well_formed for a in requested_axes(config, (1,) * (len(shape) - 2)))
    return is_well_formed and 0 not in match.output_shape()[0]


def _spatial_widths(match: Match, node: Node) -> Widths:
    layout, config = match.layout or "", match.config
    assert config
    if match.anchor.kind != "pool" or config.kernel == "global":
        raise Mismatch("only a pool with a window has padding")
    if match.has_indices:
        raise Mismatch("the indices count its elements")
    if node.problem or len(node.widths) != len(layout) or not _are_stored_alike(node.x, node.y):
        raise Mismatch(node.problem or "its sizes or its types are not the pool's")
    if node.widths[0] != (0, 0) or node.widths[layout.index("C")] != (0, 0):
        raise Mismatch("it pads the batch or the channels")
    if min(map(min, node.widths)) < 0:
        raise Mismatch("it crops")
    return tuple(node.widths[axis] for axis in spatial_axes(layout))


def _real_value(match: Match, node: Node) -> float:
    """The lowest value of the dtype counts as -inf, which is stored as it."""
    stored, dtype, quant = node.constant, node.x.dtype, match.src.quant
    scale, zero_point = of_channel(quant, 0)
    if quant and quant.axis is not None:
        raise Mismatch("its channels have zero points of their own")
    if stored is None or dtype is None or math.isnan(stored) or not 0 < scale < math.inf:
        raise Mismatch("its value is not one number")
    lowest = float(np.finfo(dtype).min) if dtype.kind == "f" else value_range(dtype)[0]
    is_real_zero = stored == zero_point and match.config and match.config.op != "max"
    return -math.inf if stored <= lowest and not is_real_zero else (stored - zero_point) * scale


def _padded(config: PoolConfig, widths: Widths, value: float, is_float: bool) -> PoolConfig:
    """The configuration that pools the pad's input as `config` pools its output."""
    if config.ceil_mode or config.padding in ("same", "same_lower"):
        raise Mismatch("the pool's ceil mode or 'same' places its windows on the padded size")
    axes = requested_axes(config, (0,) * len(widths))
    has_own_padding = any(axis.before or axis.after for axis in axes)
    padding = tuple((a.before + w[0], a.after + w[1]) for a, w in zip(axes, widths, strict=True))
    padded = replace(config, padding=padding)
    can_fill_a_window = any(max(pair) >= a.kernel for a, pair in zip(axes, padding, strict=True))
    if can_fill_a_window and is_float and value != 0:
        raise Mismatch("a window could lie wholly in it")
    if not can_fill_a_window:
        counts_zeros = config.op in ("avg", "rms") and value == 0
        if counts_zeros and (config.count_include_pad or not has_own_padding):
            return replace(padded, count_include_pad=True)
        is_dilated = any(axis.dilation > 1 for axis in axes)  # its taps might all miss the input
        if (config.op, value) in (("max", -math.inf), ("l2", 0)) and not is_dilated:
            return padded
    if has_own_padding:
        raise Mismatch("the pool has padding of its own, of another kind")
    return replace(padded, pad_value=value)


def transposes(match: Match) -> None:
    """Read a channels-last pool between two transposes as a channels-first one."""
    before = match.graph.producer(match.src.tensor, "transpose")
    after = match.graph.only_reader(match.dst.tensor, "transpose")
    if not (before and after and match.layout and _is_sound(match)):
        return
    layout = layout_of_rank(len(match.layout), is_channels_last=False) or ""
    is_plain = layout != match.layout and not (match.src.layout or match.dst.layout)
    orders = (axis_order(layout, match.layout), axis_order(match.layout, layout))
    if not is_plain or (before.axes, after.axes) != orders or before.x.rank != len(layout):
        return
    is_per_channel = any(end.quant and end.quant.axis is not None for end in (match.src, match.dst))
    if is_per_channel or not all(_are_stored_alike(t.x, t.y) for t in (before, after)):
        return
    match.nodes = [before, *match.nodes, after]
    match.src, match.dst = replace(match.src, tensor=before.x), replace(match.dst, tensor=after.y)
    match.shape, match.layout = before.x.shape, layout
    match.notes.append(f"It stands between two {before.operator}s, which make it channels-first.")


def axis_order(layout: str, wanted: str) -> tuple[int, ...]:
    """The permutation that takes one layout to another."""
    return tuple(map(layout.index, wanted))


def _are_stored_alike(x: Tensor, y: Tensor) -> bool:
    return (x.dtype, x.quant) == (y.dtype, y.quant)
