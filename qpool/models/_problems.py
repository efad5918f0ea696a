"""Reads as much of a node as can be read, and remembers what could not."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Unreadable(Exception):
    """One node cannot be described, though the file is sound. The message is its `problem`."""


class Attempts:
    """Runs the steps of reading one node, and keeps the first problem."""

    def __init__(self) -> None:
        self.problem: str | None = None

    def note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def __call__(self, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return step(*args, **kwargs)
        except Unreadable as error:
            self.note(str(error))
            return None


def unknown_operator(name: str) -> str:
    return f"{name} may be a pooling operator, but qpool does not read it"


def is_named_as_pool(operator: str) -> bool:
    return "pool" in operator.lower().replace("unpool", "")


def text(name: str | bytes | None) -> str:
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name or ""
