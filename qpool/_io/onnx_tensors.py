"""ONNX's .pb tensors, as in its test data sets."""

from __future__ import annotations

from pathlib import Path

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError, needing
from qpool._io.arrays import reading

_MAX_BYTES = 2**31 - 1  # of any protobuf message


def read_tensor(path: Path) -> Array:
    with needing("models"):
        import onnx
    if path.stat().st_size > _MAX_BYTES:
        raise InputValueError(f"{path} is over 2 GB, which no ONNX tensor is")
    kind = "a whole ONNX tensor (it may be cut short)"
    with reading(path, kind):
        tensor = onnx.load_tensor_from_string(path.read_bytes())
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputValueError(f"{path} keeps its data in another file: give that one, as raw bytes")
    with reading(path, kind):
        return onnx.numpy_helper.to_array(tensor)


def tensor_bytes(name: str, array: Array) -> bytes:
    with needing("models"):
        import onnx
    if array.nbytes > _MAX_BYTES:
        raise InputValueError("an ONNX tensor cannot hold over 2 GB: write a .npy file")
    return bytes(onnx.numpy_helper.from_array(array, name).SerializeToString())
