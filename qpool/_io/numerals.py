"""Decimal and hex numbers in text, and the shape and the dtype that they must have."""

import functools
import itertools
import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.tensor import dtype_name

SEPARATORS = " \t\n\v\f,;|[]{}()\"'"
_SPACED = bytes.maketrans(f"_{SEPARATORS}".encode(), b"?".ljust(1 + len(SEPARATORS)))
_NESTING = bytes(((code in b"[{(") - (code in b"]})")) % 256 for code in range(256))
_FORM = bytes(
    dict(zip(b"0123456789 +-.e", b"0000000000   ..", strict=True)).get(code, ord("?"))
    for code in range(256)
)
_PIECE = re.compile(rb".{1,16384}\S*", re.DOTALL)  # split one at a time, to bound the memory
_C_SUFFIX = re.compile(rb"(?<=\d)[ul]{1,3}$|^([^.e]*[.e].*)f$")
_MOST_AXES, _TOO_LONG = 8, 19  # no single number in hex has so many characters


class Expected(NamedTuple):
    shape: tuple[Any, ...]  # the first size, the batch, may be None
    dtype: np.dtype[Any]
    reinterpret: bool = False

    def fits(self, count: float) -> bool:
        image = math.prod(self.shape[1:]) or math.inf
        return count > 0 and count % image == 0 and self.shape[0] in (None, count // image)

    def confirms(self, count: float) -> bool:
        return self.shape[0] is not None and self.fits(count)

    def require_dtype(self, name: object) -> None:
        """Check the dtype that a file states, if any. Only the other sign can be reinterpreted."""
        is_other_sign = str(name).lstrip("u") == (own := dtype_name(self.dtype)).lstrip("u")
        if name not in (None, own) and not (is_other_sign and self.reinterpret):
            advice = ": pass --reinterpret to take its bytes" if is_other_sign else ""
            raise InputValueError(f"it holds {name}, and the layer takes {own}{advice}")


def shaped(values: Array, shape: tuple[Any, ...], subject: str = "it declares") -> Array:
    """Give `values` a shape, from which their own may differ only in having axes merged."""
    if not Expected(shape, values.dtype).fits(values.size):
        count = f"{'' if shape[0] else 'a multiple of '}{math.prod(filter(None, shape)):,}"
        sizes = f"{values.size:,} values ({values.nbytes:,} bytes), and {subject} {count} {shape}"
        raise InputValueError(f"it holds {sizes}: it is cut short, or of another shape or dtype")
    result = values.reshape(-1, *shape[1:])
    own, new = ({1, *itertools.accumulate(x.shape, int.__mul__)} for x in (values, result))
    if values.shape != result.shape and (values.ndim == result.ndim or not own <= new):
        raise InputValueError(f"it has shape {values.shape}, and {subject} {shape}")
    return result


def from_bytes(data: Any, dtype: np.dtype[Any]) -> Array:
    if (size := memoryview(data).nbytes) % dtype.itemsize:
        raise InputValueError(f"it is cut short, or is not {dtype.name}: it has {size:,} bytes")
    return np.frombuffer(data, dtype.newbyteorder("<"))


def fault(text: str, position: Any, complaint: str) -> InputValueError:
    """Make an error that names the line at `position`, and quotes the text that starts there."""
    line, words = text.count("\n", 0, position) + 1, text[position : position + 24].split()
    return InputValueError(f"line {line}: {''.join(words[:1]).rstrip(',;')!r} {complaint}")


def refuse(pattern: str, text: str, complaint: str) -> None:
    if match := re.search(pattern, text):
        raise fault(text, match.start(), complaint)


def word_starts(text: str) -> Array:
    is_word = np.frombuffer(_spaced(text), np.uint8) != ord(" ")
    return np.flatnonzero(is_word[1:] > is_word[:-1])


def _spaced(text: str) -> bytes:
    return f" {text} ".encode("ascii", "replace").lower().translate(_SPACED)


def read_numbers(text: str, expected: Expected, is_hex: bool, is_typed: bool = False) -> Array:
    """Parse numbers, into the shape of any brackets. If `is_typed`, none is part of a value."""
    if (plain := _spaced(text)).isspace():
        raise InputValueError("it holds no numbers")
    if (is_hex := is_hex or _is_bare_hex(text, plain)) or b"x" in plain:
        *others, last = plain[-999:].split()[len(plain) > 999 :] or [b""]
        is_short = text[-1].isalnum() and len(last) < min(map(len, others), default=0) < _TOO_LONG
        if is_short and any(word.removeprefix(b"0x").startswith(b"0") for word in others):
            raise fault(text, len(text) - len(last), "is half a number: the dump is cut short")
        if not is_typed and _are_bytes(plain, expected, is_hex):
            refuse(r"\b\w(\w\w)*+\b", text, "ends in half a byte: the dump is cut short")
            return from_bytes(bytes.fromhex(plain.replace(b"0x", b"").decode()), expected.dtype)
    encode, data = functools.cache(functools.partial(_encoded, expected, is_hex)), bytearray()
    try:
        for piece in _PIECE.finditer(plain):
            at_once = None if is_hex else _decimals(piece[0], expected.dtype)
            data += at_once or b"".join(map(encode, piece[0].split()))
    except ValueError as error:
        raise fault(text, plain.find(b" %s " % error.args[0]), error.args[1]) from None
    values = from_bytes(data, expected.dtype)
    return _nested(text, values) if any(each in text for each in "[]{}()") else values


def _is_bare_hex(text: str, plain: bytes) -> bool:
    """Return whether the words can only be hex. Refuse those that may well be either."""
    letters = plain.translate(None, b" 0123456789")
    if letters.translate(None, b"abcdef") or not (letters or re.search(rb" 0\d", plain)):
        return False
    distinct = set[bytes]().union(*(set(piece[0].split()) for piece in _PIECE.finditer(plain)))
    is_aligned = len(widths := set(map(len, distinct))) == 1 and min(widths) % 2 == 0
    lettered = sum(not re.fullmatch(rb"\d+(e\d+)?", word) for word in distinct)
    if is_aligned and not lettered and any(word.lstrip(b"0")[1:] for word in distinct):
        refuse(r"\b0\d", text, "may be hex: end the file's name in .hex, or drop the leading zeros")
    # Most hex bytes have a letter. Where few words do, they are likelier slips in decimal text.
    return lettered > 0 and (is_aligned or 4 * lettered >= len(distinct))


def _are_bytes(plain: bytes, expected: Expected, is_hex: bool) -> bool:
    """Return whether hex lists the bytes of the values, singly or in the runs of `xxd -p`."""
    if is_hex and not plain.translate(None, b" 0123456789abcdef"):
        first, _, rest = plain.strip().partition(b" ")
        is_run = len(first) >= _TOO_LONG or not (rest or expected.fits(1))
        return is_run or (expected.dtype.itemsize > 1 and not re.search(rb"\w{3}", plain))
    if expected.dtype.itemsize == 1 or not re.fullmatch(rb"(?: ++0x[\da-f]{2}\b)++ +", plain):
        return False
    if expected.dtype.kind != "f" and not expected.shape[0]:
        raise InputValueError("each hex number may be a value or a byte of one: state the batch")
    return expected.dtype.kind == "f" or not expected.fits(plain.count(b"x"))


def _decimals(words: bytes, dtype: np.dtype[Any]) -> bytes | None:
    """Return the bytes of plain decimal numbers that fit the dtype. Others need `_encoded`."""
    is_float, form = dtype.kind == "f", words.translate(_FORM)
    if b"?" in form or b"0" not in form:
        return None
    if not is_float and (b"." in form or b"0" * 19 in form):  # NumPy 1 would only warn of these
        return None
    try:
        numbers = np.loadtxt([words.decode()], np.float64 if is_float else np.int64, ndmin=1)
    except ValueError:
        return None
    with np.errstate(all="ignore"):
        values = numbers.astype(dtype.newbyteorder("<"))
    return (
        values.tobytes() if (np.isfinite(values) if is_float else values == numbers).all() else None
    )


def _encoded(expected: Expected, is_hex: bool, word: bytes) -> bytes:
    """Return one value's little-endian bytes. A ValueError holds the word and the complaint."""
    (_, dtype, reinterpret), size = expected, expected.dtype.itemsize
    try:
        if is_hex := is_hex or ord("x") in word:
            number: Any = int(word.rstrip(b"ul"), 16)
            if number >> 8 * size > 0 and number.bit_length() in (16, 32, 64):
                number -= 2 ** number.bit_length()  # C extends a narrow sign before it prints
            return int.to_bytes(number, size, "little", signed=number < 0 and dtype.kind != "f")
        number = float(_C_SUFFIX.sub(rb"\1", word) if word[-1] in b"ulf" else word)
        if dtype.kind == "f" and (not math.isinf(number) or b"inf" in word):
            return struct.pack("<" + dtype.char, number)
        is_signed = number < 0 if reinterpret else dtype.kind == "i"
        if (whole := int(number)) == number:
            return whole.to_bytes(size, "little", signed=is_signed)
        cause = f"is not a whole number, and the dtype is {dtype.name}"
    except ValueError:
        cause = "shows that values are missing" if b"..." in word else "is not a number"
    except (OverflowError, struct.error):
        cause = f"{'does not fit' if is_hex else 'is outside'} {dtype.name}"
        if dtype.kind != "f" and -(256**size) / 2 <= number < 256**size:
            cause += ": pass --reinterpret to take its bytes"
    raise ValueError(word, cause)


def _nested(text: str, values: Array) -> Array:
    refuse(r"\([\d.]+\)", text, "is in parentheses: write it bare, or with a minus")
    steps = np.frombuffer(text.encode("ascii", "replace").translate(_NESTING), np.int8)
    depths = steps[places := np.flatnonzero(steps)].cumsum()
    if depths[-1] or depths.min() < 0 or depths.max() > _MOST_AXES:
        raise InputValueError("it is cut short, or is no tensor: its brackets do not pair up")
    levels, starts, sizes = depths + (steps[places] < 0), word_starts(text), [values.size]
    for level in range(1, depths.max() + 1):
        counts = np.diff(starts.searchsorted(pairs := places[levels == level].reshape(-1, 2)))
        if (are_odd := counts * len(counts) != values.size).any():
            raise fault(text, pairs[are_odd.argmax(), 0], "needs rows of one length")
        sizes.append(counts[0, 0])
    shape = [outer // inner for outer, inner in itertools.pairwise([*sizes, 1])]
    return values.reshape(shape[1:] if shape[0] == 1 else shape)
