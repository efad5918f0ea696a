"""The element type and shape of each tensor, by ONNX's inference on a copy without weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import onnx
import onnx_ir as ir
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from qpool.models._onnx.constants import stored_array, stored_tensor
from qpool.models._onnx.graph import element_of, name_of, shape_of, subgraphs_of
from qpool.models._onnx.sizes import (
    MAX_SHAPE_OPERAND_SIZE,
    NUMBER_KINDS,
    declared_shape,
    dims_of,
    fill_sizes,
    inferred,
)
from qpool.models._onnx.stand_ins import LIFTED_OPSETS, lifted, stand_ins
from qpool.models._problems import Unreadable, text
from qpool.models._shapes import Shape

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
        self._stand_ins = {node: self._sound_stand_ins(node) for node in model.graph.all_nodes()}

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
            for stand_in in self._stand_ins[node]:
                result.node.append(stand_in)
                for attribute in result.node[-1].attribute:
                    if attribute.name in subgraphs:
                        attribute.g.CopyFrom(self._graph(subgraphs[attribute.name], keeps_recorded))
        return result

    def _sound_stand_ins(self, node: ir.Node) -> list[NodeProto]:
        """The nodes that stand for this one. A stored constant has none.

        A malformed node is left out: inference trusts what it is given, and can crash on one.
        """
        if node.outputs and stored_tensor(node.outputs[0]) is not None:
            return []
        try:
            nodes = stand_ins(node, self._opsets[""])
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
