"""Goes from a pool as it is spelled to its quantized ends."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from qpool._core.config import PoolConfig
from qpool._core.geometry import requested_axes
from qpool._core.tensor import QuantParams
from qpool.models._onnx import neighbours
from qpool.models._onnx.graph import (
    FLOATS,
    attributes_of,
    element_of,
    input_of,
    operator_of,
    opset_of,
    shape_of,
    size_of,
)
from qpool.models._onnx.grid import Grid, with_clamps
from qpool.models._onnx.neighbours import CLAMPS, RESHAPES, Way, does_nothing
from qpool.models._onnx.padding import pad_value, with_pad
from qpool.models._onnx.pairs import Pairing, pairing_of
from qpool.models._onnx.quantization import (
    DEQUANTIZE,
    QLINEAR_POOL_OUTPUT_SCALE,
    SCALE_INPUT,
    QuantSource,
    traced_source,
)
from qpool.models._onnx.spelling import Spelling
from qpool.models._onnx.surroundings import QuantizedEnd, Surroundings
from qpool.models._problems import FirstProblem, Unreadable

_PAD_AXES_INPUT = 3
_QUANTIZED_TYPES = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16, ir.DataType.INT16)


@dataclass(frozen=True)
class End:
    """The tensor that a node's `src` or `dst` describes."""

    value: ir.Value
    element: int  # one of ONNX's types; 0 if unknown
    source: QuantSource | None = None
    merged: QuantParams | None = None  # takes the place of the source's parameters
    is_transposed: bool = False  # whether it has the channels last, and the pool has them first

    def read_quant(self) -> QuantParams | None:
        return self.merged or (self.source.read() if self.source else None)


@dataclass(frozen=True)
class Ends:
    """A pool with what surrounds it, from `src` to `dst`."""

    src: End
    dst: End
    # The spelling's, with any neighbour that it has absorbed.
    config: PoolConfig | None
    details: Surroundings
    # The nodes between the ends, other than the spelling's steps.
    neighbours: tuple[ir.Node, ...] = ()
    notes: tuple[str, ...] = ()
    is_qdq: bool = False
    problem: str | None = None


def ends_of(pool: Spelling) -> Ends:
    """The pool's input and output, or the integers beyond a DequantizeLinear or QuantizeLinear."""
    ends = _own_ends(pool)
    if ends.src.source:
        return ends
    before, after = neighbours.way_before(ends.src.value), neighbours.way_after(pool.y)
    if after and after.between and not before:  # a float pool, whatever becomes of its result
        after = None
    try:
        if before:
            ends = _from_integers(ends, pool, before, may_transpose=after is not None)
        if after:
            ends = _to_integers(ends, pool, after)
    except Unreadable as error:
        return replace(ends, problem=str(error))
    if _folds_despite_ceil_mode(pool):
        ends = _with_pad_folded_at_home(ends)
    return _checked_for_values_between_steps(ends, pool, before) if before else ends


def _own_ends(pool: Spelling) -> Ends:
    """The tensors of the pool's own operators, with the quantization that bare integers have."""
    x, y, node = pool.x, pool.y, pool.node
    details = Surroundings(
        tuple(step.op_type for step in pool.steps if _computes(step)),
        opset_of(node),
        is_result_shared=neighbours.is_shared(y),
        axes_by_step=pool.axes_by_step,
        has_pad=any(step.op_type == "Pad" for step in pool.steps),
        has_folded_pad=_is_folded_pad(pool.steps[0], pool),
        has_dilations="dilations" in node.attributes,
    )
    element = element_of(x) or element_of(y)
    src, dst = End(x, element), End(y, element)
    if node.op_type.startswith("QLinear"):
        sources = QuantSource(node, SCALE_INPUT), QuantSource(node, QLINEAR_POOL_OUTPUT_SCALE)
        src = End(x, sources[0].element() or element, sources[0])
        dst = End(y, src.element, sources[1])
        details = replace(details, before=_spelled(sources[0]), after=_spelled(sources[1]))
    elif "Max" in node.op_type and element not in FLOATS and (source := traced_source(x)):
        src = End(x, source.element() or element, source)
        dst = End(y, src.element, source)
    return Ends(src, dst, pool.config, details)


def _computes(node: ir.Node) -> bool:
    return node.op_type not in (*RESHAPES, "Transpose", "Identity", "Pad")


