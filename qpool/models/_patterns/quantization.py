"""The patterns that find the dequantize before a float pool, and the quantize after it."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from qpool._core.config import activation_bounds
from qpool._core.graph import Graph, Node, Tensor
from qpool._core.tensor import (
    QuantParams,
    layout_of_rank,
    of_channel,
    scales_of,
    value_range,
    zero_points_of,
)
from qpool.models._patterns.match import End, Match
from qpool.models._patterns.neighbours import axis_order

_MOST_STEPS = 16  # of each walk, so that reading stays linear in the number of nodes
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


class _Way(NamedTuple):
    """A quantize or a dequantize, and the nodes between it and a pool, in running order."""

    converter: Node
    between: tuple[Node, ...]

    @property
    def working(self) -> list[Node]:
        return [node for node in self.between if not _does_nothing(node)]


def dequantize_and_quantize(match: Match) -> None:
    """Move the ends of a float pool out to the integers on either side of it."""
    if match.src.quant or (match.src.dtype is not None and match.src.dtype.kind != "f"):
        return
    before = _way_before(match.graph, match.src.tensor)
    if before:
        _take_gain(match)
    after = _way_after(match)
    if after and after.between and not before:  # a float pool, whatever becomes of its result
        after = None
    if before:
        _start_at_integers(match, before, may_transpose=after is not None)
    if after:
        _end_at_integers(match, after)
    if before:
        _check_values_are_integers(match, before)
    is_final = match.graph.has_integer_pools and not match.graph.is_optimized_on_load
    if before and after and is_final:
        match.notes.append(f"It is left in float, though it could run in {match.src.dtype}.")


def other_quantization(match: Match) -> None:
    """Fail a pool that would pass for a float one, and has rounded values on both sides."""
    if match.src.quant and match.dst.quant:
        return
    graph = match.graph

    def nearest(tensor: Tensor, kinds: tuple[str, ...], is_upstream: bool) -> Node | None:
        tensors = [tensor]
        for each in islice(tensors, _MOST_STEPS):
            for node in filter(
                None, [graph.producer(each)] if is_upstream else graph.readers(each)
            ):
                if node.kind in kinds:
                    return node
                is_affine = (
                    node.kind in _NEUTRAL
                    and node.outputs
                    and (node.constant is not None or not graph.producer(node.inputs[-1]))
                )
                if (
                    is_affine
                    or node.kind == "pad"
                    or (node.outputs and _commutes_with_rounding(graph, node))
                ):
                    tensors.append(node.x if is_upstream else node.y)
        return None

    pools = [node for node in match.nodes if node.kind in ("pool", "reduce")]
    if not (pools and pools[0].x.is_float):
        return
    before = nearest(pools[0].x, ("dequantize", "round"), is_upstream=True)
    after = nearest(pools[-1].y, ("quantize", "round"), is_upstream=False)
    is_max = match.config is not None and match.config.op == "max"
    # A max of integers is exact in any form, so it may be left in float.
    if before and after and not (is_max and match.src.quant):
        match.fail(
            f"it lies between {before.operator} and {after.operator}, which quantize it in a way "
            "that qpool cannot express"
        )


def _take_gain(match: Match) -> None:
    """Take in a constant factor between an average and its quantize."""
    graph, config = match.graph, match.config
    factor = graph.only_reader(match.dst.tensor, "multiply", "divide")
    if not (factor and config and config.op in ("avg", "mean")) or config.activation:
        return
    quantize = graph.only_reader(factor.y, "quantize")
    is_per_tensor = quantize and quantize.quant and quantize.quant.axis is None
    if is_per_tensor and factor.constant not in (None, 1) and factor.x.shape == factor.y.shape:
        assert factor.constant is not None
        if 0 < factor.constant < math.inf:
            match.gain = factor
            match.nodes.append(factor)
            match.dst = End.of(factor.y, None)
            match.notes.append(
                f"The {factor.operator} by {factor.constant:.8g} after it is read into its output "
                "scale."
            )


def _way_before(graph: Graph, x: Tensor) -> _Way | None:
    between: tuple[Node, ...] = ()
    while (node := graph.producer(x)) and len(between) < _MOST_STEPS:
        if node.kind == "dequantize":
            return _Way(node, between)
        if node.kind != "pad" and not _commutes_with_rounding(graph, node):
            break
        x, between = node.x, (node, *between)
    return None


def _way_after(match: Match) -> _Way | None:
    """The shortest way from a pool's result to a quantize."""
    waiting: deque[tuple[Tensor, tuple[Node, ...]]] = deque([(match.dst.tensor, ())])
    for _ in range(_MOST_STEPS):
        if not waiting:
            break
        tensor, between = waiting.popleft()
        for node in match.graph.readers(tensor):
            if node.x is not tensor or not node.outputs:
                continue
            if node.kind == "quantize":
                return _Way(node, between)
            if _commutes_with_rounding(match.graph, node):
                waiting.append((node.y, (*between, node)))
    return None


