"""The pooling nodes of an ONNX model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from qpool._core.tensor import DTYPES, TensorInfo
from qpool.models._node import NodeLocation, PoolingNode
from qpool.models._onnx.channels import trace_channels
from qpool.models._onnx.configs import POOLS, REDUCTIONS
from qpool.models._onnx.ends import End, ends_of
from qpool.models._onnx.file import load_model
from qpool.models._onnx.graph import (
    FLOATS,
    input_of,
    name_of,
    operator_of,
    shape_of,
)
from qpool.models._onnx.padding import with_pad
from qpool.models._onnx.places import index_of, location_of, place_of, turn_of
from qpool.models._onnx.pools import read_pool
from qpool.models._onnx.quantization import trace_quantization
from qpool.models._onnx.reductions import read_reduction
from qpool.models._onnx.regions import has_pool_in_name, read_region
from qpool.models._onnx.spelling import Spelling, operands
from qpool.models._onnx.types import infer_types
from qpool.models._problems import (
    Damaged,
    FirstProblem,
    Unreadable,
)
from qpool.models._shapes import Shape, layout_of, pooled_shape, recorded_shape
from qpool.models._survey import ModelSurvey

INTEGERS = ("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64")
TYPE_NAMES = {each.value: each.name for each in ir.DataType}


def read_onnx(source: Path | bytes | ModelProto, label: str) -> ModelSurvey:
    """The pooling nodes of every graph, in the file's order. Errors call the model `label`."""
    model = load_model(source, label)
    infer_types(model, label)
    nodes = list(model.graph.all_nodes())
    trace_quantization(nodes)
    trace_channels(nodes)

    pools, other_reductions = [], 0
    taken: set[ir.Node] = set()
    for node in nodes:
        if node in taken or node.op_identifier() in model.functions:
            continue
        if pool := _spelling_from(node):
            pools.append(pool)
            taken.update(pool.steps)
        elif operator_of(node) in REDUCTIONS:
            other_reductions += 1
    pools.sort(key=lambda pool: turn_of(pool.node))
    left_over = _pools_in_functions(model)
    return ModelSurvey("onnx", (*map(_describe_node, pools), *left_over), other_reductions)


def _spelling_from(node: ir.Node) -> Spelling | None:
    """The pool whose first pooling step is this node, if there is one."""
    if operator_of(node) not in REDUCTIONS and operator_of(node) not in POOLS:
        return read_region(node)
    if not (ends := operands(node)):
        raise Damaged(f"node {index_of(node)}, {node.op_type}, lacks its input or its output")
    if operator_of(node) in REDUCTIONS:
        return read_reduction(node, *ends)
    return with_pad(read_pool(node, *ends))


def _pools_in_functions(model: ir.Model) -> Iterator[PoolingNode]:
    """The pools of the functions that were not inlined, each once, at its first call."""
    calls = [(node, place_of(node)) for node in model.graph.all_nodes()]
    unread = dict(model.functions)
    for call, way in calls:
        if (function := unread.pop(call.op_identifier(), None)) is None:
            continue
        problem = f"it is in the local function {function.name}, which cannot be inlined"
        for index, node in enumerate(function.all_nodes()):
            place = (*way, *place_of(node))
            calls.append((node, place))
            if operator_of(node) in REDUCTIONS or has_pool_in_name(node):
                y = name_of(next(iter(node.outputs), None))
                yield PoolingNode(
                    node.name or y,
                    problem=problem,
                    index=index,
                    operator=node.op_type,
                    input=name_of(input_of(node, 0)),
                    output=y,
                    location=NodeLocation(place[:-1], (int(place[-1]),)),
                )


def _describe_node(pool: Spelling) -> PoolingNode:
    problems = FirstProblem()
    if pool.problem:
        problems.note(pool.problem)
    ends = ends_of(pool)
    if ends.problem:
        problems.note(ends.problem)
    src = dst = None
    layout = problems.attempt(layout_of, pool.shape, pool.channels_last)
    if layout and pool.shape:
        src = problems.attempt(_describe_end, ends.src, pool.shape, layout, problems)
        if ends.config:
            out_shape, out_layout = pooled_shape(pool.shape, layout, ends.config)
        else:
            out_shape, out_layout = recorded_shape(pool.shape, layout, shape_of(pool.y))
        if len(out_shape) == len(out_layout):
            dst = problems.attempt(_describe_end, ends.dst, out_shape, out_layout, problems)
    # A DequantizeLinear in a graph further out is no part of what a subgraph could be cut to.
    near = [node for node in ends.neighbours if node.graph is pool.node.graph]
    return PoolingNode(
        name=pool.node.name or name_of(pool.y),
        src=src,
        dst=dst,
        config=ends.config,
        problem=problems.message,
        index=index_of(pool.node),
        operator=pool.node.op_type,
        input=name_of(ends.src.value),
        output=name_of(ends.dst.value),
        is_qdq=ends.is_qdq,
        has_indices=pool.has_indices,
        notes=(*pool.notes, *ends.notes),
        location=location_of([*pool.steps, *near]),
        details=ends.details,
    )


def _describe_end(end: End, shape: Shape, layout: str, problems: FirstProblem) -> TensorInfo:
    dtype = _dtype(end)
    quant = problems.attempt(end.read_quant)
    if quant and np.min(quant.scale) < 0:
        problems.note("its scale is negative: ONNX Runtime accepts that, and qpool cannot model it")
    is_taken_as_int16 = dtype == "uint16" and quant is not None
    if dtype.name not in DTYPES and not is_taken_as_int16:
        problems.note(f"tensor {name_of(end.value)!r} has type {dtype}, which qpool lacks")
    if end.is_transposed:
        shape, layout = (shape[0], *shape[2:], shape[1]), f"N{layout[2:]}C"
    return TensorInfo(shape, dtype, layout, quant)


def _dtype(end: End) -> np.dtype[Any]:
    name = name_of(end.value)
    if not end.element:
        raise Unreadable(f"the type of {name!r} is not in the file, and cannot be inferred")
    type_name = TYPE_NAMES.get(end.element, end.element)
    if end.element not in FLOATS and type_name not in INTEGERS:
        raise Unreadable(f"tensor {name!r} has type {type_name}, which qpool lacks")
    return ir.DataType(end.element).numpy()
