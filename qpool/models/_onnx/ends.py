"""Goes from a pool as it is spelled to its quantized ends."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import onnx_ir as ir

from qpool._descriptions.config import PoolConfig
from qpool.models._onnx.graph import FLOATS, element_of, input_of, operator_of
from qpool.models._onnx.quantization import (
    DEQUANTIZE,
    QLINEAR_POOL_OUTPUT_SCALE,
    QUANTIZE,
    SCALE_INPUT,
    QuantSource,
    traced_source,
)
from qpool.models._onnx.spelling import Spelling, operands


@dataclass(frozen=True)
class End:
    """The tensor that a node's `src` or `dst` describes."""

    value: ir.Value
    element: int  # one of ONNX's types; 0 if unknown
    source: QuantSource | None = None


@dataclass(frozen=True)
class Ends:
    """A pool with what surrounds it, from `src` to `dst`."""

    src: End
    dst: End
    # The spelling's, with any neighbour that it has absorbed.
    config: PoolConfig | None
    # The nodes between the ends, other than the spelling's steps.
    neighbours: tuple[ir.Node, ...] = ()
    notes: tuple[str, ...] = ()
    details: Hashable = None


def ends_of(pool: Spelling) -> Ends:
    """The pool's input and output, or the integers beyond a DequantizeLinear or QuantizeLinear."""
    x, y = pool.x, pool.y
    if pool.node.op_type.startswith("QLinear"):
        src = _quantized(x, QuantSource(pool.node, SCALE_INPUT))
        dst = End(y, src.element, QuantSource(pool.node, QLINEAR_POOL_OUTPUT_SCALE))
        return Ends(src, dst, pool.config)

    element = element_of(x) or element_of(y)
    src, dst = End(x, element), End(y, element)
    neighbours = []
    may_select_integers = "Max" in pool.node.op_type and element not in FLOATS
    before = x.producer()
    if before and operator_of(before) in DEQUANTIZE and (integers := input_of(before, 0)):
        src = _quantized(integers, QuantSource(before, SCALE_INPUT))
        dst = End(y, element or _scale_element(before))
        neighbours.append(before)
    elif may_select_integers and (source := traced_source(x)):
        src = _quantized(x, source)
        return Ends(src, End(y, src.element, source), pool.config)
    for after in y.consumers():
        is_quantized_there = operator_of(after) in QUANTIZE and after.inputs[0] is y
        if is_quantized_there and after.graph is y.graph and operands(after):
            if not src.source:
                src = End(x, element or _scale_element(after))
            dst = _quantized(after.outputs[0], QuantSource(after, SCALE_INPUT))
            neighbours.append(after)
            break
    return Ends(src, dst, pool.config, tuple(neighbours))


def _quantized(value: ir.Value, source: QuantSource) -> End:
    return End(value, source.element() or element_of(value), source)


def _scale_element(converter: ir.Node) -> int:
    """The floats on one side of a QuantizeLinear or DequantizeLinear have its scale's type."""
    return element_of(input_of(converter, SCALE_INPUT))
