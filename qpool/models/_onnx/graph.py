"""Look-ups in one ONNX graph, which can also see the graphs around it."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from onnx import GraphProto, NodeProto

from qpool._descriptions.arguments import Array
from qpool.models._onnx.constants import FOLDED, folded, stored_array
from qpool.models._onnx.file import nodes_in, operator_of
from qpool.models._onnx.types import TensorType, Types
from qpool.models._problems import Unreadable

MAX_FOLDING_DEPTH = 16


class Graph:
    """Finds a tensor's producer, consumers, type and constant value by its name."""

    def __init__(
        self, proto: GraphProto, types: Types, opset: int, folder: Path, outer: Graph | None = None
    ) -> None:
        self.proto = proto
        self._types, self._opset, self._folder, self._outer = types, opset, folder, outer
        self._initializers = {tensor.name: tensor for tensor in proto.initializer}
        self._producers = {name: node for node in proto.node for name in node.output if name}
        self._own = {*self._initializers, *self._producers, *(each.name for each in proto.input)}
        self._used = {name for node in nodes_in(proto.node) for name in node.input}
        self._used.update(each.name for each in proto.output)
        self._constants: dict[str, Array] = {}
        self._consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in proto.node:
            for name in filter(None, dict.fromkeys(node.input)):
                self._consumers[name].append(node)

    def nested(self, proto: GraphProto) -> Graph:
        return Graph(proto, self._types, self._opset, self._folder, self)

    def producer(self, name: str) -> NodeProto | None:
        return self._home(name)._producers.get(name)

    def consumers(self, name: str) -> list[NodeProto]:
        return self._consumers.get(name, [])

    def is_used(self, name: str) -> bool:
        return bool(name) and name in self._used

    def type_of(self, name: str) -> TensorType:
        return self._types.get((self._home(name).proto.name, name), TensorType())

    def constant(self, name: str, role: str, depth: int = 0) -> Array:
        """The tensor's value. If the file does not fix it, `Unreadable` names its `role`."""
        home = self._home(name)
        if name not in home._constants:
            home._constants[name] = home._evaluate(name, role, depth)
        return home._constants[name]

    def _evaluate(self, name: str, role: str, depth: int) -> Array:
        if name in self._initializers:
            return stored_array(self._initializers[name], self._folder)
        node = self._producers.get(name)
        if node is None or operator_of(node) not in FOLDED or depth > MAX_FOLDING_DEPTH:
            raise Unreadable(f"{role} cannot be known until the model runs")
        inputs = {each: self.constant(each, role, depth + 1) for each in node.input if each}
        return folded(node, inputs, self._opset, self._folder)

    def _home(self, name: str) -> Graph:
        """The innermost graph that defines the name."""
        if name in self._own or self._outer is None:
            return self
        return self._outer._home(name)
