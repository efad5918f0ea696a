"""The patterns at which a pooling node starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from qpool._core.config import PoolConfig
from qpool._core.graph import Graph, Kind, Node, Tensor
from qpool._core.tensor import POOLED_LAYOUTS, layout_of_rank, of_channel, spatial_axes
from qpool.models._node import Step
from qpool.models._patterns.channels import ChannelAxes, Channels
from qpool.models._patterns.match import Match

_MAX_POOLED_RANK = 5
# How far a factor may be from 1 / elements: a float16 constant's rounding, or an 8-bit one's.
_FLOAT_TOLERANCE, _QUANTIZED_TOLERANCE = 2**-10, 2**-7
_MOST_SEARCHED = 32  # tensors each way, since a normalization takes only a few operators
_CONVERTS = ("identity", "quantize", "dequantize")
# From the tensor that is normalized to the reduction, as a variance squares it.
_PREPARES = (*_CONVERTS, "reshape", "subtract", "multiply", "square", "abs", "round", "math")
# From the reduction to where it is applied, as a variance becomes 1 / sqrt(variance + epsilon).
_FINISHES = (*_PREPARES, "add", "divide", "clamp", "select")
_APPLIES = ("subtract", "divide", "multiply", "square")


def pool_operator(graph: Graph, node: Node, _channels: ChannelAxes) -> Match | None:
    """An operator that pools in windows, or the whole plane."""
    if node.kind != "pool":
        return None
    config, shape = node.config, node.x.shape
    if shape is None:  # the kernel or the output may still tell the rank
        rank = (
            2 + len(config.kernel) if config and isinstance(config.kernel, tuple) else node.y.rank
        )
        shape = (None,) * rank or None
    elif node.is_unbatched:
        shape = (1, *shape)
    match = Match.of(graph, [node], node.channel_axis == -1, shape)
    match.config = config
    match.has_indices = any(map(graph.is_used, node.outputs[1:]))
    if match.layout:
        match.steps = [_step(node, match.layout)]
    return match


def opaque_operator(graph: Graph, node: Node, _channels: ChannelAxes) -> Match | None:
    """An operator that may pool, or hold a pool, and that qpool cannot look into."""
    if node.kind != "opaque":
        return None
    return Match.of(graph, [node], node.channel_axis == -1 or graph.channels_last)


def gathered_windows(graph: Graph, node: Node, _channels: ChannelAxes) -> Match | None:
    """The gathers that PyTorch exports for an adaptive average whose sizes do not divide.

    The indices have two axes for each spatial one: the outputs, and the elements of each window.
    """
    indices = node.inputs[-1].shape if node.kind == "gather" else None
    if not indices or indices[-1] not in (1, 2, 3) or len(indices) != 2 * (indices[-1] or 0) + 1:
        return None
    nodes, inside = [node], {node.y}
    for each in nodes:
        for reader in graph.readers(each.y):
            if not reader.outputs or reader.y in inside:
                continue
            if reader.kind in ("reduce", "divide", "multiply"):
                before = graph.producer(node.x, "transpose")
                match = Match.of(graph, [*filter(None, [before]), *nodes, reader], False)
                match.anchor = node
                match.problem = (
                    "it is an adaptive average whose sizes do not divide, which PyTorch exports as "
                    "gathers: no runtime sees a pool here"
                )
                return match
            awaits_an_addend = reader.kind == "add" and not inside.issuperset(reader.inputs)
            if reader.kind not in ("layer", "pool", "other") and not awaits_an_addend:
                nodes.append(reader)
                inside.add(reader.y)
    return None


class _Reduction(NamedTuple):
    """One of several reductions in a row. Axes are numbered as in the input of the first."""

    node: Node
    present: tuple[int, ...]
    reduced: frozenset[int]
    factor: Node | None  # the multiplication or division that makes a mean of the sums so far

    @property
    def nodes(self) -> list[Node]:
        return [self.node, self.factor] if self.factor else [self.node]


def reductions(graph: Graph, node: Node, channels: ChannelAxes) -> Match | None:
    """A mean, max or sum over spatial axes: in one operator or several, or a sum and a factor."""
    if node.kind != "reduce":
        return None
    if node.axes is None or node.x.shape is None or node.x.rank > _MAX_POOLED_RANK:
        return _unread_reduction(graph, node)
    row = _reductions_in_a_row(graph, node)
    while row:
        if layout := _pooled_layout(graph, row, channels.get(node.x)):
            match = _match_of(graph, row, layout)
            match.channels = channels.get(node.x)
            return match
        row.pop()
    return None


def _unread_reduction(graph: Graph, node: Node) -> Match | None:
    """A reduction whose axes or rank leave open whether it pools."""
    axes, rank = node.axes, node.x.rank
    if _normalizes(graph, node, node.y):
        return None
    match = Match.of(graph, [node], graph.channels_last)
    if axes is None:
        return match if match.layout or node.x.shape is None else None
    if rank > _MAX_POOLED_RANK:
        match.problem = f"it reduces a tensor of rank {rank}, whose axes may be a pool's windows"
        channel_axis = rank - 1 if graph.channels_last else 1
        return match if axes and not {0, channel_axis} & set(axes) else None
    match.config = node.config
    layouts = (each for each in POOLED_LAYOUTS if each != "NCW")
    may_pool = any({a % len(each) for a in axes} == set(spatial_axes(each)) for each in layouts)
    return match if may_pool else None


def _reductions_in_a_row(graph: Graph, first: Node) -> list[_Reduction]:
    """The reductions of one kind that follow each other, each over axes of its own."""
    shape = first.x.shape or ()
    present = tuple(range(len(shape)))
    row: list[_Reduction] = []
    undivided: list[int | None] = []  # the sizes that are summed over, and not yet divided by
    node: Node | None = first
    while node and node.config and node.axes and set(node.axes) <= set(range(len(present))):
        reduced = frozenset(present[axis] for axis in node.axes)
        if row and (reduced & _all_reduced(row) or not _continues(first, node)):
            break
        factor = None
        if node.config.op == "sum":
            undivided += [shape[axis] for axis in reduced]
            factor = _factor_after(graph, node, undivided)
        row.append(_Reduction(node, present, reduced, factor))
        if factor:
            undivided = []
        if not node.config.keep_dims:
            present = tuple(axis for axis in present if axis not in reduced)
        node = graph.only_reader((factor or node).y, "reduce")
    # A mean that is then summed is two pools.
    while any(each.factor for each in row) and not row[-1].factor:
        row.pop()
    return row


def _all_reduced(row: list[_Reduction]) -> set[int]:
    return {axis for each in row for axis in each.reduced}


def _continues(first: Node, node: Node) -> bool:
    """Whether a later reduction belongs to the first. A mean of bare integers stands alone."""
    assert first.config
    rounds_bare_integers = first.config.op == "mean" and not (first.x.is_float or first.quant)
    is_alike = node.operator == first.operator and not node.problem
    return is_alike and not rounds_bare_integers and _can_lie_inside(node, first)


def _can_lie_inside(node: Node, first: Node) -> bool:
    """Whether a node's input is sound. Only the two ends of a match are validated."""
    quant = node.quant
    if node.x.problem or node.x.dtype != first.x.dtype or (quant is None) != (first.quant is None):
        return False
    return quant is None or (quant.axis is None and 0 < of_channel(quant, 0)[0] < math.inf)


