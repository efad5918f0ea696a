"""How far outputs lie from `exact`'s and from the reference, added up a piece at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qpool._core.arguments import Array
from qpool._core.layer import Layer
from qpool._diagnosis.pieces import reference_in_pieces
from qpool._proof.differences import steps_between


@dataclass
class Distance:
    """One output's figures. Powers are kept as logarithms, since they could overflow."""

    differing: int = 0
    largest: float = 0  # of the steps from `exact`
    total: float = 0  # of the finite ones
    log_signal: float = -math.inf  # both over the outputs whose reference is finite
    log_noise: float = -math.inf

    def add(self, steps: Array, errors: Array, log_signal: float) -> None:
        self.differing += int(np.count_nonzero(steps))
        self.largest = max(self.largest, float(np.abs(steps).max(initial=0)))
        self.total += float(steps[np.isfinite(steps)].sum())
        self.log_signal = float(np.logaddexp(self.log_signal, log_signal))
        self.log_noise = float(np.logaddexp(self.log_noise, _log_power(errors)))

    @property
    def sqnr_db(self) -> float:
        if self.log_noise == -math.inf:
            return math.inf
        return 10 * (self.log_signal - self.log_noise) / math.log(10)


def distances_of(
    outputs: dict[str, Array], wanted: Array, x: Array, layer: Layer
) -> dict[str, Distance]:
    """Measure outputs for `x` against `wanted`, which `exact` gives for the layer."""
    # Most runtimes share their output with another, and only the first is measured.
    first_alike = {
        name: next(other for other in outputs if outputs[other] is y) for name, y in outputs.items()
    }
    distances = {name: Distance() for name in first_alike.values()}
    layout = layer.dst.layout
    with np.errstate(all="ignore"):
        for piece, real in reference_in_pieces(x, layer):
            is_finite = np.isfinite(real)
            finite = real[is_finite]
            log_signal = _log_power(finite)
            for name, distance in distances.items():
                steps = steps_between(piece.of(outputs[name], layout), piece.of(wanted, layout))
                errors = piece.real_values(outputs[name], layer.dst)[is_finite] - finite
                distance.add(steps, errors, log_signal)
    return {name: distances[first] for name, first in first_alike.items()}


def _log_power(values: Array) -> float:
    """The logarithm of the sum of their squares."""
    unit = np.abs(values).max(initial=0)
    relative = np.square(values / unit).sum() if 0 < unit < math.inf else 1
    return float(2 * np.log(unit) + np.log(relative))
