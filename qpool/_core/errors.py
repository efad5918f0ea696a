"""The exceptions that qpool raises on purpose. Any other that comes out of it is a bug."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """An argument or a file that qpool cannot use. The message names the cause.

    Each one is also a `ValueError` or a `TypeError`. Catching this class leaves alone the
    exceptions that come from a bug, in qpool or in a runtime of your own.

    Parameters
    ----------
    message : str
        What is wrong, and how to mend it.

    Examples
    --------
    >>> try:
    ...     qpool.PoolConfig("avg", 2.5)
    ... except qpool.InputError as error:
    ...     print(error)
    kernel must be an integer, not 2.5
    """


class InputValueError(InputError, ValueError):
    """An input of the right type, with a value that cannot be used."""


class NotModelledError(InputValueError):
    """A runtime's bytes are not known for this layer, or for this input.

    Parameters
    ----------
    message : str
        What is not known.

    Examples
    --------
    >>> try:
    ...     qpool.max_pool(np.full((1, 2, 2, 1), np.nan, np.float32), 2, runtime="tflite")
    ... except qpool.NotModelledError as error:
    ...     print(error)
    qpool does not model what tflite gives for NaN or an infinity
    """


class InputTypeError(InputError, TypeError):
    """An input of the wrong type."""


class MissingExtraError(ModuleNotFoundError):
    """A package of an optional extra is not installed."""


@contextmanager
def prefixed(label: object) -> Iterator[None]:
    """Puts `label` before the message of an `InputError`. Other exceptions pass as they are."""
    try:
        yield
    except InputError as error:
        raise InputValueError(f"{label}: {error}") from error


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wraps imports, so that a missing package names the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("qpool."):  # no extra would mend that
            raise
        message = f"{error.name} is missing: install it with pip install 'qpool-toolkit[{extra}]'"
        raise MissingExtraError(message, name=error.name) from None
