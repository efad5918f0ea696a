"""A tensor as text: plain numbers, a C array, or JSON."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._io.arrays import reading
from qpool._io.numerals import Numerals
from qpool._io.text import abridged

TEXT_SUFFIXES = (".txt", ".csv", ".hex", ".inc", ".h", ".c", ".json")
MAX_TEXT_BYTES = 2**26
# C's comments and directives, a script's comments, and the `sep=` line of Excel.
_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|(?://|#|sep=)[^\n]*", re.DOTALL)
_INITIALIZER = re.compile(r"=\s*(\{[^;]*)")
_DECLARATOR = re.compile(r"\b(\w+)\s*((?:\[[^][]*\]\s*)+)")
_LONGEST_DECLARATION = 500
_BYTE_TYPE = re.compile(r"\b(?:unsigned\s+char|uint8_t)\b")
_C_FLOATS = {"float16": "float", "float32": "float", "float64": "double"}
_C_SPECIALS = {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}
_VALUES_IN_A_LINE = 16
_SHOWN_NAMES = 8
_T = TypeVar("_T")


def read_text(path: Path, key: str | None, dtype: np.dtype[Any]) -> Array:
    """The values in a file: flat, or as JSON nests them. `key` chooses among named arrays."""
    with path.open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    _require_within_limit(path, len(content))
    text = as_text(content)
    if "\0" in text:
        raise InputValueError(f"{path} is not text: if it holds raw bytes, end its name in .bin")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() == ".json":
        return _json_values(path, text, key, dtype)
    # A comment leaves its line breaks, so that a message names the right line.
    text = _COMMENT.sub(lambda comment: re.sub(r"[^\n]+", " ", comment[0]), text)
    _require_closed(path, text)
    if arrays := _c_arrays(text):
        name, initializer = _chosen(path, arrays, key)
        return _c_values(f"{path}[{name}]", initializer, dtype)
    return Numerals(str(path), text).values(dtype, is_hex=path.suffix.lower() == ".hex")


def as_text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), "replace")


def text_of(path: Path, name: str, array: Array) -> bytes:
    """The array in the form that the file's suffix asks for."""
    _require_within_limit(path, array.size * len("0,"))
    content = _formatted(path.suffix.lower(), name, array).encode() + b"\n"
    _require_within_limit(path, len(content))
    return content


def _formatted(suffix: str, name: str, array: Array) -> str:
    if suffix == ".json":
        return json.dumps(array.tolist())
    if suffix == ".hex":
        return array.astype(array.dtype.newbyteorder(">")).tobytes().hex("\n", array.itemsize)
    words = list(map(repr, array.ravel().tolist()))
    if suffix in (".txt", ".csv"):
        return "\n".join(_lines(words, array.shape[-1] or 1, "," if suffix == ".csv" else " "))
    words = [_C_SPECIALS.get(word, word) for word in words]
    body = "\n".join(f"    {line}," for line in _lines(words, _VALUES_IN_A_LINE, ", "))
    if suffix == ".inc":
        return body
    c_type = _C_FLOATS.get(array.dtype.name, f"{array.dtype.name}_t")
    header = "math.h" if array.dtype.kind == "f" else "stdint.h"
    qualifiers = "static const" if suffix == ".h" else "const"
    return (
        f"#include <{header}>\n\n/* {array.dtype.name} of shape {array.shape} */\n"
        f"{qualifiers} {c_type} {name}[{array.size}] = {{\n{body}\n}};"
    )


def _lines(words: list[str], length: int, separator: str) -> list[str]:
    return [separator.join(words[at : at + length]) for at in range(0, len(words), length)]


