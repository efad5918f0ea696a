"""Chooses the reader for a file."""

from __future__ import annotations

import stat
from pathlib import Path
from typing import Literal

from qpool._descriptions.errors import InputValueError
from qpool._extras import needing
from qpool._files.arrays import reading
from qpool._files.writing import StrPath
from qpool.models._node import PoolingNode

# Neither a protobuf message nor a flatbuffer can be larger.
MAX_FILE_BYTES = 2**31 - 1


def read(path: StrPath) -> list[PoolingNode]:
    """The pooling nodes of a .tflite or .onnx file, in graph order.

    A node that cannot be read is listed with its `problem`. A damaged file raises `ValueError`.
    """
    path = Path(path)
    _check_file(path)
    if format_of(path) == "tflite":
        with needing("models"):
            from qpool.models._tflite.nodes import read_tflite
        with reading(path, "a TFLite model"):
            return read_tflite(path)
    with needing("models"):
        from qpool.models._onnx.nodes import read_onnx
    with reading(path, "an ONNX model"):
        return read_onnx(path)


def format_of(path: StrPath) -> Literal["tflite", "onnx"]:
    """By the suffix, or else by TFLite's file identifier, since ONNX has none."""
    path = Path(path)
    if path.suffix.lower() in (".tflite", ".onnx"):
        return "tflite" if path.suffix.lower() == ".tflite" else "onnx"
    with path.open("rb") as file:
        return "tflite" if file.read(8)[4:] == b"TFL3" else "onnx"


def _check_file(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputValueError(f"{path} is not a regular file: name a .tflite or .onnx file")
    if status.st_size == 0:
        raise InputValueError(f"{path} is empty, so it is not a model")
    if status.st_size > MAX_FILE_BYTES:
        raise InputValueError(
            f"{path} is too large: it has {status.st_size} bytes, and a model file must be under "
            "2 GiB, not counting ONNX's external data"
        )
