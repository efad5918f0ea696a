"""Keeps the caller's floating-point settings and qpool's arithmetic apart.

Standard floats round to nearest, keep subnormals and never trap. See docs/kernels.md.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

from qpool._native.floats import Floats

__all__ = ["Floats", "drawn_in_floats", "in_standard_floats"]

P = ParamSpec("P")
T = TypeVar("T")


def in_standard_floats(function: Callable[P, T]) -> Callable[P, T]:
    """For each public function that computes. It adds one frame to a warning's `stacklevel`.

    A generator would run after the call has returned, so pass it through `drawn_in_floats` too.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with Floats(standard=True):
            return function(*args, **kwargs)

    return call


def drawn_in_floats(items: Iterable[T], *, standard: bool) -> Iterator[T]:
    """The items, each computed in standard floats, or else in the caller's.

    The first is for a generator that qpool returns, and the second for a user's batches.
    """
    with Floats(standard=standard):
        iterator = iter(items)
    while True:
        try:
            with Floats(standard=standard):
                item = next(iterator)
        except StopIteration:
            return
        yield item
        del item  # or two batches would be in memory while the next is made
