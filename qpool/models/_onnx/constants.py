"""The values of small constants, from the model file or from its external data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, external_data_helper, helper, numpy_helper

from qpool._descriptions.arguments import Array
from qpool.models._onnx.file import MAX_CONSTANT_SIZE, attributes_of, is_small
from qpool.models._problems import Unreadable

# Exporters leave these between a constant and its use. None makes much more than it is given.
FOLDED = ("Constant", "Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Concat")


def stored_array(tensor: TensorProto, folder: Path) -> Array:
    """The values of a small tensor. `folder` is the model's, where its external data lies."""
    if not is_small(tensor):
        raise Unreadable(f"constant {tensor.name!r} has over {MAX_CONSTANT_SIZE} values")
    if external_data_helper.uses_external_data(tensor):
        tensor = _with_external_data(tensor, folder)
    with _loading(tensor):
        return numpy_helper.to_array(tensor)


@contextmanager
def _loading(tensor: TensorProto) -> Iterator[None]:
    """For calls into onnx: a constant that it refuses spoils only the nodes that need it."""
    try:
        yield
    except Exception as error:  # onnx raises whatever NumPy or the file system does
        raise Unreadable(f"constant {tensor.name!r} cannot be loaded: {error}") from error


def folded(node: NodeProto, inputs: dict[str, Array], opset: int, folder: Path) -> Array:
    """The output of a node that makes little more than it is given, such as one of `FOLDED`."""
    value = attributes_of(node).get("value")
    if node.op_type == "Constant" and isinstance(value, TensorProto):
        return stored_array(value, folder)
    if sum(inputs[name].size for name in node.input if name) > MAX_CONSTANT_SIZE:
        raise Unreadable(f"constant {node.output[0]!r} has over {MAX_CONSTANT_SIZE} values")
    if node.op_type == "Identity" and len(inputs) == 1:
        return next(iter(inputs.values()))

    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    untyped = [onnx.ValueInfoProto(name=name) for name in (node.output[0], *inputs)]
    graph = helper.make_graph([node], "constant", untyped[1:], untyped[:1])
    try:
        (result,) = ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)
    except Exception as error:  # the evaluator raises whatever NumPy does
        raise Unreadable(f"constant {node.output[0]!r} cannot be computed: {error}") from error
    return np.asarray(result)


def _with_external_data(tensor: TensorProto, folder: Path) -> TensorProto:
    """A copy with its data loaded, and no more of it than the shape needs.

    onnx's loader refuses a location outside the folder, but trusts the length.
    """
    place = {entry.key: entry.value for entry in tensor.external_data}
    with _loading(tensor):
        itemsize = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        stated = int(place["length"]) if "length" in place else math.inf
    place["length"] = str(min(stated, math.prod(tensor.dims) * itemsize))
    with _loading(tensor):
        loaded = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        for key in place.keys() & {"location", "offset", "length"}:
            loaded.external_data.add(key=key, value=place[key])
        external_data_helper.load_external_data_for_tensor(loaded, str(folder))
    loaded.data_location = TensorProto.DEFAULT
    return loaded
