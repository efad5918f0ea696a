"""What can be wrong with a model file: the whole of it, or one node.

A reader raises one of these two for each fault that it looks for, and wraps its calls into a
third-party parser in `reading`. Any other exception is a bug in qpool, and is left to surface.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# What an error says that a file of each format should have been.
KINDS = {"tflite": "a TFLite model", "onnx": "an ONNX model"}


class Damaged(Exception):
    """The file breaks its format's rules, or a limit. `read` adds the file's name."""


class Unreadable(Exception):
    """One node cannot be described, though the file is sound. The message is its `problem`."""


class FirstProblem:
    """Runs the steps of reading one node, and keeps the first problem."""

    def __init__(self) -> None:
        self.message: str | None = None

    def note(self, problem: str) -> None:
        self.message = self.message or problem

    def attempt(self, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """The step's result, or None if it finds the node unreadable."""
        try:
            return step(*args, **kwargs)
        except Unreadable as error:
            self.note(str(error))
            return None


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
