"""A tensor as text: rows of numbers, a listing of bytes, a C array, JSON, or what NumPy prints."""

import json
import re
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.text import abridged
from qpool._io.arrays import reading
from qpool._io.numerals import Expected, fault, from_bytes, read_numbers, refuse, shaped
from qpool._io.rows import read_rows

MAX_TEXT_BYTES = 2**26
# What starts with # and is no comment: a spreadsheet's error, or a condition of C.
_NO_COMMENT = r"(?<=\d\.#)|\w/\w|NV\b|[^\s,a-z]+[!?]|#+,|(?<=,#)#|if|el[si]|endif| +if(n?def| +0)"
_COMMENT = rf"/\*(?s:.*?)(\*/|\Z)|//.*|sep=.*|#(?!{_NO_COMMENT}).*"
_CALL = r"\b[\w.]{0,30}(?i:array|tensor)\(\s*(?=\[)|(?<=\])(,\s*[a-z]([^][()]|\([^()]*\))*+)?\)"
_INITIALIZER = r"\{(?=[\s{]{0,999}+(?:[-+.\d#]|NAN|INF))[^;]*"
_DECLARATOR = r"\b(\w+)\s*((?:\[[^][]*\]\s*)+)[^][{}:]*$|>\s*(\w+)\s*=?\s*$"
_C_TYPE = r"\b((?:unsigned )?short|(?<!\bsigned )char|u?int\d+|float\d*|double)(?:_t)?\b"
_C_NAMES = {"float": "float32", "double": "float64", "short": "int16", "unsigned short": "uint16"}
_SHAPE_LINE = r"\n[#/ ]*[Ss]hape\W+((\d{1,9}[, x]{1,3}){1,7}\d{1,9})\W*\n"
_ADDRESS = r"(?i)\n *+(0[\da-f]{7,15}(: \w|  \w\w\b)|0x\w+( <.*>)?:[ \t]+0x|0{6,7} ++(?!\d{6}))"
_STRAY_BYTES = r"0x\w{1,16}\s+0x|\b([\da-f]{2,4} ){4}"
_XXD = r"([\da-f]{8,16}):((?: (?:[\da-f]{2}){1,2}\b)++)(?:  +(.*))?"
_HEXDUMP = r"([\da-f]{8})((?:  ?[\da-f]{2}\b)*+)(?: +\|(.*)\|)?"
_GDB = r"0x([\da-f]{1,16})(?: <.*>)?:((?:[ \t]+0x(?:[\da-f]{2})++\b)++)"


def read_text(text: str, suffix: str, key: str | None, expected: Expected) -> Array:
    """Parse a text dump, into the shape that it states, if any. `key` chooses among arrays."""
    refuse("\0", text, "is not text: if the file holds raw bytes, end its name in .bin")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{MINUS SIGN}", "-")
    if suffix == ".json":
        return _json_array(text, key, expected)
    if "\x1b" in text or not text.isascii():
        text = re.sub(r"\x1b\[[\d;]*m|[\u200b\ufeff]", "", text)  # colours, and invisible marks
        text = re.sub(r"[^\S\t\n](?!(?<=\d[\xa0\u202f])\d{3}\b)", " ", text)
    if re.match(r"\s*:\w{10}", source := text):
        return from_bytes(_intel_hex(text), expected.dtype)
    if address := re.search(_ADDRESS, "\n" + text[:4096]):
        return from_bytes(_listed_bytes(text, address.start()), expected.dtype)
    text = re.sub(_COMMENT, _blank, text) if any(mark in text for mark in "/#=") else text
    if "'" in text or not text.isascii():
        refuse(r"['\xa0\u202f](?<=\d.)\d{3}\b", text, "follows the thousands: join the digits")
    arrays = []
    for body in re.finditer(_INITIALIZER, text):
        declaration = text[max(body.start() - 500, 0) : body.start()].rpartition(";")[2]
        if '"' not in body[0] and (declarator := re.search(_DECLARATOR, declaration)):
            arrays.append((declarator[1] or declarator[3], (declarator, body)))
    if arrays:
        return _c_array(source, expected, *_chosen(arrays, key))
    if "(" in text and re.search(r"(?i:array|tensor)\(\s*\[", text):
        for name in set(re.findall(r"dtype=(?:np\.|torch\.|')?(\w+)", text)):
            expected.require_dtype(name)
        text = re.sub(_CALL, _blank, text)
    values = read_rows(text, expected, suffix)
    stated = re.search(_SHAPE_LINE, "\n" + source[:999])
    return shaped(values, tuple(map(int, re.findall(r"\d+", stated[1])))) if stated else values


def _blank(match: re.Match[str]) -> str:
    return "\n" * match[0].count("\n") or " "


def _chosen(arrays: list[tuple[str, Any]], key: str | None) -> Any:
    """Return the only array, or the one named `key`, or else `prefix_key`."""
    found = [array for name, array in arrays if key in (None, name)]
    if len(found := found or [array for name, array in arrays if name.endswith(f"_{key}")]) != 1:
        names = abridged([repr(name) for name, _ in arrays], 8) or "none"
        raise InputValueError(f"choose one array, defined once, with a key: it holds {names}")
    return found[0]


