"""An ONNX model on ONNX Runtime."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime  # type: ignore[import-untyped]
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.tensor import QuantParams
from qpool._io.arrays import reading
from qpool.models._inference.network import Key, ModelInput, Network, Operator, Part, calling
from qpool.models._node import PoolingNode
from qpool.models._onnx.file import load_model
from qpool.models._onnx.quantization import (
    SCALE_INPUT,
    QuantSource,
    trace_quantization,
    traced_source,
)
from qpool.models._onnx.types import infer_types
from qpool.models._problems import KINDS, FirstProblem

_LIBRARY = "ONNX Runtime"
_FATAL_ONLY = 4  # as a log level. Errors are raised too, and need not be printed.
_ZERO_POINT_INPUT = 2


class OnnxNetwork(Network):
    """With `optimizes`, a default session, and else one that leaves the graph as it is."""

    def __init__(self, source: Path | bytes | ModelProto, *, optimizes: bool) -> None:
        onnxruntime.disable_telemetry_events()
        self._source, self._optimizes = source, optimizes
        self._model = _loaded(source)
        graph = self._model.graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [_model_input(v) for v in graph.input if v.name not in self._constants]
        if not (self.inputs and graph.output):
            raise InputValueError("the model has no input or no output, so it cannot be run")
        self.output = graph.output[0].name
        self.operators = list(map(_operator, graph.node))
        self._writers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[Key, list[NodeProto | None]] = defaultdict(list)
        for node in graph.node:
            for name in _names_read(node):
                self._readers[name].append(node)
        for value in graph.output:
            self._readers[value.name].append(None)

    def output_quant(self) -> QuantParams | None:
        model = load_model(self._source, "the model")
        infer_types(model, "the model")
        trace_quantization(list(model.graph.all_nodes()))
        output = model.graph.outputs[0]
        writer = output.producer()
        source = traced_source(output)
        if writer is not None and writer.op_type == "DequantizeLinear":
            source = QuantSource(writer, SCALE_INPUT)
        return FirstProblem().attempt(source.read) if source else None

    def ends_of(self, node: PoolingNode) -> tuple[Key, Key] | None:
        is_in_main_graph = node.input in self._readers and node.output in self._writers
        return (node.input, node.output) if is_in_main_graph and not node.location.graph else None

    def whole(self) -> Part:
        session = self._session(self._model)
        names = [each.name for each in self.inputs]
        return partial(_run, session, names, [str(self.output)])

    def part(self, positions: Sequence[int], reads: Sequence[Key], writes: Sequence[Key]) -> Part:
        nodes = [self._model.graph.node[position] for position in positions]
        inputs, outputs = list(map(str, reads)), list(map(str, writes))
        # On x86 a lone int8 pair becomes uint8, and only then are its neighbours fused. A cut
        # between its two nodes would stop that, so each side gets a whole pair.
        for number, name in enumerate(inputs):
            if pair := self._lone_int8_pair(name):
                inputs[number] = self._unused(f"{name}.given")
                nodes = self._round_trip(pair, inputs[number], name) + nodes
        for number, name in enumerate(outputs):
            if pair := self._lone_int8_pair(name):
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

    def _lone_int8_pair(self, name: str) -> tuple[NodeProto, NodeProto] | None:
        """The QuantizeLinear and DequantizeLinear round a tensor, if the pair has one reader."""
        quantize, readers = self._writers.get(name), self._readers.get(name, [])
        if quantize is None or quantize.op_type != "QuantizeLinear" or len(readers) != 1:
            return None
        (dequantize,) = readers
        if dequantize is None or dequantize.op_type != "DequantizeLinear":
            return None
        parameters = [self._constant(each) for each in quantize.input[1:]]
        if len(quantize.input) <= _ZERO_POINT_INPUT or not all(parameters):
            return None
        zero_point = parameters[-1]
        is_int8 = zero_point is not None and zero_point.data_type == TensorProto.INT8
        is_lone = len(self._readers.get(dequantize.output[0], [])) == 1
        # Only with one scale and zero point does the added pair give back the same integers.
        undone = [self._constant(each) for each in dequantize.input[1:]]
        is_pair = _values(parameters) == _values(undone)
        return (quantize, dequantize) if is_int8 and is_lone and is_pair else None

    def _constant(self, name: str) -> TensorProto | None:
        writer = self._writers.get(name)
        if writer is not None and writer.op_type == "Constant":
            return next((each.t for each in writer.attribute if each.name == "value"), None)
        return self._constants.get(name)

    def _unused(self, name: str) -> str:
        while name in self._writers or name in self._readers:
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
        nodes = [self._writers[name] for name in sorted(lacking & self._writers.keys())] + nodes
        constants = read & self._constants.keys()
        graph = helper.make_graph(
            nodes,
            "part",
            [*inputs, *(value for value in original.graph.input if value.name in constants)],
            [ValueInfoProto(name=name) for name in outputs],
            [self._constants[name] for name in sorted(constants)],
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
        # Each part has its own threads, which would spin while the next part runs.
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


def _loaded(source: Path | bytes | ModelProto) -> ModelProto:
    if isinstance(source, ModelProto):
        return source
    with reading("the model", KINDS["onnx"]):
        if isinstance(source, Path):
            return onnx.load_model(source, format="protobuf")
        return onnx.load_model_from_string(source)


def _model_input(value: ValueInfoProto) -> ModelInput:
    tensor = value.type.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        raise InputValueError(f"the model cannot be given data: {value.name!r} is no tensor")
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    shape = sizes if tensor.HasField("shape") else None
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return ModelInput(value.name, value.name, shape, dtype)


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


def _values(tensors: list[TensorProto | None]) -> list[Any]:
    return [onnx.numpy_helper.to_array(tensor).tolist() for tensor in tensors if tensor]


def _rewired(node: NodeProto, reads: str, writes: str) -> NodeProto:
    """A nameless copy of a QuantizeLinear or DequantizeLinear, between two other tensors."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.name, copy.input[0], copy.output[0] = "", reads, writes
    return copy
