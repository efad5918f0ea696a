"""The values of small constants, from the model file or from its external data."""

from __future__ import annotations

import math
import os

import numpy as np
import onnx
import onnx_ir as ir
from onnx import NodeProto, helper

from qpool._core.arguments import Array
from qpool.models._onnx.graph import (
    attributes_of,
    bare_proto,
    name_of,
    operator_of,
    opset_of,
    shape_of,
    size_of,
)
from qpool.models._problems import Unreadable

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


def constant(value: ir.Value | None, role: str, depth: int = 0) -> Array:
    """A tensor's value. If the file does not fix it, `Unreadable` names its `role`."""
    if value is None or depth > MAX_FOLDING_DEPTH:
        raise _not_constant(role)
    if CONSTANT_KEY not in value.meta:
        value.meta[CONSTANT_KEY] = _evaluate(value, role, depth)
    return np.asarray(value.meta[CONSTANT_KEY])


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
    # With a folder, onnx-ir refuses a location outside it. With none, it would open any.
    if isinstance(tensor, ir.ExternalTensor):
        if not tensor.base_dir:
            raise Unreadable(
                f"constant {name!r} is in external data, so give the model by its path"
            )
        if not isinstance(tensor.location, str) or not os.path.isfile(tensor.path):
            raise Unreadable(f"constant {name!r} cannot be loaded: {tensor.location} is no file")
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
