"""Faults that users of other tools have met, each over dtypes, layouts and channel counts."""

import os
import signal
import threading

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

INTEGERS = ["uint8", "int8", "int16", "int32"]
FLOATS = ["float16", "float32", "float64"]


@pytest.fixture(
    params=[("NHWC", 1), ("NHWC", 3), ("NHWC", 33), ("NHWC", 130), ("NCHW", 5)], ids=str
)
def pooled(request):
    """Pools one plane in every channel, and returns the plane that they all give."""
    layout, channels = request.param

    def run(plane, dtype, config, **options):
        x = np.repeat(np.array(plane, dtype, ndmin=2)[None, None], channels, axis=1)
        x = np.ascontiguousarray(np.moveaxis(x, 1, layout.index("C")))
        y = np.moveaxis(qpool.pool(x, config, layout=layout, **options), layout.index("C"), 1)[0]
        np.testing.assert_array_equal(y, np.broadcast_to(y[0], y.shape))
        return y[0].squeeze().tolist()

    return run


def row(op, kernel, stride, padding=0, **options):
    return PoolConfig(op, (1, kernel), stride=(1, stride), padding=(0, padding), **options)


@pytest.mark.parametrize("dtype", INTEGERS[1:])
def test_ties_go_to_even(pooled, dtype):
    values = [2, 3, 3, 4, -2, -3, -3, -4]
    assert pooled(values, dtype, row("avg", 2, 2)) == [2, 4, -2, -4]
    assert pooled(values, dtype, row("avg", 2, 2), quant=QuantParams(0.1, 1)) == [3, 3, -3, -3]


@pytest.mark.parametrize("side", [16, 17, 19, 260])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_accumulators_do_not_wrap(pooled, dtype, side):
    for value in (np.iinfo(dtype).min, np.iinfo(dtype).max, 200 if dtype == "uint8" else 100):
        assert pooled(np.full((side, side), value), dtype, PoolConfig("avg", "global")) == value


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(pooled, dtype):
    assert pooled([4, 9, 2, 7, 5, 1, 8], dtype, row("max", 2, 2, 1, ceil_mode=True)) == [4, 9, 7, 8]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", *FLOATS])
def test_the_overhang_is_never_counted(pooled, dtype):
    config = row("avg", 3, 2, 1, ceil_mode=True, count_include_pad=True)
    assert pooled([30, 60, 90, 120, 150, 180], dtype, config) == [30, 90, 150, 90]


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_padding_counts_only_when_asked(pooled, dtype):
    assert pooled([6, 12, 18], dtype, row("avg", 3, 1, 1)) == [9, 12, 15]
    assert pooled([6, 12, 18], dtype, row("avg", 3, 1, 1, count_include_pad=True)) == [6, 12, 10]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_counted_padding_is_the_zero_point(pooled, dtype):
    config = row("avg", 3, 1, 1, count_include_pad=True)
    assert pooled([106, 112, 118], dtype, config, quant=QuantParams(0.5, 100)) == [106, 112, 110]


@pytest.mark.parametrize("dtype", INTEGERS[1:] + FLOATS)
def test_padding_never_wins_a_max(pooled, dtype):
    quant = QuantParams(0.5, 20) if dtype in INTEGERS else None
    assert pooled([-7, -3, -9, -5], dtype, row("max", 2, 2, 1), quant=quant) == [-7, -3, -5]


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["max", "avg"])
def test_nan_wins_wherever_it_is(pooled, op, dtype, position):
    assert np.isnan(pooled(np.roll([[np.nan, 5], [2, 1]], position), dtype, PoolConfig(op, 2)))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_indices_count_within_a_plane(layout, dtype):
    x = np.zeros((2, 2, 2, 2), dtype)
    np.moveaxis(x, layout.index("C"), 1)[:, :, 1, 0] = 1
    _, indices = qpool.max_pool(x, 2, layout=layout, return_indices=True)
    assert (indices.dtype, indices.ravel().tolist()) == (np.int64, [2, 2, 2, 2])


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_a_max_ignores_count_include_pad(pooled, count_include_pad):
    config = PoolConfig("max", 3, stride=2, padding=1, count_include_pad=count_include_pad)
    quant = QuantParams(0.5, 3)
    assert not qpool.validate(TensorInfo((1, 4, 4, 1), "uint8", quant=quant), config).problems
    plane = np.arange(10, 170, 10).reshape(4, 4)
    assert pooled(plane, "uint8", config, quant=quant) == [[60, 80], [140, 160]]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_the_output_scale_is_honoured(pooled, dtype):
    quants = {"quant": QuantParams(0.5), "out_quant": QuantParams(0.125)}
    assert pooled([[10, 20], [30, 40]], dtype, PoolConfig("avg", 2), **quants) == 100
    assert pooled([[10, 20], [30, 4]], dtype, PoolConfig("max", 2), **quants) == 120


def test_a_float64_result_of_float32_values_is_precise():
    x = np.full((1, 512, 512, 1), 0.1, np.float32)
    y = qpool.pool(x, qpool.PoolConfig("rms", "global"), out_dtype="float64").item()
    assert abs(y / float(x.flat[0]) - 1) <= 1e-15


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_that_is_forked_while_another_thread_plans_can_plan():
    stop = threading.Event()

    def plan(size):
        qpool.validate_all(
            qpool.TensorInfo((1, size, size, 4), "int8"), qpool.PoolConfig("avg", 3, padding=1)
        )

    def keep_planning():
        while not stop.is_set():
            plan(9)

    thread = threading.Thread(target=keep_planning)
    thread.start()
    try:
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                plan(10)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
