"""Single tensors, in the form that a file's suffix tells. Any other name is raw bytes."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_dtype
from qpool._core.errors import InputValueError
from qpool._io.arrays import SUFFIXES, read_arrays
from qpool._io.onnx_tensors import read_tensor, tensor_bytes
from qpool._io.raw_dumps import read_raw
from qpool._io.text_dumps import TEXT_SUFFIXES, read_text, text_of
from qpool._io.writing import replacing

_SELF_DESCRIBING = (*SUFFIXES, ".pb")  # these hold their shape and their dtype


def read_dump(
    path: Path, key: str | None, shape: Sequence[int | None] | None, dtype: DTypeLike | None
) -> Array:
    """The tensor in a file. `key` chooses among several arrays.

    Text and raw bytes need `shape` and `dtype`, and are a batch of as many images as they fill.
    """
    if path.suffix.lower() in _SELF_DESCRIBING:
        return _read_described(path, key)
    if dtype is None or not shape or not all(size and size > 0 for size in shape[1:]):
        form = "its numbers" if path.suffix.lower() in TEXT_SUFFIXES else "its raw bytes"
        raise InputValueError(f"{path} is not .npy or .npz, so {form} need a shape and a dtype")
    batch, sizes = shape[0], [size or 0 for size in shape[1:]]
    image_size = math.prod(sizes)
    values = read_values(path, key, as_dtype(dtype), batch * image_size if batch else None)
    if values.ndim == len(shape):  # JSON that is nested as a tensor: the caller checks its shape
        return values
    images, rest = divmod(values.size, image_size)
    if rest or not images:
        cause = "is cut short, or is" if values.size < (batch or math.inf) * image_size else "is"
        unit, each = ("values", 1)
        if path.suffix.lower() not in TEXT_SUFFIXES:
            unit, each = ("bytes", values.itemsize)
        raise InputValueError(
            f"{path} has {values.size * each:,} {unit}, and {values.dtype.name} of shape "
            f"{tuple(shape)} needs a multiple of {image_size * each:,}: "
            f"it {cause} of another shape or dtype"
        )
    if batch and images != batch:
        cause = "it is cut short" if images < batch else f"its dtype is not {values.dtype.name}"
        warnings.warn(
            f"{path} is read as a batch of {images:,}, and the shape says {batch:,}: "
            f"if that is not meant, {cause}",
            RuntimeWarning,
            stacklevel=2,
        )
    return values.reshape(images, *sizes)


def read_values(path: Path, key: str | None, dtype: np.dtype[Any], expected: int | None) -> Array:
    """The values in a file, flat unless it gives a shape. `expected` is their likely number."""
    if path.suffix.lower() in _SELF_DESCRIBING:
        return _read_described(path, key)
    if path.suffix.lower() in TEXT_SUFFIXES:
        return read_text(path, key, dtype)
    return read_raw(path, dtype, expected)


def _read_described(path: Path, key: str | None) -> Array:
    if path.suffix.lower() == ".pb":
        return read_tensor(path)
    (name, array), *others = itertools.islice(read_arrays(path, key), 2)
    if others:
        raise InputValueError(f"choose one array with a key, such as of {name} or {others[0][0]}")
    return array


def write_dump(path: Path, arrays: dict[str, Array]) -> None:
    """Write arrays in the format that the file's name asks for. Only .npz holds several."""
    suffix = path.suffix.lower()
    (name, first), *others = arrays.items()
    if others and suffix != ".npz":
        raise InputValueError(f"{path} cannot hold {' and '.join(arrays)}: end its name in .npz")
    with replacing(path) as file:
        if suffix == ".npz":
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
        elif suffix == ".npy":
            np.save(file, first)
        elif suffix == ".pb":
            file.write(tensor_bytes(name, first))
        elif suffix in TEXT_SUFFIXES:
            file.write(text_of(path, name, first))
        else:
            file.write(first.astype(first.dtype.newbyteorder("<")).tobytes())
