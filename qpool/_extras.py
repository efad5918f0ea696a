"""Imports that need an optional extra."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A package of an optional extra is not installed."""


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wraps imports, so that a missing package names the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("qpool."):  # no extra would mend that
            raise
        message = f"{error.name} is missing: install it with pip install 'qpool[{extra}]'"
        raise MissingExtraError(message, name=error.name) from None
