"""Numbers as firmware prints them: decimal or hex, with any ordinary separator."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.tensor import value_range

_SEPARATORS = str.maketrans(dict.fromkeys(",;|[]{}()\"'", " ") | {"\N{MINUS SIGN}": "-"})
_IN_PARENTHESES = re.compile(r"\([0-9.]+\)")  # a spreadsheet's way to write a negative number
_EMPTY_ELEMENT = re.compile(r",[ ]*,[ ]*[-0-9]")
_PIECE = re.compile(r".{1,1000000}\S*", re.DOTALL)  # split one at a time, to bound the memory
_DECIMAL = re.compile(
    r"([-+]?[0-9]+)[ul]{0,3}"
    r"|([-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(?:e[-+]?[0-9]+)?)f?"
    r"|([-+]?(?:nan|inf|infinity))",
    re.IGNORECASE | re.ASCII,
)
_HEX = re.compile(r"([-+]?(?:0x)?[0-9a-f]+)[ul]{0,3}", re.IGNORECASE | re.ASCII)
_BARE_HEX = re.compile(r"[0-9a-fA-F]+")
_PREFIX = re.compile(r"[-+]?0[xX]")
_PROMOTED_BITS = (16, 32, 64)  # the widths to which C may extend a sign before it prints
_MAX_HEX_DIGITS = 16  # a longer word is a run of bytes, as `xxd -p` prints
_SHOWN_CHARACTERS = 24
# Most hex bytes have a letter. Where few words do, they are likelier slips in decimal text.
_LEAST_LETTERED_SHARE = 0.25


@dataclass(frozen=True)
class Numerals:
    """Text that holds numbers and separators alone."""

    source: str  # what a message calls it
    text: str
    first_line: int = 1

    def values(self, dtype: np.dtype[Any], is_hex: bool = False) -> Array:
        """The numbers, flat. `is_hex` says that those without `0x` are hex too."""
        self._refuse(_IN_PARENTHESES, "a number in parentheses: write it bare, or with a minus")
        self._refuse(_EMPTY_ELEMENT, "a value is missing between two commas")
        # An 8-bit dump has few distinct words however long it is, and each is parsed once.
        distinct = dict.fromkeys(self._words())
        if not distinct:
            raise InputValueError(f"{self.source} holds no numbers")
        if dtype.kind == "f" and re.search(r"[;\t]", self.text):
            self._refuse_decimal_commas(distinct)
        is_hex = is_hex or self._is_bare_hex(distinct)
        if is_hex and max(map(len, distinct)) > len("0x") + _MAX_HEX_DIGITS:
            return self.joined(self._run_of_bytes(distinct), dtype)
        if not is_hex and not any(map(_PREFIX.match, distinct)):
            return self._decimal_values(distinct, dtype)
        widths = {len(word) for word in distinct}
        self._refuse_half_a_word(distinct, widths)
        byte_width = len("ff") if is_hex and not any(map(_PREFIX.match, distinct)) else len("0xff")
        if dtype.itemsize > 1 and widths == {byte_width}:
            return self.joined(self.values(np.dtype(np.uint8), is_hex), dtype)
        bits = {word: self._bits(word, dtype, is_hex) for word in distinct}
        return self._looked_up(bits, np.dtype(f"u{dtype.itemsize}")).view(dtype)

    def joined(self, data: Array, dtype: np.dtype[Any]) -> Array:
        """Little-endian bytes as values of `dtype`."""
        if data.size % dtype.itemsize:
            raise InputValueError(
                f"{self.source} is cut short: its {data.size:,} bytes end within a {dtype.name}"
            )
        return data.view(dtype.newbyteorder("<"))

    def _words(self) -> Iterator[str]:
        for piece in _PIECE.finditer(self.text.translate(_SEPARATORS)):
            yield from piece[0].split()

    def _looked_up(self, table: dict[str, Any], dtype: np.dtype[Any]) -> Array:
        return np.fromiter(map(table.__getitem__, self._words()), dtype)

    def _is_bare_hex(self, distinct: Collection[str]) -> bool:
        """Whether the words can only be hex. It refuses those that may well be either."""
        if not all(map(_BARE_HEX.fullmatch, distinct)):
            return False
        widths = {len(word) for word in distinct}
        is_aligned = len(widths) == 1 and min(widths) % 2 == 0
        lettered = [word for word in distinct if not _DECIMAL.fullmatch(word)]
        if lettered:
            return is_aligned or len(lettered) >= _LEAST_LETTERED_SHARE * len(distinct)
        padded = [word for word in distinct if word.startswith("0")]
        if is_aligned and padded and any(word.lstrip("0")[1:] for word in distinct):
            raise self._fault(
                padded[0],
                "is padded as hex is, but no number has a letter: end the file's name in .hex if "
                "it is hex, or print decimals without leading zeros",
            )
        return False

    def _decimal_values(self, distinct: Collection[str], dtype: np.dtype[Any]) -> Array:
        numbers = {word: self._decimal(word, dtype) for word in distinct}
        if dtype.kind == "f":
            return self._looked_up(numbers, dtype)
        low, high = value_range(dtype)
        outside = [word for word, number in numbers.items() if not low <= number <= high]
        if not outside:
            return self._looked_up(numbers, dtype)
        other_sign = np.dtype(np.uint8 if dtype.kind == "i" else np.int8)
        least, most = value_range(other_sign)
        if dtype.itemsize > 1 or not all(least <= each <= most for each in numbers.values()):
            raise self._fault(outside[0], f"is outside {dtype.name}, which holds {low} to {high}")
        warnings.warn(
            f"{self.source} holds {outside[0]}, which is outside {dtype.name}: its numbers are "
            f"taken as bytes that were printed as {other_sign.name}",
            RuntimeWarning,
            stacklevel=2,
        )
        return self._looked_up(numbers, other_sign).view(dtype)

    def _decimal(self, word: str, dtype: np.dtype[Any]) -> float:
        match = _DECIMAL.fullmatch(word)
        if not match:
            advice = "end the name in .hex" if _BARE_HEX.fullmatch(word) else "put # before a title"
            raise self._fault(word, f"is not a decimal number: remove it, or {advice}")
        whole, fractional, special = match.groups()
        number = float(whole or fractional or special)
        if dtype.kind != "f":
            if not number.is_integer():
                raise self._fault(word, f"is not a whole number, and the dtype is {dtype.name}")
            return int(number)
        if not special and abs(number) >= _overflow_threshold(dtype):
            raise self._fault(word, f"is outside {dtype.name}")
        return number

    def _bits(self, word: str, dtype: np.dtype[Any], is_hex: bool) -> int:
        """The bits of one value, in a dump that has hex in it."""
        bits = 8 * dtype.itemsize
        if not is_hex and not _PREFIX.match(word):
            if dtype.kind == "f":
                return int(np.array(self._decimal(word, dtype), dtype).view(f"u{dtype.itemsize}"))
            number = int(self._decimal(word, dtype))
        elif match := _HEX.fullmatch(word):
            number = int(match[1], 16)
        else:
            raise self._fault(word, "is not a hex number")
        half = 1 << (bits - 1)
        is_extended = any(-half <= number - (1 << width) < 0 for width in _PROMOTED_BITS)
        if not is_extended and not -half <= number < 1 << bits:
            raise self._fault(word, f"does not fit the {bits} bits of {dtype.name}")
        return number % (1 << bits)

    def _run_of_bytes(self, distinct: Collection[str]) -> Array:
        for word in distinct:
            if not _BARE_HEX.fullmatch(word):
                raise self._fault(word, "is not plain hex, as `xxd -p` prints it")
            if len(word) % 2:
                raise self._fault(word, "ends in half a byte: the dump is cut short")
        return np.frombuffer(bytes.fromhex("".join(self._words())), np.uint8)

    def _refuse(self, pattern: re.Pattern[str], complaint: str) -> None:
        if match := pattern.search(self.text):
            line = self.first_line + self.text.count("\n", 0, match.start())
            raise InputValueError(f"{self.source}, line {line}: {complaint}")

    def _refuse_half_a_word(self, distinct: dict[str, None], widths: set[int]) -> None:
        """Refuses hex of a fixed width that stops within its last number."""
        *others, last = distinct
        is_padded = any(word.lower().removeprefix("0x").startswith("0") for word in others)
        is_odd_one = len(widths) == 2 and all(len(word) > len(last) for word in others)
        if is_padded and is_odd_one and self.text.rstrip().endswith(last):
            raise InputValueError(f"{self.source} is cut short: it ends in half a number, {last!r}")

    def _refuse_decimal_commas(self, distinct: Collection[str]) -> None:
        match = re.search(r"(?<![0-9])[0-9]+,[0-9]+", self.text)
        if match and not any("." in word for word in distinct):
            raise InputValueError(
                f"{self.source} holds {match[0][:_SHOWN_CHARACTERS]!r}, which may be one number or "
                "two: write decimals with a point, and use one separator"
            )

    def _fault(self, word: str, complaint: str) -> InputValueError:
        spaced = " " + re.sub(r"[^\S\n]", " ", self.text.translate(_SEPARATORS)) + " "
        position = spaced.replace("\n", " ").find(f" {word} ") + 1
        line = self.first_line + spaced.count("\n", 0, position)
        return InputValueError(
            f"{self.source}, line {line}: {word[:_SHOWN_CHARACTERS]!r} {complaint}"
        )


def _overflow_threshold(dtype: np.dtype[Any]) -> float:
    """The least number that rounds to infinity: the largest float, and half of its last place."""
    if dtype == np.float64:
        return math.inf
    limits = np.finfo(dtype)
    return float(limits.max) + math.ldexp(float(limits.eps), limits.maxexp - 2)
