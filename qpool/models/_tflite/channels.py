"""Finds which axis of a tensor holds the channels. A TFLite file does not say."""

from __future__ import annotations

from qpool.models._problems import FirstProblem
from qpool.models._tflite.graph import Graph, Operator, Tensor
from qpool.models._tflite.steps import ARGMAX_POOL, POOLS, REDUCTIONS

_CHANNELS_LAST = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "CONV_3D_TRANSPOSE"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
    *("FULLY_CONNECTED", ARGMAX_POOL, *POOLS),
)
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_MIXES_AXES = ("BATCH_MATMUL", "GATHER", "GATHER_ND")


def channel_axes(graph: Graph) -> dict[Tensor, int]:
    """The channel axis of each tensor that can be followed from a convolution, or the like."""
    known: dict[Tensor, int] = {}
    for operator in graph.operators:
        tensors = (*operator.inputs[:1], *operator.outputs[:1])
        if len(tensors) == 2 and None not in tensors:
            axis = FirstProblem().attempt(_of_output, operator, known)
            if axis is not None and 0 < axis < operator.y.rank:
                known[operator.y] = axis
    return known


def _of_output(operator: Operator, known: dict[Tensor, int]) -> int | None:
    x, y = operator.x, operator.y
    if operator.kind in _CHANNELS_LAST:
        return y.rank - 1
    if operator.kind in _RESHAPES:
        return _after_reshape(x, y, known.get(x))
    if operator.kind == "TRANSPOSE":
        order = operator.input(1).integers or []
        return order.index(known[x]) if known.get(x) in order else None
    if operator.kind in REDUCTIONS and y.rank < x.rank and x in known:
        dropped = {axis % x.rank for axis in operator.input(1).integers or []}
        kept = [axis for axis in range(x.rank) if axis not in dropped]
        return kept.index(known[x]) if known[x] in kept else None
    if operator.kind in _MIXES_AXES:
        return None
    alike = (known[each] for each in operator.inputs if each in known and each.rank == y.rank)
    return next(alike, None)


def _after_reshape(x: Tensor, y: Tensor, axis: int | None) -> int | None:
    """Channels stay first or last if their size does. `flatten(2)` shows that they are first."""
    before, after = x.shape or (), y.shape or ()
    if min(len(before), len(after)) < 2:
        return None
    if axis == len(before) - 1:
        if before[-1] == after[-1]:
            return len(after) - 1
        is_one_pixel = set(before[1:-1]) <= {1} and after[1] == before[-1]
        return 1 if is_one_pixel else None
    flattens_a_plane = len(before) > len(after) == 3 and before[-1] != after[-1]
    if before[1] == after[1] and (axis == 1 or (axis is None and flattens_a_plane)):
        return 1
    return None
