"""Small look-ups on the nodes and values of onnx-ir."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnx import AttributeProto, GraphProto, NodeProto, helper

from qpool.models._problems import Unreadable
from qpool.models._shapes import Shape

MICROSOFT = "com.microsoft"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def operator_of(node: ir.Node) -> str:
    """The operator's name, with its domain in front unless that is ONNX's own."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def opset_of(node: ir.Node) -> int:
    """The model's version of ONNX's own operator set."""
    return node.graph.opset_imports.get("", 1) if node.graph is not None else 1


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The values of the attributes that have one. Several values come as a list."""
    return {
        name: list(each.value) if isinstance(each.value, tuple) else each.value
        for name, each in node.attributes.items()
        if each.value is not None
    }


def input_of(node: ir.Node, position: int) -> ir.Value | None:
    """An input, or None if it is left out."""
    return node.inputs[position] if position < len(node.inputs) else None


def name_of(value: ir.Value | None) -> str:
    """A value's name, which is empty for one that is left out."""
    if value is None:
        return ""
    return value.name or ""


def shape_of(value: ir.Value | None) -> Shape | None:
    """A value's shape, with None for a dynamic size. It is None if even the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)


def size_of(value: ir.Value | None) -> int | None:
    """How many elements a value has, if that is known."""
    shape = shape_of(value)
    if shape is None or None in shape:
        return None
    return math.prod(size or 0 for size in shape)


def element_of(value: ir.Value | None) -> int:
    """A value's element type, as ONNX numbers them. It is 0 if unknown."""
    if value is None or value.dtype is None:
        return ir.DataType.UNDEFINED
    return value.dtype


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads a value, if it is in the same graph and nothing else needs the value."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def subgraphs_of(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """The graphs in a node's attributes, each with its attribute's name."""
    for name, attribute in node.attributes.items():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            yield name, attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            for number, graph in enumerate(attribute.as_graphs()):
                yield f"{name}[{number}]", graph


def bare_proto(node: ir.Node) -> NodeProto:
    """The node as onnx's own functions take it, with an empty graph for each of its subgraphs."""
    inputs, outputs = list(map(name_of, node.inputs)), list(map(name_of, node.outputs))
    proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    for name, attribute in node.attributes.items():
        if attribute.value is None or attribute.type == ir.AttributeType.GRAPHS:
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            proto.attribute.add(name=name, type=AttributeProto.GRAPH, g=GraphProto(name=name))
            continue
        try:
            ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
        except ir.serde.SerdeError as error:
            raise Unreadable(f"the attribute {name} of a {node.op_type} is malformed") from error
    return proto
