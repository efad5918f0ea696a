"""uint16, reduced ranges, and data that is already quantized."""

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams
from qpool.calibration import METHODS, Observer, calibrate, calibrate_pooling

X = np.random.default_rng(0).laplace(1, size=(16, 7, 7, 8)).astype(np.float32)


def error(x, quant, low, high):
    q = np.clip(np.rint(x / quant.scale) + quant.zero_point, low, high)
    return np.mean(((q - quant.zero_point) * quant.scale - x) ** 2)


def test_uint16_and_seven_bits():
    assert calibrate([[0, 1, 2.54]], "uint16") == QuantParams(2.54 / 65535, 0)
    assert calibrate([[0, 1, 2.54]], "uint8", quant_range=(0, 127)) == QuantParams(0.02, 0)
    assert calibrate([[-1.0, 1]], "uint16", symmetric=True) == QuantParams(1 / 32767, 32768)


@pytest.mark.parametrize("axis", [None, -1])
@pytest.mark.parametrize("codes", [(0, 127), (-64, 63), (-127, 127), (-8, 7), (1, 100), (-1, 1)])
def test_every_method_stays_within_a_range(codes, axis):
    x = X.reshape(-1, 1)
    found = {m: calibrate(x, method=m, axis=axis, quant_range=codes) for m in METHODS}
    found["zeros"] = calibrate(x * 0, axis=axis, quant_range=codes)
    found = {m: QuantParams(np.max(q.scale), np.max(q.zero_point)) for m, q in found.items()}
    assert all(codes[0] <= quant.zero_point <= codes[1] for quant in found.values())
    assert error(x, found["mse"], *codes) <= 1.02 * min(error(x, q, *codes) for q in found.values())


@pytest.mark.parametrize("codes", [(0, 256), (-1, 127), (5, 5), (9, 0), (0, 1.5), 127, (0, 1, 2)])
def test_a_bad_range_is_refused(codes):
    with pytest.raises(qpool.InputError, match="quant_range"):
        calibrate(X, "uint8", quant_range=codes)


def test_a_pool_in_uint16_is_the_pool_in_int16():
    config = PoolConfig("avg", "global")
    signed, unsigned = (calibrate_pooling(X, config, dtype) for dtype in ("int16", "uint16"))
    for a, b in ((signed.quant, unsigned.quant), (signed.out_quant, unsigned.out_quant)):
        assert b == QuantParams(a.scale, a.zero_point + 2**15)


def test_a_pool_in_seven_bits_loses_one_bit():
    config = PoolConfig("avg", "global")
    full = calibrate_pooling(X, config, "uint8")
    reduced = calibrate_pooling(X, config, "uint8", quant_range=(0, 127))
    assert reduced.quant == calibrate(X, "uint8", quant_range=(0, 127))
    assert full.sqnr_db - reduced.sqnr_db == pytest.approx(6, abs=1.5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_stored_integers_are_refused(dtype):
    stored, config = np.ones((1, 2, 2, 1), dtype), PoolConfig("max", 2)
    for call in (calibrate, Observer().update, lambda x: calibrate_pooling(x, config)):
        with pytest.raises(qpool.InputError, match="dequantize"):
            call(stored)
