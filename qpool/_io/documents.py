"""qpool's JSON files. Each names its format and its version."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from qpool._core.arguments import as_int
from qpool._core.errors import InputValueError, prefixed
from qpool._core.results import as_plain
from qpool._io.arrays import reading
from qpool._io.writing import StrPath, replacing

MAX_DOCUMENT_BYTES = 2**26
_MAX_DEPTH = 32  # far beyond any of the formats, and far within Python's recursion limit


def to_json(document: object) -> str:
    return json.dumps(as_plain(document), indent=2, allow_nan=False)


def write_document(path: StrPath, document: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(to_json(document).encode() + b"\n")


@contextmanager
def opened_document(path: StrPath, name: str, newest: int) -> Iterator[dict[str, Any]]:
    """The fields of a JSON file of the format `name`, with keys in lower case.

    Asking for a missing field raises an `InputError`. Any `InputError` raised in the block gets
    the file's name put before it, and other exceptions pass as they are.
    """
    fields = read_fields(path, name)
    with prefixed(path):
        check_format(fields, name, newest)
        yield fields


def read_fields(path: StrPath, name: str) -> Any:
    """A JSON file's content, with objects as `opened_document` gives them, and not yet checked."""
    with open(path, "rb") as file:
        if len(content := file.read(MAX_DOCUMENT_BYTES + 1)) > MAX_DOCUMENT_BYTES:
            raise InputValueError(
                f"{path} is over {MAX_DOCUMENT_BYTES >> 20} MB: not a {name} file"
            )
    with reading(path, f"a {name} file"):
        parsed = json.loads(content, object_pairs_hook=_Pairs)
    return fields_of(parsed, str(path))


def fields_of(document: Any, label: str) -> Any:
    """A document in memory, as `read_fields` would give it. Errors start with `label`."""
    with prefixed(label):
        return _as_fields(document)


def check_format(fields: Any, name: str, newest: int) -> None:
    """Check a document's "format" and "version", and take them out of it."""
    if not isinstance(fields, dict) or str(fields.pop("format", "")).lower() != name:
        raise InputValueError(
            f'it is not a {name} file: it lacks "format": "{name}", beside "version": {newest}'
        )
    version = as_int(fields.pop("version", None), '"version"')
    if version < 1:
        raise InputValueError(f"it has version {version}")
    if version > newest:
        raise InputValueError(f"it has format version {version}, from a newer qpool: upgrade qpool")


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as it was written, with any repeated keys."""


class _Fields(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise InputValueError(f"it lacks the field {key!r}")


def _as_fields(value: Any, depth: int = 0) -> Any:
    """A parsed value, with each of its objects as `_Fields`."""
    if isinstance(value, Mapping):
        value = _Pairs((str(key), item) for key, item in value.items())
    if not isinstance(value, list | tuple):
        return value
    if depth > _MAX_DEPTH:
        raise InputValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if not isinstance(value, _Pairs):
        return [_as_fields(item, depth + 1) for item in value]
    fields = _Fields()
    for key, item in value:
        if key.lower() in fields:
            raise InputValueError(f"it has the field {key!r} twice")
        fields[key.lower()] = _as_fields(item, depth + 1)
    return fields