def _require_within_limit(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputValueError(
            f"{path}: a text dump may hold {MAX_TEXT_BYTES >> 20} MB at most. Use .npy or raw bytes"
        )


def _require_closed(path: Path, text: str) -> None:
    for opening, closing in ("{}", "[]"):
        if text.count(opening) > text.count(closing):
            raise InputValueError(f"{path} is cut short: a {opening} is never closed")
        if text.count(opening) < text.count(closing):
            raise InputValueError(f"{path} lacks its start: a {closing} is never opened")


def _chosen(path: Path, arrays: dict[str, _T], key: str | None) -> tuple[str, _T]:
    """The only array, or the one named `key`, or else `prefix_key`."""
    names = list(arrays)
    if key in arrays:
        names = [key]
    elif key:
        names = [name for name in names if name.endswith(f"_{key}")]
    if len(names) != 1:
        held = abridged([repr(name) for name in arrays], _SHOWN_NAMES) or "none"
        raise InputValueError(f"choose one array of {path} with a key: it holds {held}")
    return names[0], arrays[names[0]]


def _c_arrays(text: str) -> dict[str, re.Match[str]]:
    """The initializer of each array of numbers, by name."""
    arrays = {}
    for initializer in _INITIALIZER.finditer(text):
        declarator = _DECLARATOR.search(_declaration(initializer))
        if declarator and '"' not in initializer[1]:
            arrays[declarator[1]] = initializer
    return arrays


def _declaration(initializer: re.Match[str]) -> str:
    """What stands before the `=`, such as `const int8_t x[4]`."""
    end = initializer.start()
    return initializer.string[max(end - _LONGEST_DECLARATION, 0) : end].rpartition(";")[2]


def _c_values(source: str, initializer: re.Match[str], dtype: np.dtype[Any]) -> Array:
    text, declaration = initializer.string, _declaration(initializer)
    body = initializer[1]
    if octal := re.search(r"[\s,{]-?(0[0-9]+)[\s,}]", body):
        raise InputValueError(f"{source} holds {octal[1]}, which C reads as octal: drop the zero")
    numerals = Numerals(source, body, text.count("\n", 0, initializer.start(1)) + 1)
    if _BYTE_TYPE.search(declaration) and dtype.itemsize > 1:  # as `xxd -i` writes any file
        items = numerals.values(np.dtype(np.uint8))
        values = numerals.joined(items, dtype)
    elif "uint16_t" in declaration and dtype == np.float16:  # C has no such type: these are bits
        items = values = numerals.values(np.dtype(np.uint16)).view(dtype)
    else:
        items = values = numerals.values(dtype)
    for declared in _declared_lengths(declaration, text):
        if declared != items.size:
            cause = "is cut short" if items.size < declared else "is too long"
            raise InputValueError(
                f"{source} {cause}: it declares {declared:,} values, and holds {items.size:,}"
            )
    return values


def _declared_lengths(declaration: str, text: str) -> list[int]:
    """The array's length by its brackets, and by the `_len` variable of `xxd -i`, where given."""
    name, brackets = _DECLARATOR.findall(declaration)[0]
    lengths = list(map(int, re.findall(rf"{re.escape(name)}_len\s*=\s*([0-9]{{1,18}})\b", text)))
    sizes = re.findall(r"\[\s*([0-9]{1,18})\s*\]", brackets)
    if len(sizes) == brackets.count("["):
        lengths.append(math.prod(map(int, sizes)))
    return lengths


def _json_values(path: Path, text: str, key: str | None, dtype: np.dtype[Any]) -> Array:
    _require_closed(path, re.sub(r'"(?:[^"\\]|\\.)*"?', "", text))
    with reading(path, "JSON"):
        document = json.loads(text)
    if isinstance(document, dict):
        lists = {
            name: value
            for name, value in document.items()
            if isinstance(value, list) and name.lower() not in ("shape", "dims")
        }
        _, document = _chosen(path, lists, key)
    with reading(path, "a JSON array with rows of one length"):
        shape = np.shape(document)
    values = Numerals(str(path), json.dumps(document)).values(dtype)
    return values.reshape(shape) if values.size == math.prod(shape) else values
