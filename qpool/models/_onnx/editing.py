"""Small edits to the main graph of an ONNX message, which leave all the rest as it was written."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import Message  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from qpool._core.arguments import Array
from qpool._io.arrays import reading


class UnsafeEditError(Exception):
    """An edit whose consequences cannot all be followed. The message says why."""


def operator_of(node: NodeProto) -> str:
    """The operator's name. Only one of neither ONNX nor ONNX Runtime has its domain in front."""
    is_known = node.domain in ("", "ai.onnx", "com.microsoft")
    return node.op_type if is_known else f"{node.domain}.{node.op_type}"


def input_of(node: NodeProto, position: int) -> str:
    """An input's name, which is empty if it is left out."""
    return node.input[position] if position < len(node.input) else ""


def title_of(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def parts_of(message: Message, kind: type[Any]) -> Iterator[Any]:
    """The messages of one kind inside a message, at any depth."""
    for field, value in message.ListFields():
        if field.message_type is None:
            continue
        for part in [value] if isinstance(value, Message) else value:
            if isinstance(part, kind):
                yield part
            if not isinstance(part, TensorProto):  # listing its fields would copy its data
                yield from parts_of(part, kind)


class GraphEditor:
    """Changes a model in place. No constant is overwritten, since other nodes may share it."""

    def __init__(self, model: ModelProto) -> None:
        self._graph = graph = model.graph
        self._functions = {(function.domain, function.name) for function in model.functions}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = {}
        for node in graph.node:
            for position, name in enumerate(node.input):
                self._readers.setdefault(name, []).append((node, position))
        subgraphs = list(parts_of(graph, GraphProto))
        self._read_in_subgraphs = {name for each in subgraphs for name in _names_read(each)}
        self._taken = {name for each in (graph, *subgraphs) for name in _names_given(each)}
        self._replacements: dict[tuple[str, bytes], str] = {}
        self._replaced: set[str] = set()
        self._copied_nodes: list[NodeProto] = []

    def producer(self, name: str) -> NodeProto | None:
        return self._producers.get(name)

    def readers(self, name: str) -> list[tuple[NodeProto, int]]:
        """The nodes that read a tensor, each with the position of that input."""
        readers = self._readers.get(name, [])
        is_passed_on = any((node.domain, node.op_type) in self._functions for node, _ in readers)
        if is_passed_on or name in self._read_in_subgraphs:
            raise UnsafeEditError(f"a subgraph or a local function reads {name!r}")
        return readers

    def is_output(self, name: str) -> bool:
        return any(output.name == name for output in self._graph.output)

    def is_int32(self, name: str) -> bool:
        """By the tensor's declared type, or else by its value."""
        producer = self.producer(name)
        if producer and operator_of(producer) == "QuantizeLinear":
            return False
        for each in (*self._graph.input, *self._graph.value_info):
            if each.name == name and each.type.tensor_type.elem_type:
                return bool(each.type.tensor_type.elem_type == TensorProto.INT32)
        return bool(self.constant(name).dtype == np.int32)

    def constant(self, name: str) -> Array:
        """The value of an initializer or a Constant, or of an Identity of one."""
        while (node := self.producer(name)) and operator_of(node) == "Identity":
            name = input_of(node, 0)
        value: Any = self._initializers.get(name)
        if node and operator_of(node) == "Constant" and node.attribute:
            value = helper.get_attribute_value(node.attribute[0])
            if node.attribute[0].name in ("value_float", "value_floats"):
                return np.array(value, np.float32)
        if not isinstance(value, TensorProto):
            raise UnsafeEditError(f"{name!r} is not a plain constant")
        if value.data_location == TensorProto.EXTERNAL:
            raise UnsafeEditError(f"{name!r} is in external data: give the model by its path")
        with reading(repr(name), "a tensor"):
            return numpy_helper.to_array(value)

    def set_constant(self, node: NodeProto, position: int, value: Array) -> None:
        """Give one input of one node a new value."""
        old = input_of(node, position)
        key = old, value.dtype.str.encode() + bytes(value.ndim) + value.tobytes()
        if key not in self._replacements:
            self._replacements[key] = self._add_initializer(old, value)
        while len(node.input) <= position:
            node.input.append("")
        node.input[position] = self._replacements[key]
        self._replaced.add(old)

    def own_producer(self, node: NodeProto, position: int) -> NodeProto:
        """The node that gives an input. If others read its result, this input gets a copy of it."""
        name = node.input[position]
        producer: NodeProto = self._producers[name]
        if len(self.readers(name)) == 1 and not self.is_output(name):
            return producer
        copy = NodeProto()
        copy.CopyFrom(producer)
        copy.name = node.input[position] = copy.output[0] = self._free_name(name)
        self._readers[name] = [each for each in self._readers[name] if each[0] is not node]
        self._readers[copy.name], self._producers[copy.name] = [(node, position)], copy
        self._copied_nodes.append(copy)
        return copy

    def finish(self) -> None:
        """Put the copied nodes, which read only constants, in place. Drop what is now unread."""
        graph = self._graph
        for copy in self._copied_nodes:
            reader = next(at for at, node in enumerate(graph.node) if copy.name in node.input)
            graph.node.insert(reader, copy)
        suspects = self._replaced - {""}
        while unread := suspects - self._read_in_subgraphs - set(_names_read(graph)):
            dead = [node for node in graph.node if unread.intersection(node.output)]
            suspects = {name for node in dead for name in node.input}  # an Identity's constant
            for node in dead:
                graph.node.remove(node)
            for entries in (graph.initializer, graph.input, graph.value_info):
                for at in reversed(range(len(entries))):
                    if entries[at].name in unread:
                        del entries[at]

    def _add_initializer(self, old: str, value: Array) -> str:
        tensor = numpy_helper.from_array(value, self._free_name(old or "zero_point"))
        self._graph.initializer.append(tensor)
        self._initializers[tensor.name] = tensor
        # Whether an initializer is an input too decides what a runtime fuses, so it is kept.
        if any(each.name == old for each in self._graph.input):
            entry = helper.make_tensor_value_info(tensor.name, tensor.data_type, value.shape)
            self._graph.input.append(entry)
        return tensor.name

    def _free_name(self, old: str) -> str:
        names = (f"{old}_rescaled{number}" for number in itertools.count(1))
        name = next(each for each in names if each not in self._taken)
        self._taken.add(name)
        return name


def _names_read(graph: GraphProto) -> Iterator[str]:
    yield from (name for node in graph.node for name in node.input)
    yield from (output.name for output in graph.output)


def _names_given(graph: GraphProto) -> Iterator[str]:
    yield from (name for node in graph.node for name in (node.name, *node.output))
    yield from (each.name for each in (*graph.input, *graph.initializer, *graph.value_info))
