"""Opens a .pt2 archive. Only its JSON and its raw tensors are read, so nothing is unpickled."""

from __future__ import annotations

import io
import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from qpool._core.caching import cached_property
from qpool._core.errors import InputValueError
from qpool.models._errors import Damaged, Unreadable

T = TypeVar("T")

MAX_JSON_BYTES = 2**27  # of each document, unpacked
MAX_DIRECTORY_BYTES = 2**24  # the list of members, which holds over 100,000 of them
MAX_CONSTANT_BYTES = 2**20  # of a tensor of scales or zero points
MAX_UNPACKED_BYTES = 2**28  # of all that is read
SCHEMA = 8
DTYPES = {
    **{1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32"},
    **{8: "float64", 12: "bool", 28: "uint16", 34: "uint32", 35: "uint64"},
}
# PyTorch 2.8 moved the graph from the second place to the first.
_PROGRAM = re.compile(r"[^/]+/models/[^/]+\.json|([^/]+/)?serialized_exported_program\.json")
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, OSError, RuntimeError, ValueError, OverflowError),
)


def field(record: object, name: str, kind: type[T], default: T | None = None) -> T:
    """Get an entry of a JSON object, which must be of this type."""
    value = record.get(name, default) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise Damaged(f"an entry {name!r} is missing, or is not of type {kind.__name__}")
    return value


def variant(record: object) -> tuple[str, Any]:
    """Get the tag and the value of a union, which is an object with one entry."""
    if not isinstance(record, dict) or len(record) != 1:
        raise Damaged("an argument or a size is not an object with one entry")
    return next(iter(record.items()))


@contextmanager
def opened(source: Path | bytes, label: str) -> Iterator[Archive]:
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        yield Archive(file, label)


class _ShortReads(io.RawIOBase):
    """A file that refuses a long read, so that zipfile never parses a huge list of members."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise Damaged(f"its list of members is over the limit of {MAX_DIRECTORY_BYTES} bytes")
        return self._file.read(size)


class Archive:
    """An open archive. `program` is the document that holds its graph."""

    def __init__(self, file: IO[bytes], label: str) -> None:
        try:
            self._zip = zipfile.ZipFile(_ShortReads(file))
        except _ZIP_ERRORS as error:
            raise Damaged(f"it is not a whole zip archive ({error})") from error
        # The sample inputs are a zip archive too, whose end zipfile finds in a cut file.
        if min((member.header_offset for member in self._zip.infolist()), default=0) != 0:
            raise Damaged("it is not a whole zip archive")
        self._unpacked = 0
        self._names = set(self._zip.namelist())
        programs = sorted(filter(_PROGRAM.fullmatch, self._names))
        if len(programs) != 1:
            raise InputValueError(
                f"{label} holds {len(programs) or 'no'} exported programs, and qpool reads an "
                "archive of one: save the program with torch.export.save"
            )
        self._folder, self._model = programs[0].split("/")[0], Path(programs[0]).stem
        self.program = self._json(programs[0])
        version = self.program.get("schema_version")
        major = field(version, "major", int) if isinstance(version, dict) else version
        if not isinstance(major, int):
            raise Damaged("its program has no schema version")
        if major != SCHEMA:
            raise InputValueError(
                f"{label} has version {major} of PyTorch's export schema, and qpool reads version "
                f"{SCHEMA}: export the model again with PyTorch 2.13"
            )

    def _bytes(self, name: str, limit: int) -> bytes:
        if name not in self._names:
            raise Damaged(f"it lacks the member {name!r}")
        member = self._zip.getinfo(name)
        self._unpacked += member.file_size
        if member.file_size > limit:
            raise Damaged(f"{name!r} has {member.file_size} bytes, over the limit of {limit}")
        if self._unpacked > MAX_UNPACKED_BYTES:
            raise Damaged(f"its graph and scales are over the limit of {MAX_UNPACKED_BYTES} bytes")
        # zipfile does not bound what the other methods unpack.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged(f"{name!r} is compressed in a way that PyTorch does not read")
        try:
            with self._zip.open(member) as file:
                return b"".join(iter(lambda: file.read(MAX_CONSTANT_BYTES), b""))
        except _ZIP_ERRORS as error:
            raise Damaged(f"{name!r} cannot be unpacked ({error})") from error

    def _json(self, name: str) -> dict[str, Any]:
        try:
            document = json.loads(self._bytes(name, MAX_JSON_BYTES))
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{name!r} is not valid JSON ({error})") from error
        return field({name: document}, name, dict)

    @cached_property
    def _payloads(self) -> dict[str, tuple[str, Any]]:
        """The folder and the description of each stored tensor, by its name in the module."""
        payloads = {}
        for kind in ("weights", "constants"):
            folder = f"{self._folder}/data/{kind}"
            if (index := f"{folder}/{self._model}_{kind}_config.json") in self._names:
                config = field(self._json(index), "config", dict)
                payloads.update({name: (folder, each) for name, each in config.items()})
        return payloads

    def numbers(self, name: str) -> list[Any]:
        """Read a stored scalar or vector."""
        folder, payload = self._payloads.get(name, ("", None))
        if payload is None or field(payload, "use_pickle", bool):
            raise Unreadable(
                f"{name!r} is pickled, and qpool never unpickles: save the program with PyTorch "
                "2.13, with plain tensors as its scales"
            )
        meta = field(payload, "tensor_meta", dict)
        sizes, strides = (
            [field(each, "as_int", int) for each in field(meta, key, list)] or [1]
            for key in ("sizes", "strides")
        )
        dtype = DTYPES.get(field(meta, "dtype", int))
        if dtype is None or len(sizes) > 1 or not 0 < sizes[0] <= MAX_CONSTANT_BYTES:
            raise Unreadable(f"{name!r} is not a short vector of numbers")
        stored = self._bytes(f"{folder}/{field(payload, 'path_name', str)}", MAX_CONSTANT_BYTES)
        order = f"{self._folder}/byteorder"
        is_big = order in self._names and self._bytes(order, len("little")) == b"big"
        item = np.dtype(dtype).newbyteorder(">" if is_big else "<")
        values = np.frombuffer(stored, item, len(stored) // item.itemsize)
        first = field(field(meta, "storage_offset", dict), "as_int", int)
        if min(first, strides[0]) < 0 or first + (sizes[0] - 1) * strides[0] >= values.size:
            raise Damaged(f"the data of {name!r} is shorter than its shape")
        return [values[first + at * strides[0]].item() for at in range(sizes[0])]
