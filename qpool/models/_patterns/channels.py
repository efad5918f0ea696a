"""Which axis of a tensor holds its channels. No format records that, so the nodes upstream tell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qpool._core.graph import Graph, Node, Tensor

SEQUENCE_RANK = 3
_MIXES_AXES = ("layer", "gather", "opaque", "other")


class Channels(NamedTuple):
    """What a node upstream says of a tensor. Of several, the least is the one to believe."""

    is_guess: bool
    distance: int
    axis: int


ChannelAxes = Mapping[Tensor, Channels]


def channel_axes(graph: Graph) -> ChannelAxes:
    """The channels of each tensor that can be followed from a convolution, or the like."""
    known: dict[Tensor, Channels] = {}
    for node in graph.nodes:
        for y in node.outputs:
            if y.rank >= 2 and (found := _after(graph, node, y.rank, known)):
                known[y] = found
    return known


def _after(graph: Graph, node: Node, rank: int, known: ChannelAxes) -> Channels | None:
    if node.channel_axis is not None:
        return Channels(node.is_channel_axis_likely, 0, node.channel_axis % rank)
    if node.kind in _MIXES_AXES:
        return None
    before = known.get(node.x)
    if node.kind == "reshape":
        axis = axis_after_reshape(graph, node, before)
    elif node.kind == "transpose":
        order = node.axes or ()
        axis = order.index(before.axis) if before and before.axis in order else None
    elif node.kind == "reduce":
        axis = _axis_after_reduction(graph, node, before)
    else:
        alike = (known[x] for x in node.inputs if x in known and x.rank == rank)
        before = min(alike, default=None)
        axis = before.axis if before else None
    if axis is None or not 0 < axis < rank:
        return None
    return (
        Channels(before.is_guess, before.distance + 1, axis) if before else Channels(True, 0, axis)
    )


def axis_after_reshape(graph: Graph, node: Node, before: Channels | None) -> int | None:
    """Channels stay first or last if their size does. Flattening a plane shows which they are."""
    old, new = node.x.shape or (), node.y.shape or ()
    if min(len(old), len(new)) < 2:
        return None
    stays_first = old[1] is not None and old[1] == new[1]
    stays_last = old[-1] is not None and old[-1] == new[-1]
    if before is None:
        is_batch_sure = old[0] == new[0] and (old[0] is not None or None not in new[1:])
        if not (is_batch_sure and len(old) > len(new) == SEQUENCE_RANK):
            return None
        stays_first = stays_first and not (stays_last and graph.channels_last)
        return 1 if stays_first else len(new) - 1 if stays_last else None
    if before.axis == len(old) - 1 and stays_last:
        return len(new) - 1
    is_one_pixel = before.axis == len(old) - 1 and set(old[1:-1]) <= {1} and new[1] == old[-1]
    return 1 if is_one_pixel or (before.axis == 1 and stays_first) else None


def _axis_after_reduction(graph: Graph, node: Node, before: Channels | None) -> int | None:
    """Where a reduction leaves the channels. With no sign, an image has the format's layout."""
    rank = node.x.rank
    if node.axes is None or (before is None and rank <= SEQUENCE_RANK):
        return None
    axis = before.axis if before else rank - 1 if graph.channels_last else 1
    if axis in node.axes:
        return None
    return axis if node.y.rank == rank else axis - sum(each < axis for each in node.axes)
