"""A copy of an ONNX model that holds all its data, so that it can be saved anywhere."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto

from qpool._core.errors import InputValueError
from qpool._io.arrays import reading
from qpool._io.writing import StrPath
from qpool.models._onnx.editing import parts_of
from qpool.models._problems import KINDS


def whole_copy(model: StrPath | bytes | ModelProto) -> tuple[ModelProto, tuple[Path, ...]]:
    """The copy of a model that has been read without error, and the files that it came from."""
    copy = ModelProto()
    if isinstance(model, ModelProto):
        copy.CopyFrom(model)
        return copy, ()
    if isinstance(model, bytes | bytearray | memoryview):
        return onnx.load_model_from_string(bytes(model)), ()
    path = Path(model).absolute()
    copy.ParseFromString(path.read_bytes())
    files = {path} | {path.parent / name for name in external_files(copy)}
    if missing := sorted(file for file in files if not file.exists()):
        raise InputValueError(f"{model} keeps data in {missing[0]}, which is missing")
    if sum(file.stat().st_size for file in files) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputValueError(f"{model} is too large to edit: with its data, it is over 2 GiB")
    with reading(str(model), KINDS["onnx"]):
        onnx.load_external_data_for_model(copy, str(path.parent))
    return copy, tuple(files)


def external_files(model: ModelProto) -> set[str]:
    """The files that a model's tensors refer to, from the model's own folder."""
    return {
        entry.value
        for tensor in parts_of(model, TensorProto)
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
