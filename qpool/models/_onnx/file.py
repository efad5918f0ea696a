"""An ONNX file, checked for damage and with its local functions inlined."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from qpool._descriptions.errors import InputValueError
from qpool.models._problems import text

MICROSOFT = "com.microsoft"
MAX_INLINED_NODES = 2**20
# Larger tensors are weights: scales, zero points, axes and shapes never are.
MAX_CONSTANT_SIZE = 2**16


def load_model(path: Path) -> ModelProto:
    """Without external data, and with each graph given a name of its own."""
    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    if model.ir_version < 1 or not model.HasField("graph"):
        raise InputValueError("it has no graph, or no IR version")
    if not model.opset_import:
        if model.ir_version >= 3:
            raise InputValueError("it names no operator set")
        model.opset_import.add(domain="", version=1)
    for entry in model.opset_import:
        entry.domain = _domain(entry.domain)
    for graph in graphs_in(model.graph):
        _tidy(graph)
    if model.functions:
        _check_functions(model)
        model = onnx.inliner.inline_local_functions(model)
    for number, graph in enumerate(graphs_in(model.graph)):
        graph.name = str(number)
        _tidy(graph)
    _check_inputs(model.graph, set())
    return model


def operator_of(node: NodeProto) -> str:
    """The operator's name, with its domain in front unless that is ONNX's own."""
    domain = _domain(node.domain)
    return f"{domain}.{text(node.op_type)}" if domain else text(node.op_type)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {
        attribute.name: onnx.helper.get_attribute_value(attribute)
        for attribute in node.attribute
        if attribute.type and not attribute.ref_attr_name
    }


def input_of(node: NodeProto, position: int) -> str:
    """Empty for an optional input that is left out."""
    return str(node.input[position]) if position < len(node.input) else ""


def is_small(tensor: TensorProto) -> bool:
    return min(tensor.dims, default=0) >= 0 and math.prod(tensor.dims) <= MAX_CONSTANT_SIZE


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and all that are nested in it."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from graphs_in(subgraph)


def nodes_in(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes and all that are nested in them."""
    for node in nodes:
        yield node
        for subgraph in subgraphs_of(node):
            yield from nodes_in(subgraph.node)


def in_running_order(graph: GraphProto) -> list[NodeProto]:
    """ONNX asks for sorted nodes, but ONNX Runtime does not, so some files are unsorted."""
    producers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        at: {producers[n] for each in nodes_in([node]) for n in each.input if n in producers}
        for at, node in enumerate(graph.node)
    }
    return [graph.node[at] for at in _sorted(needs, "its nodes form a cycle")]


def _sorted(needs: dict[Any, Any], complaint: str) -> list[Any]:
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise InputValueError(complaint) from None


def _domain(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def _tidy(graph: GraphProto) -> None:
    """protobuf gives bytes for a name that is not UTF-8, and will not take them back."""
    tensors = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for tensor in tensors:
        tensor.name = text(tensor.name)
    for node in graph.node:
        node.name, node.op_type = text(node.name), text(node.op_type)
        node.domain = _domain(node.domain)
        node.input[:], node.output[:] = list(map(text, node.input)), list(map(text, node.output))
        for attribute in node.attribute:
            attribute.name = text(attribute.name)


def _check_functions(model: ModelProto) -> None:
    """The inliner would follow a recursion, or a chain of doubling calls, until memory ran out."""

    def calls(nodes: Iterable[NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in nodes_in(nodes)]

    bodies = {(f.domain, f.name, f.overload): calls(f.node) for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    for function in _sorted(bodies, "a local function calls itself"):
        sizes[function] = 1 + sum(sizes[callee] for callee in bodies.get(function, ()))
    if sum(sizes.get(callee, 1) for callee in calls(model.graph.node)) > MAX_INLINED_NODES:
        raise InputValueError(f"its local functions expand to over {MAX_INLINED_NODES} nodes")


def _check_inputs(graph: GraphProto, outer: set[str]) -> None:
    known = outer | {"", *(name for node in graph.node for name in node.output)}
    known.update(tensor.name for tensor in (*graph.input, *graph.initializer))
    known.update(text(sparse.values.name) for sparse in graph.sparse_initializer)
    for node in graph.node:
        if missing := [name for name in node.input if name not in known]:
            raise InputValueError(
                f"nothing gives {missing[0]!r}, an input of a {node.op_type} node"
            )
        for subgraph in subgraphs_of(node):
            _check_inputs(subgraph, known)
