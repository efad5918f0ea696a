"""What can be wrong with a model file: the whole of it, or one node.

An importer raises one of these two for each fault that it looks for, and wraps its calls into a
third-party parser in `reading`. Any other exception is a bug in qpool, and is left to surface.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from qpool._core.graph import Node, Tensor

# What an error says that a file of each format should have been.
KINDS = {"tflite": "a TFLite model", "onnx": "an ONNX model", "pt2": "an exported PyTorch program"}


class Damaged(Exception):
    """The file breaks its format's rules, or a limit. `read` adds the file's name."""


class Unreadable(Exception):
    """One node cannot be described, though the file is sound. The message is its `problem`."""


class Inexpressible(Exception):
    """A format has no operator for a layer. The message says why, and what to change."""


@contextmanager
def decoding(part: Node | Tensor) -> Iterator[None]:
    """Keep the first reason why a node or a tensor is unreadable as its `problem`."""
    try:
        yield
    except Unreadable as error:
        part.problem = part.problem or str(error)


def unknown_operator(name: str) -> str:
    return f"{name} may be a pooling operator, but qpool does not read it"


def is_named_as_pool(operator: str) -> bool:
    """Whether the name has "pool" in it, as "MaxUnpool" is not taken to."""
    return "pool" in operator.lower().replace("unpool", "")


def text(name: str | bytes | None) -> str:
    """A name from a file as a string, though it be absent or not UTF-8."""
    if isinstance(name, bytes):
        return name.decode(errors="backslashreplace")
    return name or ""
