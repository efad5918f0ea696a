"""Single tensors: .npy, .npz, or raw little-endian bytes under any other name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from qpool._descriptions.arguments import Array, as_dtype
from qpool._descriptions.errors import InputValueError
from qpool._files.arrays import SUFFIXES, read_arrays
from qpool._files.writing import replacing


def read_dump(
    path: Path, key: str | None, shape: Sequence[int | None] | None, dtype: DTypeLike | None
) -> Array:
    """The tensor in a file. `key` chooses among the arrays of a .npz file.

    Raw bytes need `shape` and `dtype`, and are read as a batch of as many images as they fill.
    """
    if path.suffix.lower() in SUFFIXES:
        (name, array), *others = itertools.islice(read_arrays(path, key), 2)
        if others:
            raise InputValueError(
                f"choose one array with a key, such as of {name} or {others[0][0]}"
            )
        return array
    if dtype is None or not shape or not all(size and size > 0 for size in shape[1:]):
        raise InputValueError(
            f"{path} is not .npy or .npz, so its raw bytes need a shape and a dtype"
        )
    dtype, sizes = as_dtype(dtype).newbyteorder("<"), [size or 0 for size in shape[1:]]
    content = path.read_bytes()
    image_bytes = math.prod(sizes) * dtype.itemsize
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputValueError(f"{path} is a NumPy file, not raw bytes: end its name in .npy")
    if not content or len(content) % image_bytes:
        raise InputValueError(
            f"{path} has {len(content):,} bytes, and {dtype.name} of shape {tuple(shape)} needs "
            f"a multiple of {image_bytes:,}"
        )
    return np.frombuffer(content, dtype).reshape(-1, *sizes)


def write_dump(path: Path, arrays: dict[str, Array]) -> None:
    """Write arrays in the format that the file's name asks for. Only .npz holds several."""
    suffix = path.suffix.lower()
    first, *others = arrays.values()
    if others and suffix != ".npz":
        raise InputValueError(f"{path} cannot hold {' and '.join(arrays)}: end its name in .npz")
    with replacing(path) as file:
        if suffix == ".npz":
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
        elif suffix == ".npy":
            np.save(file, first)
        else:
            file.write(first.astype(first.dtype.newbyteorder("<")).tobytes())
