"""Imports that need an optional extra."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is missing: install it with pip install 'qpool[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