def _commutes_with_rounding(graph: Graph, node: Node) -> bool:
    """Whether a node only moves, picks or clamps values."""
    if node.kind == "pool":
        is_plain = node.config and node.config.op == "max" and node.config.activation is None
        return bool(is_plain) and not any(map(graph.is_used, node.outputs[1:]))
    return _does_nothing(node) or node.kind in ("reshape", "transpose", "select", "clamp")


def _does_nothing(node: Node) -> bool:
    keeps_shape = node.x.shape == node.y.shape
    is_neutral = node.kind in _NEUTRAL and node.constant == _NEUTRAL[node.kind]
    return node.kind == "identity" or (is_neutral and keeps_shape)


def _start_at_integers(match: Match, way: _Way, may_transpose: bool) -> None:
    src = _integer_end(match, way, way.converter.x, "before")
    # A clamp that cuts nothing off, and a reshape, leave the integers as they are.
    changing = [
        node
        for node in way.working
        if node.kind != "reshape" and not (node.bounds and not any(_cuts(src, node.bounds)))
    ]
    other = _other_layout(match)
    if may_transpose and _is_one_transpose(way, axis_order(other, match.layout or "")):
        src.layout, changing = other, [node for node in changing if node.kind != "transpose"]
    if changing:
        src = replace(src, tensor=match.src.tensor, layout=None)
    else:
        match.nodes = [way.converter, *way.between, *match.nodes]
    match.src = src
    _note_way(match, way, "before", is_outside=bool(changing))


def _end_at_integers(match: Match, way: _Way) -> None:
    dst, config = _integer_end(match, way, way.converter.y, "after"), match.config
    if config:
        low, high = activation_bounds(config)
        for least, most in (node.bounds for node in way.between if node.bounds):
            low, high = (min(max(bound, least), most) for bound in (low, high))
        if (low, high) != activation_bounds(config) and any(_cuts(dst, (low, high))):
            activation = "relu" if (low, high) == (0, math.inf) else (low, high)
            match.config = replace(config, activation=activation)
    changing = [node for node in way.working if node.kind not in ("reshape", "clamp")]
    other = _other_layout(match)
    if (
        config
        and config.keep_dims
        and _is_one_transpose(way, axis_order(match.layout or "", other))
    ):
        dst.layout, changing = other, []
    if changing:
        dst.tensor = match.dst.tensor
    else:
        match.nodes += [*way.between, way.converter]
    match.dst = dst
    _note_way(match, way, "after", is_outside=bool(changing))


def _integer_end(match: Match, way: _Way, integers: Tensor, side: str) -> End:
    converter = way.converter
    end = End(integers, integers.dtype, converter.quant, converter.problem or integers.problem)
    match.is_qdq = True
    moves_axes = any(node.kind not in ("clamp", "pad", "pool") for node in way.working)
    if end.quant and end.quant.axis is not None and moves_axes:
        end.quant, end.problem = None, "its per-axis quantization is for a tensor of another shape"
    if end.quant and end.quant.axis is not None and match.anchor.is_unbatched:
        end.quant = replace(end.quant, axis=end.quant.axis + 1)
    quantize = converter if side == "after" else match.graph.producer(integers, "quantize")
    quants = [node.quant for node in _pairs_in_a_row(match.graph, quantize)] if quantize else []
    if len(set(quants)) > 1 and end.dtype is not None:
        end.quant = reduce(lambda a, b: _merged(a, b, end.dtype), quants)
        match.has_merged_pairs = True
        if end.quant is None:
            end.problem = "it is next to two pairs in a row whose ranges share only 0"
        else:
            match.notes.append(
                f"The quantize-dequantize pairs in a row {side} it are taken as one, with scale "
                f"{end.quant.scale:.6g} and zero point {end.quant.zero_point}."
            )
    return end


def _other_layout(match: Match) -> str:
    layout = match.layout or ""
    return layout_of_rank(len(layout), not layout.endswith("C")) or ""


def _is_one_transpose(way: _Way, order: tuple[int, ...]) -> bool:
    """Whether all that moves values on the way is a transpose into this order."""
    moving = [node for node in way.working if node.kind != "clamp"]
    return len(moving) == 1 and moving[0].kind == "transpose" and moving[0].axes == order


