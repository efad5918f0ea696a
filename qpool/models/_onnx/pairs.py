"""QuantizeLinear and DequantizeLinear pairs: which stand alone, and which merge with the next."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qpool._core.tensor import QuantParams, scales_of, zero_points_of
from qpool.models._onnx.graph import attributes_of, element_of, input_of, operator_of
from qpool.models._onnx.neighbours import (
    MOST_STEPS,
    is_shared,
    some_readers_of,
    source_of,
    steps_of,
    way_after,
)
from qpool.models._onnx.quantization import DEQUANTIZE, QUANTIZE, SCALE_INPUT, QuantSource
from qpool.models._onnx.spelling import operands
from qpool.models._onnx.surroundings import PROPAGATING
from qpool.models._problems import Unreadable

ZERO_POINT_INPUT = 2


class Pairing(NamedTuple):
    """What the run of pairs round one integer tensor comes to."""

    is_lone: bool | None = False  # as `QuantizedEnd.is_lone_pair`
    has_output_dtype: bool = False
    merged: QuantParams | None = None  # if pairs in a row have different parameters
    is_in_a_graph: bool = False
    copies_beyond: tuple[bool | None, ...] = ()


def pairing_of(converter: ir.Node) -> Pairing:
    """The pairing of the integers that a QuantizeLinear writes or a DequantizeLinear reads."""
    if operator_of(converter) in QUANTIZE:
        quantize = converter
    else:
        integers = input_of(converter, 0)
        producer = source_of(integers).producer() if integers else None
        if producer is None or operator_of(producer) not in QUANTIZE or not operands(producer):
            return Pairing(is_in_a_graph=producer is not None)
        quantize = producer
    run = _run_of_pairs(quantize)
    quants = [_single_quant(each) for each in run]
    merged = None
    if len(set(quants)) > 1:
        dtype = ir.DataType(QuantSource(quantize, SCALE_INPUT).element()).numpy()
        merged = reduce(lambda a, b: _merged(a, b, np.iinfo(dtype)), filter(None, quants))
    has_output_dtype = bool(attributes_of(run[0]).get("output_dtype"))
    is_in_a_graph = converter is not quantize or bool(quantize.outputs[0].uses())
    copies = tuple(_copies_after(run[-1])) if converter is quantize else ()
    return Pairing(_is_lone(run[0], run[-1]), has_output_dtype, merged, is_in_a_graph, copies)


def _copies_after(quantize: ir.Node) -> Iterator[bool | None]:
    """For each step after a pair that gets a copy of it, whether the copy has a second reader."""
    dequantizes = _readers_among(quantize, DEQUANTIZE)
    for step in (each for node in dequantizes for each in _readers_among(node, PROPAGATING)):
        way = way_after(step.outputs[0])
        if way is None or any(each.operator not in PROPAGATING for each in steps_of(way.between)):
            yield is_shared(step.outputs[0])


def _readers_among(node: ir.Node, operators: tuple[str, ...]) -> list[ir.Node]:
    readers = filter(None, some_readers_of(node.outputs[0]))
    return [each for each in readers if operator_of(each) in operators and operands(each)]


def _run_of_pairs(quantize: ir.Node) -> list[ir.Node]:
    """The QuantizeLinear of each pair in a row that ONNX Runtime merges with this one's."""
    run = [quantize]
    while len(run) < MOST_STEPS and (earlier := _quantize_before(run[0])):
        if _next_in_run(earlier) is not run[0]:
            break
        run.insert(0, earlier)
    while len(run) < MOST_STEPS and (later := _next_in_run(run[-1])):
        run.append(later)
    return run


def _quantize_before(node: ir.Node) -> ir.Node | None:
    """The QuantizeLinear of the pair that gives a node its input."""
    for operators in (DEQUANTIZE, QUANTIZE):
        value = input_of(node, 0)
        producer = source_of(value).producer() if value else None
        if producer is None or operator_of(producer) not in operators or not operands(producer):
            return None
        node = producer
    return node


