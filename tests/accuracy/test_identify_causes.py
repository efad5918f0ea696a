"""Devices with one fault each: `identify` names it, and names nothing that the data lacks."""

from dataclasses import replace

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams
from qpool._devices.rules.formulas import evaluate, parse

QUANT = QuantParams(0.05)


def integers(shape, dtype=np.int8):
    """Noise round a level that varies by channel and image, so that the averages vary too."""
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    level = rng.integers(info.min, info.max, (shape[0], 1, 1, shape[3]))
    return np.clip(level + rng.integers(-60, 60, shape), info.min, info.max).astype(dtype)


def floats(shape=(2, 5, 9, 8)):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def totals(x, config):
    return qpool.reference.pool(x, replace(config, op="sum")).astype(np.int64)


def identified(x, y, config, quant=QUANT, **keywords):
    found = qpool.identify(x, y.astype(x.dtype), config, quant=quant, **keywords)
    assert not found.matches
    return found


def away(total, n):
    return np.sign(total) * ((np.abs(total) + n // 2) // n)


@pytest.mark.parametrize(
    ("kernel", "device", "formula"),
    [
        (7, lambda total: (total * 21 + 512) >> 10, "up(total * 21 / 2**10)"),
        (3, lambda total: total >> 4, "floor(total / 2**4)"),
        (7, lambda total: (total * 669) >> 15, "floor(total * 669 / 2**15)"),
        (5, lambda total: (total * 1310) >> 15, "floor(total * 655 / 2**14)"),
    ],
)
def test_a_multiplier_is_named(kernel, device, formula):
    x, config = integers((8, 35, 35, 32)), PoolConfig("avg", kernel)
    found = identified(x, device(totals(x, config)), config)
    assert (found.fingerprint.formula, found.fingerprint.accumulator) == (formula, None)
    assert f"A formula that fits: {formula}" in str(found)


@pytest.mark.parametrize("out_zero_point", [0, -9])
def test_a_multiplier_that_holds_the_scales_does_not_ignore_them(out_zero_point):
    x, config = integers((8, 35, 35, 32)), PoolConfig("avg", 7)
    y = ((totals(x, config) * 15) >> 10) + out_zero_point  # 0.05 / 0.07 / 49 is 14.93 / 2**10
    found = identified(x, y, config, out_quant=QuantParams(0.07, out_zero_point)).fingerprint
    assert found.requantization == "applied"
    assert "* 15 / 2**10)" in found.formula


def test_a_reciprocal_for_each_size_of_window_has_its_bits_filled_in():
    x, config = integers((4, 12, 12, 32)), PoolConfig("avg", 5, stride=1, padding=2)
    total, n = totals(x, config), totals(np.ones_like(x), config)
    y = (total * (2**12 // n) + 2**11) >> 12
    found = identified(x, y, config).fingerprint
    assert (found.borders, "2**12" in found.formula) == ("input-cells", True)
    assert np.array_equal(evaluate(parse(found.formula), {"total": total, "n": n}), y)


@pytest.mark.parametrize(
    ("dtype", "narrowed", "name"),
    [
        (np.int8, lambda total: (total + 512) % 1024 - 512, "int10"),
        (np.int8, lambda total: np.clip(total, -512, 511), "int10-saturating"),
        (np.uint8, lambda total: total % 2048, "uint11"),
    ],
)
def test_an_accumulator_has_its_width(dtype, narrowed, name):
    x, config = integers((4, 12, 12, 16), dtype), PoolConfig("avg", 3)
    found = identified(x, away(narrowed(totals(x, config)), 9), config)
    assert found.fingerprint.accumulator == name


@pytest.mark.parametrize(
    ("asked", "used", "words"),
    [
        (PoolConfig("max", 2), {"ceil_mode": True}, "that is ceil mode"),
        (PoolConfig("max", 2, ceil_mode=True), {"ceil_mode": False}, "that is floor mode"),
        (PoolConfig("avg", 3, stride=1), {"padding": "same"}, 'that is padding "same"'),
        (PoolConfig("max", 2), {"padding": "same_lower"}, 'that is padding "same_lower"'),
        (PoolConfig("max", 2, padding="same"), {"padding": "same_lower"}, '"same_lower"'),
        (PoolConfig("avg", 3, stride=2, padding=1), {"padding": 0}, "that is no padding"),
        (PoolConfig("max", 2), {"stride": 1}, "that is a stride of 1"),
        (PoolConfig("max", 2, stride=1, dilation=2), {"dilation": 1}, "that is no dilation"),
    ],
)
@pytest.mark.parametrize("is_flat", [False, True])
def test_another_convention_is_named(asked, used, words, is_flat):
    x = integers((1, 5, 9, 4))
    y = qpool.pool(x, replace(asked, **used), quant=QUANT)
    pattern = identified(x, y.ravel() if is_flat else y, asked, runtimes="exact").pattern
    assert words in pattern
    assert "cut short" not in pattern


def test_a_shape_alone_does_not_establish_ceil_mode():
    found = identified(integers((1, 5, 9, 4)), integers((1, 3, 5, 4)), PoolConfig("max", 2))
    assert "that is" not in found.pattern
    assert "ceil mode" in found.pattern


def test_an_output_with_its_channels_first():
    x, config = integers((1, 6, 10, 4)), PoolConfig("max", 2)
    y = qpool.pool(x, config).transpose(0, 3, 1, 2)
    assert "channels first" in identified(x, y, config).pattern


@pytest.mark.parametrize(
    ("config", "divisor"),
    [(PoolConfig("avg", 2, ceil_mode=True), 4), (PoolConfig("avg", 3), 8)],
)
def test_a_float_divisor_and_a_real_difference(config, divisor):
    x = floats()
    y = qpool.reference.pool(x, replace(config, op="sum")) / divisor
    found = identified(x, y, config, None, runtimes=["exact", "tflite"])
    assert f"divided by {divisor} everywhere" in found.pattern
    assert found.max_difference == pytest.approx(np.abs(y - qpool.pool(x, config)).max(), 1e-5)
    assert f"by at most {found.max_difference:g};" in str(found)


def test_a_float_divisor_that_counts_the_padding():
    x, config = floats((1, 6, 6, 4)), PoolConfig("avg", 3, stride=2, padding=1, ceil_mode=True)
    y = qpool.pool(x, replace(config, count_include_pad=True))
    assert "with the padding" in identified(x, y, config, None, runtimes="exact").pattern


def float16(values):
    return values.astype(np.float16).astype(np.float32)


def bfloat16(values):
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("narrow", [float16, bfloat16])
@pytest.mark.parametrize("op", ["avg", "max"])
def test_results_in_a_narrower_float(narrow, op):
    x, config = floats(), PoolConfig(op, 2)
    found = identified(x, narrow(qpool.pool(x, config)), config, None)
    assert found.pattern == f"equal to {narrow.__name__} rounding"


def test_inputs_and_sums_in_a_narrower_float():
    x, config = floats((2, 6, 6, 8)), PoolConfig("avg", 2)
    y = float16(qpool.pool(float16(x), config))
    assert "float16 rounding, of the input" in identified(x, y, config, None).pattern
    y = sum(x.astype(np.float16)[:, i::2, j::2] for i, j in np.ndindex(2, 2)) / 4
    assert "only float16 values" in identified(x, y, config, None).pattern
    assert "float16" not in identified(x, float16(y * 1.1), config, None).pattern


@pytest.mark.parametrize("others", [lambda total: away(total, 9), lambda total: total // 9])
def test_a_tail_of_channels_has_its_own_formula(others):
    x, config = integers((4, 12, 12, 24)), PoolConfig("avg", 3)
    total = totals(x, config)
    y = np.where(np.arange(24) < 16, others(total), np.trunc((total + 4) / 9))
    found = identified(x, y, config)
    formulas = found.fingerprint.partial_formulas
    assert (found.fingerprint.accumulator, found.fingerprint.formula) == (None, None)
    assert "overflows" not in str(found)
    name = "channels 16 to 23"
    tail = parse(formulas.get(name) or formulas["the other channels"])
    assert formulas.keys() & {name, "channels 0 to 15"}
    assert np.array_equal(evaluate(tail, {"total": total, "n": 9})[..., 16:], y[..., 16:])


@pytest.mark.parametrize("place", [np.argmin, np.argmax])
@pytest.mark.parametrize("change", [1, 64, 128])
def test_one_bad_output_is_given_no_cause(place, change):
    x, config = integers((2, 12, 12, 16)), PoolConfig("avg", 3, padding=1)
    y = qpool.pool(x, config, quant=QUANT)
    y.reshape(-1).view(np.uint8)[place(y)] ^= change
    found = identified(x, y, config).fingerprint
    assert (found.accumulator, found.overflow, found.partial_formulas) == (None, None, {})
    assert found.borders in (None, "input-cells")


def test_one_bad_output_at_a_border_that_counts_padding():
    x = integers((1, 6, 6, 16))
    config = PoolConfig("avg", 3, stride=1, padding=1, count_include_pad=True)
    y = qpool.pool(x, config, quant=QUANT)
    y[0, 0, 0, 0] ^= 64
    assert identified(x, y, config).fingerprint.borders is None


def test_one_output_does_not_establish_that_a_scale_is_ignored():
    x = np.full((1, 2, 2, 1), 40, np.int8)
    keywords = {"out_quant": QuantParams(0.1), "runtimes": "exact"}
    found = identified(x, x[:, :1, :1], PoolConfig("avg", 2), **keywords)
    assert found.fingerprint.requantization is None


def test_a_match_holds_for_one_layer():
    x, config = integers((1, 6, 6, 4)), PoolConfig("avg", 2)
    text = str(qpool.identify(x, qpool.pool(x, config, quant=QUANT), config, quant=QUANT))
    assert "this layer and input only" in text
    assert "qpool probe" in text


def test_bytes_that_are_not_known_match_nothing():
    x, config = floats((1, 4, 4, 8)), PoolConfig("max", 2)
    x[0, 0, 0] = np.nan
    found = qpool.identify(x, qpool.pool(x, config), config)
    for name in found.matches:
        qpool.pool(x, config, runtime=name)
    assert "tflite" in found.unknown


def test_a_large_layer_is_sampled_round_its_first_difference():
    x, config = integers((1, 300, 300, 8)), PoolConfig("avg", 3, stride=1)
    y = qpool.pool(x, config, quant=QUANT)
    y[0, 101, 77, 3] ^= 64
    found = identified(x, y, config, runtimes="exact").fingerprint
    assert found.formula is None
    assert found.findings[-1].endswith(f"of the {y.size:,} outputs.")
