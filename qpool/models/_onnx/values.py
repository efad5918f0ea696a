"""Look-ups on the nodes and values of onnx-ir, and the values of small constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, GraphProto, NodeProto, helper

from qpool._core.arguments import Array
from qpool._core.graph import Shape
from qpool.models._errors import Unreadable

MICROSOFT = "com.microsoft"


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


# Larger tensors are weights: scales, zero points, axes and shapes never are.
MAX_CONSTANT_SIZE = 2**16
MAX_FOLDING_DEPTH = 16
# Exporters leave these between a constant and its use. None makes much more than it is given.
FOLDED = (
    *("Constant", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Concat", "Slice"),
    *("Transpose", "ReduceProd", "Neg", "Floor", "Ceil"),
)
# These can make much more, and so are computed only where the result is known to be small.
FOLDED_IF_SMALL = (
    *("Gather", "ConstantOfShape", "Equal", "Where", "Add", "Sub", "Mul", "Div", "Mod", "Min"),
    *("Max", "QuantizeLinear", "DequantizeLinear"),
)
CONSTANT_KEY = "qpool.constant"
UNLOADED_KEY = "qpool.unloaded"  # of an external tensor: why its data could not be loaded


def constant(value: ir.Value | None, role: str, depth: int = 0) -> Array:
    """A tensor's value. If the file does not fix it, `Unreadable` names its `role`."""
    if value is None or depth > MAX_FOLDING_DEPTH:
        raise _not_constant(role)
    if CONSTANT_KEY not in value.meta:
        value.meta[CONSTANT_KEY] = _evaluate(value, role, depth)
    return np.asarray(value.meta[CONSTANT_KEY])


def number_in(value: ir.Value | None) -> float | None:
    """The one number that a value holds, or None if it is no such constant."""
    try:
        array = constant(value, "it")
    except Unreadable:
        return None
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer, or of a Constant node that holds one."""
    node = value.producer()
    if node is None or operator_of(node) != "Constant":
        return value.const_value
    attribute = node.attributes.get("value")
    if attribute is None or attribute.type != ir.AttributeType.TENSOR or attribute.is_ref():
        return None
    tensor: ir.TensorProtocol = attribute.value  # as_tensor() would raise for an unknown type
    return tensor


def stored_array(tensor: ir.TensorProtocol, name: str) -> Array:
    """The values of a small tensor. A failure spoils only the nodes that need it."""
    if not is_small(tensor):
        raise Unreadable(f"constant {name!r} has over {MAX_CONSTANT_SIZE} values")
    if isinstance(tensor, ir.ExternalTensor):  # loading has brought in all that it could
        why = tensor.metadata_props.get(UNLOADED_KEY, "it is as large as weights are")
        raise Unreadable(f"constant {name!r} cannot be loaded: {why}")
    try:
        return np.array(tensor.numpy())
    except Exception as error:  # onnx-ir raises whatever NumPy or the file system does
        raise Unreadable(f"constant {name!r} cannot be loaded: {error}") from error


def is_small(tensor: ir.TensorProtocol) -> bool:
    """Whether the tensor has a sound shape, and few enough values to be loaded."""
    sizes = tensor.shape.numpy()
    return min(sizes, default=0) >= 0 and math.prod(sizes) <= MAX_CONSTANT_SIZE


def folded(node: NodeProto, inputs: dict[str, Array], opset: int) -> Array:
    """The output of a node for these inputs."""
    if sum(inputs[name].size for name in node.input if name) > MAX_CONSTANT_SIZE:
        raise Unreadable(f"constant {node.output[0]!r} has over {MAX_CONSTANT_SIZE} values")
    if node.op_type == "Identity" and len(inputs) == 1:
        return next(iter(inputs.values()))

    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        opset = onnx.defs.onnx_opset_version()  # the evaluator lacks their first versions
    untyped = [onnx.ValueInfoProto(name=name) for name in (node.output[0], *inputs)]
    graph = helper.make_graph([node], "constant", untyped[1:], untyped[:1])
    try:
        with np.errstate(all="ignore"):
            (result,) = ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)
    except Exception as error:  # the evaluator raises whatever NumPy does
        raise Unreadable(f"constant {node.output[0]!r} cannot be computed: {error}") from error
    return np.asarray(result)


def _evaluate(value: ir.Value, role: str, depth: int) -> Array:
    if (tensor := stored_tensor(value)) is not None:
        return stored_array(tensor, name_of(value))
    node = value.producer()
    if node is None:
        raise _not_constant(role)
    if operator_of(node) == "Shape":
        return _sizes(node, role)
    size = size_of(value)
    is_known_small = size is not None and size <= MAX_CONSTANT_SIZE
    if operator_of(node) not in FOLDED and not (
        operator_of(node) in FOLDED_IF_SMALL and is_known_small
    ):
        raise _not_constant(role)
    inputs = {name_of(each): constant(each, role, depth + 1) for each in node.inputs if each}
    return folded(bare_proto(node), inputs, opset_of(node))


def _sizes(node: ir.Node, role: str) -> Array:
    """What a Shape node gives, if all those sizes are fixed."""
    shape, attributes = shape_of(next(iter(node.inputs), None)), attributes_of(node)
    start, end = attributes.get("start"), attributes.get("end")
    if shape is None or not isinstance(start, int | None) or not isinstance(end, int | None):
        raise _not_constant(role)
    if None in shape[start:end]:
        raise _not_constant(role)
    return np.array(shape[start:end], np.int64)


def _not_constant(role: str) -> Unreadable:
    return Unreadable(f"{role} cannot be known until the model runs")
