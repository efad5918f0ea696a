"""Overlapping windows with more cells than the lanes of a direct loop can add up."""

import numpy as np
import pytest

import qpool


def rows_of(*loops):
    return [row for row in qpool.implementations() if row.partition("_")[0] in loops]


def sliding_mean(kernel):
    return qpool.PoolConfig("avg", kernel, stride=1, padding="same")


def beside_generic(row, x, config, quant=None, **options):
    src = qpool.TensorInfo(x.shape, x.dtype, f"N{'DHW'[5 - x.ndim :]}C", quant)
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


FLAT_LAYERS = [
    ((2, 9001, 1), 345),  # several segments, the last of them longer
    ((1, 4096, 3), 64),
    ((1, 9000, 1), 1297),
    ((1, 3, 4500, 2), (2, 40)),
    ((1, 300, 70, 1), (290, 3)),  # more rows than an accumulator holds
    ((2, 9, 8, 70, 1), (4, 3, 13)),
    ((1, 8, 9, 10, 19), 7),
]


@pytest.mark.parametrize("row", rows_of("flat", "box"))
@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32"])
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("shape", "kernel"), FLAT_LAYERS, ids=str)
def test_long_rows_and_volumes(row, dtype, padding, shape, kernel):
    if padding == "valid":
        shape = (*shape[:-2], shape[-2] + 12, shape[-1])
    x = np.random.default_rng(0).uniform(0, 256, shape)
    x = x.astype(dtype) if dtype == "float32" else x.astype(np.uint8).view(dtype)
    op = "max" if row.startswith("flat") else "avg"
    config = qpool.PoolConfig(op, kernel, stride=1, padding=padding)
    rtol = 1e-5 if (op, dtype) == ("avg", "float32") else 0
    np.testing.assert_allclose(*beside_generic(row, x, config), rtol=rtol)


@pytest.mark.parametrize("row", rows_of("flat"))
def test_every_width_of_a_max_in_passes(row):
    x = np.random.default_rng(0).permutation(700).astype(np.float32).reshape(1, -1, 1)
    for kernel in range(12, 480):
        config = qpool.PoolConfig("max", kernel, stride=1, padding="same")
        np.testing.assert_array_equal(*beside_generic(row, x, config))


@pytest.mark.parametrize("row", rows_of("box"))
def test_a_large_float_leaves_no_error_in_other_windows(row):
    x = np.random.default_rng(0).uniform(1, 2, (1, 140, 90, 1)).astype(np.float32)
    x[0, 0, 3] = 2**100
    x[0, 1, 60] = 2**25  # each term added to it is under half a unit in the last place
    config = qpool.PoolConfig("avg", (135, 11), stride=1)
    np.testing.assert_allclose(*beside_generic(row, x, config), rtol=1e-5)
