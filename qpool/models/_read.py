"""Passes a model file to the reader of its format."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from qpool._core.arguments import as_instance
from qpool._core.errors import InputTypeError, InputValueError, needing
from qpool._core.floats import in_standard_floats
from qpool._core.graph import Shape, Tensor
from qpool._core.tensor import TensorInfo
from qpool._core.text import shape_text
from qpool._io.writing import StrPath
from qpool.models._errors import KINDS, Damaged
from qpool.models._formats import format_of, other_format_of
from qpool.models._node import ModelSurvey, PoolingNode
from qpool.models._patterns import find_pools
from qpool.models._pt2.running import is_program, saved

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

# No protobuf message is larger. A TFLite file can be: it keeps its weights after its flatbuffer.
MAX_ONNX_BYTES = 2**31 - 1
_MAX_SIZE = 2**31


@in_standard_floats
def read(path: StrPath | bytes | ModelProto | ExportedProgram) -> list[PoolingNode]:
    """List the pooling nodes of a .tflite, .onnx or .pt2 file.

    The first two formats need the extra `models`. A .pt2 file needs no PyTorch, and is never
    unpickled.

    Parameters
    ----------
    path : str, path-like, bytes, onnx.ModelProto or torch.export.ExportedProgram
        The model file, its content, or a loaded model, which is left unchanged. If a file has
        another suffix, its content tells the format.

    Returns
    -------
    list of PoolingNode
        In graph order. A node that cannot be read in full is listed too, with its `problem`.

    Raises
    ------
    InputError
        If the file is damaged, is no model, has a format that qpool does not read, or is past a
        limit. It is also a `ValueError`.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (float[N, 8, 7, 7] x) => (y) { y = GlobalAveragePool (x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "head.onnx")
    >>> (node,) = qpool.models.read("head.onnx")
    >>> node.config, node.dst.shape
    (PoolConfig('avg', 'global'), (None, 8, 1, 1))
    """
    return list(survey(path).nodes)


@in_standard_floats
def survey(
    model: StrPath | bytes | ModelProto | ExportedProgram,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
) -> ModelSurvey:
    """Read a model as `read` does, and also count the reductions that are not pools.

    Parameters
    ----------
    model : str, path-like, bytes, onnx.ModelProto or torch.export.ExportedProgram
        What `read` takes.
    input_shapes : mapping of str to sequence of int, optional
        The shapes of its inputs, by name, where the file leaves sizes open. The name of a lone
        input may be empty. For a TFLite file this needs the extra `litert`.

    Returns
    -------
    ModelSurvey

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (float[N, 8, 7, 7] x) => (y) { y = GlobalAveragePool (x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "head.onnx")
    >>> qpool.models.survey("head.onnx").format
    'onnx'
    """
    source = path_or_content(model)
    if is_program(model):
        label = "the ExportedProgram"
        found = _read_as("pt2", source, label, {})
    elif isinstance(source, Path | bytes):
        label = str(source) if isinstance(source, Path) else "the model given as bytes"
        found = _survey_file(source, label)
    else:
        label, found = "the ModelProto", _read_as("onnx", source, "the ModelProto", {})
    if not input_shapes:
        return found
    assert found.graph
    return _read_as(found.format, source, label, _shapes_for(found.graph.inputs, input_shapes))


def _shapes_for(inputs: list[Tensor], given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    by_name = {each.name: each for each in inputs} | ({"": inputs[0]} if len(inputs) == 1 else {})
    shapes = {}
    for name, sizes in as_instance(given, Mapping, "input_shapes").items():  # type: ignore[type-abstract]
        if name not in by_name:
            names = ", ".join(repr(each.name) for each in inputs)
            raise InputValueError(f"the model has no input {name!r}: its inputs are {names}")
        shape, stated = TensorInfo(sizes, "float32").shape, by_name[name].shape
        stated = (None,) * len(shape) if stated is None else stated
        pairs = zip(stated, shape, strict=False)
        fits = all(new and 0 < new < _MAX_SIZE and old in (None, new) for old, new in pairs)
        if len(stated) != len(shape) or not fits:
            raise InputValueError(
                f"input {by_name[name].name!r} has the shape {shape_text(stated)}, and cannot be "
                f"{shape_text(shape)}: give a positive number for each open size, and keep the "
                "others"
            )
        shapes[by_name[name].name] = shape
    return shapes


def path_or_content(
    model: StrPath | bytes | ModelProto | ExportedProgram,
) -> Path | bytes | ModelProto:
    """A model as its importer takes it."""
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    onnx = sys.modules.get("onnx")  # whoever holds a ModelProto has imported it
    if onnx is not None and isinstance(model, onnx.ModelProto):
        return cast("ModelProto", model)
    if is_program(model):
        return saved(model)
    raise InputTypeError(
        "a model must be a path, the bytes of a .onnx, .tflite or .pt2 file, an onnx.ModelProto "
        f"or a torch.export.ExportedProgram, not {type(model).__name__}"
    )


def _survey_file(source: Path | bytes, label: str) -> ModelSurvey:
    """Read a file or its bytes. Other formats are tried last, as an ONNX file may have any name."""
    try:
        size = len(source) if isinstance(source, bytes) else _size_of_file(source)
        if size == 0:
            raise InputValueError(f"{label} is empty, so it is not a model")
        file_format = format_of(source)
        if file_format == "onnx" and size > MAX_ONNX_BYTES:
            raise InputValueError(
                f"{label} is too large: it has {size} bytes, and an ONNX file must be under "
                "2 GiB, not counting its external data"
            )
        return _read_as(file_format, source, label, {})
    except InputValueError as error:
        other = other_format_of(source)
        if other is None or format_of(source) == "pt2":
            raise
        raise InputValueError(
            f"{label} looks like {other.name}, and qpool reads only ONNX, TFLite and .pt2: "
            f"{other.advice}"
        ) from error


def _read_as(
    file_format: str, source: Any, label: str, input_shapes: Mapping[str, Shape]
) -> ModelSurvey:
    with needing("models"):
        if file_format == "tflite":
            from qpool.models._tflite.importer import import_graph
        elif file_format == "pt2":
            from qpool.models._pt2.importer import import_graph
        else:
            from qpool.models._onnx.importer import import_graph
    try:
        return find_pools(import_graph(source, label, input_shapes))
    except Damaged as error:
        kind = KINDS[file_format]
        raise InputValueError(f"{label} is damaged, or is not {kind}: {error}") from error


def _size_of_file(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputValueError(f"{path} is not a regular file: name a .tflite, .onnx or .pt2 file")
    return status.st_size
