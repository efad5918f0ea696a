"""Small edits to the main graph of an ONNX model, which leave all the rest as it was written."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from qpool._core.arguments import Array
from qpool.models._errors import Unreadable
from qpool.models._onnx.loading import calling_onnx_ir
from qpool.models._onnx.values import MICROSOFT, constant, element_of, input_of, name_of


class UnsafeEditError(Exception):
    """An edit whose consequences cannot all be followed. The message says why."""


def operator_of(node: ir.Node) -> str:
    """The operator's name. Only one of neither ONNX nor ONNX Runtime has its domain in front."""
    is_known = node.domain in ("", "ai.onnx", MICROSOFT)
    return node.op_type if is_known else f"{node.domain}.{node.op_type}"


def title_of(node: ir.Node) -> str:
    return f"{node.op_type} {node.name or name_of(next(iter(node.outputs), None))!r}"


class Editor:
    """Edits a copy of a model. No constant is overwritten, since other nodes may share it."""

    def __init__(self, model: ModelProto) -> None:
        if model.graph.sparse_initializer:
            raise UnsafeEditError("the model has sparse initializers, which a copy would lose")
        with calling_onnx_ir("the model"):
            self._model = ir.serde.deserialize_model(model)
        self._graph = self._model.graph
        self._values = ir.convenience.create_value_mapping(self._graph)
        self._names = {*self._values, *(node.name for node in self._graph.all_nodes())}
        self._constants: dict[tuple[str, bytes], ir.Value] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(partial(itertools.count, 1))
        self._suspects: list[ir.Value] = []  # which may no longer be read
        self._undo: list[Callable[[], object]] = []

    @contextmanager
    def transaction(self, *, is_trial: bool = False) -> Iterator[None]:
        """Take back the edits of a trial, or of a block that turns out to be unsafe."""
        self._undo.clear()
        try:
            yield
            if not is_trial:
                self._undo.clear()
        finally:
            while self._undo:
                self._undo.pop()()

    @property
    def opset(self) -> int:
        imports = self._model.opset_imports
        return imports.get("", imports.get("ai.onnx", 0))

    def value(self, name: str) -> ir.Value:
        return self._values[name]

    def writer(self, name: str) -> ir.Node:
        writer = self._values[name].producer()
        assert writer
        return writer

    def readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """The nodes that read a tensor, each with the position of that input."""
        for node, _ in value.uses():
            if node.graph is not self._graph or node.op_identifier() in self._model.functions:
                raise UnsafeEditError(f"a subgraph or a local function reads {value.name!r}")
        return list(value.uses())

    def constant(self, node: ir.Node, position: int) -> Array:
        value = input_of(node, position)
        try:
            return constant(value, repr(name_of(value)))
        except Unreadable as error:
            raise UnsafeEditError(str(error)) from None

    def reads_int32(self, dequantize: ir.Node) -> bool:
        """By the declared type of its zero point or its integers, or else by their value."""
        position = 2 if input_of(dequantize, 2) else 0
        value = input_of(dequantize, position)
        producer = value.producer() if value else None
        if element_of(value) or (producer and operator_of(producer) == "QuantizeLinear"):
            return element_of(value) == ir.DataType.INT32
        return bool(self.constant(dequantize, position).dtype == np.int32)

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        if position >= len(node.inputs):
            self._undo.append(partial(node.resize_inputs, len(node.inputs)))
            node.resize_inputs(position + 1)
        old = node.inputs[position]
        self._undo.append(partial(node.replace_input_with, position, old))
        self._suspects += filter(None, (old, value))
        node.replace_input_with(position, value)

    def set_constant(self, node: ir.Node, position: int, values: Array) -> None:
        """Give one input of one node a new value."""
        old = input_of(node, position)
        key = name_of(old), values.dtype.str.encode() + bytes(values.ndim) + values.tobytes()
        if key not in self._constants:
            self._constants[key] = self.add_constant(name_of(old) or "zero_point", values)
            # Whether an initializer is an input too decides what a runtime fuses, so it is kept.
            if old is not None and old.is_graph_input():
                self._graph.inputs.append(self._constants[key])
        self.set_input(node, position, self._constants[key])

    def add_constant(self, like: str, values: Array) -> ir.Value:
        tensor = ir.tensor(values, name=self._free_name(like))
        kind = ir.TensorType(tensor.dtype)
        shape = ir.Shape(values.shape)
        value = ir.Value(name=tensor.name, type=kind, shape=shape, const_value=tensor)
        self._graph.register_initializer(value)
        self._suspects.append(value)
        return value

    def set_attributes(self, node: ir.Node, **values: int | None) -> None:
        """None removes an attribute."""
        self._undo.append(partial(_restore, node, dict(node.attributes)))
        for name, value in values.items():
            node.attributes.pop(name, None)
            if value:
                node.attributes[name] = ir.AttrInt64(name, value)

    def add(
        self, reader: ir.Node, operator: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """Put a new operator in front of a node, and return its output."""
        return self.add_before(reader, ir.node(operator, inputs, attributes), operator)

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """Give a new tensor the name, the type and the readers of an old one."""
        for node, position in list(old.uses()):
            self.set_input(node, position, new)
        new.type, new.shape = old.type, old.shape
        self._suspects.append(old)
        self._take_over(old, new)
        self._undo.append(partial(self._take_over, new, old))

    def _take_over(self, old: ir.Value, new: ir.Value) -> None:
        old.name, new.name = new.name, old.name
        self._values[name_of(new)] = new
        for position, output in enumerate(self._graph.outputs if old.is_graph_output() else ()):
            if output is old:
                self._graph.outputs[position] = new

    def swap_names(self, node: ir.Node, other: ir.Node) -> None:
        self._undo.append(partial(_swap_names, node, other))
        _swap_names(node, other)

    def add_before(self, reader: ir.Node, node: ir.Node, like: str) -> ir.Value:
        """Put a new node in front of another, and return its output."""
        node.name = node.outputs[0].name = self._free_name(like)
        self._graph.insert_before(reader, node)
        self._undo.append(partial(self._graph.remove, node, safe=True))
        self._suspects.append(node.outputs[0])
        return node.outputs[0]

    def own_producer(self, node: ir.Node, position: int) -> ir.Node:
        """The node that gives an input. If others read its result, this input gets a copy of it."""
        value = node.inputs[position]
        producer = value.producer() if value else None
        assert value
        assert producer
        if len(self.readers(value)) == 1 and not value.is_graph_output():
            return producer
        copy = self.copy_of(producer)
        self.set_input(node, position, self.add_before(node, copy, name_of(value)))
        return copy

    @staticmethod
    def copy_of(node: ir.Node) -> ir.Node:
        return ir.Node(node.domain, node.op_type, node.inputs, node.attributes)

    def finish(self) -> ModelProto:
        """The edited model, without what its edits have left unread."""
        while self._suspects:
            value = self._suspects.pop()
            producer = value.producer()
            outputs = producer.outputs if producer else [value]
            if any(each.uses() or each.is_graph_output() for each in outputs):
                continue
            if producer and producer.graph is not None:
                self._suspects += filter(None, producer.inputs)
                self._graph.remove(producer, safe=True)
            elif value.is_initializer():
                if value.is_graph_input():
                    self._graph.inputs.remove(value)
                del self._graph.initializers[name_of(value)]
        return ir.serde.serialize_model(self._model)

    def _free_name(self, old: str) -> str:
        names = (f"{old}_edited{number}" for number in self._numbers[old])
        name = next(each for each in names if each not in self._names)
        self._names.add(name)
        return name


def _swap_names(node: ir.Node, other: ir.Node) -> None:
    node.name, other.name = other.name, node.name


def _restore(node: ir.Node, attributes: dict[str, ir.Attr]) -> None:
    node.attributes.clear()
    node.attributes.update(attributes)
