"""What `calibrate_pooling` keeps of its data. Like an observer, it ignores order and batching."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from qpool._core.arguments import Array
from qpool._core.floats import in_standard_floats
from qpool._core.status import ValidationError
from qpool._core.tensor import QuantParams
from qpool._execution.functions import pool
from qpool.calibration._observer import Observer
from qpool.calibration._streams import as_real_values
from qpool.calibration._target import Target

_KEPT_VALUES = 2**21  # 8 MB of float32
_KEPT_SAMPLES = 256
_KEPT_PEAKS = 256
# A batch is pooled in slices of about this many values, so that its copies stay small.
_SLICE_VALUES = 2**18


class Sample(NamedTuple):
    rank: int  # a checksum: a random order that is the same wherever the sample is seen
    values: Array


@dataclass
class Side:
    """The high or the low end of a tensor, with the low one's sign turned."""

    sign: int
    peaks: Array = field(default_factory=lambda: np.empty(0))  # the largest of any sample, falling
    holder: Sample | None = None  # the input that gave the largest

    def peaks_of(self, samples: Array) -> Array:
        """How far each sample reaches on this side."""
        rows = samples.reshape(len(samples), -1)
        return np.asarray(rows.max(axis=1) if self.sign > 0 else -rows.min(axis=1))

    def offer(self, peaks: Array, holder: Sample) -> None:
        """Take in more peaks. `holder` is the input that gave the largest of them."""
        if not self.holder or (peaks.max(), holder.rank) > (self.peaks[0], self.holder.rank):
            self.holder = holder
        self.peaks = np.sort(np.append(self.peaks, peaks))[::-1][:_KEPT_PEAKS].copy()


@dataclass
class Tensor:
    """What is kept of the pool's input or output: a histogram, and its low and high side."""

    observer: Observer = field(default_factory=Observer)
    sides: tuple[Side, Side] = field(default_factory=lambda: (Side(-1), Side(1)))


class Survey:
    """Both tensors of a pool, the number of samples seen, and the samples of lowest rank."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.input, self.output = Tensor(), Tensor()
        self.count = 0
        self.kept: list[Sample] = []
        self._cutoff = math.inf  # the lowest rank that did not fit
        self._checked: tuple[int, ...] | None = None

    @in_standard_floats
    def update(self, batch: Any, *, name: str | None = None) -> Self:
        values = as_real_values(batch, name or "the batch")
        self._check(values.shape, name)
        self.input.observer.update(values, name=name)
        if values.size:
            sample_size = values[0].size
            step = min(max(_SLICE_VALUES // sample_size, 1), _KEPT_SAMPLES)
            for first in range(0, len(values), step):
                self._add_slice(values[first : first + step], name)
        return self

    @in_standard_floats
    def merge(self, other: Self) -> Self:
        for mine, theirs in ((self.input, other.input), (self.output, other.output)):
            mine.observer.merge(theirs.observer)
            for side, offered in zip(mine.sides, theirs.sides, strict=True):
                if offered.holder:
                    side.offer(offered.peaks, offered.holder)
        self._cutoff = min(self._cutoff, other._cutoff)
        self._keep(other.kept, other.count)
        return self

    def pooled(self, x: Array) -> Array:
        return pool(x, self.target.config, layout=self.target.layout)

    def _add_slice(self, values: Array, name: str | None) -> None:
        x = np.ascontiguousarray(values, np.float32)
        y = self.pooled(x)
        self.output.observer.update(y, name=f"the pooling of {name}")
        samples = [Sample(zlib.crc32(each), each[None].copy()) for each in x]
        for tensor, rows in ((self.input, x), (self.output, y)):
            for side in tensor.sides:
                peaks = side.peaks_of(rows)
                tied = (samples[at] for at in np.flatnonzero(peaks == peaks.max()))
                side.offer(peaks, max(tied, key=lambda sample: sample.rank))
        self._keep(samples, len(samples))

    def _check(self, shape: tuple[int, ...], name: str | None) -> None:
        """Refuse a layer that no scale can mend at once, not after all the data is read."""
        if shape[1:] != self._checked:
            # With the wrong number of axes, the error quotes the batch's own shape.
            checked = (1, *shape[1:]) if len(shape) == len(self.target.layout) else shape
            try:
                self.target.layer(checked, QuantParams(1, 0), None).status.raise_if_invalid()
            except ValidationError as error:
                error.add_note(f"in {name}")
                raise
            self._checked = shape[1:]

    def _keep(self, samples: list[Sample], count: int) -> None:
        """Count `count` more samples, and keep as many of the lowest ranks as fit: one at least."""
        self.count += count
        ranked = sorted([*self.kept, *samples], key=lambda sample: sample.rank)
        self.kept, size = [], 0
        for sample in ranked:
            if self.kept and sample.rank == self.kept[-1].rank:
                continue
            size += sample.values.size
            is_full = size > _KEPT_VALUES or len(self.kept) == _KEPT_SAMPLES
            if sample.rank >= self._cutoff or (is_full and self.kept):
                self._cutoff = min(self._cutoff, sample.rank)
                break
            self.kept.append(sample)
