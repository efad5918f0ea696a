"""QuantizeLinear as OpenVINO runs it: as a range of inputs that is spread over 255 steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from qpool.runtimes import Layer
from qpool.runtimes.rounding import f32, fma, ties_even

_STEPS = 255
_QUARTER_STEP_LIMIT = 2**22  # below this, float32 holds every multiple of a quarter


class Requantizer:
    """The output's range in multiples of `unit`: the input's scale, or 1 for real values.

    The gain is worked out again from the range's ends, so it can be an ulp off even where the
    quantization does not change.
    """

    def __init__(self, layer: Layer, unit: float) -> None:
        self.lowest = int(np.iinfo(layer.dst.dtype).min)
        self._is_symmetric = self.lowest < 0 and layer.out_zero_point == 0
        self._zero_point = f32(layer.zero_point)
        ends = f32([self.lowest, self.lowest + _STEPS]) - f32(layer.out_zero_point)
        with np.errstate(all="ignore"):
            self._low, self._high = f32(layer.out_scale) * ends / f32(unit)
            width = self._high - self._low
            self._gain = f32(_STEPS) / width
            self._shift = -self._low * f32(_STEPS) / width - self._zero_point * self._gain

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self._low, self._high, self._gain, self._shift]).all())

    @property
    def resolves_steps(self) -> bool:
        """Whether float32 still tells output steps apart, once the zero point is scaled."""
        return abs(float(self._shift)) < _QUARTER_STEP_LIMIT

    def apart(self, centred: Any) -> Any:
        """The outputs of a step of its own, which gets values without the input's zero point."""
        scaled = np.clip(centred, self._low, self._high) * self._gain
        if self._is_symmetric:
            return ties_even(scaled)
        return ties_even(scaled - self._low * self._gain) + self.lowest

    def steps_with_fma(self, stored: Any) -> Any:
        """The unrounded steps above the lowest output, as a pool's own last stage has them."""
        return fma(self._clipped(stored), self._gain, self._shift)

    def steps(self, stored: Any) -> Any:
        """The same, from a multiplication and an addition."""
        return self._clipped(stored) * self._gain + self._shift

    def _clipped(self, stored: Any) -> Any:
        return np.clip(stored, self._low + self._zero_point, self._high + self._zero_point)
