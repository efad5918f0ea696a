"""Channels first through the loops for channels last, and inputs whose memory is the other way."""

import tracemalloc

import cases
import numpy as np
import pytest
from guarded import beside_a_hole
from hypothesis import given
from hypothesis import strategies as st

import qpool

STEM = qpool.PoolConfig("max", 3, stride=2, padding=1)
SMOOTHING = qpool.PoolConfig("avg", 3, stride=1, padding="same")
needs_loops = pytest.mark.skipif(
    qpool.implementations() == ("copy", "settled", "generic"), reason="there are no vector loops"
)


def swapped(x, layout, at_end=True):
    """The same array, with the channels at the other end of its memory."""
    stated, in_memory = (1, -1) if layout.startswith("NC") else (-1, 1)
    memory = beside_a_hole(np.ascontiguousarray(np.moveaxis(x, stated, in_memory)), at_end)
    return np.moveaxis(memory, in_memory, stated)


@pytest.mark.parametrize("channels_first", [True, False])
@given(data=st.data(), at_end=st.booleans())
def test_the_order_of_the_memory_changes_no_bit(channels_first, data, at_end):
    case = cases.without_indices(data.draw(cases.cases(channels_first=channels_first)))
    layer = case.layer()
    view = swapped(case.x, case.src.layout, at_end)
    result = layer(view)
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, layer(case.x), strict=True)
    out = beside_a_hole(np.ones_like(result), at_end)
    np.testing.assert_array_equal(layer(view, out), result, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("config", [STEM, SMOOTHING, qpool.PoolConfig("avg", "global")], ids=str)
@pytest.mark.parametrize(("side", "channels"), [(3, 1500), (19, 131), (19, 3)])
@pytest.mark.parametrize("threads", [1, 3])
def test_several_groups_and_a_short_last_one(dtype, config, side, channels, threads):
    planes = np.random.default_rng(0).uniform(0, 255, (2, channels, side, side)).astype(dtype)
    for layout, x in (("NCHW", planes), ("NHWC", np.moveaxis(planes, 1, -1).copy())):
        src = qpool.TensorInfo(x.shape, dtype, layout)
        layer = qpool.PoolingLayer(src, config, threads=threads)
        result = layer(beside_a_hole(x, True))
        plain = qpool.PoolingLayer(src, config, implementation="generic")(x)
        bound = cases.FLOAT_BOUNDS.get(dtype, 0)
        assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
        np.testing.assert_allclose(result, plain, rtol=bound)
        np.testing.assert_array_equal(layer(swapped(x, layout)), result)


@pytest.mark.parametrize("config", [STEM, SMOOTHING], ids=str)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_nan_in_swapped_memory(config, layout):
    x = np.random.default_rng(0).normal(size=(1, 20, 20, 20)).astype(np.float32)
    x[0, 3, 4, 5], x[0, 19, 9, 19] = np.nan, np.inf
    src = qpool.TensorInfo(x.shape, x.dtype, layout)
    want = qpool.PoolingLayer(src, config, implementation="generic")(x)
    np.testing.assert_array_equal(qpool.pool(swapped(x, layout), config, layout=layout), want)


@needs_loops
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("holder", [np.asarray, memoryview])
def test_swapped_memory_is_not_copied_to_another_array(layout, holder):
    view = swapped(np.ones((1, 64, 64, 64), np.float32), layout)
    layer = qpool.PoolingLayer(qpool.TensorInfo(view.shape, view.dtype, layout), STEM)
    out = layer(holder(view))  # the first call plans, and imports numpy.ma
    tracemalloc.start()
    layer(holder(view), out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < view.nbytes / 100
