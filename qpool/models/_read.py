"""Hands a model file to the reader of its format."""

from __future__ import annotations

import stat
from pathlib import Path

from qpool._descriptions.errors import InputValueError
from qpool._extras import needing
from qpool._files.writing import StrPath
from qpool.models._formats import format_of
from qpool.models._node import PoolingNode
from qpool.models._problems import KINDS, Damaged
from qpool.models._survey import ModelSurvey

# Neither a protobuf message nor a flatbuffer can be larger.
MAX_FILE_BYTES = 2**31 - 1


def read(path: StrPath) -> list[PoolingNode]:
    """List the pooling nodes of a .tflite or .onnx file. This needs the extra `models`.

    Parameters
    ----------
    path : str or path-like
        The model file. If it has another suffix, its content tells the format.

    Returns
    -------
    list of PoolingNode
        In graph order. A node that cannot be read in full is listed too, with its `problem`.

    Raises
    ------
    InputError
        If the file is damaged, is no model, or is past a limit. It is also a `ValueError`.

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


def survey(model: StrPath) -> ModelSurvey:
    """Read a model as `read` does, and also count the reductions that are not pools.

    Parameters
    ----------
    model : str or path-like
        What `read` takes.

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
    path = Path(model)
    _check_file(path)
    file_format = format_of(path)
    with needing("models"):
        if file_format == "tflite":
            from qpool.models._tflite.nodes import read_tflite
        else:
            from qpool.models._onnx.nodes import read_onnx
    try:
        if file_format == "tflite":
            return read_tflite(path)
        return read_onnx(path, str(path))
    except Damaged as error:
        kind = KINDS[file_format]
        raise InputValueError(f"{path} is damaged, or is not {kind}: {error}") from error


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
