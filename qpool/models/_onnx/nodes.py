"""The pooling nodes of an ONNX file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto, helper

from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.tensor import TensorInfo
from qpool.models._node import PoolingNode
from qpool.models._onnx.configs import POOLS, REDUCTIONS, has_channels_last, pool_config
from qpool.models._onnx.file import (
    attributes_of,
    input_of,
    load_model,
    nodes_in,
    operator_of,
    subgraphs_of,
)
from qpool.models._onnx.graph import Graph
from qpool.models._onnx.quantization import DEQUANTIZE, QUANTIZE, Parameters, traced_parameters
from qpool.models._onnx.reductions import possible_layouts, reduced_axes
from qpool.models._onnx.types import infer_types
from qpool.models._problems import Attempts, Unreadable, is_named_as_pool, text, unknown_operator
from qpool.models._shapes import Shape, layout_of, pooled_shape

TYPE_NAMES = {number: name for name, number in TensorProto.DataType.items()}
FLOATS = ("FLOAT", "FLOAT16", "DOUBLE")
INTEGERS = tuple(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))


@dataclass(frozen=True)
class _End:
    """The tensor that a node's `src` or `dst` describes."""

    name: str
    element: int
    parameters: Parameters | None = None


def read_onnx(path: Path) -> list[PoolingNode]:
    model = load_model(path)
    opset = max((each.version for each in model.opset_import if not each.domain), default=1)
    graph = Graph(model.graph, infer_types(model, path.parent), opset, path.parent)
    left_over = (node for function in model.functions for node in _read_function(function))
    return [*_read_graph(graph), *left_over]


def _read_graph(graph: Graph) -> Iterator[PoolingNode]:
    for index, node in enumerate(graph.proto.node):
        if _may_pool(node) and (found := _read_node(graph, node, index)):
            yield found
        for subgraph in subgraphs_of(node):
            yield from _read_graph(graph.nested(subgraph))


def _read_function(function: FunctionProto) -> Iterator[PoolingNode]:
    problem = f"it is in the local function {text(function.name)}, which onnx cannot inline"
    for index, node in enumerate(nodes_in(function.node)):
        if _may_pool(node):
            x, y = text(input_of(node, 0)), text(next(iter(node.output), ""))
            name, operator = text(node.name) or y, text(node.op_type)
            yield PoolingNode(
                name, problem=problem, index=index, operator=operator, input=x, output=y
            )


def _label(node: NodeProto) -> str:
    """PyTorch exports an operator that ONNX lacks as ATen, with its name in an attribute."""
    inner = attributes_of(node).get("operator") if node.op_type == "ATen" else None
    return f"ATen {text(inner)}" if isinstance(inner, bytes) else operator_of(node)


def _may_pool(node: NodeProto) -> bool:
    name = _label(node) if node.op_type == "ATen" else text(node.op_type)
    return operator_of(node) in REDUCTIONS or is_named_as_pool(name)


def _read_node(graph: Graph, node: NodeProto, index: int) -> PoolingNode | None:
    """None for a reduction that does not pool."""
    if not input_of(node, 0) or not node.output or not node.output[0]:
        raise InputValueError(f"node {index}, {node.op_type}, lacks its input or its output")
    operator, attributes, attempt = operator_of(node), attributes_of(node), Attempts()
    shape, channels_last, config = graph.type_of(node.input[0]).shape, has_channels_last(node), None
    if operator in REDUCTIONS:
        axes = attempt(reduced_axes, graph, node)
        layouts = possible_layouts(graph, node, axes, shape)
        if not layouts:
            return None
        if axes is not None:
            keep_dims = bool(attributes.get("keepdims", 1))
            config = PoolConfig(REDUCTIONS[operator], "global", keep_dims=keep_dims)
            channels_last = layouts[0].endswith("C")
    elif operator in POOLS:
        config = attempt(pool_config, node)
        shape = _unknown_shape(graph, node, config) if shape is None else shape
    else:
        attempt.note(unknown_operator(_label(node)))

    has_indices = node.op_type == "MaxPool" and any(map(graph.is_used, node.output[1:]))
    if has_indices and attributes.get("storage_order"):
        attempt.note("its indices are in column-major order, and qpool's are row-major")

    x, y = _ends(graph, node)
    src = dst = None
    if (layout := attempt(layout_of, shape, channels_last)) and shape:
        src = attempt(_describe, graph, x, shape, layout, attempt)
        out_shape, out_layout = pooled_shape(shape, layout, config)
        if config is None:  # only the file can say
            out_shape = graph.type_of(node.output[0]).shape or out_shape
            out_layout = "NC" if len(out_shape) == 2 else layout
        if len(out_shape) == len(out_layout):
            dst = attempt(_describe, graph, y, out_shape, out_layout, attempt)
    return PoolingNode(
        name=node.name or node.output[0],
        src=src,
        dst=dst,
        config=config,
        problem=attempt.problem,
        index=index,
        operator=node.op_type,
        input=x.name,
        output=y.name,
        is_qdq=(x.name, y.name) != (node.input[0], node.output[0]),
        has_indices=has_indices,
    )


def _unknown_shape(graph: Graph, node: NodeProto, config: PoolConfig | None) -> Shape | None:
    """The kernel or the output may still give the rank."""
    if config and isinstance(config.kernel, tuple):
        return (None,) * (2 + len(config.kernel))
    out_shape = graph.type_of(node.output[0]).shape
    return (None,) * len(out_shape) if out_shape else None


def _ends(graph: Graph, node: NodeProto) -> tuple[_End, _End]:
    def end(name: str, parameters: Parameters) -> _End:
        return _End(name, parameters.element(graph) or graph.type_of(name).element, parameters)

    x, y = node.input[0], node.output[0]
    if node.op_type.startswith("QLinear"):
        src = end(x, Parameters(node, 1))
        return src, _End(y, src.element, Parameters(node, 3))

    element = graph.type_of(x).element or graph.type_of(y).element
    src, dst = _End(x, element), _End(y, element)
    may_select_integers = "Max" in node.op_type and TYPE_NAMES.get(element) not in FLOATS
    before = graph.producer(x)
    if before and operator_of(before) in DEQUANTIZE:
        src = end(input_of(before, 0), Parameters(before, 1))
        dst = _End(y, element or graph.type_of(input_of(before, 1)).element)
    elif may_select_integers and (parameters := traced_parameters(graph, x)):
        src = end(x, parameters)
        return src, _End(y, src.element, parameters)
    for after in graph.consumers(y):
        if operator_of(after) in QUANTIZE and after.input[0] == y and after.output:
            scale_element = graph.type_of(input_of(after, 1)).element
            src = src if src.parameters else _End(x, element or scale_element)
            return src, end(after.output[0], Parameters(after, 1))
    return src, dst


def _describe(graph: Graph, end: _End, shape: Shape, layout: str, attempt: Attempts) -> TensorInfo:
    dtype = _dtype(end)
    quant = attempt(end.parameters.read, graph) if end.parameters else None
    return TensorInfo(shape, dtype, layout, quant)


def _dtype(end: _End) -> np.dtype[Any]:
    if not end.element:
        raise Unreadable(f"the type of {end.name!r} is not in the file, and cannot be inferred")
    name = TYPE_NAMES.get(end.element, end.element)
    if name not in (*FLOATS, *INTEGERS):
        raise Unreadable(f"tensor {end.name!r} has type {name}, which qpool lacks")
    return np.dtype(helper.tensor_dtype_to_np_dtype(end.element))
