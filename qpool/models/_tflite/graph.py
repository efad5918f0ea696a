"""One subgraph of a TFLite file: its tensors, and which operators write and read each."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]

from qpool._core.arguments import Array
from qpool._core.tensor import QuantParams
from qpool.models._problems import Damaged, Unreadable
from qpool.models._shapes import Shape
from qpool.models._tflite.file import NO_TENSOR, TfliteFile
from qpool.models._tflite.tables import Table, as_list, names_in

TYPES = names_in(tflite.TensorType)
NOT_NUMPY_NUMBERS = ("STRING", "RESOURCE", "VARIANT", "INT4", "BFLOAT16")
MAX_LISTED_AXES = 64


class Tensor:
    """A tensor's fields, each read when it is first asked for."""

    def __init__(self, file: TfliteFile, table: Table) -> None:
        self._file, self._table = file, table
        self.writer: Operator | None = None

    @cached_property
    def name(self) -> str:
        return self._table.string("Name")

    @cached_property
    def shape(self) -> Shape | None:
        """The sizes, or None if the rank is unknown. Old files record a scalar so too.

        The interpreter runs on the stored shape. The signature goes stale when a model is edited,
        and only marks the sizes that may change.
        """
        stored, signature = self._table.numbers("Shape"), self._table.numbers("ShapeSignature")
        sizes = stored or signature
        if not sizes and not self._table.number("HasRank"):
            return None
        marks = signature if len(signature) == len(sizes) else sizes
        return tuple(None if min(pair) < 0 else pair[0] for pair in zip(sizes, marks, strict=True))

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        code = self._table.number("Type")
        name = TYPES.get(code)
        if name is None or name in NOT_NUMPY_NUMBERS:
            raise Unreadable(f"tensor {self.name!r} has type {name or code}, which qpool lacks")
        return np.dtype(name.lower())

    @cached_property
    def quant(self) -> QuantParams | None:
        table = self._table.table("Quantization")
        if table is None or self.dtype.kind not in "iu":
            return None
        if table.number("DetailsType"):
            raise Unreadable(f"tensor {self.name!r} has custom or blockwise quantization")
        scales = table.numbers("Scale")
        zero_points = table.numbers("ZeroPoint") or [0]
        if not scales:  # a table may hold only the range seen in training
            return None
        if len(scales) == len(zero_points) == 1:
            return QuantParams(scales[0], zero_points[0])
        zero_point = zero_points[0] if len(zero_points) == 1 else zero_points
        return QuantParams(scales, zero_point, axis=table.number("QuantizedDimension"))

    @cached_property
    def values(self) -> Array | None:
        """A constant's numbers as they are stored, in one row. Any other tensor has None."""
        stored = self._file.stored_bytes(self._table)
        if not stored.size and 0 not in (self.shape or ()):
            return None
        if stored.size % self.dtype.itemsize:
            raise Damaged(f"a constant takes {stored.size} bytes, and is of type {self.dtype}")
        return stored.view(self.dtype.newbyteorder("<"))

    @cached_property
    def integers(self) -> list[int] | None:
        """The numbers of a constant that lists axes or sizes."""
        if self.values is None or self.dtype.kind != "i":
            return None
        if self.values.size > MAX_LISTED_AXES:
            raise Unreadable(f"tensor {self.name!r} lists over {MAX_LISTED_AXES} axes or sizes")
        return as_list(self.values)

    def is_stored_as(self, other: Tensor) -> bool:
        return (self.dtype, self.quant) == (other.dtype, other.quant)


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator with its tensors. An optional input that is left out is None."""

    position: int
    kind: str
    table: Table
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def y(self) -> Tensor:
        return self._needed(self.outputs, 0)

    def input(self, index: int) -> Tensor:
        return self._needed(self.inputs, index)

    def options(self, name: str) -> Table | None:
        """The builtin options, if they are the table of this name."""
        if self.table.number("BuiltinOptionsType") != getattr(tflite.BuiltinOptions, name):
            return None
        return self.table.union("BuiltinOptions", getattr(tflite, name))

    def _needed(self, tensors: tuple[Tensor | None, ...], index: int) -> Tensor:
        tensor = tensors[index] if index < len(tensors) else None
        if tensor is None:
            raise Damaged(f"operator {self.position}, {self.kind}, lacks an input or its output")
        return tensor


class Graph:
    """The operators in the order in which they run. Each link to a neighbour takes one look-up."""

    def __init__(self, file: TfliteFile, number: int) -> None:
        subgraph = file.subgraphs[number]
        self.number = number
        tensors: dict[int, Tensor | None] = {NO_TENSOR: None}
        tensors.update(enumerate(Tensor(file, table) for table in subgraph.tables("Tensors")))
        self._outputs = {tensors.get(index) for index in subgraph.numbers("Outputs")}
        self._readers: dict[Tensor, list[Operator]] = defaultdict(list)
        self.operators: list[Operator] = []
        for position, table in enumerate(subgraph.tables("Operators")):
            inputs = tuple(tensors[index] for index in table.numbers("Inputs"))
            outputs = tuple(tensors[index] for index in table.numbers("Outputs"))
            operator = Operator(position, file.operator_name(table), table, inputs, outputs)
            self.operators.append(operator)
            for tensor in filter(None, inputs):
                self._readers[tensor].append(operator)
            for tensor in filter(None, outputs):
                tensor.writer = operator

    def readers(self, tensor: Tensor) -> list[Operator]:
        return self._readers.get(tensor, [])

    def is_used(self, tensor: Tensor) -> bool:
        return tensor in self._outputs or bool(self.readers(tensor))

    def after(self, operator: Operator, *kinds: str) -> Operator | None:
        """The operator of one of these kinds that alone uses this one's output."""
        readers = self.readers(operator.y)
        if len(readers) != 1 or operator.y in self._outputs:
            return None
        (reader,) = readers
        return reader if reader.kind in kinds and reader.position > operator.position else None

    def before(self, operator: Operator, *kinds: str) -> Operator | None:
        """The operator of one of these kinds that writes this one's first input."""
        writer = operator.x.writer
        if writer and writer.kind in kinds and writer.position < operator.position:
            return writer
        return None