def _next_in_run(quantize: ir.Node) -> ir.Node | None:
    """The QuantizeLinear of a pair that is all that reads this one's pair, and has its types."""
    dequantize = _only_reader(quantize, DEQUANTIZE)
    later = _only_reader(dequantize, QUANTIZE) if dequantize else None
    if later is None or not (_is_pair(quantize) and _is_pair(later)):
        return None
    zero_points = [input_of(each, ZERO_POINT_INPUT) for each in (quantize, later)]
    scales = [input_of(each, SCALE_INPUT) for each in (quantize, later)]
    has_one_dtype = element_of(zero_points[0]) == element_of(zero_points[1])
    has_float32_scales = all(element_of(scale) == ir.DataType.FLOAT for scale in scales)
    return later if has_one_dtype and has_float32_scales else None


def _only_reader(node: ir.Node, operators: tuple[str, ...]) -> ir.Node | None:
    readers = some_readers_of(node.outputs[0])
    reader = readers[0] if len(readers) == 1 else None
    return reader if reader and operator_of(reader) in operators and operands(reader) else None


def _is_pair(quantize: ir.Node) -> bool:
    """Whether all that reads a QuantizeLinear is DequantizeLinear, with the same parameters."""
    quant, readers = _single_quant(quantize), some_readers_of(quantize.outputs[0])
    is_undone = (r and operator_of(r) in DEQUANTIZE and _single_quant(r) == quant for r in readers)
    return quant is not None and bool(readers) and all(is_undone)


def _single_quant(converter: ir.Node) -> QuantParams | None:
    """A node's parameters, if it states one constant zero point and one usable scale."""
    if input_of(converter, ZERO_POINT_INPUT) is None:
        return None
    try:
        quant = QuantSource(converter, SCALE_INPUT).read()
    except Unreadable:
        return None
    return quant if quant.axis is None and 0 < scales_of(quant)[0] < np.inf else None


def _is_lone(first: ir.Node, last: ir.Node) -> bool | None:
    """Whether the run from one QuantizeLinear to another ends in one reader of one pair."""
    dequantize = _only_reader(last, DEQUANTIZE)
    if dequantize is None:
        return False
    quants = [_single_quant(last), _single_quant(dequantize)]
    if None in quants or zero_points_of(quants[0]) != zero_points_of(quants[1]):
        return False
    # ONNX Runtime gives each reader a DequantizeLinear of its own.
    has_copies = is_shared(dequantize.outputs[0])
    if has_copies:
        return False
    return None if has_copies is None or _has_twin(first) else True


def _has_twin(quantize: ir.Node) -> bool:
    """Whether an equal QuantizeLinear reads the same tensor, so that the two may become one."""
    real = input_of(quantize, 0)
    others = [node for node in some_readers_of(source_of(real)) if node] if real else []
    twins = (node for node in others if node is not quantize and operator_of(node) in QUANTIZE)
    return any(_single_quant(node) == _single_quant(quantize) for node in twins)


def _merged(first: QuantParams, second: QuantParams, limits: np.iinfo[np.integer]) -> QuantParams:
    """The parameters for the range that two pairs have in common, in ONNX Runtime's float32."""
    if first == second:
        return first
    ends = np.array([limits.min, limits.max])
    with np.errstate(all="ignore"):
        lows, highs = zip(
            *(
                (ends - zero_points_of(each)[0]).astype(np.float32) * np.float32(scales_of(each)[0])
                for each in (first, second)
            ),
            strict=True,
        )
        scale = (min(highs) - max(lows)) / np.float32(limits.max - limits.min)
        zero_point = float(np.float32(limits.min) - max(lows) / scale)
    if not np.isfinite(zero_point):
        raise Unreadable("it is next to two pairs in a row whose ranges share only 0")
    ties_away = np.copysign(np.floor(abs(zero_point) + 0.5), zero_point)
    return QuantParams(float(scale), int(ties_away))
