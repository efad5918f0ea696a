"""The line kernel, on layers large enough to be cut into blocks or folded."""

import cases
import numpy as np
import pytest
from guarded import beside_a_hole

import qpool
from qpool import PoolConfig, PoolingLayer, TensorInfo
from qpool._dispatch import lines
from qpool._execution.layer import UnfittedLayer

LAYERS = {
    "blocks": ((2, 4, 300, 40), {"kernel": 3, "stride": 2, "padding": 1}),
    "dilated-blocks": ((1, 5, 2500, 3), {"kernel": 3, "stride": 1, "padding": 2, "dilation": 2}),
    "picked": ((2, 7, 4500, 1), {"kernel": (2, 5), "stride": 3, "padding": (1, 2)}),
    "far-apart": ((1, 6, 90, 9), {"kernel": 2, "stride": (2, 11)}),
    "apart": ((2, 11, 300, 48), {"kernel": (5, 3), "stride": 3, "padding": 1, "dilation": (2, 1)}),
    "apart-in-one-run": ((1, 9, 7, 19), {"kernel": (2, 1), "stride": 1, "padding": (1, 0)}),
    "apart-and-global": ((2, 5, 7, 259), {"kernel": "global"}),
    "256-cells": ((1, 18, 19, 17), {"kernel": 16, "stride": 1}),
    "257-cells": ((1, 258, 3, 17), {"kernel": (257, 1), "stride": 1}),
    "deep": ((2, 6, 7, 8, 5), {"kernel": 3, "stride": 1, "padding": 1, "dilation": (2, 1, 1)}),
    "deep-and-folded": ((1, 18, 17, 9, 2), {"kernel": (17, 16, 7), "stride": 1}),
    "folded-planes": ((3, 131, 257, 1), {"kernel": "global"}),
    "folded-pixels": ((1, 23, 29, 70), {"kernel": "global"}),
    "folded-dilated": ((1, 900, 3), {"kernel": 300, "stride": 40, "dilation": 2, "padding": 9}),
    "too-wide-for-a-line": ((1, 2, 70, 4000), {"kernel": (2, 69), "stride": 1}),
}


@pytest.fixture(autouse=True)
def _without_the_walk_kernel(monkeypatch):
    monkeypatch.delattr(lines, "walk_kernel")


@pytest.mark.parametrize("op", ["max", "avg"])
@pytest.mark.parametrize("dtype", [*cases.INTEGERS, "float32"])
@pytest.mark.parametrize("name", LAYERS)
def test_it_agrees_with_the_walk_kernel(name, dtype, op):
    shape, window = LAYERS[name]
    src = TensorInfo(shape, dtype, f"N{'DHW'[5 - len(shape) :]}C")
    config = PoolConfig(op, **window)
    rng = np.random.default_rng(0)
    if dtype == "float32":
        inputs = [rng.random(shape, np.float32)]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        inputs = [rng.integers(low, high, shape, dtype, endpoint=True), np.full(shape, high, dtype)]
    tolerance = cases.FLOAT_BOUNDS[dtype] if (dtype, op) == ("float32", "avg") else 0
    layer = PoolingLayer(src, config, implementation="generic", threads=3)
    for x in inputs:
        out = beside_a_hole(np.ones(layer.dst.shape, dtype), True)
        got, want = layer(beside_a_hole(x, True), out), UnfittedLayer(src, config)(x)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=tolerance)


@pytest.mark.parametrize("kernel", [(256, 1), (1, 256), (16, 16), (300, 2), "global"])
def test_small_terms_after_a_large_one_keep_the_float32_bound(kernel):
    x = np.full((1, 300, 300, 4), 1.99, np.float32)
    x[0, 0, 0] = 2**25  # each later term is then under half a unit in the last place
    config = PoolConfig("avg", kernel)
    got = PoolingLayer(TensorInfo(x.shape, x.dtype), config, implementation="generic")(x)
    want = qpool.reference.pool(x.astype(np.float64), config)
    np.testing.assert_allclose(got, want, rtol=cases.FLOAT_BOUNDS["float32"])


@pytest.mark.parametrize("taps", range(2, 16))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_max_sees_nan_at_every_tap(dtype, taps):
    x = np.where(np.eye(taps * taps, dtype=bool), np.nan, 1).astype(dtype)
    x = np.pad(x.reshape(1, taps, taps, -1), [(0, 0), (0, 0), (0, taps), (0, 0)])
    layer = PoolingLayer(
        TensorInfo(x.shape, dtype), PoolConfig("max", taps), implementation="generic"
    )
    holds_nan, holds_none = layer(x)[0, 0]
    assert np.isnan(holds_nan).all()
    assert not holds_none.any()
