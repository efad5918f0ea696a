"""Pools that are spelled as reductions: in one step or several, and as a sum with a factor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qpool._core.config import PoolConfig
from qpool._core.tensor import POOLED_LAYOUTS, spatial_axes
from qpool.models._onnx.channels import (
    SEQUENCE_RANK,
    channels_of,
    flattened_channel_axis,
    reduced_axes,
)
from qpool.models._onnx.configs import REDUCTIONS
from qpool.models._onnx.constants import constant
from qpool.models._onnx.graph import (
    FLOATS,
    attributes_of,
    element_of,
    only_reader,
    operator_of,
    shape_of,
)
from qpool.models._onnx.normalizations import normalizes
from qpool.models._onnx.spelling import Spelling, operands
from qpool.models._problems import Unreadable
from qpool.models._shapes import Shape, layouts_pooled_by

REDUCE_KEEPS_DIMS = 1  # the default of the attribute
MAX_POOLED_RANK = 5


@dataclass(frozen=True)
class _Reduction:
    """Steps that together reduce some axes of `x`."""

    steps: tuple[ir.Node, ...]
    x: ir.Value
    shape: Shape
    axes: frozenset[int]
    # The axes of `x` that the result still has, if only with a size of 1.
    remaining: tuple[int, ...]
    axes_by_step: tuple[frozenset[int], ...] = ()

    @property
    def y(self) -> ir.Value:
        return self.steps[-1].outputs[0]


def read_reduction(node: ir.Node, x: ir.Value, y: ir.Value) -> Spelling | None:
    """The pool that starts with this reduction, or None if the reduction does not pool."""
    shape = shape_of(x)
    unread = Spelling(node, (node,), x, y, shape=shape)
    if normalizes(x, y):
        return None
    try:
        axes = reduced_axes(node)
    except Unreadable as error:
        may_pool = layouts_pooled_by(None, shape, POOLED_LAYOUTS)
        return replace(unread, problem=str(error)) if may_pool else None
    if shape is None:
        return _read_without_rank(unread, axes)
    if not axes or not set(axes) <= set(range(1, len(shape))):
        return None
    if len(shape) > MAX_POOLED_RANK:
        problem = f"it reduces a tensor of rank {len(shape)}, whose axes may be a pool's windows"
        return None if 1 in axes else replace(unread, problem=problem)

    whole = _Reduction((), x, shape, frozenset(), tuple(range(len(shape))))
    reduction = _followed_by(whole, node, axes)
    layout = _layout(reduction)
    while longer := _with_next_step(reduction):
        if (longer_layout := _layout(longer)) is None and layout is not None:
            break
        reduction, layout = longer, longer_layout
    if layout is None or normalizes(x, reduction.y):
        return None
    pool = _with_flattening(_as_pool(reduction, layout))
    return _with_factor(pool, reduction) if node.op_type == "ReduceSum" else pool


def _keeps_dims(node: ir.Node) -> bool:
    return bool(attributes_of(node).get("keepdims", REDUCE_KEEPS_DIMS))


def _read_without_rank(unread: Spelling, axes: list[int]) -> Spelling | None:
    """A reduction that is a global pool at some rank. That its own is unknown is its problem."""
    layouts = [each for each in layouts_pooled_by(axes, None, POOLED_LAYOUTS) if each != "NCW"]
    if not layouts:
        return None
    op = REDUCTIONS[operator_of(unread.node)]
    return replace(unread, config=PoolConfig(op, "global", keep_dims=_keeps_dims(unread.node)))


def _followed_by(reduction: _Reduction, node: ir.Node, axes: list[int]) -> _Reduction:
    """The reduction with one more step, whose `axes` are those of the result so far."""
    added = {reduction.remaining[axis] for axis in axes}
    remaining = reduction.remaining
    if not _keeps_dims(node):
        remaining = tuple(axis for axis in remaining if axis not in added)
    steps = (*reduction.steps, node)
    by_step = (*reduction.axes_by_step, frozenset(added))
    return replace(
        reduction,
        steps=steps,
        axes=reduction.axes | added,
        remaining=remaining,
        axes_by_step=by_step,
    )


def _with_next_step(reduction: _Reduction) -> _Reduction | None:
    """Join a like reduction of other axes, if nothing is rounded to an integer between the two."""
    first, after = reduction.steps[0], only_reader(reduction.y)
    if after is None or operator_of(after) != operator_of(first) or not operands(after):
        return None
    rounds = "Mean" in first.op_type and element_of(reduction.x) not in FLOATS
    if rounds or after.inputs[0] is not reduction.y:
        return None
    try:
        axes = reduced_axes(after)
    except Unreadable:
        return None
    if not axes or not set(axes) <= set(range(1, len(reduction.remaining))):
        return None
    longer = _followed_by(reduction, after, axes)
    return longer if longer.axes != reduction.axes else None


def _layout(reduction: _Reduction) -> str | None:
    """The layout in which only spatial axes are reduced, if the tensor may have one."""
    rank, channels = len(reduction.shape), channels_of(reduction.x)
    for layout in sorted(POOLED_LAYOUTS, key=lambda each: each.index("C")):
        spatial = set(spatial_axes(layout))
        if len(layout) != rank or not reduction.axes <= spatial:
            continue
        if channels and channels.axis == layout.index("C"):
            return layout
        if channels and not channels.is_guess:
            continue
        if reduction.axes == spatial:
            # The last of three axes mostly holds features, whose reductions stay in float.
            if layout != "NCW" or (channels is None and _is_dequantized(reduction.x)):
                return layout
        elif channels is None and layout.startswith("NC"):  # ONNX's usual order
            return layout
    return None


def _is_dequantized(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and producer.op_type == "DequantizeLinear"


def _as_pool(reduction: _Reduction, layout: str) -> Spelling:
    first, shape, spatial = reduction.steps[0], reduction.shape, spatial_axes(layout)
    op = REDUCTIONS[operator_of(first)]
    config, problem, notes = None, None, []
    if len(reduction.steps) > 1:
        notes.append(f"it is spelled as {len(reduction.steps)} {first.op_type} nodes in a row")
    kernel = [shape[axis] if axis in reduction.axes else 1 for axis in spatial]
    if reduction.axes == set(spatial):
        config = PoolConfig(op, "global", keep_dims=len(reduction.remaining) > 2)
    elif None in kernel:
        problem = "it pools only some spatial axes, and their sizes are dynamic"
    else:
        config = PoolConfig(op, [size or 0 for size in kernel])
    if 2 < len(reduction.remaining) < len(shape):
        notes.append("the model drops an axis of size 1 from the result")
    return Spelling(
        first,
        reduction.steps,
        reduction.x,
        reduction.y,
        config,
        shape,
        channels_last=layout.endswith("C"),
        problem=problem,
        notes=tuple(notes),
        axes_by_step=tuple(
            tuple(sorted(map(spatial.index, axes))) for axes in reduction.axes_by_step
        ),
    )


def _with_flattening(pool: Spelling) -> Spelling:
    """Take in a Reshape that joins the spatial axes just before the reduction."""
    reshape = pool.x.producer()
    if reshape is None or only_reader(pool.x) is not pool.node or pool.config is None:
        return pool
    channel_axis = SEQUENCE_RANK - 1 if pool.channels_last else 1
    if flattened_channel_axis(reshape) != channel_axis or not (ends := operands(reshape)):
        return pool
    shape = shape_of(ends[0]) or ()
    if len(shape) > MAX_POOLED_RANK or pool.node.op_type.startswith("QLinear"):
        return pool
    notes = (*pool.notes, "a Reshape joins its spatial axes into one first")
    return replace(
        pool, steps=(reshape, *pool.steps), x=ends[0], shape=shape, notes=notes, axes_by_step=()
    )


def _with_factor(pool: Spelling, reduction: _Reduction) -> Spelling:
    """A sum is a mean if it is then divided by its number of cells, or scaled to that effect."""
    after = only_reader(pool.y)
    cells = math.prod(reduction.shape[axis] or 0 for axis in reduction.axes)
    if after is None or operator_of(after) not in ("Div", "Mul") or not operands(after):
        return pool
    if pool.config is None or not cells or element_of(pool.y) not in FLOATS:
        return pool
    if len(after.inputs) != 2 or (after.op_type == "Div" and after.inputs[0] is not pool.y):
        return pool
    other = after.inputs[1] if after.inputs[0] is pool.y else after.inputs[0]
    try:
        factor = constant(other, "its factor")
    except Unreadable:
        return pool
    if factor.size != 1 or factor.ndim > len(reduction.remaining) or factor.dtype.kind != "f":
        return pool
    wanted = cells if after.op_type == "Div" else 1 / cells
    with np.errstate(over="ignore"):
        if factor.item() != factor.dtype.type(wanted).item():
            return pool
    return replace(
        pool,
        steps=(*pool.steps, after),
        y=after.outputs[0],
        config=replace(pool.config, op="mean"),
        notes=(*pool.notes, f"it is spelled as a ReduceSum and a {after.op_type}"),
    )
