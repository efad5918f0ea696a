"""A TFLite file, mapped into memory and checked for damage."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tflite  # type: ignore[import-untyped]

from qpool._core.arguments import Array
from qpool.models._formats import has_tflite_identifier
from qpool.models._problems import Damaged
from qpool.models._tflite.tables import FileBytes, Table, names_in

MAX_TABLES = 2**20
BUILTINS = names_in(tflite.BuiltinOperator)
# The index of an optional tensor that is left out.
NO_TENSOR = -1
# A list of tables holds an offset of this many bytes for each.
OFFSET_BYTES = 4
# Where OperatorCode's vtable keeps `builtin_code`, its fourth field.
BUILTIN_CODE_SLOT = 10


class TfliteFile:
    """The subgraphs of a file, with the operator names and the buffers that they refer to.

    flatbuffers has no verifier for Python, so opening visits every table that may be read.
    """

    def __init__(self, source: Path | bytes, label: str) -> None:
        if not has_tflite_identifier(source):
            raise Damaged("it lacks the identifier TFL3")
        self._data = _mapped(source)
        self._tables_left = MAX_TABLES
        model = Table.root(self._data, label)
        self._operator_names = list(map(_operator_name, self._tables(model, "OperatorCodes")))
        self._buffers = list(map(self._contents, self._tables(model, "Buffers")))
        self.subgraphs = list(self._tables(model, "Subgraphs"))
        if not self.subgraphs:
            raise Damaged("it has no graph")
        for subgraph in self.subgraphs:
            self._check_subgraph(subgraph)
        # Read and dropped, here and below: reading a field is what finds it cut short.
        model.string("Description")
        for entry in self._tables(model, "Metadata"):
            entry.string("Name")

    def operator_name(self, operator: Table) -> str:
        """The builtin's name, or the custom operator's."""
        return self._operator_names[operator.number("OpcodeIndex")]

    def stored_bytes(self, tensor: Table) -> Array:
        """The bytes of a constant tensor. Any other has buffer 0, which is always empty."""
        buffer = tensor.number("Buffer")
        return self._buffers[buffer] if buffer else np.empty(0, np.uint8)

    def _tables(self, parent: Table, field: str) -> Iterator[Table]:
        """A list of tables, counted against the limit before any is read."""
        count = parent.length(field)
        if count * OFFSET_BYTES > len(self._data):
            raise Damaged("a list is longer than the file")
        self._tables_left -= count
        if self._tables_left < 0:
            raise Damaged(f"it has over {MAX_TABLES} tensors, operators and buffers")
        return parent.tables(field)

    def _contents(self, buffer: Table) -> Array:
        """A buffer's bytes, which lie in its own table or else at an offset in the file."""
        offset = buffer.number("Offset")
        if offset <= 1:  # 1 is the converter's placeholder for data that is not stored
            return buffer.array("Data")
        size = buffer.number("Size")
        if offset + size > len(self._data):
            raise Damaged("a buffer runs past the end of the file")
        return np.frombuffer(self._data, np.uint8, size, offset)

    def _check_subgraph(self, subgraph: Table) -> None:
        subgraph.string("Name")
        for tensor in self._tables(subgraph, "Tensors"):
            tensor.string("Name")
            tensor.array("Shape")
            if quantization := tensor.table("Quantization"):
                quantization.array("Scale")
                quantization.array("ZeroPoint")
            if tensor.number("Buffer") >= max(len(self._buffers), 1):
                raise Damaged("a tensor refers to a buffer that is not there")
        tensor_count = subgraph.length("Tensors")
        for operator in self._tables(subgraph, "Operators"):
            if operator.number("OpcodeIndex") >= len(self._operator_names):
                raise Damaged("an operator has a code that is not listed")
            used = operator.numbers("Inputs") + operator.numbers("Outputs")
            if not all(NO_TENSOR <= index < tensor_count for index in used):
                raise Damaged("an operator refers to a tensor that is not there")


def _mapped(source: Path | bytes) -> FileBytes:
    """The map is left to close with its last reference: an exception may still hold views of it."""
    if sys.platform == "win32" and isinstance(source, Path):
        source = source.read_bytes()  # Windows would let nothing rewrite a mapped file
    if isinstance(source, bytes):
        data = FileBytes(-1, len(source))  # memory with no file behind it
        data.write(source)
        return data
    with source.open("rb") as file:
        return FileBytes(file.fileno(), 0, access=mmap.ACCESS_READ)


def _operator_name(code: Table) -> str:
    # LiteRT takes the larger field. BuiltinCode() ignores the newer one whenever it is below 127.
    builtin = max(code.number_in_slot(BUILTIN_CODE_SLOT), code.number("DeprecatedBuiltinCode"))
    if builtin == tflite.BuiltinOperator.CUSTOM:
        return code.string("CustomCode")
    return BUILTINS.get(builtin, f"builtin {builtin}")
