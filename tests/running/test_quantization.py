import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory import with_peak_memory

import qpool
from qpool import QuantParams

FLOAT32 = np.finfo(np.float32)
SCALES = st.sampled_from([1, 0.5, 1.5, 0.1, 6 / 255]) | st.floats(
    float(FLOAT32.smallest_subnormal), float(FLOAT32.max), width=32
)
INTEGERS = ["uint8", "int8", "int16", "int32"]
FLOATS = ["float16", "float32", "float64"]


@pytest.fixture(params=sorted({"baseline", qpool.build_info().enabled_isas[-1]}), scope="module")
def _each_build(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QPOOL_MAX_ISA", request.param)
        yield


def rational_level(value, scale, zero_point, dtype):
    limits = np.iinfo(dtype)
    level = value if math.isinf(value) else round(Fraction(value) / Fraction(scale)) + zero_point
    return min(max(level, limits.min), limits.max)


def rational_real(stored, scale, zero_point, dtype):
    """The exact product, rounded to float64 and then to `dtype`."""
    with np.errstate(over="ignore", under="ignore"):
        return np.float64(Fraction(scale) * (stored - zero_point)).astype(dtype)


def item_by_item(function, array, quant, dtype):
    """`function` of each item and its channel's parameters."""
    items = []
    for index, item in np.ndenumerate(array):
        scale, zero_point = quant.scale, quant.zero_point
        if quant.axis is not None:
            scale, zero_point = scale[index[quant.axis]], zero_point[index[quant.axis]]
        items.append(function(item.item(), scale, zero_point, dtype))
    return np.array(items, dtype).reshape(array.shape)


def integers_of(dtype):
    return st.integers(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


@pytest.mark.usefixtures("_each_build")
@pytest.mark.parametrize("real", FLOATS)
@pytest.mark.parametrize("dtype", INTEGERS)
@settings(max_examples=25)
@given(scale=SCALES, data=st.data())
def test_quantize_rounds_once(real, dtype, scale, data):
    quant = QuantParams(scale, data.draw(integers_of(dtype), label="zero point"))
    first = data.draw(integers_of(dtype), label="first stored value")
    # Runs from anywhere in the range and from real 0, and across both ends, where it saturates.
    starts = (first, quant.zero_point, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    stored = np.concatenate([np.arange(start - 4, start + 4) for start in starts])
    with np.errstate(over="ignore", under="ignore"):
        ties = ((stored - quant.zero_point + 0.5) * quant.scale).astype(real)
        x = np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    want = item_by_item(rational_level, x, quant, dtype)
    np.testing.assert_array_equal(qpool.quantize(x, quant, dtype), want, strict=True)
    # One tie sends its neighbours the slow way too, so each value is also tried with no other.
    for value, level in zip(x, want, strict=True):
        assert qpool.quantize(np.full(67, value), quant, dtype).tolist() == [level] * 67


@pytest.mark.usefixtures("_each_build")
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 0), ("int8", 127)])
def test_the_reciprocal_never_decides_a_near_tie_wrongly(dtype, zero_point):
    rng = np.random.default_rng(0)
    count, limits = 20_000, np.iinfo(dtype)
    scales = (2 ** rng.uniform(-20, 20, count)).astype(np.float32)
    below = rng.integers(limits.min, limits.max, count) - zero_point
    ties = (below + 0.5) * scales  # exact in float64
    # Each row is a channel, so that no other value casts doubt on it.
    quant = QuantParams(scales, zero_point, axis=0)
    for ulps in range(-3, 4):
        x = (ties.astype(np.float32).view(np.int32) + ulps).view(np.float32)
        goes_up = (x > ties) | ((x == ties) & (below % 2 == 1))
        got = qpool.quantize(x[:, None].repeat(32, axis=1), quant, dtype)
        assert (got == (below + goes_up + zero_point)[:, None]).all()


@pytest.mark.usefixtures("_each_build")
@pytest.mark.parametrize("real", FLOATS)
@pytest.mark.parametrize("dtype", [*INTEGERS, "uint16", "uint32"])
@settings(max_examples=10)
@given(scale=SCALES, data=st.data())
def test_dequantize_rounds_the_exact_product(real, dtype, scale, data):
    quant = QuantParams(scale, data.draw(integers_of(dtype), label="zero point"))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = np.random.default_rng(0).integers(low, high, 64)
    q = np.array([low, high, quant.zero_point, *drawn], dtype)
    want = item_by_item(rational_real, q, quant, real)
    np.testing.assert_array_equal(qpool.dequantize(q, quant, dtype=real), want, strict=True)


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


