"""Opens a model on the real library that a runtime's name stands for."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from qpool._core.errors import InputValueError, needing
from qpool._io.writing import StrPath
from qpool.models._inference.network import Network

if TYPE_CHECKING:
    from onnx import ModelProto

# For each format, the runtimes whose library can be called. The first is the default.
RUNNABLE = {
    "onnx": ("onnxruntime", "onnxruntime-qdq", "onnxruntime-arm"),
    "tflite": ("tflite-xnnpack", "tflite", "tflite-xnnpack-arm", "tflite-arm"),
}


def open_network(model: StrPath | bytes | ModelProto, file_format: str, home: str) -> Network:
    """A model that `survey` has read, on this machine's build of the home runtime's library."""
    if home not in RUNNABLE[file_format]:
        raise InputValueError(
            f"qpool cannot run a whole .{file_format} model on {home}: with inputs, the home "
            f"runtime must be one of {', '.join(RUNNABLE[file_format])}"
        )
    source = Path(model) if isinstance(model, str | PathLike) else model
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if file_format == "onnx":
        with needing("onnxruntime"):
            from qpool.models._inference.onnx import OnnxNetwork
        return OnnxNetwork(source, optimizes=home != "onnxruntime-qdq")
    with needing("litert"):
        from qpool.models._inference.tflite import TfliteNetwork
    assert isinstance(source, Path | bytes)
    return TfliteNetwork(source, delegates="xnnpack" in home)
