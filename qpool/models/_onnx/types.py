"""The element type and shape of each tensor, by ONNX's inference on a copy without weights."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from qpool.models._onnx.constants import stored_array
from qpool.models._onnx.file import attributes_of, graphs_in, in_running_order, subgraphs_of
from qpool.models._onnx.sizes import MAX_SHAPE_OPERAND_SIZE, dims_of, fill_sizes, inferred, shape_of
from qpool.models._onnx.stand_ins import LIFTED_OPSETS, lifted, stand_ins
from qpool.models._problems import Unreadable
from qpool.models._shapes import Shape


@dataclass(frozen=True)
class TensorType:
    element: int = TensorProto.UNDEFINED
    shape: Shape | None = None


Types = dict[tuple[str, str], TensorType]


def infer_types(model: ModelProto, path: Path) -> Types:
    """The type of each tensor, by its graph's name and its own.

    The shapes that a file records go stale when its input is edited, and runtimes compute their
    own. So they only fill in what cannot be inferred from the inputs.
    """
    from_inputs = _Skeleton(model, path, keeps_recorded=False).infer()
    recorded = _Skeleton(model, path, keeps_recorded=True).infer()
    dynamic = {dim.dim_param for each in model.graph.input for dim in dims_of(each)} - {""}
    return {
        key: _merged(from_inputs.get(key, other), other, dynamic)
        for key, other in (from_inputs | recorded).items()
    }


def _merged(first: ValueInfoProto, second: ValueInfoProto, dynamic: set[str]) -> TensorType:
    """`first`, with its gaps filled from `second`, except for sizes named in `dynamic`."""
    element = first.type.tensor_type.elem_type or second.type.tensor_type.elem_type
    shape, other = shape_of(first), shape_of(second)
    if shape is None or other is None or len(shape) != len(other):
        return TensorType(element, other if shape is None else shape)
    sizes = (
        fallback if size is None and dim.dim_param not in dynamic else size
        for size, fallback, dim in zip(shape, other, dims_of(first), strict=True)
    )
    return TensorType(element, tuple(sizes))


class _Skeleton:
    """A model that holds only what inference needs and can safely be given."""

    def __init__(self, model: ModelProto, path: Path, keeps_recorded: bool) -> None:
        self._model, self._path, self._keeps_recorded = model, path, keeps_recorded
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._opsets = {
            entry.domain: min(entry.version, onnx.defs.onnx_opset_version())
            for entry in model.opset_import
        }
        opset = self._opsets.setdefault("", onnx.defs.onnx_opset_version())
        self._is_lifted = opset in LIFTED_OPSETS
        if self._is_lifted:
            self._opsets[""] = LIFTED_OPSETS.stop
        self._context.opset_imports = self._opsets

    def infer(self) -> dict[tuple[str, str], ValueInfoProto]:
        model = helper.make_model(
            self._graph(self._model.graph),
            opset_imports=[helper.make_opsetid(*entry) for entry in self._opsets.items()],
        )
        # A node that contradicts the file stops inference, and leaves only what was declared.
        model = (
            inferred(model, self._path, follows_values=True) or inferred(model, self._path) or model
        )
        infos = {
            (graph.name, info.name): info
            for graph in graphs_in(model.graph)
            for info in (
                *graph.output,
                *graph.value_info,
                *map(_declaration, graph.initializer),
                *graph.input,
            )
            if info.type.HasField("tensor_type")
        }
        if not self._keeps_recorded:
            outermost = {name: info for (at, name), info in infos.items() if at == model.graph.name}
            fill_sizes(model, outermost, self._path)
            infos.update(((model.graph.name, name), info) for name, info in outermost.items())
        return infos

    def _graph(self, graph: GraphProto) -> GraphProto:
        constants = {tensor.name for tensor in graph.initializer}
        result = GraphProto(name=graph.name)
        result.input.extend(each for each in graph.input if each.name not in constants)
        if self._keeps_recorded:
            result.output.extend(graph.output)
            result.value_info.extend(e for e in graph.value_info if e.name not in constants)
        else:
            result.output.extend(ValueInfoProto(name=each.name) for each in graph.output)
        for info in (*result.input, *result.output, *result.value_info):
            for dim in dims_of(info):
                if dim.dim_value < 0:  # some exporters' way to say unknown
                    dim.ClearField("dim_value")
        for tensor in graph.initializer:
            self._add_constant(result, tensor, tensor.name)
        for node in in_running_order(graph):
            value = attributes_of(node).get("value") if node.op_type == "Constant" else None
            if isinstance(value, TensorProto) and node.output:
                self._add_constant(result, value, node.output[0])
            else:
                result.node.extend(self._nodes(node))
        return result

    def _add_constant(self, graph: GraphProto, tensor: TensorProto, name: str) -> None:
        if len(tensor.dims) <= 1 and sum(tensor.dims) <= MAX_SHAPE_OPERAND_SIZE:
            with suppress(Unreadable):
                values = stored_array(tensor, self._path.parent)
                graph.initializer.append(onnx.numpy_helper.from_array(values, name))
                return
        graph.value_info.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))

    def _nodes(self, node: NodeProto) -> list[NodeProto]:
        """The nodes that stand for this one.

        A malformed node is left out: inference trusts what it is given, and can crash on one.
        """
        try:
            nodes = stand_ins(node, self._opsets[""])
            if self._is_lifted and not node.domain:
                nodes = [each for original in nodes for each in lifted(original)]
        except Unreadable:
            return []
        if not any(subgraphs_of(node)):
            return nodes if all(map(self._is_sound, nodes)) else []
        copy = NodeProto()
        copy.CopyFrom(node)
        for subgraph in subgraphs_of(copy):
            subgraph.CopyFrom(GraphProto(name=subgraph.name))
        if not self._is_sound(copy):
            return []
        for subgraph, original in zip(subgraphs_of(copy), subgraphs_of(node), strict=True):
            subgraph.CopyFrom(self._graph(original))
        return [copy]

    def _is_sound(self, node: NodeProto) -> bool:
        if node.domain or not onnx.defs.has(node.op_type):
            return False
        try:
            onnx.checker.check_node(node, self._context)
        except (onnx.checker.ValidationError, ValueError):
            return False
        divisors = (a.ints for a in node.attribute if a.name in ("strides", "dilations"))
        return all(min(each, default=1) > 0 for each in divisors)


def _declaration(tensor: TensorProto) -> ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
