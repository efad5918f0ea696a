"""A pool as a graph spells it, before anything is known of its quantization."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qpool._core.config import PoolConfig
from qpool.models._onnx.graph import input_of
from qpool.models._shapes import Shape


@dataclass(frozen=True)
class Spelling:
    """One node or several that together pool `x` into `y`."""

    # The pooling operator, or the first reduction. It gives the name and the index.
    node: ir.Node
    # All the nodes from `x` to `y` in running order, such as Pad and MaxPool, or ReduceSum and Div.
    steps: tuple[ir.Node, ...]
    x: ir.Value
    y: ir.Value
    # None where the reader could not work it out, and `problem` says why.
    config: PoolConfig | None = None
    shape: Shape | None = None  # of `x`
    channels_last: bool = False
    has_indices: bool = False
    problem: str | None = None
    notes: tuple[str, ...] = ()
    axes_by_step: tuple[tuple[int, ...], ...] = ()  # as in `Surroundings`


def operands(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """A node's first input and first output, or None if it lacks either."""
    x = input_of(node, 0)
    if x is None or not node.outputs or not node.outputs[0].name:
        return None
    return x, node.outputs[0]
