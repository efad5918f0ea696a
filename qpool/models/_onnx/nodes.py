"""The pooling nodes of an ONNX file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto, helper

from qpool._descriptions.config import PoolConfig
from qpool._descriptions.tensor import TensorInfo
from qpool.models._node import NodeLocation, PoolingNode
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
from qpool.models._onnx.quantization import (
    DEQUANTIZE,
    QLINEAR_POOL_OUTPUT_SCALE,
    QUANTIZE,
    SCALE_INPUT,
    QuantSource,
    traced_source,
)
from qpool.models._onnx.reductions import possible_layouts, reduced_axes
from qpool.models._onnx.types import infer_types
from qpool.models._problems import (
    Damaged,
    FirstProblem,
    Unreadable,
    is_named_as_pool,
    text,
    unknown_operator,
)
from qpool.models._shapes import Shape, layout_of, pooled_shape, recorded_shape
from qpool.models._survey import ModelSurvey

TYPE_NAMES = {number: name for name, number in TensorProto.DataType.items()}
REDUCE_KEEPS_DIMS = 1  # the default of the attribute
FLOATS = ("FLOAT", "FLOAT16", "DOUBLE")
INTEGERS = ("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64")


@dataclass(frozen=True)
class _Tensor:
    """The tensor that a node's `src` or `dst` describes."""

    name: str
    element: int  # one of TensorProto's types; 0 if unknown
    source: QuantSource | None = None


def read_onnx(path: Path) -> ModelSurvey:
    """The pooling nodes of every graph, and then those of functions that were not inlined."""
    model = load_model(path)
    opset = max((each.version for each in model.opset_import if not each.domain), default=1)
    graph = Graph(model.graph, infer_types(model, path), opset, path.parent)
    left_over = (node for function in model.functions for node in _read_function(function))
    return ModelSurvey("onnx", (*_read_graph(graph), *left_over))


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
    """The operator's name. PyTorch exports one that ONNX lacks as ATen, named in an attribute."""
    inner = attributes_of(node).get("operator") if node.op_type == "ATen" else None
    return f"ATen {text(inner)}" if isinstance(inner, bytes) else operator_of(node)


def _may_pool(node: NodeProto) -> bool:
    name = _label(node) if node.op_type == "ATen" else text(node.op_type)
    return operator_of(node) in REDUCTIONS or is_named_as_pool(name)


def _read_node(graph: Graph, node: NodeProto, index: int) -> PoolingNode | None:
    """Describe one node as a pooling node, or give None for a reduction that does not pool."""
    if not input_of(node, 0) or not node.output or not node.output[0]:
        raise Damaged(f"node {index}, {node.op_type}, lacks its input or its output")
    operator, attributes = operator_of(node), attributes_of(node)
    shape, channels_last = graph.type_of(node.input[0]).shape, has_channels_last(node)
    problems = FirstProblem()
    config = None
    if operator in REDUCTIONS:
        axes = problems.attempt(reduced_axes, graph, node)
        layouts = possible_layouts(graph, node, axes, shape)
        if not layouts:
            return None
        if axes is not None:
            keep_dims = bool(attributes.get("keepdims", REDUCE_KEEPS_DIMS))
            config = PoolConfig(REDUCTIONS[operator], "global", keep_dims=keep_dims)
            channels_last = layouts[0].endswith("C")
    elif operator in POOLS:
        config = problems.attempt(pool_config, node)
        if shape is None:
            shape = _shape_of_unknown_sizes(graph, node, config)
    else:
        problems.note(unknown_operator(_label(node)))

    has_indices = node.op_type == "MaxPool" and any(map(graph.is_used, node.output[1:]))
    if has_indices and attributes.get("storage_order"):
        problems.note("its indices are in column-major order, and qpool's are row-major")

    x, y = _described_tensors(graph, node)
    src = dst = None
    layout = problems.attempt(layout_of, shape, channels_last)
    if layout and shape:
        src = problems.attempt(_describe, graph, x, shape, layout, problems)
        if config:
            out_shape, out_layout = pooled_shape(shape, layout, config)
        else:
            recorded = graph.type_of(node.output[0]).shape
            out_shape, out_layout = recorded_shape(shape, layout, recorded)
        if len(out_shape) == len(out_layout):
            dst = problems.attempt(_describe, graph, y, out_shape, out_layout, problems)
    return PoolingNode(
        name=node.name or node.output[0],
        src=src,
        dst=dst,
        config=config,
        problem=problems.message,
        index=index,
        operator=node.op_type,
        input=x.name,
        output=y.name,
        is_qdq=(x.name, y.name) != (node.input[0], node.output[0]),
        has_indices=has_indices,
        location=NodeLocation(positions=(index,)),
    )


def _shape_of_unknown_sizes(
    graph: Graph, node: NodeProto, config: PoolConfig | None
) -> Shape | None:
    """A stand-in for an input's shape, with the rank that the kernel or the output implies."""
    if config and isinstance(config.kernel, tuple):
        return (None,) * (2 + len(config.kernel))
    out_shape = graph.type_of(node.output[0]).shape
    return (None,) * len(out_shape) if out_shape else None


def _described_tensors(graph: Graph, node: NodeProto) -> tuple[_Tensor, _Tensor]:
    """The node's input and output, or the integers beyond a DequantizeLinear or QuantizeLinear."""

    def quantized(name: str, source: QuantSource) -> _Tensor:
        return _Tensor(name, source.element(graph) or graph.type_of(name).element, source)

    def scale_element(converter: NodeProto) -> int:
        """The floats on one side of a QuantizeLinear or DequantizeLinear have its scale's type."""
        return graph.type_of(input_of(converter, SCALE_INPUT)).element

    x, y = node.input[0], node.output[0]
    if node.op_type.startswith("QLinear"):
        src = quantized(x, QuantSource(node, SCALE_INPUT))
        return src, _Tensor(y, src.element, QuantSource(node, QLINEAR_POOL_OUTPUT_SCALE))

    element = graph.type_of(x).element or graph.type_of(y).element
    src, dst = _Tensor(x, element), _Tensor(y, element)
    may_select_integers = "Max" in node.op_type and TYPE_NAMES.get(element) not in FLOATS
    before = graph.producer(x)
    if before and operator_of(before) in DEQUANTIZE:
        src = quantized(input_of(before, 0), QuantSource(before, SCALE_INPUT))
        dst = _Tensor(y, element or scale_element(before))
    elif may_select_integers and (source := traced_source(graph, x)):
        src = quantized(x, source)
        return src, _Tensor(y, src.element, source)
    for after in graph.consumers(y):
        if operator_of(after) in QUANTIZE and after.input[0] == y and after.output:
            if not src.source:
                src = _Tensor(x, element or scale_element(after))
            return src, quantized(after.output[0], QuantSource(after, SCALE_INPUT))
    return src, dst


def _describe(
    graph: Graph, tensor: _Tensor, shape: Shape, layout: str, problems: FirstProblem
) -> TensorInfo:
    dtype = _dtype(tensor)
    quant = problems.attempt(tensor.source.read, graph) if tensor.source else None
    return TensorInfo(shape, dtype, layout, quant)


def _dtype(tensor: _Tensor) -> np.dtype[Any]:
    if not tensor.element:
        raise Unreadable(f"the type of {tensor.name!r} is not in the file, and cannot be inferred")
    name = TYPE_NAMES.get(tensor.element, tensor.element)
    if name not in (*FLOATS, *INTEGERS):
        raise Unreadable(f"tensor {tensor.name!r} has type {name}, which qpool lacks")
    return np.dtype(helper.tensor_dtype_to_np_dtype(tensor.element))
