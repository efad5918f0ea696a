"""Overlapping windows with more cells than the lanes of a direct loop can add up."""

import numpy as np
import pytest

import qpool


def rows_of(*loops):
    return [row for row in qpool.implementations() if row.partition("_")[0] in loops]


def sliding_mean(kernel):
    return qpool.PoolConfig("avg", kernel, stride=1, padding="same")


def beside_generic(row, x, config, quant=None, **options):
    src = qpool.TensorInfo(x.shape, x.dtype, quant=quant)
    return [
        qpool.PoolingLayer(src, config, implementation=name, threads=3, **options)(x)
        for name in (row, "generic")
    ]


@pytest.mark.parametrize("row", rows_of("running"))
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("runtime", ["exact", "tflite"])
@pytest.mark.parametrize("kernel", [(17, 17), (24, 20)], ids=str)
def test_sums_past_16_bits(row, dtype, runtime, kernel):
    x = np.random.default_rng(0).integers(0, 256, (2, 50, 21, 70), np.uint8).view(dtype)
    x[..., :9], x[..., 9:18] = np.iinfo(dtype).max, np.iinfo(dtype).min
    quant = qpool.QuantParams(0.05, 3)
    out_quant = qpool.QuantParams(0.0031, 7) if runtime == "exact" else None
    options = {"runtime": runtime, "out_quant": out_quant}
    config = qpool.PoolConfig(
        "avg", kernel, stride=1, padding="valid" if kernel[0] > 17 else "same"
    )
    np.testing.assert_array_equal(*beside_generic(row, x, config, quant, **options))


@pytest.mark.parametrize("row", rows_of("running"))
def test_the_largest_total_of_running_sums(row):
    x = np.full((1, 260, 260, 64), 255, np.uint8)
    config = qpool.PoolConfig("avg", 257, stride=1)
    y = qpool.PoolingLayer(qpool.TensorInfo(x.shape, x.dtype), config, implementation=row)(x)
    assert (y == 255).all()


@pytest.mark.parametrize("row", rows_of("separable", "separable64"))
def test_a_float_mean_keeps_its_bound_in_the_widest_window(row):
    kernel = 64 if row.startswith("separable_") else 70
    x = np.random.default_rng(0).uniform(1, 2, (1, 73, 73, 16)).astype(np.float32)
    x[0, 63, 63, ::2] = 2**25  # each term added to it is under half a unit in the last place
    config = qpool.PoolConfig("avg", kernel, stride=1)
    np.testing.assert_allclose(*beside_generic(row, x, config), rtol=1e-5)


@pytest.mark.parametrize("row", rows_of("separable64"))
def test_int16_means_past_256_cells(row):
    x = np.random.default_rng(0).integers(-(2**15), 2**15, (1, 30, 30, 19)).astype(np.int16)
    x[..., 0], x[..., 1] = -(2**15), 2**15 - 1
    np.testing.assert_array_equal(*beside_generic(row, x, sliding_mean(20)))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("channels", [1, 3])
def test_narrow_pixels_in_wide_windows(dtype, channels):
    x = np.random.default_rng(0).uniform(0, 255, (2, 40, 37, channels)).astype(dtype)
    got, want = beside_generic(None, x, sliding_mean(19))
    np.testing.assert_allclose(got, want, rtol=1e-5 if dtype == "float32" else 0)