def _note_way(match: Match, way: _Way, side: str, is_outside: bool) -> None:
    if names := " and ".join(node.operator for node in way.working):
        how = "Its quantization is read beyond" if is_outside else "It is read with"
        match.notes.append(f"{how} the {names} {side} it.")


def _stored(end: End, real: float) -> Any:
    """A real value as each channel of an end stores it, before it saturates."""
    with np.errstate(all="ignore"):
        steps = np.rint(np.float32(real) / np.array(scales_of(end.quant), np.float32))
    return steps + zero_points_of(end.quant)


def _range_of(end: End) -> tuple[int, int] | None:
    is_usable = end.quant and end.dtype is not None and end.dtype.kind in "iu"
    has_one_length = len(scales_of(end.quant)) == len(zero_points_of(end.quant))
    return value_range(end.dtype) if is_usable and has_one_length else None


def _cuts(end: End, bounds: tuple[float, float]) -> tuple[bool, bool]:
    """Whether each of two bounds cuts off some of an end's integers, or may."""
    if not (limits := _range_of(end)):
        return True, True
    return any(_stored(end, bounds[0]) > limits[0]), any(_stored(end, bounds[1]) < limits[1])


def _check_values_are_integers(match: Match, way: _Way) -> None:
    """Mark the match if a pad or a clamp gives the pool a value that no integer stands for."""
    src, config, limits = match.src, match.config, _range_of(match.src)
    if limits is None or config is None or (match.dst.quant is None and config.op != "max"):
        return
    values = [config.pad_value] if config.pad_value is not None else []
    for node in way.between:
        if node.bounds:
            values += [
                b for b, cuts in zip(node.bounds, _cuts(src, node.bounds), strict=True) if cuts
            ]
        elif node.kind == "pad" and node.attributes.get("mode", "constant") == "constant":
            values.append(math.nan if node.constant is None else node.constant)
    # Rounding keeps order, so it does not change which element is the greatest.
    keeps_integers = (match.dst.dtype, match.dst.quant) == (src.dtype, src.quant)
    if config.op == "max" and keeps_integers and not np.isnan(values).any():
        return
    for value in values:
        centred = np.float32(np.clip(_stored(src, value), *limits) - zero_points_of(src.quant))
        with np.errstate(all="ignore"):
            if np.any(centred * np.array(scales_of(src.quant), np.float32) != value):
                match.unmodelled = (
                    "a pad or a clamp before a pool, whose value no integer stands for"
                )


def _pairs_in_a_row(graph: Graph, quantize: Node) -> list[Node]:
    """The quantize of each pair in a row with this one's. An optimizer makes them one."""

    def next_pair(node: Node) -> Node | None:
        dequantize = graph.only_reader(node.y, "dequantize")
        later = graph.only_reader(dequantize.y, "quantize") if dequantize else None
        if later is None or not (is_pair(node) and is_pair(later)):
            return None
        return later if later.y.dtype == node.y.dtype and later.x.dtype == "float32" else None

    def is_pair(node: Node) -> bool:
        quant, readers = node.quant, graph.readers(node.y)[:_MOST_STEPS]
        if not (quant and quant.axis is None and 0 < of_channel(quant, 0)[0] < math.inf):
            return False
        is_undone = all(each.kind == "dequantize" and each.quant == quant for each in readers)
        return is_undone and graph.is_used(node.y) and not graph.is_output(node.y)

    row = [quantize]
    while graph.is_optimized_on_load and len(row) < _MOST_STEPS:
        dequantize = graph.producer(row[0].x, "dequantize")
        earlier = graph.producer(dequantize.x, "quantize") if dequantize else None
        if earlier and next_pair(earlier) is row[0]:
            row.insert(0, earlier)
        elif later := next_pair(row[-1]):
            row.append(later)
        else:
            break
    return row


def _merged(
    first: QuantParams | None, second: QuantParams | None, dtype: Any
) -> QuantParams | None:
    """The parameters for the range that two pairs have in common, computed in float32."""
    if first is None or first == second:
        return first
    ends = np.array(value_range(dtype))
    with np.errstate(all="ignore"):
        ranges = [
            (ends - z).astype(np.float32) * np.float32(s)
            for s, z in (of_channel(q, 0) for q in (first, second))
        ]
        low, high = max(each[0] for each in ranges), min(each[1] for each in ranges)
        scale = (high - low) / np.float32(ends[1] - ends[0])
        zero_point = float(np.float32(ends[0]) - low / scale)
    if not math.isfinite(zero_point):
        return None
    return QuantParams(float(scale), int(math.copysign(abs(zero_point) + 0.5, zero_point)))
