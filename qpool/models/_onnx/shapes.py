"""The element type and shape of each tensor, by ONNX's inference on a copy without weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from qpool._core.arguments import Array
from qpool._core.graph import Shape
from qpool._io.arrays import reading
from qpool.models._errors import KINDS, Unreadable, text
from qpool.models._onnx.shape_rules import LIFTED_OPSETS, lifted, shape_rule
from qpool.models._onnx.values import (
    FOLDED,
    FOLDED_IF_SMALL,
    element_of,
    folded,
    name_of,
    shape_of,
    stored_array,
    stored_tensor,
    subgraphs_of,
)

# What inference says of each tensor, by its graph's name and its own.
Infos = dict[tuple[str, str], ValueInfoProto]
ELEMENTS = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}


def infer_types(model: ir.Model, label: str) -> None:
    """Give every node's outputs their type and shape. Errors call the model `label`.

    The shapes that a file records go stale when its input is edited, and runtimes compute their
    own. So they only fill in what cannot be inferred from the inputs.
    """
    for number, graph in enumerate(model.graphs()):
        graph.name = str(number)
    skeleton = _Skeleton(model, label)
    from_inputs = skeleton.infer(keeps_recorded=False)
    recorded = skeleton.infer(keeps_recorded=True)
    dynamic = {
        size for each in model.graph.inputs for size in _sizes(each) if isinstance(size, str)
    }
    for graph in model.graphs():
        for value in (*graph.initializers.values(), *_outputs_in(graph), *graph.inputs):
            key = (str(graph.name), name_of(value))
            infos = [each[key] for each in (from_inputs, recorded) if key in each]
            if not infos:
                continue
            first, second = infos[0], infos[-1]
            element = first.type.tensor_type.elem_type or second.type.tensor_type.elem_type
            shape = _merged_shape(first, second, dynamic)
            value.type = ir.TensorType(ir.DataType(element)) if element in ELEMENTS else None
            value.shape = None if shape is None else ir.Shape(shape)


def _merged_shape(first: ValueInfoProto, second: ValueInfoProto, dynamic: set[str]) -> Shape | None:
    """`first`, with its gaps filled from `second`, except for sizes named in `dynamic`."""
    shape, other = declared_shape(first), declared_shape(second)
    if shape is None or other is None or len(shape) != len(other):
        return other if shape is None else shape
    return tuple(
        fallback if size is None and dim.dim_param not in dynamic else size
        for size, fallback, dim in zip(shape, other, dims_of(first), strict=True)
    )


class _Skeleton:
    """A model that holds only what inference needs and can safely be given."""

    def __init__(self, model: ir.Model, label: str) -> None:
        self._model, self._label = model, label
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._opsets = {
            domain: min(version, onnx.defs.onnx_opset_version())
            for domain, version in model.opset_imports.items()
        }
        opset = self._opsets.setdefault("", onnx.defs.onnx_opset_version())
        self._is_lifted = opset in LIFTED_OPSETS
        if self._is_lifted:
            self._opsets[""] = LIFTED_OPSETS.stop
        self._context.opset_imports = self._opsets
        self._shape_rules = {node: self._sound_shape_rule(node) for node in model.graph.all_nodes()}

    def infer(self, *, keeps_recorded: bool) -> Infos:
        model = helper.make_model(
            self._graph(self._model.graph, keeps_recorded),
            opset_imports=[helper.make_opsetid(*entry) for entry in self._opsets.items()],
        )
        # A node that contradicts the file stops inference, and leaves only what was declared.
        label = self._label
        model = inferred(model, label, follows_values=True) or inferred(model, label) or model
        infos = {
            (graph.name, info.name): info
            for graph in _graphs_in(model.graph)
            for info in (
                *graph.output,
                *graph.value_info,
                *(
                    helper.make_tensor_value_info(t.name, t.data_type, t.dims)
                    for t in graph.initializer
                ),
                *graph.input,
            )
            if info.type.HasField("tensor_type")
        }
        if not keeps_recorded:
            outermost = {name: info for (at, name), info in infos.items() if at == model.graph.name}
            fill_sizes(model, outermost, label)
            infos.update(((model.graph.name, name), info) for name, info in outermost.items())
        return infos

    def _graph(self, graph: ir.Graph, keeps_recorded: bool) -> GraphProto:
        result = GraphProto(name=graph.name)
        result.input.extend(_declared(each) for each in graph.inputs if not each.is_initializer())
        for value in graph.outputs:
            unknown = ValueInfoProto(name=name_of(value))
            result.output.append(_declared(value) if keeps_recorded else unknown)
        for value in (*graph.initializers.values(), *_outputs_in(graph)):
            if (tensor := stored_tensor(value)) is not None:
                _add_constant(result, tensor, name_of(value))
            elif keeps_recorded and value.type is not None and not value.is_graph_output():
                result.value_info.append(_declared(value))
        for node in graph:
            subgraphs = dict(subgraphs_of(node))
            for standard in self._shape_rules[node]:
                result.node.append(standard)
                for attribute in result.node[-1].attribute:
                    if attribute.name in subgraphs:
                        attribute.g.CopyFrom(self._graph(subgraphs[attribute.name], keeps_recorded))
        return result

    def _sound_shape_rule(self, node: ir.Node) -> list[NodeProto]:
        """The nodes that stand for this one. A stored constant has none.

        A malformed node is left out: inference trusts what it is given, and can crash on one.
        """
        if node.outputs and stored_tensor(node.outputs[0]) is not None:
            return []
        try:
            nodes = shape_rule(node, self._opsets[""])
        except Unreadable:
            return []
        if self._is_lifted and not node.domain:
            nodes = [each for original in nodes for each in lifted(original)]
        return nodes if all(map(self._is_sound, nodes)) else []

    def _is_sound(self, node: NodeProto) -> bool:
        if node.domain or not onnx.defs.has(node.op_type):
            return False
        try:
            onnx.checker.check_node(node, self._context)
        except (onnx.checker.ValidationError, ValueError):
            return False
        divisors = (a.ints for a in node.attribute if a.name in ("strides", "dilations"))
        return all(min(each, default=1) > 0 for each in divisors)


def _outputs_in(graph: ir.Graph) -> Iterator[ir.Value]:
    return (value for node in graph for value in node.outputs if value.name)


def _graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and all that are nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs_in(attribute.g)


def _sizes(value: ir.Value) -> list[int | str | None]:
    """The recorded sizes, with their names for dynamic ones. Some exporters write those as -1."""
    sizes: list[int | str | None] = list(shape_of(value) or ())
    for axis, size in enumerate(value.shape or ()):
        if isinstance(size, ir.SymbolicDim) and size.value:
            sizes[axis] = text(size.value)
    return sizes


def _declared(value: ir.Value) -> ValueInfoProto:
    """What the file records of a tensor."""
    if not isinstance(value.type, ir.TensorType):
        return ValueInfoProto(name=name_of(value))
    sizes = None if value.shape is None else _sizes(value)
    return helper.make_tensor_value_info(name_of(value), element_of(value), sizes)


def _add_constant(graph: GraphProto, tensor: ir.TensorProtocol, name: str) -> None:
    """Add its values if they could decide a shape, and otherwise only its type."""
    sizes = tensor.shape.numpy()
    if len(sizes) <= 1 and sum(sizes) <= MAX_SHAPE_OPERAND_SIZE:
        with suppress(Unreadable):
            values = stored_array(tensor, name)
            if values.dtype.kind in NUMBER_KINDS:
                graph.initializer.append(onnx.numpy_helper.from_array(values, name))
                return
    graph.value_info.append(helper.make_tensor_value_info(name, _element(tensor), sizes))


def _element(tensor: ir.TensorProtocol) -> int:
    try:
        return tensor.dtype
    except ValueError:  # onnx-ir looks the file's number up only now
        return ir.DataType.UNDEFINED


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
