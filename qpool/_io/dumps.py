"""Reading a single tensor, in the form that a file's suffix tells. Any other name is raw bytes."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_dtype
from qpool._core.errors import InputValueError, prefixed
from qpool._core.tensor import DTYPES, dtype_name
from qpool._io.arrays import SUFFIXES, read_arrays
from qpool._io.memory import require_memory
from qpool._io.numerals import Expected, from_bytes, shaped
from qpool._io.onnx_tensors import read_tensor
from qpool._io.text_dumps import MAX_TEXT_BYTES, read_text

SELF_DESCRIBING = (*SUFFIXES, ".pb")  # these hold their shape and their dtype
C_SUFFIXES = (".h", ".hpp", ".c", ".cc", ".cpp")
TEXT_SUFFIXES = (".txt", ".log", ".csv", ".tsv", ".hex", ".inc", ".json", *C_SUFFIXES)
_MEMORY_PER_CHARACTER, _MAX_PIPED_BYTES = 16, 2**30
_NUMBERS = r"(?i)([\da-f][ul]?[\s,;|]+[-+.\da-fx]{0,24}?){3}[\da-f]|\d\r?\n"


def read_dump(
    path: Path,
    key: str | None,
    shape: Sequence[int | None] | None,
    dtype: DTypeLike | None,
    *,
    reinterpret: bool = False,
    any_size: bool = False,
) -> Array:
    """Read the tensor in a file, which must have `shape` and `dtype`. A size of None is open.

    `key` chooses among arrays. `reinterpret` takes integers of the other sign as their bytes.
    With `any_size`, a tensor of another size is returned as the file has it.
    """
    own = _read_described(path, key) if path.suffix.lower() in SELF_DESCRIBING else None
    wanted = as_dtype(getattr(own, "dtype", object) if dtype is None else dtype)
    expected = Expected(tuple(shape or ()), wanted, reinterpret)
    with prefixed(path):
        if own is None:
            values = _read_undescribed(path, key, expected)
            is_exempt = any_size and not expected.fits(values.size)
            return values if is_exempt else shaped(values, expected.shape, "the layer takes")
        expected.require_dtype(own.dtype.name)
        pairs = itertools.zip_longest(expected.shape, own.shape, fillvalue=-1)
        if shape and not any_size and any(b < 0 or a not in (None, b) for a, b in pairs):
            raise InputValueError(f"it has shape {own.shape}, and the layer takes {expected.shape}")
        return own if own.dtype.kind == wanted.kind else own.astype(wanted)


def _read_described(path: Path, key: str | None) -> Array:
    require_memory(path.stat().st_size, path)
    if path.suffix.lower() == ".pb":
        return read_tensor(path)
    (name, array), *others = itertools.islice(read_arrays(path, key), 2)
    if others:
        raise InputValueError(f"choose one array with a key, such as of {name} or {others[0][0]}")
    return array


def _read_undescribed(path: Path, key: str | None, expected: Expected) -> Array:
    has_sizes = expected.shape and all(size and size > 0 for size in expected.shape[1:])
    if not has_sizes or dtype_name(expected.dtype) not in (*DTYPES, "uint16"):
        raise InputValueError("it is not .npy or .npz, so it needs a shape and a dtype to pool")
    is_text, size = path.suffix.lower() in TEXT_SUFFIXES, path.stat().st_size  # 0 for a pipe
    limit = MAX_TEXT_BYTES if is_text else size or _MAX_PIPED_BYTES
    require_memory(size * (_MEMORY_PER_CHARACTER if is_text else 1) * (size <= limit), "it")
    with path.open("rb") as file:
        if size > limit or len(content := file.read(size or limit + 1)) > limit:
            raise InputValueError(f"it is over {limit >> 20} MB: give a .npy or a .bin file")
    start = content if is_text else content[: 2**16]
    text = start.decode(json.detect_encoding(start), "replace")
    if is_text:
        return read_text(text, path.suffix.lower(), key, expected)
    # Any bytes are a valid tensor, so their looks do not count where their number is just right.
    is_whole = expected.confirms(len(content) / expected.dtype.itemsize)
    is_printable = len(re.findall(r"[^ -~\t\r\n]", text[:999])) <= len(text[:999]) / 50
    if is_printable and re.search(_NUMBERS, text) and not expected.confirms(len(content)):
        raise InputValueError("it looks like numbers in text: end its name in .txt, .hex or .h")
    if not is_whole and content.startswith((np.lib.format.MAGIC_PREFIX, b"PK\3\4")):
        raise InputValueError("it is a NumPy file or an archive: end its name in .npy or .npz")
    # Bytes from a narrow range are everyday floats from any offset, and real floats only from 0.
    if not is_whole and expected.dtype.kind != "f" and _are_floats(start) > _are_floats(start[2:]):
        raise InputValueError("it looks like float32: give that dtype, or state the file's batch")
    return from_bytes(content, expected.dtype)


def _are_floats(content: bytes) -> bool:
    words = np.frombuffer(content, "<i4", len(content) // 4)
    exponents = (words[words << 1 != 0] >> 23 & 0xFF) - 127
    return len(exponents) >= 8 and exponents.min() >= -40 and bool(exponents.max() <= 26)
