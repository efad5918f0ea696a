"""An ONNX model in onnx-ir's form: checked for damage, inlined, and sorted to running order."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx_ir as ir
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, helper
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from qpool._core.graph import Shape
from qpool._io.arrays import reading
from qpool.models._errors import KINDS, Damaged, text
from qpool.models._onnx.storage import drop_weights, own_copy
from qpool.models._onnx.values import subgraphs_of

# Older files need not name an operator set, and have the first.
FIRST_IR_WITH_OPSETS = 3
MAX_INLINED_NODES = 2**20
# A longer string in an attribute is a payload, such as a compiled graph, and is never read.
MAX_TEXT_BYTES = 1024
GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
SPARSE = (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)


def load_model(
    source: Path | bytes | ModelProto, label: str, input_shapes: Mapping[str, Shape]
) -> tuple[ir.Model, bytes, int]:
    """Load and check a model without its weights. Errors call it `label`.

    Also returns the message of that copy, and the size of the file of zeros that it refers to.
    """
    proto = own_copy(source, label)
    for value in proto.graph.input:
        if shape := input_shapes.get(text(value.name)):
            value.type.CopyFrom(
                helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape)
            )
    zeros_size = drop_weights(proto, source if isinstance(source, Path) else None)
    weightless = proto.SerializeToString()
    proto = ModelProto.FromString(weightless)  # only a new message gives the memory back
    _check_versions(proto)
    for body in (proto.graph, *proto.functions):
        _tidy(body)
    with calling_onnx_ir(label):
        model = ir.serde.deserialize_model(proto)
    _check_inputs(model.graph)
    _mark(model.graph, f"{_PLACE_KEY}main", ())
    for number, function in enumerate(model.functions.values()):
        _mark(function, f"{_PLACE_KEY}{number}", (function.name,))
    if model.functions:
        _check_functions(model)
        _give_calls_all_outputs(model)
        remove_unused = RemoveUnusedFunctionsPass()  # type: ignore[no-untyped-call]
        inline = InlinePass(criteria=_Inlining(model).prepare)
        with calling_onnx_ir(label):
            for function in model.functions.values():
                function.sort()
            inline(remove_unused(model))
    if any(version < 0 for version in model.opset_imports.values()):
        raise Damaged("an operator set has a negative version")
    for graph in model.graphs():  # after inlining, and before sorting
        for index, node in enumerate(graph):
            node.meta["index"] = index
    for subgraph in model.graph.subgraphs():
        subgraph.opset_imports.update(model.opset_imports)
    with calling_onnx_ir(label):
        model.graph.sort()
    return model, weightless, zeros_size


@contextmanager
def calling_onnx_ir(label: str) -> Iterator[None]:
    """What onnx-ir raises is damage. What it logs is either harmless or refused soon after."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with reading(label, KINDS["onnx"]):
            try:
                yield
            except (ir.serde.SerdeError, ir.passes.PassError) as error:
                raise _first_cause(error) from None  # the outer ones only say where they were
    finally:
        logger.setLevel(level)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _check_versions(model: ModelProto) -> None:
    if model.ir_version < 1 or not model.HasField("graph"):
        raise Damaged("it has no graph, or no IR version")
    if not model.opset_import:
        if model.ir_version >= FIRST_IR_WITH_OPSETS:
            raise Damaged("it names no operator set")
        model.opset_import.add(domain="", version=1)
    for owner in (model, *model.functions):
        for entry in owner.opset_import:
            entry.domain = _domain(entry.domain)


