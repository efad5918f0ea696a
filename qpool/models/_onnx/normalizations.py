"""Tells the statistic of a normalization or a softmax, which is applied to its own input."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice

import onnx_ir as ir

# Only so many tensors are searched each way: a normalization is spelled in a few nodes.
MAX_SEARCHED = 32
CONVERT = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
# From the tensor that is normalized to the reduction, as a variance squares it.
PREPARE = (*CONVERT, "Pow", "Mul", "Sub", "Abs", "Exp", "Reshape")
# From the reduction to where it is applied, as a variance becomes 1 / sqrt(variance + epsilon).
FINISH = (
    *(*CONVERT, "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Log"),
    *("Max", "Clip", "Expand", "Reshape", "Unsqueeze"),
)
APPLY = ("Sub", "Div", "Mul")


def normalizes(x: ir.Value, statistic: ir.Value) -> bool:
    """Whether `statistic`, reduced from `x`, goes on to shift or scale what it was taken from."""
    originals = _reach(x, _prepared_from)
    # A quantizer may give each reader of a tensor a pair of its own.
    copies = {copy for each in originals for copy in _reach(each, _converted_to)}
    return any(
        node.op_type in APPLY and any(each in copies for each in node.inputs if each is not value)
        for value in _reach(statistic, _finished_to)
        for node in value.consumers()[:MAX_SEARCHED]
    )


def _reach(start: ir.Value, next_to: Callable[[ir.Value], Iterable[ir.Value]]) -> list[ir.Value]:
    """The nearest tensors that are reached from `start` by repeating a step."""
    found = [start]
    for value in found:
        fresh = (each for each in next_to(value) if each not in found)
        found.extend(islice(fresh, MAX_SEARCHED - len(found)))
    return found


def _prepared_from(value: ir.Value) -> Iterable[ir.Value]:
    node = value.producer()
    if node is None or node.op_type not in PREPARE:
        return ()
    # The other inputs are constants such as a scale, or another statistic.
    return filter(None, node.inputs[:1])


def _converted_to(value: ir.Value) -> Iterable[ir.Value]:
    return _outputs_of_readers(value, CONVERT)


def _finished_to(value: ir.Value) -> Iterable[ir.Value]:
    return _outputs_of_readers(value, FINISH)


def _outputs_of_readers(value: ir.Value, op_types: Iterable[str]) -> Iterable[ir.Value]:
    readers = value.consumers()[:MAX_SEARCHED]
    return (y for node in readers if node.op_type in op_types for y in node.outputs[:1])
