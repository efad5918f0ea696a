"""NumPy's own files, read and written a piece at a time, so that their size does not matter."""

from __future__ import annotations

import math
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._io.arrays import reading

_KIND = "a .npy or .npz file of numbers"


class StoredArray:
    """A .npy file, or a member of a .npz file, of which only the header has been read.

    It is read in order, and not mapped: a member may be compressed, and the pages of a map count
    as the process's memory.
    """

    def __init__(
        self, path: Path, archive: zipfile.ZipFile | None = None, member: str = ""
    ) -> None:
        self._path, self._member = path, member
        self.name = member.removesuffix(".npy")
        self.label = f"{path}[{self.name}]" if member else str(path)
        with reading(self.label, _KIND), archive.open(member) if archive else path.open("rb") as f:
            self.shape, self._is_fortran, self.dtype = _header(f)
        if min(self.shape, default=0) < 0:
            raise InputValueError(f"{self.label} is damaged: its shape is {self.shape}")

    def slices(self, leading_axes: int) -> Iterator[Array]:
        """The array's parts, one for each position along its first axes."""
        counts, shape = self.shape[:leading_axes], self.shape[leading_axes:]
        with self._values() as file:
            if self._is_fortran:  # each part is spread over the whole file
                whole = self._read(file, self.shape[::-1]).T
                yield from map(whole.__getitem__, np.ndindex(counts))
                return
            for _ in range(math.prod(counts)):
                yield self._read(file, shape)

    @contextmanager
    def _values(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            with reading(self.label, _KIND):
                file: IO[bytes] = stack.enter_context(self._path.open("rb"))
                if self._member:
                    file = stack.enter_context(zipfile.ZipFile(file).open(self._member))
                _header(file)
            yield file

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        with reading(self.label, _KIND):
            content = file.read(size)
        if len(content) < size:
            raise InputValueError(f"{self.label} is damaged: it ends before its values do")
        return np.frombuffer(content, self.dtype).reshape(shape)


def stored_arrays(path: Path) -> tuple[dict[str, StoredArray], list[StoredArray]]:
    """A file's arrays: those that have names, and those that `numpy.savez` only numbered."""
    with path.open("rb") as file:
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            return {}, [StoredArray(path)]
    with reading(path, _KIND):
        archive = zipfile.ZipFile(path)
    with archive:
        arrays = [StoredArray(path, archive, member) for member in archive.namelist()]
    if all(re.fullmatch(r"arr_\d+", array.name) for array in arrays):
        return {}, arrays
    return {array.name: array for array in arrays}, []


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if is_first_version else npy.read_array_header_2_0(file)


class GrowingArray:
    """A new .npy file that grows along its first axis, and is whole after each step."""

    def __init__(self, path: Path) -> None:
        path.touch(exist_ok=False)
        self.path = path
        self.shape: tuple[int, ...] | None = None
        self.dtype: np.dtype[Any] | None = None

    def extend(self, values: Array) -> None:
        shape = self.shape or (0, *values.shape[1:])
        if shape[1:] != values.shape[1:]:
            raise InputValueError(
                f"{self.path.name} cannot hold samples of two shapes, {shape[1:]} and "
                f"{values.shape[1:]}: give samples of one size"
            )
        self.shape = (shape[0] + len(values), *shape[1:])
        self.dtype = values.dtype
        header = {"descr": values.dtype.str, "fortran_order": False, "shape": self.shape}
        with self.path.open("r+b") as file:
            npy.write_array_header_1_0(file, header)  # it leaves room for the first size to grow
            file.seek(0, os.SEEK_END)
            file.write(values.tobytes())