def _domain(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def _tidy(body: GraphProto | FunctionProto) -> None:
    """Take out what a runtime accepts and onnx-ir does not: sparse tensors, and text not in UTF-8.

    For such text protobuf gives bytes, but takes none back.
    """
    if isinstance(body, GraphProto):
        for sparse in body.sparse_initializer:  # it becomes an input, of unknown value
            name, element = text(sparse.values.name), sparse.values.data_type
            body.input.append(helper.make_tensor_value_info(name, element, sparse.dims))
        for tensor in (*body.input, *body.output, *body.value_info, *body.initializer):
            tensor.name = text(tensor.name)
    else:
        body.name, body.domain = text(body.name), _domain(body.domain)
        body.input[:], body.output[:] = list(map(text, body.input)), list(map(text, body.output))
    for node in body.node:
        node.name, node.op_type = text(node.name), text(node.op_type)
        node.domain, node.overload = _domain(node.domain), text(node.overload)
        node.ClearField("doc_string")
        node.input[:], node.output[:] = list(map(text, node.input)), list(map(text, node.output))
        for attribute in node.attribute:
            attribute.name = text(attribute.name)
            attribute.strings[:] = [text(each).encode() for each in attribute.strings]
            if attribute.s:
                attribute.s = text(attribute.s[:MAX_TEXT_BYTES]).encode()
            # onnx-ir would try to walk a graph that is only referred to.
            if attribute.type in SPARSE or (attribute.ref_attr_name and attribute.type in GRAPHS):
                attribute.type = AttributeProto.UNDEFINED
            if attribute.type == AttributeProto.GRAPH:
                _tidy(attribute.g)
            for graph in attribute.graphs:
                _tidy(graph)


def _check_inputs(graph: ir.Graph) -> None:
    """Refuse an input that neither its own graph nor one around it gives."""
    for node in graph.all_nodes():
        for value in filter(None, node.inputs):
            if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
                raise Damaged(f"nothing gives {value.name!r}, an input of a {node.op_type} node")


def _check_functions(model: ir.Model) -> None:
    """Refuse a recursion, or a chain of doubling calls, on which the inliner would never end."""

    def calls(nodes: Iterable[ir.Node]) -> list[ir.OperatorIdentifier]:
        return [node.op_identifier() for node in nodes]

    bodies = {name: calls(function.all_nodes()) for name, function in model.functions.items()}
    try:
        callees_first = list(TopologicalSorter(bodies).static_order())
    except CycleError:
        raise Damaged("a local function calls itself") from None
    sizes: dict[ir.OperatorIdentifier, int] = {}
    for name in callees_first:
        sizes[name] = 1 + sum(sizes[callee] for callee in bodies.get(name, ()))
    if sum(sizes.get(callee, 1) for callee in calls(model.graph.all_nodes())) > MAX_INLINED_NODES:
        raise Damaged(f"its local functions expand to over {MAX_INLINED_NODES} nodes")


def _all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of every graph and every function."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def _give_calls_all_outputs(model: ir.Model) -> None:
    """A call may leave out a function's last outputs, but the inliner needs them."""
    for node in _all_nodes(model):
        function = model.functions.get(node.op_identifier())
        if function is not None and len(node.outputs) < len(function.outputs):
            node.resize_outputs(len(function.outputs))


class _Inlining:
    """Answers the inliner, which asks before each call whether to inline it."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = model.opset_imports
        self._given_graphs = {
            node.op_identifier() for node in _all_nodes(model) if any(subgraphs_of(node))
        }
        self._calls = 0
        self._names: dict[ir.Node | ir.Value, str] = {}

    def prepare(self, function: ir.Function) -> bool:
        """Whether a function can be inlined. If so, it gets names for this call.

        The inliner would count up from 1 to find each free name, which takes quadratic time.
        """
        if function.identifier() in self._given_graphs:
            return False
        for domain, version in function.opset_imports.items():
            if self._opsets.get(domain, version) != version:
                return False
        self._calls += 1
        for node in function.all_nodes():
            named: list[ir.Node | ir.Value] = [node, *node.outputs]
            for each in named:
                name = self._names.setdefault(each, each.name or node.op_type)
                each.name = f"{name}__{self._calls}"
        return True


Place = tuple[int | str, ...]

# The inliner copies a call's metadata to the nodes that replace it, ahead of their own. With a key
# for each function, a node so collects the places of all the calls that led to it.
_PLACE_KEY = "qpool.place."


def place_of(node: ir.Node) -> Place:
    """The way to a node's graph or function in the file, and then its position there."""
    parts = (part for key, part in node.metadata_props.items() if key.startswith(_PLACE_KEY))
    return tuple(step for part in parts for step in json.loads(part))


def _mark(nodes: Iterable[ir.Node], key: str, way: Place) -> None:
    """Record where each node stands in the file, which inlining and sorting would lose."""
    for position, node in enumerate(nodes):
        node.metadata_props.clear()
        node.metadata_props[key] = json.dumps([*way, position])
        for attribute, subgraph in subgraphs_of(node):
            _mark(subgraph, key, (*way, position, attribute))