def _factor_after(graph: Graph, total: Node, sizes: list[int | None]) -> Node | None:
    """The multiplication or division by a constant that divides a sum by its elements."""
    node = graph.only_reader(total.y, "multiply", "divide")
    if node is None or node.constant is None or None in sizes or not _can_lie_inside(node, total):
        return None
    if node.y.rank != total.y.rank or node.y.dtype != total.y.dtype:
        return None
    if not (total.y.is_float or node.quant):
        return None
    scale, zero_point = of_channel(node.constant_quant, 0)
    value, elements = (node.constant - zero_point) * scale, math.prod(size or 0 for size in sizes)
    product, expected = (value * elements, 1) if node.kind == "multiply" else (value, elements)
    tolerance = _QUANTIZED_TOLERANCE if node.constant_quant else _FLOAT_TOLERANCE
    return node if elements and math.isclose(product, expected, rel_tol=tolerance) else None


def _pooled_layout(graph: Graph, row: list[_Reduction], channels: Channels | None) -> str | None:
    """The layout in which the reductions are a pool, if there is one."""
    first, reduced = row[0].node, _all_reduced(row)
    rank = first.x.rank
    for channels_last in (graph.channels_last, not graph.channels_last):
        layout = layout_of_rank(rank, channels_last)
        if layout is None or not reduced <= set(spatial_axes(layout)):
            continue
        is_global = reduced == set(spatial_axes(layout))
        if channels and channels.axis == layout.index("C"):
            is_pool = True
        elif channels and not channels.is_guess:
            is_pool = False
        elif layout == "NCW":  # the last of three axes mostly holds features, reduced in float
            is_quantized = bool(graph.producer(first.x, "dequantize"))
            is_pool = is_quantized and channels is None and not graph.channels_last
        else:
            is_usual = channels_last == graph.channels_last
            is_pool = is_global or (channels is None and (is_usual or len(reduced) > 1))
        # Converters write an instance normalization's mean as a global average of this kind.
        is_plain = is_global and channels_last and first.config and first.config.op != "sum"
        if is_pool and (is_plain or not _normalizes(graph, first, row[-1].nodes[-1].y)):
            return layout
    return None


