"""A model's pooling nodes as TFLite files of their own, with the operators that the model has."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]

from qpool._core.graph import Tensor
from qpool.models._errors import Inexpressible
from qpool.models._node import PoolingNode
from qpool.models._tflite.file import Table, TfliteFile, names_in
from qpool.models._tflite.writing import Chains, Constant

_OPTIONS = {n: name for name, n in vars(tflite.BuiltinOptions).items() if isinstance(n, int)}
_BUILTINS = set(names_in(tflite.BuiltinOperator).values())


class Copier:
    """Copies nodes out of one model."""

    def __init__(self, source: Path | bytes) -> None:
        self._file = TfliteFile(source, "the model")

    def own_ends(self, node: PoolingNode) -> tuple[str, str]:
        """Choose integers: LiteRT runs an operator alike whatever its neighbours are."""
        return "integer", "integer"

    def copy(
        self, node: PoolingNode, name: str, src: Tensor, dst: Tensor, ends: tuple[str, str]
    ) -> bytes:
        """Write a file that reads `src` as NAME_input, and writes `dst` as NAME."""
        chain, subgraph = Chains(), self._file.subgraphs[node.operators[0].scope]
        chain.start(f"{name}_input", src, ends[0])
        numbers = {src.number: chain.latest}
        for operator in node.operators:
            if operator.operator not in _BUILTINS or None in (operator.y.shape or [None] * 2)[1:]:
                raise Inexpressible(f"its {operator.operator} is custom, or has open sizes")
            table = subgraph.table_at("Operators", operator.index)
            tensors = {tensor.number: tensor for tensor in operator.inputs}
            operands, (kind, options) = table.numbers("Inputs"), _options_of(table)
            sizes = []
            if operator.operator == "RESHAPE":  # whose own sizes may be those of another batch
                shape = [1, *(operator.y.shape or ())[1:]]
                sizes = [
                    chain.constant(Constant(f"shape_{operator.index}", np.array(shape, "<i4")))
                ]
                operands, options = operands[:1], options and {"NewShape": shape}
            for number in operands:
                if number in tensors and number not in numbers:
                    numbers[number] = chain.constant(self._constant(subgraph, tensors[number]))
            is_output = operator.y.number == dst.number and ends[1] != "float"
            output = chain.activation(name if is_output else f"{name}_{operator.index}", operator.y)
            inputs = [*(numbers.get(number, number) for number in operands), *sizes]
            version = operator.attributes["version"]
            chain.connect(operator.operator, version, inputs, output, kind, options)
            numbers[operator.y.number] = output
        chain.end(as_floats=(name, dst) if ends[1] == "float" else None)
        return chain.finish()

    def _constant(self, subgraph: Table, tensor: Tensor) -> Constant:
        stored = self._file.stored_bytes(subgraph.table_at("Tensors", tensor.number or 0))
        shape = tuple(size or 0 for size in tensor.shape or ())
        if tensor.dtype is None or stored.size != tensor.dtype.itemsize * np.prod(shape):
            raise Inexpressible(f"it needs {tensor.name!r}, which the model computes at run time")
        return Constant(tensor.name, stored.view(tensor.dtype).reshape(shape), tensor.quant)


def _options_of(operator: Table) -> tuple[str, dict[str, Any] | None]:
    """Read the name and the fields of an operator's options, which are integers or their lists."""
    kind = _OPTIONS.get(operator.number("BuiltinOptionsType"), "NONE")
    generated = getattr(tflite, kind, None)
    table = generated and operator.union("BuiltinOptions", generated)
    if not table:
        return "NONE", None
    return kind, {
        field: table.numbers(field) if hasattr(generated, f"{field}Length") else table.number(field)
        for field in vars(generated)
        if hasattr(tflite, f"{kind}Add{field}")
    }