def _is_folded_pad(node: ir.Node, pool: Spelling) -> bool:
    """Whether ONNX Runtime makes a Pad, which the configuration has absorbed, counted padding."""
    if node.op_type != "Pad" or pool.node.op_type != "AveragePool":
        return False
    value = pad_value(node)
    has_zero_bits = value == 0 and math.copysign(1, value) > 0
    is_explicit = attributes_of(pool.node).get("auto_pad", "NOTSET") == "NOTSET"
    has_axes = len(node.inputs) > _PAD_AXES_INPUT
    is_shared = neighbours.is_shared(node.outputs[0])
    return has_zero_bits and is_explicit and not has_axes and is_shared is False


def _folds_despite_ceil_mode(pool: Spelling) -> bool:
    """Whether a Pad that stays outside, for the pool's `ceil_mode`, is folded by ONNX Runtime.

    It is if it adds cells only at the start of each axis.
    """
    config = pool.config
    if config is None or not config.ceil_mode:
        return False
    padded = with_pad(replace(pool, config=replace(config, ceil_mode=False)))
    if not (padded.config and padded.shape and _is_folded_pad(padded.steps[0], padded)):
        return False
    sizes = (1,) * (len(padded.shape) - 2)
    both = zip(requested_axes(config, sizes), requested_axes(padded.config, sizes), strict=True)
    return all(own.after == with_the_pad.after for own, with_the_pad in both)


def _with_pad_folded_at_home(ends: Ends) -> Ends:
    before = ends.details.before
    details = replace(
        ends.details,
        before=replace(before, steps=before.steps[:-1]) if before else None,
        has_folded_pad=True,
        unmodelled="a Pad that it folds into an average with ceil_mode, which can move its windows",
    )
    return replace(ends, details=details)


def _from_integers(ends: Ends, pool: Spelling, way: Way, may_transpose: bool) -> Ends:
    """The ends with `src` moved back to the integers that a DequantizeLinear reads."""
    integers, pairing = input_of(way.converter, 0), pairing_of(way.converter)
    assert integers
    src = _integer_end(integers, way, pairing)
    # A clamp that cuts nothing off, and a reshape, leave the integers as they are.
    changing = [
        node
        for node in _working(way)
        if node.op_type not in RESHAPES and not _is_idle_clamp(node, _grid(src))
    ]
    rank = len(pool.shape or ())
    is_transposed = _is_one_transpose(way, [0, rank - 1, *range(1, rank - 1)])
    if is_transposed and may_transpose and not pool.channels_last:
        src = replace(src, is_transposed=True)
        changing = [node for node in changing if node.op_type != "Transpose"]
    spanned: tuple[ir.Node, ...] = (way.converter, *way.between)
    if changing:
        src, spanned = replace(src, value=ends.src.value, is_transposed=False), ()
    # A spelling may begin with a Reshape or a Pad of its own.
    leading = tuple(itertools.takewhile(lambda node: not _computes(node), pool.steps))
    if ends.details.has_folded_pad:
        leading = ()
    before = _spelled(src.source, Way(way.converter, (*way.between, *leading)), pairing)
    ends = replace(
        ends,
        src=src,
        dst=replace(ends.dst, element=ends.dst.element or _scale_element(way.converter)),
        details=replace(ends.details, before=before),
        neighbours=(*spanned, *ends.neighbours),
        is_qdq=True,
    )
    return _with_notes(ends, way, pairing, "before", is_outside=bool(changing))


def _to_integers(ends: Ends, pool: Spelling, way: Way) -> Ends:
    """The ends with `dst` moved on to the integers that a QuantizeLinear writes."""
    pairing = pairing_of(way.converter)
    dst = _integer_end(way.converter.outputs[0], way, pairing)
    config, grid = ends.config, _grid(dst)
    if config and grid:
        config = with_clamps(config, way.between, grid)
    changing = [node for node in _working(way) if node.op_type not in (*RESHAPES, *CLAMPS)]
    rank = len(pool.shape or ())
    is_transposed = _is_one_transpose(way, [0, *range(2, rank), 1])
    if is_transposed and config and config.keep_dims and not pool.channels_last:
        dst, changing = replace(dst, is_transposed=True), []
    spanned: tuple[ir.Node, ...] = (*way.between, way.converter)
    if changing:
        dst, spanned = replace(dst, value=pool.y), ()
    ends = replace(
        ends,
        src=replace(ends.src, element=ends.src.element or _scale_element(way.converter)),
        dst=dst,
        config=config,
        details=replace(ends.details, after=_spelled(dst.source, way, pairing)),
        neighbours=(*ends.neighbours, *spanned),
        is_qdq=True,
    )
    return _with_notes(ends, way, pairing, "after", is_outside=bool(changing))


def _integer_end(integers: ir.Value, way: Way, pairing: Pairing) -> End:
    keeps_axes = all(node.op_type in (*CLAMPS, "Pad", "MaxPool") for node in _working(way))
    source = QuantSource(way.converter, SCALE_INPUT, keeps_axes)
    return End(integers, source.element() or element_of(integers), source, pairing.merged)