def _match_of(graph: Graph, row: list[_Reduction], layout: str) -> Match:
    nodes = [node for each in row for node in each.nodes]
    match, first = Match.of(graph, nodes, layout.endswith("C")), nodes[0]
    assert first.config
    op, reduced = "mean" if row[-1].factor else first.config.op, _all_reduced(row)
    kernel = [(first.x.shape or ())[a] if a in reduced else 1 for a in spatial_axes(layout)]
    if reduced == set(spatial_axes(layout)):
        keep_dims = any(each.node.config and each.node.config.keep_dims for each in row)
        match.config = PoolConfig(op, "global", keep_dims=keep_dims)
    elif None in kernel:
        match.fail("it reduces only some spatial axes, and the size of one is dynamic")
    else:
        match.config = PoolConfig(op, [size or 0 for size in kernel])
    earlier = ""
    for each in row:
        present = "".join(layout[axis] for axis in each.present)
        letters = "".join(layout[axis] for axis in sorted(each.reduced))
        match.steps.append(_step(each.node, present, letters, earlier))
        earlier += letters
        if each.factor:
            match.steps.append(_step(each.factor, present, "", earlier))
    if len(nodes) > 1:
        match.notes.append(f"The file has it as {', then '.join(n.operator for n in nodes)}.")
    return match


def _step(node: Node, layout: str, reduced: str = "", earlier: str = "") -> Step:
    step = Step(node, layout, reduced, earlier, quant=node.quant, out_quant=node.out_quant)
    if node.x.dtype is None or node.y.dtype is None:
        return step
    return step._replace(dtype=node.x.dtype, out_dtype=node.y.dtype)


def _normalizes(graph: Graph, first: Node, statistic: Tensor) -> bool:
    """Whether a reduction is a distance, or its result shifts or scales what it was taken from."""

    def upstream(kinds: tuple[str, ...]) -> Callable[[Tensor], Iterable[Tensor]]:
        return lambda y: [node.x] if (node := graph.producer(y)) and node.kind in kinds else []

    def downstream(kinds: tuple[str, ...]) -> Callable[[Tensor], Iterable[Tensor]]:
        return lambda x: (node.y for node in readers(x) if node.kind in kinds and node.outputs)

    def readers(tensor: Tensor) -> list[Node]:
        return graph.readers(tensor)[:_MOST_SEARCHED]

    def maker(tensor: Tensor, kind: Kind) -> Node | None:
        return graph.producer(_reach(tensor, upstream(_CONVERTS))[-1], kind)

    magnitude = maker(first.x, "abs")
    if maker(first.x, "square") or (magnitude and maker(magnitude.x, "subtract")):
        return True
    originals = _reach(first.x, upstream(_PREPARES))
    # A quantizer may give each reader of a tensor a pair of its own.
    copies = {copy for each in originals for copy in _reach(each, downstream(_CONVERTS))}
    return any(
        node.kind in _APPLIES and any(x in copies for x in node.inputs if x is not value)
        for value in _reach(statistic, downstream(_FINISHES))
        for node in readers(value)
    )


def _reach(start: Tensor, next_to: Callable[[Tensor], Iterable[Tensor]]) -> list[Tensor]:
    """The nearest tensors that are reached from `start` by repeating a move."""
    found = [start]
    for tensor in found:
        fresh = (each for each in next_to(tensor) if each not in found)
        found.extend(islice(fresh, _MOST_SEARCHED - len(found)))
    return found
