"""A tensor as raw little-endian bytes, and the signs that a file is something else."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._io.text_dumps import as_text

_INSPECTED_BYTES = 2**16
_NUMBERS_IN_A_ROW = re.compile(r"(?:[0-9a-f][ul]?[\s,;|]+[-+.0-9a-fx]{0,24}?){3}[0-9a-f]", re.I)
# Fewer bytes or floats than these look like text or like floats by chance.
_ENOUGH_CHARACTERS, _ENOUGH_FLOATS = 16, 8
_MAX_UNPRINTABLE_SHARE = 0.02  # a serial line adds noise, and a comment may be in any encoding
_LEAST_ACTIVATION, _MOST_ACTIVATION = 1e-12, 1e8  # the magnitudes that real tensors hold
_FLOAT32 = np.dtype("<f4")


def read_raw(path: Path, dtype: np.dtype[Any], expected: int | None) -> Array:
    """The values, flat. `expected` is how many the user stated, if they did.

    Any bytes are a valid tensor. So a file of just the expected size is never refused for its
    looks, and draws a warning at most.
    """
    content = path.read_bytes()
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputValueError(f"{path} is a NumPy file, not raw bytes: end its name in .npy")
    has_expected_size = expected is not None and len(content) == expected * dtype.itemsize
    start = content[:_INSPECTED_BYTES]
    if _is_printable(text := as_text(start)):
        advice = "if it is text, end its name in .txt, .hex, .h or .json"
        has_numbers = _NUMBERS_IN_A_ROW.search(text) is not None
        if has_numbers and not has_expected_size:
            raise InputValueError(f"{path} looks like numbers in text, not raw bytes: {advice}")
        if has_numbers or (len(text) >= _ENOUGH_CHARACTERS and len(set(text)) > 1):
            _warn(f"{path} is read as raw bytes, though they are printable: {advice}")
    elif dtype.kind != "f" and _looks_like_floats(start):
        message = f"{path} looks like float32, and the dtype is {dtype.name}"
        fits_as_floats = expected is not None and len(content) == expected * _FLOAT32.itemsize
        if fits_as_floats and not has_expected_size:
            raise InputValueError(f"{message}: give float32, or the batch that it holds")
        _warn(message)
    if len(content) % dtype.itemsize:
        raise InputValueError(
            f"{path} is cut short, or is not {dtype.name}: it has {len(content):,} bytes, "
            f"which is not a multiple of {dtype.itemsize}"
        )
    return np.frombuffer(content, dtype.newbyteorder("<"))


def _is_printable(text: str) -> bool:
    unprintable = re.findall(r"[^ -~\t\r\n]", text)
    return len(unprintable) <= _MAX_UNPRINTABLE_SHARE * len(text)


def _looks_like_floats(content: bytes) -> bool:
    """Whether the bytes are everyday floats, and only when read from the right offset.

    Bytes from a narrow range, such as 60 to 70, are everyday floats from any offset.
    """
    return _are_everyday_floats(content) and not _are_everyday_floats(content[2:])


def _are_everyday_floats(content: bytes) -> bool:
    values = np.frombuffer(content, _FLOAT32, len(content) // _FLOAT32.itemsize)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values[values != 0])
        are_everyday = (sizes > _LEAST_ACTIVATION) & (sizes < _MOST_ACTIVATION)
    return len(sizes) >= _ENOUGH_FLOATS and bool(are_everyday.all())


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
