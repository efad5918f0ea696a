"""Where an ONNX model keeps its tensors: copies with all their data, and copies without weights."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import FunctionProto, GraphProto, ModelProto, TensorProto

from qpool._core.errors import InputValueError
from qpool._io.arrays import reading
from qpool._io.memory import require_memory
from qpool.models._errors import KINDS, Unreadable, text
from qpool.models._onnx.values import UNLOADED_KEY

_LEAST_WEIGHT_BYTES = 4096
_MOST_CONSTANT_BYTES = 2**20  # of an external tensor that is loaded only to read the graph


def own_copy(source: Path | bytes | ModelProto, label: str) -> ModelProto:
    """A message that may be changed, without its external data."""
    if isinstance(source, ModelProto):
        copy = ModelProto()
        copy.CopyFrom(source)
        return copy
    if isinstance(source, Path):
        require_memory(2 * source.stat().st_size, source)  # its bytes, and what they are parsed to
    content = source.read_bytes() if isinstance(source, Path) else source
    with reading(label, KINDS["onnx"]):
        return onnx.load_model_from_string(content)


def whole_copy(source: Path | bytes | ModelProto) -> tuple[ModelProto, tuple[Path, ...]]:
    """A copy that holds the external data of a model on disk, and the files that it came from."""
    copy = own_copy(source, "the model")
    if not isinstance(source, Path):
        return copy, ()
    try:
        external = [(tensor, _file_of(tensor, source)) for tensor in external_tensors(copy)]
        files = {source.absolute(), *(file for _, file in external)}
        if sum(file.stat().st_size for file in files) > onnx.checker.MAXIMUM_PROTOBUF:
            raise Unreadable("with its data, it is over 2 GiB")
        for tensor, file in external:
            _load(tensor, file)
    except Unreadable as error:
        raise InputValueError(f"{source} cannot be loaded whole: {error}") from None
    return copy, tuple(files)


def drop_weights(model: ModelProto, path: Path | None) -> int:
    """Point each large weight at the external file "zeros", and load any other external tensor.

    Returns the size that the file of zeros needs.
    """
    zeros_size = 0
    for tensor in _tensors(model):
        size = _size_in_bytes(tensor)
        if size >= (_LEAST_WEIGHT_BYTES if len(tensor.dims) > 1 else _MOST_CONSTANT_BYTES):
            bare = TensorProto(data_type=tensor.data_type, dims=tensor.dims)
            bare.name, bare.data_location = text(tensor.name), TensorProto.EXTERNAL
            bare.external_data.add(key="location", value="zeros")
            bare.external_data.add(key="length", value=str(size))
            tensor.CopyFrom(bare)
            zeros_size = max(zeros_size, size)
        elif tensor.data_location == TensorProto.EXTERNAL:
            try:
                if path is None:
                    raise Unreadable("it is in external data, so give the model by its path")
                _load(tensor, _file_of(tensor, path))
            except Unreadable as error:  # which spoils only the nodes that need the tensor
                tensor.metadata_props.add(key=UNLOADED_KEY, value=str(error))
    return zeros_size


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [each for each in _tensors(model) if each.data_location == TensorProto.EXTERNAL]


def location_of(tensor: TensorProto) -> str:
    """The file of an external tensor, from the model's own folder."""
    return _entries(tensor).get("location", "")


def bodies(body: GraphProto | FunctionProto) -> Iterator[GraphProto | FunctionProto]:
    """A graph or a function, and all the graphs that are nested in it."""
    yield body
    for node in body.node:
        for attribute in node.attribute:
            for graph in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                yield from bodies(graph)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for body in (each for outer in (model.graph, *model.functions) for each in bodies(outer)):
        yield from getattr(body, "initializer", ())
        for node in body.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _size_in_bytes(tensor: TensorProto) -> int:
    """0 for strings, and for a type or a shape that makes no sense."""
    try:
        bits = ir.DataType(tensor.data_type).bitwidth
    except (ValueError, TypeError):
        return 0
    return -(-math.prod(max(size, 0) for size in tensor.dims) * bits // 8)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in tensor.external_data}


def _file_of(tensor: TensorProto, model: Path) -> Path:
    """A link may lead to where the model's own link leads, as in a model hub's cache."""
    location = location_of(tensor)
    if "\0" in location or not os.path.isfile(model.parent / location):
        raise Unreadable(f"its external data, {location!r}, is missing")
    file = (model.parent / location).resolve()
    if not any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise Unreadable(f"its external data, {location!r}, lies outside the model's folder")
    return file


def _load(tensor: TensorProto, file: Path) -> None:
    offset, size = _entries(tensor).get("offset", "0"), _size_in_bytes(tensor)
    if not offset.isdecimal() or int(offset) + size > file.stat().st_size:
        raise Unreadable(f"its external data, {location_of(tensor)!r}, is cut short")
    with file.open("rb") as data:
        data.seek(int(offset))
        tensor.raw_data = data.read(size)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
