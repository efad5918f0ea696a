"""A pooling node while patterns are growing it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.geometry import has_rank, requested_axes
from qpool._core.graph import Graph, Node, Shape, Tensor
from qpool._core.ops import Pad
from qpool._core.tensor import DTYPES, QuantParams, TensorInfo, layout_of_rank, spatial_axes
from qpool.models._node import NodeLocation, PoolingNode, Step
from qpool.models._patterns.channels import Channels


class Mismatch(Exception):
    """A neighbour stays outside a pool. The message says why, as a sentence."""


@dataclass
class End:
    """The input or the output of a match. It has the tensor's own type, unless a pattern knows."""

    tensor: Tensor
    dtype: np.dtype[Any] | None
    quant: QuantParams | None
    problem: str | None
    layout: str | None = None  # if a transpose lies between it and the pool

    @classmethod
    def of(cls, tensor: Tensor, quant: QuantParams | None) -> End:
        return cls(tensor, tensor.dtype, quant, tensor.problem)


@dataclass
class Match:
    """Nodes in a row that pool `src` into `dst`. `shape` and `layout` are the pool's input's."""

    graph: Graph
    anchor: Node  # the pooling operator, or the first reduction
    nodes: list[Node]
    src: End
    dst: End
    shape: Shape | None
    layout: str | None
    config: PoolConfig | None = None
    channels: Channels | None = None  # of the anchor's input
    steps: list[Step] = field(default_factory=list)
    pad: Pad | None = None
    gain: Node | None = None
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    has_indices: bool = False
    is_qdq: bool = False
    has_merged_pairs: bool = False
    unmodelled: str | None = None

    @classmethod
    def of(
        cls, graph: Graph, nodes: Sequence[Node], channels_last: bool, shape: Shape | None = None
    ) -> Match:
        """The match of some nodes, with the first one's problem, or else that of its rank."""
        first, last = nodes[0], nodes[-1]
        shape = shape or first.x.shape
        layout = layout_of_rank(len(shape or ()), channels_last)
        src, dst = End.of(first.x, first.quant), End.of(last.y, last.out_quant)
        match = cls(graph, first, list(nodes), src, dst, shape, layout, problem=first.problem)
        if shape is None:
            match.fail("the rank of its input is not in the file, and cannot be inferred")
        elif layout is None:
            match.fail(f"it has a tensor of rank {len(shape)}, and qpool pools ranks 3 to 5")
        return match

    def fail(self, problem: str | None) -> None:
        """Keep the first reason why the node cannot be read in full."""
        self.problem = self.problem or problem

    def output_shape(self) -> tuple[Shape, str]:
        """The output's shape and layout. A size that an invalid window leaves undefined is None."""
        shape, layout, config = self.shape, self.layout, self.config
        assert shape
        assert layout
        positions = spatial_axes(layout)
        if config is None and (recorded := self.nodes[-1].y.shape):
            return recorded, "NC" if len(recorded) == 2 else layout
        if config and not config.keep_dims:
            return (shape[0], shape[layout.index("C")]), "NC"
        plane = _pooled_plane(tuple(shape[axis] for axis in positions), config)
        return shape[: positions[0]] + plane + shape[positions[-1] + 1 :], layout

    def described(self) -> PoolingNode:
        src = dst = None
        if self.shape and self.layout:
            src = self._described(self.src, self.shape, self.layout)
            dst = self._described(self.dst, *self.output_shape())
        # A dequantize in a graph further out is no part of what a subgraph could be cut to.
        near = [node for node in self.nodes if node.scope == self.anchor.scope]
        reductions = [node for node in self.nodes if node.kind == "reduce"]
        is_unnamed = self.anchor.name == self.anchor.y.name
        return PoolingNode(
            name=reductions[-1].name if reductions and is_unnamed else self.anchor.name,
            src=src,
            dst=dst,
            config=self.config,
            problem=self.problem,
            index=self.anchor.index,
            operator=self.anchor.operator,
            input=self.src.tensor.name,
            output=self.dst.tensor.name,
            is_qdq=self.is_qdq,
            has_indices=self.has_indices,
            notes=(*self.notes, *self._notes_on_types(src, dst)),
            location=_location_of(near),
            graph=self.graph,
            operators=tuple(self.nodes),
            steps=tuple(self.steps),
            pad=self.pad,
            gain=self.gain,
            has_merged_pairs=self.has_merged_pairs,
            unmodelled=self.unmodelled,
        )

    def _described(self, end: End, shape: Shape, layout: str) -> TensorInfo | None:
        self.fail(end.problem)
        if end.dtype is None or len(shape) != len(layout):
            return None
        if end.dtype.name not in DTYPES and not (end.dtype == "uint16" and end.quant):
            self.fail(f"tensor {end.tensor.name!r} has type {end.dtype}, which qpool lacks")
        if end.layout:
            shape, layout = tuple(shape[layout.index(at)] for at in end.layout), end.layout
        return TensorInfo(shape, end.dtype, layout, end.quant)

    def _notes_on_types(self, src: TensorInfo | None, dst: TensorInfo | None) -> list[str]:
        if not (src and dst and self.config) or self.problem:
            return []
        notes = [
            f"In the file, {end.tensor.name!r} has the shape {end.tensor.shape}, in the same order."
            for end, described in ((self.src, src), (self.dst, dst))
            if end.tensor.rank not in (0, len(described.shape))
        ]
        if self.is_qdq and src.dtype.kind == "f":
            notes.append("It is pooled as floats, and quantized afterwards.")
        elif self.is_qdq and dst.dtype.kind == "f" and self.config.op == "max":
            notes.append("Its output is left in float. It is pooled as integers, and dequantized.")
        elif self.is_qdq and dst.dtype.kind == "f":
            notes.append("Its output is left in float, so it is pooled as floats.")
        elif "uint16" in (src.dtype, dst.dtype):
            notes.append("Its uint16 is taken as int16, with values and zero points 32768 lower.")
        return notes


def _pooled_plane(sizes: Shape, config: PoolConfig | None) -> Shape:
    if config is None or not has_rank(config, len(sizes)):
        return (None,) * len(sizes)
    if config.kernel == "global":
        return (1,) * len(sizes)
    axes = requested_axes(config, tuple(size or 0 for size in sizes))
    return tuple(
        max(axis.with_standard_shape(config).count, 0)
        if size is not None and min(axis.kernel, axis.stride, axis.dilation) >= 1
        else None
        for size, axis in zip(sizes, axes, strict=True)
    )


def _location_of(nodes: Sequence[Node]) -> NodeLocation:
    """The innermost graph that holds all the nodes, and the operators there that hold them."""
    graph = nodes[0].place[:-1]
    while not all(node.place[:-1][: len(graph)] == graph for node in nodes):
        graph = graph[:-2]  # a level inward is a position and a name
    return NodeLocation(graph, tuple(sorted({int(node.place[len(graph)]) for node in nodes})))
