"""Tells which format a model file has."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from qpool._files.writing import StrPath


def format_of(path: StrPath) -> Literal["tflite", "onnx"]:
    """The format by the suffix, or else by TFLite's file identifier, since ONNX has none."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return "onnx"
    if suffix == ".tflite" or has_tflite_identifier(path):
        return "tflite"
    return "onnx"


def has_tflite_identifier(path: Path) -> bool:
    """A flatbuffer starts with four bytes for its root's offset, and four that name its schema."""
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"
