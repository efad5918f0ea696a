"""Lets runtimes with the same bytes share one array, until a user asks for it."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpool._core.arguments import Array


@dataclass(frozen=True, eq=False)
class Shared:
    """An array that several results stand for, and that no user is handed."""

    array: Array


class CopiedOnFirstRead:
    """An attribute that may be set to a `Shared`, and then reads as its owner's own copy."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, owner: object, value: Array | Shared | None) -> None:
        vars(owner)[self._name] = value

    def __get__(self, owner: object, owner_type: type | None = None) -> Any:
        if owner is None:
            return None  # the field's default
        value = vars(owner)[self._name]
        if isinstance(value, Shared):
            value = vars(owner)[self._name] = value.array.copy()
        return value

    def peek(self, owner: object) -> Array | None:
        """The value without a copy, so not to be written to."""
        value: Array | Shared | None = vars(owner)[self._name]
        return value.array if isinstance(value, Shared) else value


def content_key(array: Array) -> Hashable:
    """What arrays with the same shape, dtype and bytes have in common. It is small."""
    return array.shape, array.dtype, hashlib.sha256(np.ascontiguousarray(array).data).digest()
