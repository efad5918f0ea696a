import math
from fractions import Fraction

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, PoolingLayer, TensorInfo


@pytest.mark.parametrize("implementation", [None, "generic"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32"])
def test_the_mean_of_a_4200_by_4200_plane(dtype, implementation):
    codes = np.random.default_rng(0).integers(250, 256, (1, 4200, 4200, 1), np.uint8)
    x = {"uint8": codes, "int8": ~(codes - 128).view(np.int8), "float32": codes / np.float32(3)}[
        dtype
    ]
    config = PoolConfig("avg", "global")
    got = PoolingLayer(TensorInfo(x.shape, dtype), config, implementation=implementation)(x).item()
    if dtype == "float32":
        assert got == pytest.approx(x.mean(dtype=np.float64), rel=1e-5)
    else:
        assert got == round(Fraction(int(x.sum(dtype=np.int64)), x.size))


@pytest.mark.parametrize("implementation", [None, "generic"])
def test_over_two_billion_elements(implementation):
    x = np.zeros((1, 4100, 4100, 128), np.uint8)  # untouched pages cost no memory
    assert x.size > 2**31
    x[0, -1, -1, -1], x[0, -4:, :4, 5], x[0, 0, 0, 0] = 160, 7, 32
    for op, corners in {"max": [32, 7, 160], "avg": [2, 7, 10]}.items():
        src = TensorInfo(x.shape, x.dtype)
        y = PoolingLayer(src, PoolConfig(op, 4), implementation=implementation)(x)
        assert [y[0, 0, 0, 0], y[0, -1, 0, 5], y[0, -1, -1, -1]] == corners
        assert np.count_nonzero(y) == 3


def test_a_window_of_over_two_billion_cells():
    x = np.zeros((1, 2**31 + 5, 1), np.uint8)
    x[0, -3:] = 255
    y = qpool.pool(x, PoolConfig("sum", "global"), layout="NWC", out_quant=qpool.QuantParams(5))
    assert y.item() == 153


@pytest.mark.parametrize("row", [row for row in qpool.implementations() if "streamed" in row])
@pytest.mark.parametrize("cells", [129, 196, 500])
def test_a_streamed_float_mean_keeps_its_bound_past_128_terms(row, cells):
    x = np.random.default_rng(cells).uniform(1, 2, (1, cells, 517)).astype(np.float32)
    x[0, 0, ::2] = 2**25  # each later term is then under half a unit in the last place
    src = TensorInfo(x.shape, x.dtype, "NWC")
    got = PoolingLayer(src, PoolConfig("avg", "global"), implementation=row)(x)
    want = [math.fsum(channel) / cells for channel in x[0].T.tolist()]
    np.testing.assert_allclose(got.ravel(), want, rtol=1e-5)
