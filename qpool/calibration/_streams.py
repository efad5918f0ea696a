"""Feeds batches to a summary that merges: in this process, or over Dask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from qpool._core.arguments import Array, as_real_array, is_loader_batch, several_parts
from qpool._core.errors import InputTypeError
from qpool._core.floats import Floats, drawn_in_floats

_MERGED_AT_ONCE = 4
_ONE_BLOCK = -1  # Dask's block size for a whole axis


class Summary(Protocol):
    """What is kept of some batches: an `Observer`, or a `Survey`."""

    def update(self, batch: Any, *, name: str | None = None) -> Self: ...
    def merge(self, other: Self) -> Self: ...


S = TypeVar("S", bound=Summary)


def as_batch(batch: Any, name: str) -> Array:
    """The batch as an array of real numbers. An error calls it `name`."""
    if isinstance(batch, np.ma.MaskedArray):
        raise InputTypeError(
            f"{name} is a masked array, and no value can be left out here: pass a plain array"
        )
    if is_loader_batch(batch):
        raise several_parts(batch, name)
    values = as_real_array(batch, name)
    if values.dtype.kind == "b" or not np.can_cast(values.dtype, np.float32, "same_kind"):
        raise InputTypeError(f"{name} must hold real numbers, not {values.dtype}")
    return values


def as_real_values(batch: Any, name: str) -> Array:
    """Like `as_batch`, but refuses the dtypes in which quantized tensors are stored."""
    values = as_batch(batch, name)
    if values.dtype.kind in "iu" and values.dtype.itemsize <= 2:
        raise InputTypeError(
            f"{name} holds {values.dtype.name}, as a quantized tensor does: dequantize it, or "
            "convert it to float32 if these are its real values"
        )
    return values


def summarize(batches: Any, start: Callable[[], S], whole_axes: Iterable[int]) -> S:
    """Feed every batch to a summary that `start` makes.

    A single array is one batch. `whole_axes` are those that a Dask block must not split.
    """
    is_dask_array = hasattr(batches, "to_delayed") and hasattr(batches, "rechunk")
    if is_dask_array:
        return _summarize_blocks(batches, start, whole_axes)
    if hasattr(batches, "shape"):
        batches = [batches]
    if isinstance(batches, Mapping):
        raise InputTypeError("batches is a mapping: pass one of its arrays, or batches.values()")
    if isinstance(batches, str | bytes) or not np.iterable(batches):
        raise InputTypeError(f"batches must be an array or an iterable of arrays, not {batches!r}")
    summary = start()
    for number, batch in enumerate(drawn_in_floats(batches, standard=False)):
        summary.update(batch, name=f"batch {number}")
    return summary


def _summarize_blocks(array: Any, start: Callable[[], S], whole_axes: Iterable[int]) -> S:
    """Summarize each block where it lies, and merge the summaries in a tree."""
    from dask.delayed import delayed

    whole = {axis: _ONE_BLOCK for axis in whole_axes if -array.ndim <= axis < array.ndim}
    if any(array.numblocks[axis] > 1 for axis in whole):
        array = array.rechunk(whole)
    blocks = np.ndenumerate(array.to_delayed())
    parts = [delayed(_of_block)(start, block, f"block {index}") for index, block in blocks]
    while len(parts) > 1:
        starts = range(0, len(parts), _MERGED_AT_ONCE)
        parts = [delayed(_merged)(start, *parts[at : at + _MERGED_AT_ONCE]) for at in starts]
    with Floats(standard=False):  # the blocks come from the user's own tasks
        summary: S = parts[0].compute()
    return summary


def _of_block(start: Callable[[], S], block: Array, name: str) -> S:
    return start().update(block, name=name)


def _merged(start: Callable[[], S], *parts: S) -> S:
    """Merge the parts into a new summary, since Dask may run a task again on the same inputs."""
    summary = start()
    for part in parts:
        summary.merge(part)
    return summary
