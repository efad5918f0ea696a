"""Walks from a pool to the DequantizeLinear before it and the QuantizeLinear after it."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from qpool.models._onnx.constants import constant
from qpool.models._onnx.graph import (
    attributes_of,
    element_of,
    input_of,
    is_used,
    operator_of,
    size_of,
)
from qpool.models._onnx.quantization import DEQUANTIZE, QUANTIZE
from qpool.models._onnx.spelling import operands
from qpool.models._onnx.surroundings import Step
from qpool.models._problems import Unreadable

CLAMPS = ("Relu", "Clip")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")  # these keep the values' order
# A quantization can be taken to the other side of these.
_AFTER_A_POOL = (*CLAMPS, *RESHAPES, "Transpose", "Slice", "MaxPool")
_BEFORE_A_POOL = (*_AFTER_A_POOL, "Pad")
# These bound each walk, so that reading stays linear in the number of nodes.
MOST_STEPS = 16
_MOST_READERS = 16


class Way(NamedTuple):
    """A QuantizeLinear or DequantizeLinear, and the nodes between it and a pool, as they run."""

    converter: ir.Node
    between: tuple[ir.Node, ...]


def way_before(x: ir.Value) -> Way | None:
    """The way back from a pool's input to a DequantizeLinear, if there is one."""
    between: tuple[ir.Node, ...] = ()
    while (node := x.producer()) and (ends := operands(node)) and len(between) < MOST_STEPS:
        if operator_of(node) in DEQUANTIZE:
            return Way(node, between)
        if ends[1] is not x or not _can_pass(node, _BEFORE_A_POOL):
            break
        x, between = ends[0], (node, *between)
    return None


def way_after(y: ir.Value) -> Way | None:
    """The shortest way from a pool's result to a QuantizeLinear, if there is one."""
    waiting: deque[tuple[ir.Value, tuple[ir.Node, ...]]] = deque([(y, ())])
    for _ in range(MOST_STEPS):
        if not waiting:
            break
        value, between = waiting.popleft()
        for node in value.consumers():
            ends = operands(node)
            if not ends or ends[0] is not value or node.graph is not y.graph:
                continue
            if operator_of(node) in QUANTIZE:
                return Way(node, between)
            if _can_pass(node, _AFTER_A_POOL):
                waiting.append((ends[1], (*between, node)))
    return None


def _can_pass(node: ir.Node, operators: tuple[str, ...]) -> bool:
    if operator_of(node) in CLAMPS:
        return bounds_of(node) is not None
    if any(map(is_used, node.outputs[1:])):
        return False
    return does_nothing(node) or operator_of(node) in operators


def does_nothing(node: ir.Node) -> bool:
    """Whether the node's output is its input, so that an optimizer removes it first of all."""
    operator = operator_of(node)
    if operator == "Cast":
        return attributes_of(node).get("to") == element_of(input_of(node, 0))
    if operator == "Dropout":
        return input_of(node, 2) is None and not any(map(is_used, node.outputs[1:]))
    neutral = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0}.get(operator)
    if neutral is not None:
        operand = input_of(node, 1)
        return size_of(operand) == 1 and number_in(operand, math.nan) == neutral
    return operator == "Identity"


def number_in(value: ir.Value | None, default: float) -> float | None:
    """The one number that an optional input holds, or None if it is no such constant."""
    if value is None:
        return default
    try:
        array = constant(value, "it")
    except Unreadable:
        return None
    return float(array.item()) if array.size == 1 and array.dtype.kind in "iuf" else None


def bounds_of(node: ir.Node) -> tuple[float, float] | None:
    """What a Relu or a Clip clamps to. None for other nodes, or bounds that are no range."""
    if operator_of(node) == "Relu":
        return 0.0, math.inf
    if operator_of(node) != "Clip":
        return None
    attributes = attributes_of(node)  # up to opset 10
    low = number_in(input_of(node, 1), attributes.get("min", -math.inf))
    high = number_in(input_of(node, 2), attributes.get("max", math.inf))
    if isinstance(low, float) and isinstance(high, float) and low <= high:
        return low, high
    return None


def steps_of(nodes: tuple[ir.Node, ...]) -> tuple[Step, ...]:
    """The facts about those of the nodes that do something."""
    return tuple(
        Step(node.op_type, is_shared(node.outputs[0]), bounds_of(node))
        for node in nodes
        if not does_nothing(node)
    )


def source_of(value: ir.Value) -> ir.Value:
    """The value as it was before any nodes that do nothing."""
    for _ in range(MOST_STEPS):
        node = value.producer()
        ends = operands(node) if node and does_nothing(node) else None
        if not ends:
            break
        value = ends[0]
    return value


def readers_of(value: ir.Value, depth: int = 0) -> Iterator[ir.Node | None]:
    """A node for each use that an optimizer leaves, and None for each use as a graph's output."""
    if value.is_graph_output():
        yield None
    for node, position in value.uses():
        if position == 0 and depth < MOST_STEPS and node.outputs and does_nothing(node):
            yield from readers_of(node.outputs[0], depth + 1)
        elif operator_of(node) != "Shape" or size_of(value) is None:  # a known shape is folded
            yield node


def some_readers_of(value: ir.Value) -> list[ir.Node | None]:
    """Enough of the readers to tell one from several."""
    return list(itertools.islice(readers_of(value), _MOST_READERS))


def is_shared(value: ir.Value) -> bool | None:
    """Whether a value has a second reader, or None if an optimizer may remove all but one."""
    readers = some_readers_of(value)
    if len(readers) < 2:
        return False
    # A Shape may go with the Reshape that it serves, and equal nodes are merged.
    staying = [node for node in readers if node is None or operator_of(node) != "Shape"]
    nodes = {node for node in staying if node}
    if len(staying) < 2:
        return None
    return True if len(nodes) < len(staying) or not _may_be_equal(list(nodes)) else None


def _may_be_equal(nodes: list[ir.Node]) -> bool:
    """Whether nodes have the same operator, kernel and number of inputs."""
    forms = {
        (operator_of(node), str(attributes_of(node).get("kernel_shape")), len(node.inputs))
        for node in nodes
    }
    return len(forms) == 1
