from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qpool
from qpool import QuantParams

FLOAT32 = np.finfo(np.float32)
SCALES = st.sampled_from([1, 0.5, 1.5, 0.1, 6 / 255]) | st.floats(
    float(FLOAT32.smallest_subnormal), float(FLOAT32.max), width=32
)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32"])
@given(scale=SCALES, data=st.data())
def test_quantize_rounds_once(dtype, scale, data):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    quant = QuantParams(scale, data.draw(st.integers(low, high), label="zero point"))
    first = data.draw(st.integers(low, high), label="first stored value")
    # A run from anywhere in the range, and runs across both ends, where it saturates.
    stored = np.concatenate([np.arange(start - 8, start + 8) for start in (first, low, high)])
    ties = (stored - quant.zero_point + 0.5) * quant.scale
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    levels = [round(Fraction(v) / Fraction(quant.scale)) + quant.zero_point for v in x.tolist()]
    assert qpool.quantize(x, quant, dtype).tolist() == [min(max(n, low), high) for n in levels]


@pytest.mark.parametrize("axis", [0, -2])
def test_per_channel_round_trip(axis):
    quant = QuantParams([0.5, 2], [1, -3], axis=axis)
    q = qpool.quantize([[1.0, -np.inf, 0], [4, 6, np.inf]], quant, "QASYMM8_SIGNED")
    np.testing.assert_array_equal(q, np.array([[3, -128, 1], [-1, 0, 127]], np.int8), strict=True)
    want = np.array([[1, -64.5, 0], [4, 6, 260]], np.float32)
    np.testing.assert_array_equal(qpool.dequantize(q, quant), want, strict=True)


def test_int32_dequantizes_without_wrapping():
    y = qpool.dequantize(np.int32(2**31 - 1), QuantParams(1, -(2**31)), dtype="float64")
    assert y == 2**32 - 1


@pytest.mark.parametrize(
    ("x", "quant", "dtype", "message"),
    [
        ([np.nan], QuantParams(1), "int8", "NaN"),
        ([1.0], QuantParams(0), "int8", "scale"),
        ([1.0], QuantParams(1, 300), "uint8", "zero point 300"),
        ([1.0], QuantParams(1), "float32", "cannot quantize"),
        ([1.0], QuantParams([1, 2], axis=0), "int8", "2 scales"),
        ([1.0], QuantParams([1], axis=1), "int8", "axis 1"),
    ],
)
def test_quantize_refuses(x, quant, dtype, message):
    with pytest.raises(ValueError, match=message):
        qpool.quantize(x, quant, dtype)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_unpool_puts_maxima_back_among_real_zeros(layout):
    x = np.random.default_rng(0).permutation(128).astype(np.uint8).reshape(2, 4, 4, 4) + 10
    quant = QuantParams([1, 2, 3, 4], [1, 2, 3, 4], axis=layout.index("C"))
    y, indices = qpool.max_pool(x, 2, layout=layout, quant=quant, return_indices=True)
    back = qpool.max_unpool(y, indices, x.shape, layout=layout, quant=quant)
    is_maximum = np.isin(x, y)
    np.testing.assert_array_equal(back[is_maximum], x[is_maximum])
    assert not qpool.dequantize(back, quant)[~is_maximum].any()


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [(4, (1, 2, 2, 1), "4 cells"), (-1, (1, 2, 2, 1), "from -1"), (0, (1, 2, 2, 3), "channels")],
)
def test_unpool_refuses(index, shape, message):
    with pytest.raises(ValueError, match=message):
        qpool.max_unpool(np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 1), index), shape)
