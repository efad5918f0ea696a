"""Sizes that a model computes from constants and shapes, which ONNX's inference gives up on.

PyTorch exports F.pad, chunk and a channel shuffle that way.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from qpool._core.arguments import Array
from qpool._io.arrays import reading
from qpool.models._onnx.constants import FOLDED, FOLDED_IF_SMALL, folded
from qpool.models._problems import KINDS, Unreadable
from qpool.models._shapes import Shape

# The values of a longer tensor cannot decide a shape.
MAX_SHAPE_OPERAND_SIZE = 64
# A size that is the same for both is taken not to depend on the batch.
TRIAL_BATCHES = (1, 1024)
# NumPy's kinds of booleans, integers and floats. No size is computed from any other.
NUMBER_KINDS = "biuf"


def dims_of(info: ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(info.type.tensor_type.shape.dim)


def declared_shape(info: ValueInfoProto) -> Shape | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in dims_of(info)
    )


def inferred(model: ModelProto, label: str, *, follows_values: bool = False) -> ModelProto | None:
    """The model with ONNX's inferred shapes, or None if a node contradicts what is declared."""
    with reading(label, KINDS["onnx"]), suppress(onnx.shape_inference.InferenceError):
        return onnx.shape_inference.infer_shapes(model, data_prop=follows_values)
    return None


def fill_sizes(model: ModelProto, infos: dict[str, ValueInfoProto], label: str) -> None:
    """Completes `infos`, which inference has given for the model's outermost graph."""
    if not all(_has_fixed_sizes(each) for each in model.graph.input):
        return
    pools = (n for n in model.graph.node if "Pool" in n.op_type or "Reduce" in n.op_type)
    if all(_has_fixed_sizes(infos.get(node.input[0])) for node in pools):
        return
    first, second = (_infer_for_batch(model, infos, batch, label) for batch in TRIAL_BATCHES)
    for name in first.keys() & second.keys():
        shape, other = declared_shape(first[name]), declared_shape(second[name])
        if shape is None or other is None or len(shape) != len(other):
            continue
        if name not in infos or declared_shape(infos[name]) is None:
            element = first[name].type.tensor_type.elem_type
            infos[name] = helper.make_tensor_value_info(name, element, [None] * len(shape))
        for dim, size, again in zip(dims_of(infos[name]), shape, other, strict=False):
            if size is not None and size == again:
                dim.dim_value = size


def _has_fixed_sizes(info: ValueInfoProto | None) -> bool:
    """Whether every size is known, the batch's aside."""
    shape = declared_shape(info) if info else None
    return shape is not None and None not in shape[1:]


def _infer_for_batch(
    model: ModelProto, infos: dict[str, ValueInfoProto], batch: int, label: str
) -> dict[str, ValueInfoProto]:
    """Infer shapes node by node, computing short tensors so that later nodes can use them."""
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    values = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    known = dict(infos)
    for each in model.graph.input:
        if (shape := declared_shape(each)) and shape[0] is None:
            element, sizes = each.type.tensor_type.elem_type, (batch, *shape[1:])
            known[each.name] = helper.make_tensor_value_info(each.name, element, sizes)
    for node in model.graph.node:
        names = list(filter(None, dict.fromkeys(node.input)))
        if any(each.HasField("g") for each in node.attribute) or not all(
            name in known for name in names
        ):
            continue
        inputs = {name: values[name] for name in names if name in values}
        graph = helper.make_graph([node], "node", [known[n] for n in names if n not in inputs], [])
        graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in inputs.items())
        alone = inferred(helper.make_model(graph, opset_imports=model.opset_import), label)
        if alone is None:
            continue
        outputs = alone.graph.value_info
        known.update((each.name, each) for each in outputs if declared_shape(each) is not None)
        if not outputs or not _is_short(declared_shape(outputs[0])):
            continue
        with suppress(Unreadable):
            if node.op_type == "Shape":
                values[node.output[0]] = _shape_output(node, declared_shape(known[node.input[0]]))
            elif node.op_type in (*FOLDED, *FOLDED_IF_SMALL) and len(inputs) == len(names):
                result = folded(node, inputs, opset)
                if result.dtype.kind in NUMBER_KINDS:
                    values[node.output[0]] = result
    return known


def _is_short(shape: Shape | None) -> bool:
    if shape is None or None in shape:
        return False
    return math.prod(size or 1 for size in shape) <= MAX_SHAPE_OPERAND_SIZE


def _shape_output(node: NodeProto, shape: Shape | None) -> Array:
    """What a Shape node gives for an input of this shape."""
    attributes = {each.name: each.i for each in node.attribute}
    sizes = (shape or ())[attributes.get("start") : attributes.get("end")]
    if shape is None or None in sizes:
        raise Unreadable("a size is unknown")
    return np.array(sizes, np.int64)