def _c_array(source: str, expected: Expected, declarator: Any, body: re.Match[str]) -> Array:
    before, after, dtype = body.string[: body.start()], body.string[body.end() :], expected.dtype
    refuse(r"# *if[ (]+(0|false)\b", before, "may hide the array: remove it")
    numbers, names = "\n" * before.count("\n") + body[0], re.findall(_C_TYPE, declarator.string)
    refuse(r"0(?<=[\s,{-]0)(?<![eE]-0)\d+[uUlL\s,}]", numbers, "is octal in C: drop the zero")
    name, has_hex = _C_NAMES.get(names[-1], names[-1]) if names else "", "x" in numbers.lower()
    are_bits = name in ("uint8", f"uint{8 * dtype.itemsize}") and (has_hex or dtype == np.float16)
    if are_bits or name == "char":  # as `xxd -i` writes any file, and as C holds float16
        item = np.dtype(name.replace("char", "uint8")) if dtype.itemsize > 1 else dtype
        expected = expected._replace(dtype=item)
    elif name and (has_hex or name != "float32" or dtype != np.float16):
        expected.require_dtype("integers" if has_hex and "float" in name else name)
    values = read_numbers(numbers, expected, False, bool(name) or "int " in declarator.string)
    for length in re.findall(rf"{declarator[1]}_len\s*=\s*(\d{{1,18}})\b", after):
        shaped(values.ravel(), (int(length),))
    macros = dict(re.findall(r"#define +(\w+) +\(?(\d+)\)? *\n", source))
    sizes = [macros.get(n, n) for n in re.findall(r"\[\s*(.*?)\s*\]", declarator[2] or "")]
    if re.fullmatch(r"\d{0,9}(\][1-9]\d{0,8}){0,7}", "]".join(sizes)) and sizes:
        values = shaped(values, tuple(int(size) if size else None for size in sizes))
    return values.view(dtype) if values.itemsize == dtype.itemsize else from_bytes(values, dtype)


def _json_array(text: str, key: str | None, expected: Expected) -> Array:
    refuse(r"\A([^{]*+\{){99}", text, "starts too many objects for a tensor")
    with reading("it", "whole JSON (it may be cut short)"):
        document = json.loads(text, object_pairs_hook=tuple)  # which keeps repeated names
    pairs = document if isinstance(document, tuple) else ()
    about = {name.lower().replace("dims", "shape"): value for name, value in pairs}
    if pairs:
        lists = [(name, x) for name, x in pairs if type(x) is list and x is not about.get("shape")]
        text = json.dumps(_chosen(lists, key))
    expected.require_dtype(about.get("dtype"))
    refuse(r'"[-\d.]+[, ]\d', text, "may be one number or two")
    if not re.fullmatch(r"\[(None|\d{1,9})(, \d{1,9}){0,7}\]", repr(about.get("shape", [None]))):
        raise InputValueError('its "shape" is not a list of sizes')
    values = read_numbers(text, expected, False)
    return shaped(values, tuple(about["shape"])) if "shape" in about else values


def _listed_bytes(text: str, end: int) -> bytearray:
    """Join the rows of xxd, `hexdump -C` or GDB that follow `end`. A star repeats a row."""
    refuse(_STRAY_BYTES, text[:end], "is not as xxd, hexdump -C or GDB prints")
    data, origin, last = bytearray(), None, b""
    for row in re.compile(rf"(?aim)^ *+(?:{_XXD}|{_HEXDUMP}|{_GDB})[ \t]*$").finditer(text, end):
        address, words, *shown = (group for group in row.groups() if group is not None)
        origin, between = int(address, 16) if origin is None else origin, text[end : row.start()]
        if (offset := int(address, 16) - origin) <= MAX_TEXT_BYTES and "*" in between and last:
            data += last * ((offset - len(data)) // len(last))
        words = re.sub(r"0x(\w+)", lambda word: bytes.fromhex(word[1])[::-1].hex(), words.lower())
        last, end = bytes.fromhex(words), row.end()
        if offset != len(data) or between.strip("*\n ") or len("".join(shown).strip()) > len(last):
            raise fault(text, row.start(), "is damaged, or does not follow from the row before")
        data += last
    if rest := re.compile(rf"(?m)^ *+[\d*]|{_STRAY_BYTES}").search(text, end):
        raise fault(text, rest.start(), "is cut short, or is not as xxd, hexdump -C or GDB prints")
    return data


def _intel_hex(text: str) -> Any:
    import bincopy

    with reading("it", "Intel HEX"):
        (image := bincopy.BinFile()).add_ihex(text)
    if len(image.segments) != 1 or not text.rstrip().upper().endswith(":00000001FF"):
        raise InputValueError("its Intel HEX is cut short, or has a gap between its addresses")
    return image.as_binary()
