"""An ONNX model on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime  # type: ignore[import-untyped]
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.graph import Graph
from qpool._core.threads import thread_count
from qpool.models._network import Key, Network, Operator, Part, calling
from qpool.models._onnx.storage import whole_copy

_LIBRARY = "ONNX Runtime"
_FATAL_ONLY = 4  # as a log level. Errors are raised too, and need not be printed.
_ZERO_POINT_INPUT = 2
_MOST_LARGE_PARTS = 4


class OnnxNetwork(Network):
    """With `optimizes`, a default session, and else one that leaves the graph as it is."""

    library = f"{_LIBRARY} {onnxruntime.__version__}"

    def __init__(self, source: Path | bytes | ModelProto, graph: Graph, *, optimizes: bool) -> None:
        super().__init__(graph)
        onnxruntime.disable_telemetry_events()
        self._model, self._optimizes = whole_copy(source)[0], optimizes
        self.operators = list(map(_operator, self._model.graph.node))
        self._names = {name for each in self.operators for name in (*each.reads, *each.writes)}
        self._lone_int8_pairs = dict(self._find_lone_int8_pairs())

    def whole(self) -> Part:
        session = self._session(self._model)
        names = [each.name for each in self.inputs]
        return partial(_run, session, names, list(map(str, self.outputs)))

    def part(self, positions: Sequence[int], reads: Sequence[Key], writes: Sequence[Key]) -> Part:
        nodes = [self._model.graph.node[position] for position in positions]
        inputs, outputs = list(map(str, reads)), list(map(str, writes))
        # On x86 a lone int8 pair becomes uint8, and only then are its neighbours fused. A cut
        # between its two nodes would stop that, so each side gets a whole pair.
        for number, name in enumerate(inputs):
            if pair := self._lone_int8_pairs.get(name):
                inputs[number] = self._unused(f"{name}.given")
                nodes = self._round_trip(pair, inputs[number], name) + nodes
        for number, name in enumerate(outputs):
            if pair := self._lone_int8_pairs.get(name):
                outputs[number] = self._unused(f"{name}.taken")
                nodes += self._round_trip(pair, name, outputs[number])
        return _TypedByItsData(
            lambda types: self._session(self._model_of(nodes, types, outputs)), inputs, outputs
        )

    def _round_trip(
        self, pair: tuple[NodeProto, NodeProto], source: str, result: str
    ) -> list[NodeProto]:
        """Nodes that dequantize a tensor, and quantize it to the same integers again."""
        quantize, dequantize = pair
        real, kept = self._unused(f"{result}.real"), self._unused(f"{result}.kept")
        # Without an operator between them, ONNX Runtime would drop the two.
        copy = helper.make_node("Sum", [real], [kept])
        return [_rewired(dequantize, source, real), copy, _rewired(quantize, kept, result)]

    def _find_lone_int8_pairs(self) -> Iterator[tuple[str, tuple[NodeProto, NodeProto]]]:
        """By the name of its integers, each pair of the main graph that has one reader."""
        graph, protos = self.graph, self._model.graph.node
        for quantize in (node for node in graph.nodes if node.kind == "quantize"):
            dequantize = graph.only_reader(quantize.y, "dequantize")
            if not (
                dequantize
                and quantize.y.dtype == "int8"
                and len(quantize.inputs) > _ZERO_POINT_INPUT
            ):
                continue
            # Only with one scale and zero point does the added pair give back the same integers.
            is_pair = quantize.quant is not None and quantize.quant == dequantize.quant
            uses = len(graph.readers(dequantize.y)) + graph.is_output(dequantize.y)
            if is_pair and uses == 1 and len(quantize.place) == len(dequantize.place) == 1:
                yield quantize.y.name, (protos[quantize.place[0]], protos[dequantize.place[0]])

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "_"
        return name

    def _model_of(
        self, nodes: list[NodeProto], inputs: list[ValueInfoProto], outputs: list[str]
    ) -> ModelProto:
        """A model of some nodes, with the constants that they read."""
        original = self._model
        read = {name for node in nodes for name in _names_read(node)}
        written = {name for node in nodes for name in node.output}
        # The parameters of an added pair may be Constant nodes that the part did not need.
        lacking = read - written - {value.name for value in inputs}
        nodes = [node for node in original.graph.node if lacking.intersection(node.output)] + nodes
        read.update(name for node in nodes for name in node.input)
        constants = {each.name: each for each in original.graph.initializer if each.name in read}
        graph = helper.make_graph(
            nodes,
            "part",
            [*inputs, *(value for value in original.graph.input if value.name in constants)],
            [ValueInfoProto(name=name) for name in outputs],
            list(constants.values()),
            sparse_initializer=[
                each for each in original.graph.sparse_initializer if each.values.name in read
            ],
        )
        return helper.make_model(
            graph,
            ir_version=original.ir_version,
            opset_imports=original.opset_import,
            functions=original.functions,
        )

    def _session(self, model: ModelProto) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Each session has threads and an arena of its own, so only the few large ones get them.
        is_large = len(model.graph.node) * _MOST_LARGE_PARTS >= len(self.operators)
        options.intra_op_num_threads = thread_count(None) if is_large else 1
        options.enable_cpu_mem_arena = is_large
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not self._optimizes:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with calling(_LIBRARY):
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )


class _TypedByItsData:
    """A part whose session is made on first use, since a file need not type its inner tensors."""

    def __init__(
        self,
        session_for: Callable[[list[ValueInfoProto]], Any],
        inputs: list[str],
        outputs: list[str],
    ) -> None:
        self._session_for, self._inputs, self._outputs = session_for, inputs, outputs
        self._session: Any = None
        self._first_shapes: list[tuple[int, ...]] | None = None
        self._takes_any_size = False

    def __call__(self, values: Sequence[Array]) -> list[Array]:
        shapes = [value.shape for value in values]
        if self._first_shapes is None:
            self._first_shapes = shapes
            self._open(values, shapes)
        elif shapes != self._first_shapes and not self._takes_any_size:
            self._takes_any_size = True
            self._open(values, [(None,) * value.ndim for value in values])
        return _run(self._session, self._inputs, self._outputs, values)

    def _open(self, values: Sequence[Array], shapes: Sequence[Sequence[int | None]]) -> None:
        types = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
            for name, value, shape in zip(self._inputs, values, shapes, strict=True)
        ]
        self._session = self._session_for(types)


def _run(
    session: Any, inputs: list[str], outputs: list[str], values: Sequence[Array]
) -> list[Array]:
    feeds = dict(zip(inputs, values, strict=True))
    with calling(_LIBRARY):
        results = session.run(outputs, feeds)
    for name, result in zip(outputs, results, strict=True):
        if isinstance(result, list | None):
            raise InputValueError(f"qpool cannot follow the model past {name!r}: it is no tensor")
    return list(results)


def _operator(node: NodeProto) -> Operator:
    writes = tuple(filter(None, node.output))
    return Operator(tuple(_names_read(node)), writes, node.op_type == "DequantizeLinear")


def _names_read(node: NodeProto) -> Iterator[str]:
    """A node's inputs, and what its subgraphs take from the graphs round them."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            own = {value.name for value in (*graph.input, *graph.initializer)}
            own.update(name for inner in graph.node for name in inner.output)
            read = [name for inner in graph.node for name in _names_read(inner)]
            read += [value.name for value in graph.output]
            yield from (name for name in read if name not in own)


def _rewired(node: NodeProto, reads: str, writes: str) -> NodeProto:
    """A nameless copy of a QuantizeLinear or DequantizeLinear, between two other tensors."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.name, copy.input[0], copy.output[0] = "", reads, writes
    return copy
