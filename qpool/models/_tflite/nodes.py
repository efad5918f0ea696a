"""The pooling operators of a TFLite file."""

from __future__ import annotations

from pathlib import Path

import tflite  # type: ignore[import-untyped]

from qpool._core.tensor import TensorInfo
from qpool.models._node import NodeLocation, PoolingNode
from qpool.models._problems import FirstProblem, is_named_as_pool, unknown_operator
from qpool.models._shapes import Shape, layout_of, pooled_shape, recorded_shape
from qpool.models._survey import ModelSurvey
from qpool.models._tflite.channels import channel_axes
from qpool.models._tflite.file import TfliteFile
from qpool.models._tflite.graph import Graph, Operator, Tensor
from qpool.models._tflite.neighbours import take_in_neighbours
from qpool.models._tflite.reductions import read_reduction
from qpool.models._tflite.span import Span
from qpool.models._tflite.steps import ARGMAX_POOL, POOLS, REDUCTIONS
from qpool.models._tflite.windows import read_window

# These reduce with any function, and so may pool.
GENERAL_REDUCTIONS = (
    *("REDUCE_WINDOW", "STABLEHLO_REDUCE_WINDOW", "STABLEHLO_REDUCE"),
    *("FlexMean", "FlexMax", "FlexSum"),
)
# A compiler puts one of these in place of any number of operators.
COMPILED_REGIONS = {
    "ethos-u": "an Ethos-U",
    "edgetpu-custom-op": "an Edge TPU",
    "NeutronGraph": "a Neutron NPU",
    "DISPATCH_OP": "an accelerator",
    "DELEGATE": "a delegate",
}


def read_tflite(source: Path | bytes, label: str) -> ModelSurvey:
    """The pooling nodes of every subgraph, in order."""
    file = TfliteFile(source, label)
    nodes: list[PoolingNode] = []
    other_reductions = 0
    for number in range(len(file.subgraphs)):
        graph = Graph(file, number)
        channels = channel_axes(graph)
        already_read: set[Operator] = set()
        for operator in graph.operators:
            if operator in already_read:
                continue
            if span := _span_at(graph, operator, channels):
                already_read.update(span.operators)
                nodes.append(_node(graph, operator, span))
            elif operator.kind in REDUCTIONS:
                other_reductions += 1
    return ModelSurvey("tflite", tuple(nodes), other_reductions)


def _span_at(graph: Graph, operator: Operator, channels: dict[Tensor, int]) -> Span | None:
    """The pool that starts at this operator, or None if it does not pool."""
    span: Span | None
    if operator.kind in POOLS or operator.kind == ARGMAX_POOL:
        span = read_window(operator)
    elif operator.kind in REDUCTIONS:
        span = read_reduction(graph, operator, channels.get(operator.x))
    else:
        return _unread(operator)
    if span and not span.problems.message:
        take_in_neighbours(graph, span)
    return span


def _unread(operator: Operator) -> Span | None:
    """An operator that may pool, or hold a pool, and that qpool does not look into."""
    kind = operator.kind
    label = _composite_name(operator) if kind == "STABLEHLO_COMPOSITE" else kind
    if kind in COMPILED_REGIONS:
        span = Span([operator], None)
        span.problems.note(
            f"{kind} is a region compiled for {COMPILED_REGIONS[kind]}, and may hold pools that "
            "qpool cannot see: use the model from before it was compiled"
        )
        return span
    if kind in GENERAL_REDUCTIONS or is_named_as_pool(label):
        span = Span([operator], operator.x.shape)
        span.problems.note(unknown_operator(label))
        span.layout = span.problems.attempt(layout_of, span.shape, channels_last=True)
        return span
    return None


def _composite_name(operator: Operator) -> str:
    options = operator.table.union("BuiltinOptions2", tflite.StableHLOCompositeOptions)
    return options.string("Name") if options else ""


def _node(graph: Graph, pool: Operator, span: Span) -> PoolingNode:
    x, y, problems = span.first.x, span.last.y, span.problems
    src = dst = None
    if span.layout and span.shape:
        src = problems.attempt(_describe, x, span.shape, span.layout, problems)
        if span.config:
            out_shape, out_layout = pooled_shape(span.shape, span.layout, span.config)
        else:
            out_shape, out_layout = recorded_shape(span.shape, span.layout, y.shape)
        if len(out_shape) == len(out_layout):
            dst = problems.attempt(_describe, y, out_shape, out_layout, problems)
    for tensor, described in ((x, src), (y, dst)):
        if described and span.config and tensor.rank not in (0, len(described.shape)):
            span.notes.append(
                f"In the file, {tensor.name!r} has the shape {tensor.shape}, with the same order."
            )
    indices = pool.outputs[1] if pool.kind == ARGMAX_POOL and len(pool.outputs) > 1 else None
    return PoolingNode(
        name=pool.y.name if pool.kind not in REDUCTIONS else _last_reduction(span).y.name,
        src=src,
        dst=dst,
        config=span.config,
        problem=problems.message,
        index=pool.position,
        operator=pool.kind,
        input=x.name,
        output=y.name,
        is_qdq=any(operator.kind == "DEQUANTIZE" for operator in span.operators),
        has_indices=indices is not None and graph.is_used(indices),
        notes=tuple(span.notes),
        location=NodeLocation((graph.number,), tuple(each.position for each in span.operators)),
        details=tuple(span.steps),
    )


def _last_reduction(span: Span) -> Operator:
    return [operator for operator in span.operators if operator.kind in REDUCTIONS][-1]


def _describe(tensor: Tensor, shape: Shape, layout: str, problems: FirstProblem) -> TensorInfo:
    return TensorInfo(shape, tensor.dtype, layout, problems.attempt(lambda: tensor.quant))
