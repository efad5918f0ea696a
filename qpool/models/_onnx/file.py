"""An ONNX model in onnx-ir's form: checked for damage, inlined, and sorted to running order."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, helper
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from qpool._io.arrays import reading
from qpool.models._onnx.graph import subgraphs_of
from qpool.models._onnx.places import mark_indices, mark_places
from qpool.models._problems import KINDS, Damaged, text

# Older files need not name an operator set, and have the first.
FIRST_IR_WITH_OPSETS = 3
MAX_INLINED_NODES = 2**20
# A longer string in an attribute is a payload, such as a compiled graph, and is never read.
MAX_TEXT_BYTES = 1024
GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)
SPARSE = (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)


def load_model(source: Path | bytes | ModelProto, label: str) -> ir.Model:
    """Load and check a model, leaving its external data. Errors call it `label`."""
    proto = _own_copy(source, label)
    _check_versions(proto)
    for body in (proto.graph, *proto.functions):
        _tidy(body)
    with _calling_onnx_ir(label):
        model = ir.serde.deserialize_model(proto)
    _check_inputs(model.graph)
    mark_places(model)
    if model.functions:
        _check_functions(model)
        _give_calls_all_outputs(model)
        remove_unused = RemoveUnusedFunctionsPass()  # type: ignore[no-untyped-call]
        inline = InlinePass(criteria=_Inlining(model).prepare)
        with _calling_onnx_ir(label):
            for function in model.functions.values():
                function.sort()
            inline(remove_unused(model))
    if any(version < 0 for version in model.opset_imports.values()):
        raise Damaged("an operator set has a negative version")
    mark_indices(model)
    for subgraph in model.graph.subgraphs():
        subgraph.opset_imports.update(model.opset_imports)
    with _calling_onnx_ir(label):
        model.graph.sort()
        if isinstance(source, Path):
            ir.external_data.set_base_dir(model.graph, source.absolute().parent)
    return model


def _own_copy(source: Path | bytes | ModelProto, label: str) -> ModelProto:
    """A message that may be changed. The nodes and tensors of onnx-ir write through to theirs."""
    if isinstance(source, ModelProto):
        copy = ModelProto()
        copy.CopyFrom(source)
        return copy
    content = source.read_bytes() if isinstance(source, Path) else source
    with reading(label, KINDS["onnx"]):
        return onnx.load_model_from_string(content)


@contextmanager
def _calling_onnx_ir(label: str) -> Iterator[None]:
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
