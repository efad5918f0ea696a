"""Writing tensors, in the form that a file's suffix tells. Any other name gets raw bytes."""

import json
from pathlib import Path

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._io.dumps import C_SUFFIXES, TEXT_SUFFIXES
from qpool._io.onnx_tensors import tensor_bytes
from qpool._io.text_dumps import MAX_TEXT_BYTES
from qpool._io.writing import replacing

_SEPARATORS = {".txt": " ", ".log": " ", ".csv": ",", ".tsv": "\t"}
_VALUES_IN_A_LINE_OF_C = 16
_C_FLOATS = {"float16": "float", "float32": "float", "float64": "double"}


def write_dump(path: Path, arrays: dict[str, Array]) -> None:
    """Write arrays in the format that the file's name asks for. Only .npz holds several."""
    suffix, ((name, first), *others) = path.suffix.lower(), arrays.items()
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
            _require_within_limit(path, first.size * len("0,"))
            _require_within_limit(path, len(content := _text(suffix, name, first).encode() + b"\n"))
            file.write(content)
        else:
            file.write(first.astype(first.dtype.newbyteorder("<")).tobytes())


def _require_within_limit(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputValueError(f"{path} would be over {MAX_TEXT_BYTES >> 20} MB: use .npy or .bin")


def _text(suffix: str, name: str, array: Array) -> str:
    if suffix == ".json":
        return json.dumps(array.tolist())
    if suffix == ".hex":
        return array.astype(array.dtype.newbyteorder(">")).tobytes().hex("\n", array.itemsize)
    words = list(map(repr, array.ravel().tolist()))
    separator = _SEPARATORS.get(suffix, ", ")
    width = (array.shape[-1] or 1) if suffix in _SEPARATORS else _VALUES_IN_A_LINE_OF_C
    lines = [separator.join(words[at : at + width]) for at in range(0, len(words), width)]
    if suffix in _SEPARATORS:
        return "\n".join(lines)
    body = "\n".join(f"    {line}," for line in lines)
    body = body.replace("nan", "NAN").replace("inf", "INFINITY")
    if suffix not in C_SUFFIXES:
        return body
    c_type = _C_FLOATS.get(array.dtype.name, f"{array.dtype.name}_t")
    header = "math.h" if array.dtype.kind == "f" else "stdint.h"
    qualifiers = "static const" if suffix.startswith(".h") else "const"
    return (
        f"#include <{header}>\n\n/* {array.dtype.name} of shape {array.shape} */\n"
        f"{qualifiers} {c_type} {name}[{array.size}] = {{\n{body}\n}};"
    )
