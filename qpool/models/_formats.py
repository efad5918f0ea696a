"""Tells which format a model has, among those that qpool reads and those that it only names."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from qpool._io.writing import StrPath

# Enough of a file's start for every signature below.
HEAD_BYTES = 64
# A zip archive whose first member has a name that only `torch.export.save` gives.
_PT2_START = (
    rb"PK\x03\x04.{26}([^/]+/)?(data/(weights|constants)/|models/\w+\.json|archive_format"
    rb"|serialized_exported_program)"
)
_PT2_HEAD_BYTES = 512
FROM_TORCH = "export the module with torch.export, as a .pt2 file, or with torch.onnx.export"
FROM_SOURCE = "give the .onnx or .tflite file that it was made from"


@dataclass(frozen=True)
class OtherFormat:
    """A kind of file that qpool does not read, and the way to one that it does."""

    name: str
    advice: str
    suffixes: tuple[str, ...] = ()
    # A regular expression for the first bytes, where those tell the format.
    signature: bytes | None = None


SAVED_MODEL = OtherFormat(
    "a TensorFlow SavedModel or frozen graph",
    "convert it with tf.lite.TFLiteConverter, or with tf2onnx",
    (".pb", ".pbtxt"),
)
OTHER_FORMATS = (
    SAVED_MODEL,
    OtherFormat(
        "a Git LFS pointer",
        "fetch the model itself with git lfs pull",
        signature=rb"version https://git-lfs",
    ),
    OtherFormat(
        "a model in ONNX Runtime's own format",
        "give the .onnx file that it was made from",
        (".ort",),
        rb".{4}ORTM",
    ),
    OtherFormat("a PyTorch checkpoint or TorchScript file", FROM_TORCH, (".pt", ".pth", ".ptl")),
    OtherFormat("an ExecuTorch program", FROM_TORCH, (".pte",), rb".{4}ET\d\d"),
    OtherFormat(
        "a file of weights with no graph",
        "load them into their network, and export that to ONNX or TFLite",
        (".safetensors", ".ckpt", ".gguf"),
        rb"GGUF",
    ),
    OtherFormat(
        "a Keras model",
        "convert it with tf.lite.TFLiteConverter.from_keras_model",
        (".h5", ".hdf5", ".keras"),
        rb"\x89HDF",
    ),
    OtherFormat(
        "a Core ML model",
        "export the network that it was made from to ONNX or TFLite",
        (".mlmodel", ".mlpackage", ".mlmodelc"),
    ),
    OtherFormat("an OpenVINO IR model", FROM_SOURCE, (".xml",), rb"(<\?xml[^>]*>\s*)?<net\b"),
    OtherFormat("an MNN model", FROM_SOURCE, (".mnn",)),
    OtherFormat("an ncnn model", FROM_SOURCE, (".param",), rb"7767517\s"),
    OtherFormat("a TensorRT engine", FROM_SOURCE, (".engine", ".plan", ".trt")),
    OtherFormat(
        "a model built for an NPU",
        FROM_SOURCE,
        (
            ".dlc",
            ".rknn",
            ".hef",
            ".kmodel",
            ".xmodel",
            ".nb",
            ".vmfb",
            ".om",
            ".tmfile",
            ".espdl",
            ".bmodel",
            ".cvimodel",
            ".nef",
            ".axmodel",
        ),
    ),
    OtherFormat("a Paddle model", "convert it with paddle2onnx", (".pdmodel",)),
    OtherFormat("a Caffe model", "convert it to ONNX", (".caffemodel", ".prototxt")),
    OtherFormat(
        "an ONNX model written as text",
        "load it with onnx.load, and save it as a .onnx file",
        (".onnxtxt", ".onnxtext", ".textproto", ".onnxjson"),
    ),
    OtherFormat(
        "a MediaPipe task bundle", "unzip it, and give a .tflite file from inside", (".task",)
    ),
    OtherFormat(
        "a zip archive, as PyTorch's and Keras's files are",
        "unpack it if it holds a .onnx or .tflite file, or else export the network to one",
        signature=rb"PK\x03\x04",
    ),
    OtherFormat("a gzip archive", "unpack it first", signature=rb"\x1f\x8b\x08"),
)


def format_of(model: StrPath | bytes) -> Literal["tflite", "onnx", "pt2"]:
    """The format by the suffix, or else by the first bytes. ONNX has no signature."""
    source = model if isinstance(model, bytes) else Path(model)
    suffix = _suffix(source)
    if suffix == ".onnx":
        return "onnx"
    if suffix == ".tflite" or has_tflite_identifier(source):
        return "tflite"
    if suffix == ".pt2" or re.match(_PT2_START, _head(source, _PT2_HEAD_BYTES), re.DOTALL):
        return "pt2"
    return "onnx"


def has_tflite_identifier(source: Path | bytes) -> bool:
    """A flatbuffer starts with four bytes for its root's offset, and four that name its schema."""
    return _head(source)[4:8] == b"TFL3"


def other_format_of(source: Path | bytes) -> OtherFormat | None:
    """The format that the suffix or the first bytes suggest, for what could not be read."""
    if isinstance(source, Path) and (source / "saved_model.pb").exists():
        return SAVED_MODEL
    suffix, head = _suffix(source), _head(source)
    by_suffix = (each for each in OTHER_FORMATS if suffix in each.suffixes)
    by_content = (
        each
        for each in OTHER_FORMATS
        if each.signature and re.match(each.signature, head, re.DOTALL)
    )
    return next(by_suffix, None) or next(by_content, None)


def _suffix(source: Path | bytes) -> str:
    return source.suffix.lower() if isinstance(source, Path) else ""


def _head(source: Path | bytes, size: int = HEAD_BYTES) -> bytes:
    if isinstance(source, bytes):
        return source[:size]
    if not source.is_file():
        return b""
    with source.open("rb") as file:
        return file.read(size)
