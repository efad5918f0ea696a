"""The one place that calls the classes generated from TFLite's schema.

They parse lazily and verify nothing, so on a damaged file any of their methods may raise anything.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]
from flatbuffers.number_types import Int32Flags  # type: ignore[import-untyped]

from qpool._core.arguments import Array
from qpool._io.arrays import reading
from qpool.models._problems import KINDS, Damaged, text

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
