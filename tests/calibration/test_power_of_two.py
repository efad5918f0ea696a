import numpy as np
import pytest

import qpool
from qpool import QuantParams
from qpool.calibration import METHODS, Observer, calibrate, load_quant_params, score_methods

X = np.random.default_rng(0).laplace(0.5, size=(4000, 3)) * [1, 0.01, 70]


def error(x, quant):
    return np.square(qpool.dequantize(qpool.quantize(x, quant, "int8"), quant) - x).sum()


@pytest.mark.parametrize(
    ("values", "exponent"),
    [
        ([-1.2, 0.3, 2.9], -5),
        ([-4, 127 / 32], -5),  # both ends have a code
        ([-4, 4], -4),
        ([-4.1, 1], -4),
        ([0, 0], 0),
        ([1e-45], -149),
        ([3e38], 121),
    ],
)
def test_minmax_takes_the_finest_that_does_not_clip(values, exponent):
    quant = calibrate([values], symmetric=True, power_of_two=True)
    assert quant == QuantParams(2.0**exponent, 0)


def test_a_zero_point_of_its_own_can_save_a_bit():
    assert calibrate([[-1, 6.5]], "uint8", power_of_two=True) == QuantParams(2**-5, 32)


@pytest.mark.filterwarnings("ignore:the method entropy")
@pytest.mark.parametrize("axis", [None, -1])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_powers_of_two(method, dtype, symmetric, axis):
    quant = calibrate(X, dtype, method=method, symmetric=symmetric, axis=axis, power_of_two=True)
    mantissas, _ = np.frexp(quant.scale)
    assert np.all(mantissas == 0.5)


@pytest.mark.parametrize("peak", [3.9, 4.1, 7])
def test_mse_takes_the_one_of_least_error(peak):
    x = np.append(np.random.default_rng(1).normal(size=20_000).clip(-3, 3), peak)
    best = min((QuantParams(2.0**power, 0) for power in range(-9, 1)), key=lambda q: error(x, q))
    assert calibrate(x, method="mse", symmetric=True, power_of_two=True) == best


def test_an_observer_keeps_the_setting_and_a_call_overrides_it(tmp_path):
    plain, rounded = calibrate(X), calibrate(X, power_of_two=True)
    assert plain != rounded
    Observer(power_of_two=True).save(tmp_path / "empty.npz")
    observer = Observer.load(tmp_path / "empty.npz").update(X)
    assert observer.quant_params() == rounded
    assert observer.quant_params(power_of_two=False) == plain
    assert Observer().update(X).quant_params(power_of_two=True) == rounded
    score_methods(observer, method="minmax").save(tmp_path / "scales.json")
    assert load_quant_params(tmp_path / "scales.json") == rounded


def test_the_setting_is_a_bool():
    with pytest.raises(qpool.InputError, match="power_of_two"):
        calibrate(X, power_of_two="yes")
