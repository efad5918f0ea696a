import warnings

import numpy as np
import pytest

from qpool.calibration import Observer, calibrate, score_methods

DRAWS = {
    "laplace": lambda rng, n: rng.laplace(size=n),
    "student": lambda rng, n: rng.standard_t(3, n),
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "relu": lambda rng, n: rng.normal(size=n).clip(0) * 1e-20,
    "skewed": lambda rng, n: (1 - rng.gamma(2, size=n)) * 1e20,
}


def error(x, scale, zero_points, low=0, high=255):
    """The squared error of quantizing `x`, with the best of `zero_points`."""
    stored = np.clip(np.rint(x / scale) + np.reshape(zero_points, (-1, 1)), low, high)
    return np.square((stored - np.reshape(zero_points, (-1, 1))) * scale - x).sum(axis=1).min()


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_mse_is_near_the_best_of_a_search(name, symmetric):
    x = DRAWS[name](np.random.default_rng(1), 40_000)
    quant = calibrate([x], "uint8", method="mse", symmetric=symmetric)
    if symmetric:
        assert quant.zero_point == 128
        rivals = [128]
    else:
        rivals = np.clip(quant.zero_point + np.array([-9, -3, -1, 0, 1, 3, 9]), 0, 255)
    best = min(error(x, quant.scale * f, rivals) for f in np.geomspace(0.5, 2, 61))
    assert 10 * np.log10(error(x, quant.scale, quant.zero_point) / best) < 0.1


@pytest.mark.parametrize("name", DRAWS)
def test_mse_per_channel_and_in_16_bits_beats_minmax(name):
    x = DRAWS[name](np.random.default_rng(2), 200_000)
    for dtype, axis, ends in (("int8", 1, (-128, 127)), ("int16", None, (-32768, 32767))):
        mse, minmax = (
            calibrate([x[:, None]], dtype, method=m, axis=axis) for m in ("mse", "minmax")
        )
        errors = [error(x, np.ravel(q.scale)[0], q.zero_point, *ends) for q in (mse, minmax)]
        assert errors[0] < 1.01 * errors[1]


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("percentile", [90, 99, 99.99, 100])
@pytest.mark.parametrize("name", DRAWS)
def test_percentile_clips_both_ends(name, percentile, axis):
    x = DRAWS[name](np.random.default_rng(3), (100_000, 1))
    quant = calibrate([x], "int16", method="percentile", percentile=percentile, axis=axis)
    ends = (np.array([-32768, 32767]) - quant.zero_point) * quant.scale
    low, high = np.percentile(x, [100 - percentile, percentile])
    assert ends == pytest.approx([min(low, 0), max(high, 0)], rel=0.01, abs=0)


def test_entropy_cuts_a_thin_tail_and_keeps_a_flat_range():
    rng = np.random.default_rng(4)
    for x, least, most in ((rng.standard_t(3, 10**6), 0.1, 0.7), (rng.random(10**6), 0.95, 1)):
        assert least <= calibrate([x], method="entropy").scale / calibrate([x]).scale <= most


def test_channels_are_calibrated_apart():
    x = np.random.default_rng(5).normal(size=(9, 3, 20)) * np.array([1e-6, 0, 1e6])[:, None]
    quant = calibrate(list(x[:, None]), axis=1)
    apart = [calibrate([x[:, channel]]) for channel in range(3)]
    assert quant.axis == 1
    assert list(zip(quant.scale, quant.zero_point, strict=True)) == [
        (q.scale, q.zero_point) for q in apart
    ]


def test_entropy_is_warned_of_where_it_clips_what_matters():
    powers = np.exp(3 * np.random.default_rng(0).normal(size=(200, 1000)))
    softmax = powers / powers.sum(axis=1, keepdims=True)
    with pytest.warns(RuntimeWarning, match=r"entropy leaves an SQNR of \d\.\d dB, and minmax"):
        calibrate(softmax, "uint8", method="entropy")
    with warnings.catch_warnings(action="error"):
        calibrate(DRAWS["laplace"](np.random.default_rng(0), 100_000), method="entropy")
        score_methods(Observer().update(softmax), method="mse")