def _with_notes(ends: Ends, way: Way, pairing: Pairing, side: str, is_outside: bool) -> Ends:
    names = " and ".join(node.op_type for node in _working(way))
    if names and is_outside:
        ends = _noted(ends, f"Its quantization is read beyond the {names} {side} it.")
    elif names:
        ends = _noted(ends, f"It is read with the {names} {side} it.")
    if merged := pairing.merged:
        ends = _noted(
            ends,
            f"ONNX Runtime merges the QDQ pairs in a row {side} it into one, with scale "
            f"{merged.scale:.6g} and zero point {merged.zero_point}.",
        )
    is_in_a_graph = ends.details.is_in_a_graph or pairing.is_in_a_graph
    return replace(ends, details=replace(ends.details, is_in_a_graph=is_in_a_graph))


def _checked_for_values_between_steps(ends: Ends, pool: Spelling, way: Way) -> Ends:
    """The ends with a doubt, if a float step gives the pool a value that no integer stands for."""
    grid, config = _grid(ends.src), ends.config
    if grid is None or config is None:
        return ends
    values: list[float | None] = []
    for node in (*way.between, *pool.steps):
        if bounds := neighbours.bounds_of(node):
            cuts = grid.is_clamped_by(*bounds)
            values += [bound for bound, does_cut in zip(bounds, cuts, strict=True) if does_cut]
        elif node.op_type == "Pad" and attributes_of(node).get("mode", "constant") == "constant":
            is_plain_padding = node in pool.steps and config.pad_value is None
            if not is_plain_padding:
                values.append(FirstProblem().attempt(pad_value, node))
    # Rounding keeps order, so it does not change which cell is the greatest.
    is_harmless = config.op == "max" and _grid(ends.dst) == grid and None not in values
    if is_harmless or all(value is not None and grid.holds(value) for value in values):
        return ends
    if ends.dst.source is None and config.op != "max":  # it is judged as a float pool
        return ends
    unmodelled = "a Pad or Clip before a pool, whose value is none that the integers stand for"
    return replace(ends, details=replace(ends.details, unmodelled=unmodelled))


def _spelled(
    source: QuantSource | None, way: Way | None = None, pairing: Pairing | None = None
) -> QuantizedEnd:
    """How a node spells an end's quantization, and what lies between it and the pool."""
    assert source
    scale, zero_point = (input_of(source.node, source.scale_position + at) for at in (0, 1))
    pairing = pairing or Pairing()
    integers = input_of(source.node, 0) if operator_of(source.node) in DEQUANTIZE else None
    element = source.element() or element_of(integers)
    dtype = next((each for each in _QUANTIZED_TYPES if each == element), None)
    return QuantizedEnd(
        steps=neighbours.steps_of(way.between) if way else (),
        dtype=dtype.name.lower() if dtype else "",
        is_contrib=bool(source.node.domain),
        is_per_axis=size_of(scale) != 1,
        scale_dtype="float16" if element_of(scale) == ir.DataType.FLOAT16 else "float32",
        scale_rank=len(shape_of(scale) or ()),
        zero_point_rank=None if zero_point is None else len(shape_of(zero_point) or ()),
        is_lone_pair=pairing.is_lone,
        has_output_dtype=pairing.has_output_dtype,
        is_merged=pairing.merged is not None,
        copies_beyond=pairing.copies_beyond,
    )


def _working(way: Way) -> list[ir.Node]:
    return [node for node in way.between if not does_nothing(node)]


def _is_one_transpose(way: Way, order: list[int]) -> bool:
    """Whether all that moves values on the way is a Transpose into this order."""
    moving = [node for node in _working(way) if node.op_type not in CLAMPS]
    is_one = len(moving) == 1 and moving[0].op_type == "Transpose"
    return is_one and attributes_of(moving[0]).get("perm") == order


def _is_idle_clamp(node: ir.Node, grid: Grid | None) -> bool:
    bounds = neighbours.bounds_of(node)
    return bool(bounds and grid and not any(grid.is_clamped_by(*bounds)))


def _grid(end: End) -> Grid | None:
    quant = FirstProblem().attempt(end.read_quant)  # describing the end names any problem
    if quant is None or end.element not in _QUANTIZED_TYPES:
        return None
    return Grid(quant, ir.DataType(end.element).numpy())


def _noted(ends: Ends, note: str) -> Ends:
    return replace(ends, notes=(*ends.notes, note))


def _scale_element(converter: ir.Node) -> int:
    """The floats on one side of a QuantizeLinear or DequantizeLinear have its scale's type."""
    return element_of(input_of(converter, SCALE_INPUT))
