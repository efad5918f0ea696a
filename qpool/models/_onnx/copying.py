"""A model's pooling nodes as ONNX files of their own, with the operators that the model has."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, helper, numpy_helper

from qpool._core.graph import Graph, Node, Tensor
from qpool.models._errors import Inexpressible
from qpool.models._node import PoolingNode
from qpool.models._onnx.loading import load_model, place_of
from qpool.models._onnx.operators import FAKE_QUANTIZERS
from qpool.models._onnx.values import name_of, operator_of, subgraphs_of
from qpool.models._onnx.writing import Chains

_FIRST_IR_WITH_CONSTANTS = 4  # before it, each initializer had to be an input too


class Copier:
    """Copies nodes out of one model."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._model, _, _ = load_model(graph.attributes["weightless"], "the model", {})
        self._sources = {place_of(node): node for node in self._model.graph.all_nodes()}

    def own_ends(self, node: PoolingNode) -> tuple[str, str]:
        """Choose the ends between which a node runs as it does in its model.

        ONNX Runtime turns int8 into uint8 between a QuantizeLinear and a DequantizeLinear that
        serve one reader alone, and leaves it elsewhere. That decides which kernel pools.
        """
        ends = node.operators[0].x, node.operators[-1].y
        first, last = ("convolution" if self._is_in_pair(end) else "integer" for end in ends)
        return first, last

    def _is_in_pair(self, tensor: Tensor) -> bool:
        graph = self._graph
        dequantize = graph.only_reader(tensor, "dequantize")
        if not (dequantize and graph.producer(tensor, "quantize")):
            return False
        return len(graph.readers(dequantize.y)) + graph.is_output(dequantize.y) == 1

    def copy(
        self, node: PoolingNode, name: str, src: Tensor, dst: Tensor, ends: tuple[str, str]
    ) -> bytes:
        """Write a file that reads `src` as NAME_input, and writes `dst` as NAME."""
        chain, model = Chains(), self._model
        chain.prefix = f"{name}_"
        chain.start(f"{name}_input", src, ends[0])
        names = {node.input: chain.latest}
        for operator in node.operators:
            self._add(chain, self._sources[operator.place], names, operator)
        chain.latest = names[node.output]
        chain.end(name, dst, ends[1])
        domains = {"", *(each.domain for each in chain.nodes)} & model.opset_imports.keys()
        opsets = [helper.make_opsetid(at, model.opset_imports[at]) for at in sorted(domains)]
        return chain.finish_as(
            ModelProto(
                ir_version=max(model.ir_version, _FIRST_IR_WITH_CONSTANTS),
                opset_import=opsets,
                producer_name=model.producer_name,
                producer_version=model.producer_version,
            )
        )

    def _add(
        self, chain: Chains, source: ir.Node, names: dict[str, str], operator: Node | None = None
    ) -> None:
        """Copy a node, after the constants that it reads. `names` has each tensor's new name."""
        if any(subgraphs_of(source)) or operator_of(source) in FAKE_QUANTIZERS:
            raise Inexpressible(f"its {source.op_type} cannot be copied out of the model")
        proto = ir.serde.serialize_node(source)
        proto.ClearField("metadata_props")
        for position, value in enumerate(source.inputs):
            if position and operator and (sizes := self._new_sizes(operator)):
                shape = np.array(sizes, np.int64)
                proto.input[position] = f"{chain.prefix}shape_{len(chain.constants)}"
                chain.constants.append(numpy_helper.from_array(shape, proto.input[position]))
            elif value:
                proto.input[position] = self._operand(chain, value, names)
        for position, output in enumerate(source.outputs[: len(proto.output)]):
            if output.name:
                proto.output[position] = names[output.name] = f"{chain.prefix}{len(names)}"
        chain.nodes.append(proto)

    def _new_sizes(self, operator: Node) -> list[int] | None:
        """Give a Reshape's sizes, if its own are computed or may be those of a larger batch."""
        if operator.operator != "Reshape" or not (operator.x.shape and operator.y.shape):
            return None
        if operator.x.shape[0] == 1 and not self._graph.producer(operator.inputs[-1]):
            return None
        return [1, *(size or -1 for size in operator.y.shape[1:])]

    def _operand(self, chain: Chains, value: ir.Value, names: dict[str, str]) -> str:
        if (name := name_of(value)) in names:
            return names[name]
        source = value.producer()
        if value.const_value is not None and not isinstance(value.const_value, ir.ExternalTensor):
            chain.constants.append(ir.serde.serialize_tensor(value.const_value))
            chain.constants[-1].name = names[name] = f"{chain.prefix}{len(names)}"
        elif source and source.op_type not in ("Shape", "Size"):
            self._add(chain, source, names)
        else:
            raise Inexpressible(f"it needs {name!r}, which the model computes at run time")
        return names[name]
