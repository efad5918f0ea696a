"""A TFLite file, mapped into memory and checked for damage."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]
from flatbuffers.number_types import Int32Flags  # type: ignore[import-untyped]

from qpool._core.arguments import Array
from qpool._io.arrays import reading
from qpool.models._errors import KINDS, Damaged, text
from qpool.models._formats import has_tflite_identifier

MAX_VECTOR_LENGTH = 2**20


class FileBytes(mmap.mmap):
    """flatbuffers takes strings by slicing, and would not notice one that runs past the end."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop > min(len(self), key.start + MAX_VECTOR_LENGTH):
            raise Damaged("a name is cut short, or has an impossible length")
        return super().__getitem__(key)


class Table:
    """One table of a TFLite file. Fields are named as the generated classes name them."""

    def __init__(self, generated: Any, label: str) -> None:
        self._generated, self._label = generated, label

    @classmethod
    def root(cls, data: FileBytes, label: str) -> Table:
        """The file's Model table."""
        with reading(label, KINDS["tflite"]):
            model = tflite.Model.GetRootAs(data)
        return cls(model, label)

    def number(self, field: str) -> int:
        return int(self._call(field))

    def number_in_slot(self, slot: int) -> int:
        """An int32 field as it is stored, for where the generated method alters it."""
        get_slot = self._generated._tab.GetSlot
        with reading(self._label, KINDS["tflite"]):
            return int(get_slot(slot, 0, Int32Flags))

    def string(self, field: str) -> str:
        return text(self._call(field))

    def array(self, field: str) -> Array:
        """A view of a vector of numbers, which is empty if the field is absent."""
        vector = self._call(f"{field}AsNumpy")
        return vector if isinstance(vector, np.ndarray) else np.empty(0, np.uint8)

    def numbers(self, field: str) -> list[Any]:
        return as_list(self.array(field))

    def table(self, field: str) -> Table | None:
        generated = self._call(field)
        return None if generated is None else Table(generated, self._label)

    def length(self, field: str) -> int:
        return self.number(f"{field}Length")

    def table_at(self, field: str, index: int) -> Table:
        return Table(self._call(field, index), self._label)

    def tables(self, field: str) -> Iterator[Table]:
        return (self.table_at(field, index) for index in range(self.length(field)))

    def union(self, field: str, generated_class: type) -> Table | None:
        """The table in a union field, taken to be of the given class."""
        untyped = self._call(field)
        if untyped is None:
            return None
        generated = generated_class()
        with reading(self._label, KINDS["tflite"]):
            generated.Init(untyped.Bytes, untyped.Pos)
        return Table(generated, self._label)

    def _call(self, name: str, *arguments: int) -> Any:
        method = getattr(self._generated, name)  # a wrong name is qpool's fault, not the file's
        with reading(self._label, KINDS["tflite"]):
            return method(*arguments)


def as_list(vector: Array) -> list[Any]:
    """The numbers of a vector, unless there are more than any shape or list of scales has."""
    if len(vector) > MAX_VECTOR_LENGTH:
        raise Damaged(f"a list has an impossible length, {len(vector)}")
    return list(vector.tolist())


def names_in(enumeration: type) -> dict[int, str]:
    """The names of one of the schema's enumerations, by their values."""
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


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
        codes = list(self._tables(model, "OperatorCodes"))
        self._operator_names = list(map(_operator_name, codes))
        self._operator_versions = [code.number("Version") for code in codes]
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

    def operator_version(self, operator: Table) -> int:
        return self._operator_versions[operator.number("OpcodeIndex")]

    def stored_bytes(self, tensor: Table) -> Array:
        """The bytes of a constant tensor. Any other has buffer 0, which is always empty."""
        buffer = tensor.number("Buffer")
        return self._buffers[buffer] if buffer else np.empty(0, np.uint8)

    def extent_of(self, tensor: Table) -> range:
        """Where `stored_bytes` lie in the file."""
        stored = self.stored_bytes(tensor)
        start = stored.ctypes.data - np.frombuffer(self._data, np.uint8).ctypes.data
        return range(start, start + stored.size)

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
