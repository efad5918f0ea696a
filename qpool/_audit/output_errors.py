"""How far a model's outputs are from the home runtime's, summed a batch at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qpool._audit.results import Effect
from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.tensor import QuantParams
from qpool._proof.differences import unequal


@dataclass
class OutputError:
    """Sums over some samples. `problem` says why they mean nothing."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0
    largest_steps: float | None = None
    answers: int = 0
    changed: int = 0
    problem: str | None = None

    def add(self, other: OutputError) -> None:
        self.signal += other.signal
        self.noise += other.noise
        self.largest = max(self.largest, other.largest)
        if other.largest_steps is not None:
            self.largest_steps = max(self.largest_steps or 0.0, other.largest_steps)
        self.answers += other.answers
        self.changed += other.changed
        self.problem = self.problem or other.problem

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal else -math.inf

    def as_effect(self, note: str) -> Effect:
        if self.problem:
            return Effect(note=f"There are no figures, since {self.problem}.")
        changed = self.changed / self.answers if self.answers else None
        return Effect(self.sqnr_db, changed, self.largest_steps, note, self.largest)


class HomeOutput:
    """The home runtime's first output for some samples, which others are held against.

    `quant` belongs to its integers, or to those that it was dequantized from.
    """

    def __init__(self, values: Array, samples: int, quant: QuantParams | None) -> None:
        if values.dtype.kind not in "fiub":
            raise InputValueError(f"the model's first output holds {values.dtype}, not numbers")
        self._values, self._samples, self._quant = values, samples, quant
        self._step = None if quant is None else self._along_axis(quant.scale)
        self._real = self._as_real(values)
        finite = self._real[np.isfinite(self._real)]
        self._signal = float(finite @ finite)

    def error_of(self, other: Array) -> OutputError:
        if other.shape != self._values.shape:
            return OutputError(problem="the model's output gets another shape")
        error = OutputError(self._signal, largest_steps=None if self._step is None else 0.0)
        if self._answers is not None:
            error.answers = len(self._answers)
        if other is self._values:
            return error
        real = self._as_real(other)
        with np.errstate(invalid="ignore"):
            distance = np.abs(real - self._real)
        if not np.isfinite(distance).all():
            distance = np.where(unequal(real, self._real), distance, 0)
            if not np.isfinite(distance).all():
                return OutputError(problem="the outputs differ where one is NaN or infinite")
        error.noise = float(np.vdot(distance, distance))
        error.largest = float(distance.max(initial=0))
        if self._step is not None:
            error.largest_steps = float(np.rint((distance / self._step).max(initial=0)))
        if self._answers is not None:
            error.changed = int(np.count_nonzero(self._answers_in(real) != self._answers))
        return error

    @cached_property
    def _answers(self) -> Array | None:
        """None where the output does not split into samples, or is one score for each."""
        each, left_over = divmod(self._values.size, self._samples)
        is_label = self._values.dtype.kind != "f" and self._quant is None
        has_answers = not left_over and (each > 1 or (each == 1 and is_label))
        return self._answers_in(self._real) if has_answers else None

    def _answers_in(self, real: Array) -> Array:
        rows = real.reshape(self._samples, -1)
        return np.asarray(rows.argmax(axis=1) if rows.shape[1] > 1 else rows[:, 0])

    def _as_real(self, values: Array) -> Array:
        real = values.astype(np.float64)
        if self._quant is None or self._step is None or values.dtype.kind == "f":
            return real
        return np.asarray((real - self._along_axis(self._quant.zero_point)) * self._step)

    def _along_axis(self, parameter: float | tuple[float, ...]) -> Array:
        assert self._quant
        shape = [1] * self._values.ndim
        if self._quant.axis is not None:
            shape[self._quant.axis] = -1
        return np.array(parameter, np.float64).reshape(shape)
