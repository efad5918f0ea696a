"""The user's data, checked against a model's inputs, and handed over a batch at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import Floats, drawn_in_floats
from qpool._core.text import abridged
from qpool._io.arrays import array_files
from qpool._io.streams import StoredArray, stored_arrays
from qpool._io.writing import StrPath
from qpool.models._network import Key, ModelInput
from qpool.models._node import PoolingNode

Inputs = StrPath | Iterable[Any] | Mapping[str, Any]
# Gets the number of samples that are done, and their total if that is known.
Progress = Callable[[int, int | None], object]
_SHOWN_NAMES = 8


@dataclass(frozen=True)
class Batch:
    """A value for each input. Of its `size` samples, those past `count` only fill it up."""

    tensors: dict[Key, Array]
    count: int
    size: int

    def without_filling(self, values: Array) -> Array:
        """The part of a tensor that belongs to the user's samples, where its first axis tells."""
        if self.count == self.size or values.ndim == 0 or len(values) % self.size:
            return values
        return values[: len(values) // self.size * self.count]


@dataclass(frozen=True)
class _Piece:
    """An array of samples. One that is among others may also be a single sample."""

    label: str
    array: Array | StoredArray
    is_among_others: bool


# Samples that belong together: some pieces for each of the model's inputs, in their order.
_Group = Sequence[Iterable[_Piece]]


class Samples:
    """Data for a model. A batch has the model's fixed size, and otherwise one sample."""

    def __init__(
        self,
        data: Inputs,
        inputs: list[ModelInput],
        pools: Iterable[PoolingNode],
        progress: Progress | None,
    ) -> None:
        if progress is not None and not callable(progress):
            raise InputTypeError(f"progress must be a function, not {type(progress).__name__}")
        self._data, self._inputs, self._progress = data, inputs, progress
        # A quantizer makes an extreme value of NaN, which would pass for a strong signal.
        self._refuses_nan = any(pool.src and pool.src.dtype.kind != "f" for pool in pools)
        first_sizes = {each.shape[0] if each.shape else 1 for each in inputs} - {None}
        self._batch_size = (first_sizes.pop() or 1) if len(first_sizes) == 1 else 1
        self._files = array_files(Path(data)) if isinstance(data, str | PathLike) else None
        self._total = self._checked_total()

    def batches(self) -> Iterator[Batch]:
        done = 0
        samples = itertools.chain.from_iterable(map(self._samples_of, self._groups()))
        while taken := list(itertools.islice(samples, self._batch_size)):
            yield self._batch_of(taken)
            done += len(taken)
            if self._progress:
                with Floats(standard=False):
                    self._progress(done, self._total)
        if done == 0:
            has_no_files = self._files == []
            self._refuse(
                f"{self._data} has no .npy or .npz file"
                if has_no_files
                else "the inputs hold no sample"
            )

    def _checked_total(self) -> int | None:
        """Check files and arrays before any work is done. An iterable may be read only once."""
        given = self._data.values() if isinstance(self._data, Mapping) else [self._data]
        if self._files is None and not all(map(_is_array, given)):
            return None
        total = 0
        for group in self._groups():
            counts = {
                sum(math.prod(self._counting_axes(piece, wanted)) for piece in pieces)
                for pieces, wanted in zip(group, self._inputs, strict=True)
            }
            if len(counts) > 1:
                self._refuse(f"the inputs have different numbers of samples, {sorted(counts)}")
            total += counts.pop()
        return total

    def _groups(self) -> Iterator[_Group]:
        data = self._data
        if self._files is not None:
            for path in self._files:
                yield self._group_in_file(path, is_among_others=path != Path(str(data)))
        elif isinstance(data, Mapping):
            self._check_names(data, "the mapping")
            yield [self._pieces(data[each.name], f"inputs[{each.name!r}]") for each in self._inputs]
        elif _is_array(data):
            yield self._only_input(self._pieces(data, "the array"), "the array")
        else:
            for number, item in enumerate(self._iterated(data, "inputs")):
                label = f"item {number}"
                if isinstance(item, Mapping):
                    self._check_names(item, label)
                    yield [[self._piece(item[each.name], label)] for each in self._inputs]
                else:
                    yield self._only_input([self._piece(item, label)], label)

    def _group_in_file(self, path: Path, is_among_others: bool) -> _Group:
        named, unnamed = stored_arrays(path)
        if not named:
            is_among_others = is_among_others or len(unnamed) > 1
            pieces = [_Piece(each.label, each, is_among_others) for each in unnamed]
            return self._only_input(pieces, str(path))
        if any(each.name not in named for each in self._inputs):  # it may also hold labels
            self._check_names(named, str(path))
        arrays = (named[each.name] for each in self._inputs)
        return [[_Piece(array.label, array, is_among_others)] for array in arrays]

    def _only_input(self, pieces: Iterable[_Piece], label: str) -> _Group:
        if len(self._inputs) > 1:
            self._refuse(f"{label} names no input: give a mapping or a .npz file, by input name")
        return [pieces]

    def _check_names(self, given: Mapping[str, Any], label: str) -> None:
        if set(given) != {each.name for each in self._inputs}:
            names = abridged([repr(name) for name in given], _SHOWN_NAMES)
            self._refuse(f"{label} holds {names or 'nothing'}")

    def _pieces(self, data: Any, label: str) -> Iterable[_Piece]:
        if _is_array(data):
            return [self._piece(data, label, is_among_others=False)]
        items = enumerate(self._iterated(data, label))
        return (self._piece(item, f"item {number} of {label}") for number, item in items)

    def _piece(self, item: Any, label: str, is_among_others: bool = True) -> _Piece:
        try:
            return _Piece(label, np.asarray(item), is_among_others)
        except (ValueError, TypeError) as error:
            self._refuse(f"{label} is not an array ({error})")

    def _iterated(self, data: Any, label: str) -> Iterable[Any]:
        if isinstance(data, str | bytes) or not isinstance(data, Iterable):
            problem = f"{label} must be an array or an iterable, not {type(data).__name__}"
            self._refuse(problem, InputTypeError)
        return drawn_in_floats(data, standard=False)

    def _is_batched(self, wanted: ModelInput) -> bool:
        """Whether an input's first axis counts samples. If not, a sample is the whole tensor."""
        return wanted.shape != () and (wanted.shape or [None])[0] in (None, self._batch_size)

    def _counting_axes(self, piece: _Piece, wanted: ModelInput) -> tuple[int, ...]:
        """The sizes of the first axes of a piece, which count its samples."""
        shape, dtype = piece.array.shape, piece.array.dtype
        if dtype.newbyteorder("=") != wanted.dtype:
            self._refuse(f"{piece.label} holds {dtype}")
        if wanted.shape is None:
            return () if piece.is_among_others else shape[:1]
        sample = wanted.shape[1:] if self._is_batched(wanted) else wanted.shape
        leading = len(shape) - len(sample)
        is_one = leading == 0 and piece.is_among_others
        are_batches = leading == 2 and shape[1] == self._batch_size
        if not (is_one or leading == 1 or are_batches):
            self._refuse(f"{piece.label} has shape {shape}, and its first axis must count samples")
        if not all(
            seen > 0 and size in (None, seen)
            for size, seen in zip(sample, shape[leading:], strict=True)
        ):
            self._refuse(f"{piece.label} has shape {shape}: check its sizes and its axes' order")
        return shape[:leading]

    def _samples_of(self, group: _Group) -> Iterator[tuple[Array, ...]]:
        streams = itertools.starmap(self._stream, zip(group, self._inputs, strict=True))
        for sample in itertools.zip_longest(*streams):
            if any(value is None for value in sample):
                self._refuse("the inputs have different numbers of samples")
            yield sample

    def _stream(self, pieces: Iterable[_Piece], wanted: ModelInput) -> Iterator[Array]:
        for piece in pieces:
            counts, array = self._counting_axes(piece, wanted), piece.array
            if isinstance(array, StoredArray):
                samples = array.slices(len(counts))
            else:
                samples = map(array.__getitem__, np.ndindex(counts))
            for number, sample in enumerate(samples):
                if self._refuses_nan and wanted.dtype.kind == "f" and np.isnan(sample).any():
                    raise InputValueError(
                        f"sample {number} of {piece.label} holds NaN, which no integer stands for"
                    )
                # A copy, since an iterable may fill one buffer again and again.
                yield np.array(sample, wanted.dtype, order="C")

    def _batch_of(self, taken: list[tuple[Array, ...]]) -> Batch:
        filled = taken + [taken[-1]] * (self._batch_size - len(taken))
        tensors = {}
        for wanted, values in zip(self._inputs, zip(*filled, strict=True), strict=True):
            if len({value.shape for value in values}) > 1:
                self._refuse("the samples of one batch have different shapes")
            tensors[wanted.key] = np.array(values) if self._is_batched(wanted) else values[0]
        return Batch(tensors, len(taken), self._batch_size)

    def _refuse(self, problem: str, error: type[Exception] = InputValueError) -> NoReturn:
        raise error(f"{problem}. The model takes {'; and '.join(map(str, self._inputs))}")


def _is_array(data: Any) -> bool:
    return hasattr(data, "__array__")
