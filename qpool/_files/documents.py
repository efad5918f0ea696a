"""qpool's JSON files. Each names its format and its version."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from qpool._descriptions.arguments import as_int
from qpool._descriptions.errors import InputValueError
from qpool._files.arrays import reading
from qpool._files.writing import StrPath, replacing

MAX_DOCUMENT_BYTES = 2**26


def to_json(document: object) -> str:
    return json.dumps(_plain(document), indent=2, allow_nan=False)


def write_document(path: StrPath, document: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(to_json(document).encode() + b"\n")


@contextmanager
def opened_document(path: StrPath, name: str, newest: int) -> Iterator[dict[str, Any]]:
    """The fields, with keys in lower case. An error raised while they are read names the file."""
    with open(path, "rb") as file:
        if len(content := file.read(MAX_DOCUMENT_BYTES + 1)) > MAX_DOCUMENT_BYTES:
            raise InputValueError(
                f"{path} is over {MAX_DOCUMENT_BYTES >> 20} MB: not a {name} file"
            )
    with reading(path, f"a {name} file"):
        fields = json.loads(content, object_pairs_hook=_lowered)
        if not isinstance(fields, dict) or str(fields.pop("format", "")).lower() != name:
            raise InputValueError(f'it lacks "format": "{name}", beside "version": {newest}')
        if (version := as_int(fields.pop("version", None), '"version"')) < 1:
            raise InputValueError(f"it has version {version}")
    if version > newest:
        raise InputValueError(
            f"{path} has format version {version}, from a newer qpool: upgrade qpool"
        )
    try:
        yield fields
    except KeyError as error:
        raise InputValueError(f"{path} lacks the field {error}") from error
    except (TypeError, ValueError) as error:
        raise InputValueError(f"{path}: {error}") from error


def _lowered(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key.lower() in fields:
            raise InputValueError(f"it has the field {key!r} twice")
        fields[key.lower()] = value
    return fields


def _plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