# Each gives the same values, lying in memory in another way.
ARRANGEMENTS = {
    "contiguous": np.copy,
    "fortran": np.asfortranarray,
    "rotated": lambda a: np.moveaxis(np.moveaxis(a, 0, -1).copy(), -1, 0),
    "strided": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "cropped": lambda a: np.concatenate([a, a], axis=-1)[..., : a.shape[-1]],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": unaligned,
}


@pytest.mark.usefixtures("_each_build")
@pytest.mark.parametrize("axis", [None, 0, -2, 2])
@pytest.mark.parametrize(
    ("shape", "real", "dtype"),
    [
        ((3, 5, 601), "float32", "int8"),  # longer than a buffer
        ((2, 1100, 1), "float32", "uint8"),  # more channels than a block has items
        ((19, 3, 7), "float64", "int16"),
        ((5, 4, 17), "float16", "int32"),
    ],
)
def test_any_axis_of_an_array_that_lies_anyhow(shape, real, dtype, axis):
    rng = np.random.default_rng(0)
    channels = 1 if axis is None else shape[axis]
    scales, zero_points = rng.uniform(0.02, 0.1, channels), rng.integers(0, 100, channels)
    quant = QuantParams(scales, zero_points, axis=axis)
    x = rng.normal(0, 3, shape).astype(real)
    q = item_by_item(rational_level, x, quant, dtype)
    back = item_by_item(rational_real, q, quant, real)
    for name, arranged in ARRANGEMENTS.items():
        got = qpool.quantize(arranged(x), quant, dtype)
        np.testing.assert_array_equal(got, q, name, strict=True)
        got = qpool.dequantize(arranged(q), quant, dtype=real)
        np.testing.assert_array_equal(got, back, name, strict=True)


@pytest.mark.usefixtures("_each_build")
@pytest.mark.parametrize("real", FLOATS)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_nan_is_refused_wherever_it_lies(real, dtype):
    for place, nan in itertools.product((0, 1, 1023, 8192, 9000), (np.nan, -np.nan)):
        x = np.ones(9001, real)
        x[place] = nan
        for quant in (QuantParams(0.3), QuantParams([0.3], axis=0)):
            with pytest.raises(qpool.InputError, match="NaN"):
                qpool.quantize(x[None], quant, dtype)


@pytest.mark.parametrize(
    "x", [2.5, 7, np.zeros((0, 3)), np.zeros((3, 0), "float16"), np.arange(-9, 9, dtype="int8")]
)
def test_scalars_integers_and_empty_arrays_quantize(x):
    quant = QuantParams(2, 1)
    want = item_by_item(rational_level, np.asarray(x), quant, "int8")
    np.testing.assert_array_equal(qpool.quantize(x, quant, "int8"), want, strict=True)


def test_a_long_tensor_keeps_its_place_among_the_channels():
    q = np.full((1_500_000, 3), 9, np.int8)
    assert (qpool.dequantize(q, QuantParams([1, 2, 3], axis=1)) == [9, 18, 27]).all()


@pytest.mark.parametrize("arrangement", ["contiguous", "strided", "byte-swapped"])
def test_conversions_need_little_memory_beside_their_result(arrangement):
    quant = QuantParams([0.1, 0.2, 0.3, 0.4], axis=1)
    x = ARRANGEMENTS[arrangement](np.ones((500_000, 4), np.float32))
    q = ARRANGEMENTS[arrangement](np.ones(x.shape, np.int16))
    for convert in (
        lambda: qpool.quantize(x, quant, "int32"),
        lambda: qpool.dequantize(q, quant, dtype="float16"),
    ):
        result, peak = with_peak_memory(convert)
        assert peak < result.nbytes + 300_000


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
    [(4, (1, 2, 2, 1), "4 elements"), (-1, (1, 2, 2, 1), "from -1"), (0, (1, 2, 2, 3), "channels")],
)
def test_unpool_refuses(index, shape, message):
    with pytest.raises(ValueError, match=message):
        qpool.max_unpool(np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 1), index), shape)
