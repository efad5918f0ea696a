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

from qpool._files.arrays import reading
from qpool.models._problems import KINDS, Damaged, text

MICROSOFT = "com.microsoft"
# Older files need not name an operator set, and have the first.
FIRST_IR_WITH_OPSETS = 3
MAX_INLINED_NODES = 2**20
# Larger tensors are weights: scales, zero points, axes and shapes never are.
MAX_CONSTANT_SIZE = 2**16


def load_model(path: Path) -> ModelProto:
    """Load and check a model, leaving its external data. Each graph gets a name of its own."""
    with reading(path, KINDS["onnx"]):
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    if model.ir_version < 1 or not model.HasField("graph"):
        raise Damaged("it has no graph, or no IR version")
    if not model.opset_import:
        if model.ir_version >= FIRST_IR_WITH_OPSETS:
            raise Damaged("it names no operator set")
        model.opset_import.add(domain="", version=1)
    for entry in model.opset_import:
        entry.domain = _domain(entry.domain)
    for graph in graphs_in(model.graph):
        _tidy(graph)
    if model.functions:
        _check_functions(model)
        with reading(path, KINDS["onnx"]):
            model = onnx.inliner.inline_local_functions(model)
    if any(entry.version < 0 for entry in model.opset_import):
        raise Damaged("an operator set has a negative version")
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
    """The name of an input, which is empty if an optional one is left out."""
    return str(node.input[position]) if position < len(node.input) else ""


def is_small(tensor: TensorProto) -> bool:
    """Whether the tensor has a sound shape, and few enough values to be loaded."""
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
    """The nodes, each after those that give its inputs.

    ONNX asks for sorted nodes, but ONNX Runtime does not, so some files are unsorted.
    """
    producers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    needs = {}
    for at, node in enumerate(graph.node):
        inputs = (name for nested in nodes_in([node]) for name in nested.input)
        needs[at] = {producers[name] for name in inputs if name in producers}
    return [graph.node[at] for at in _sorted(needs, "its nodes form a cycle")]


def _sorted(needs: dict[Any, Any], complaint: str) -> list[Any]:
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise Damaged(complaint) from None


def _domain(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def _tidy(graph: GraphProto) -> None:
    """Make every name a string: protobuf gives bytes that are not UTF-8, but takes none back."""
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
    """Refuse a recursion, or a chain of doubling calls, on which the inliner would never end."""

    def calls(nodes: Iterable[NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in nodes_in(nodes)]

    bodies = {(f.domain, f.name, f.overload): calls(f.node) for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    for function in _sorted(bodies, "a local function calls itself"):
        sizes[function] = 1 + sum(sizes[callee] for callee in bodies.get(function, ()))
    if sum(sizes.get(callee, 1) for callee in calls(model.graph.node)) > MAX_INLINED_NODES:
        raise Damaged(f"its local functions expand to over {MAX_INLINED_NODES} nodes")


def _check_inputs(graph: GraphProto, outer: set[str]) -> None:
    """Refuse an input that neither this graph nor those around it (`outer`) gives."""
    known = outer | {"", *(name for node in graph.node for name in node.output)}
    known.update(tensor.name for tensor in (*graph.input, *graph.initializer))
    known.update(text(sparse.values.name) for sparse in graph.sparse_initializer)
    for node in graph.node:
        if missing := [name for name in node.input if name not in known]:
            raise Damaged(f"nothing gives {missing[0]!r}, an input of a {node.op_type} node")
        for subgraph in subgraphs_of(node):
            _check_inputs(subgraph, known)
