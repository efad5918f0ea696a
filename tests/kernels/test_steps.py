"""The step functions that output stages are proved against."""

from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qpool._native.steps import StepFunction

FLOAT32 = np.finfo(np.float32)
SCALES = (
    st.sampled_from([1, 0.5, 3, 0.75, 2.0**-20, float(np.float32(0.1)), float(np.float32(0.3))])
    | st.floats(2.0**-8, 8, width=32)
    | st.floats(float(FLOAT32.smallest_subnormal), float(FLOAT32.max), width=32)
)
BYTES = st.integers(0, 255)


@given(SCALES, SCALES, st.integers(1, 50) | st.integers(1, 2**40), BYTES, BYTES, st.booleans())
def test_exact_thresholds_match_rational_arithmetic(
    scale, out_scale, cells, zero_point, out_zero_point, averages
):
    centre, top, divisor = cells * zero_point, cells * 255, cells if averages else 1
    slope = Fraction(scale) / Fraction(out_scale) / divisor
    steps = StepFunction.exact(centre, scale, divisor, out_scale, out_zero_point, top)
    for code, least in list(enumerate(steps.thresholds))[1:]:
        assert 0 <= least <= top + 1
        assert least > top or round((least - centre) * slope) + out_zero_point >= code
        assert least == 0 or round((least - 1 - centre) * slope) + out_zero_point < code


def test_one_step_out_of_place_fails_every_stage():
    def verdicts(thresholds):
        steps = StepFunction.of(thresholds, 3 * 255)
        return {
            steps.is_multiply_high(1, 21846),
            steps.is_float_line(0, 1 / 3, 0, 0),
            steps.is_double_line(0, 1, 3, 0, 0),
        }

    def is_even_half(thresholds):
        return StepFunction.of(thresholds, 2 * 255).is_multiply_high_even(0, 2**15, 0)

    thirds = [0, *(3 * code - 1 for code in range(1, 256))]
    halves = [0, *(2 * code - 1 + code % 2 for code in range(1, 256))]
    assert verdicts(thirds) == {True}
    assert is_even_half(halves)
    for code in range(1, 256):
        for shift in (-1, 1):
            moved = np.where(np.arange(256) == code, shift, 0)
            assert verdicts((thirds + moved).tolist()) == {False}
            assert not is_even_half((halves + moved).tolist())
