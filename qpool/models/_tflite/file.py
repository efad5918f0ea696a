"""A TFLite file, mapped into memory and checked for damage."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]
from flatbuffers.number_types import Int32Flags  # type: ignore[import-untyped]

from qpool._descriptions.arguments import Array
from qpool._descriptions.errors import InputValueError
from qpool.models._problems import text

MAX_TABLES = 2**20
MAX_VECTOR_LENGTH = 2**20
BUILTIN_CODE_SLOT = 10


def names_in(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


BUILTINS = names_in(tflite.BuiltinOperator)


class _Mapping(mmap.mmap):
    """flatbuffers takes strings by slicing, and would not notice one that runs past the end."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop > min(len(self), key.start + MAX_VECTOR_LENGTH):
            raise InputValueError("a name is cut short, or has an impossible length")
        return super().__getitem__(key)


class TfliteFile:
    """flatbuffers has no verifier for Python, so opening visits every table that may be read."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(8)[4:] != b"TFL3":
                raise InputValueError("it lacks the identifier TFL3")
            # Left to close with its last reference: an exception may still hold views of it.
            self._data = _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._tables_left = MAX_TABLES
        model = tflite.Model.GetRootAs(self._data)
        codes = self._tables(model.OperatorCodes, model.OperatorCodesLength())
        self._operator_names = [_operator_name(code) for code in codes]
        buffers = self._tables(model.Buffers, model.BuffersLength())
        self._buffers = [self._contents(buffer) for buffer in buffers]
        self.subgraphs = list(self._tables(model.Subgraphs, model.SubgraphsLength()))
        if not self.subgraphs:
            raise InputValueError("it has no graph")
        for subgraph in self.subgraphs:
            self._check_subgraph(subgraph)
        model.Description()
        for entry in self._tables(model.Metadata, model.MetadataLength()):
            entry.Name()

    def operator_name(self, operator: Any) -> str:
        """The builtin's name, or the custom operator's."""
        return self._operator_names[int(operator.OpcodeIndex())]

    def stored_bytes(self, tensor: Any) -> Array:
        """Empty unless the tensor is a constant."""
        return self._buffers[tensor.Buffer()] if tensor.Buffer() else np.empty(0, np.uint8)

    def _tables(self, table_at: Callable[[int], Any], count: int) -> Iterator[Any]:
        if count * 4 > len(self._data):
            raise InputValueError("a list is longer than the file")
        self._tables_left -= count
        if self._tables_left < 0:
            raise InputValueError(f"it has over {MAX_TABLES} tensors, operators and buffers")
        return map(table_at, range(count))

    def _contents(self, buffer: Any) -> Array:
        # An offset of 1 is the converter's placeholder for data that is not stored.
        if buffer.Offset() > 1:
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        return np.empty(0, np.uint8) if buffer.DataIsNone() else np.asarray(buffer.DataAsNumpy())

    def _check_subgraph(self, subgraph: Any) -> None:
        subgraph.Name()
        for tensor in self._tables(subgraph.Tensors, subgraph.TensorsLength()):
            tensor.Name()
            tensor.ShapeAsNumpy()
            if quantization := tensor.Quantization():
                quantization.ScaleAsNumpy()
                quantization.ZeroPointAsNumpy()
            if tensor.Buffer() >= max(len(self._buffers), 1):
                raise InputValueError("a tensor refers to a buffer that is not there")
        for operator in self._tables(subgraph.Operators, subgraph.OperatorsLength()):
            if operator.OpcodeIndex() >= len(self._operator_names):
                raise InputValueError("an operator has a code that is not listed")
            used = as_list(operator.InputsAsNumpy()) + as_list(operator.OutputsAsNumpy())
            if used and not -1 <= min(used) <= max(used) < subgraph.TensorsLength():
                raise InputValueError("an operator refers to a tensor that is not there")


def as_list(vector: Array | int) -> list[Any]:
    """The schema's classes give 0 for a vector that is absent."""
    if isinstance(vector, int):
        return []
    if len(vector) > MAX_VECTOR_LENGTH:
        raise InputValueError(f"a list has an impossible length, {len(vector)}")
    return list(vector.tolist())


def _operator_name(code: Any) -> str:
    # LiteRT takes the larger field. BuiltinCode() ignores the newer one whenever it is below 127.
    newer = code._tab.GetSlot(BUILTIN_CODE_SLOT, 0, Int32Flags)
    builtin = max(newer, code.DeprecatedBuiltinCode())
    if builtin == tflite.BuiltinOperator.CUSTOM:
        return text(code.CustomCode())
    return BUILTINS.get(builtin, f"builtin {builtin}")
