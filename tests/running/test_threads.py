import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cases
import numpy as np
import pytest
from cases import EXACT_ROWS
from hypothesis import given, settings
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig, PoolingLayer, TensorInfo

TASKS = Path("/proc/self/task")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
X = np.random.default_rng(0).integers(0, 256, (8, 112, 112, 64), np.uint8)


def stem(threads, x=X):
    config = PoolConfig("avg", 3, stride=2, padding=1)
    return PoolingLayer(TensorInfo(x.shape, x.dtype), config, threads=threads)


def in_a_child(function):
    """What `function` returns, a number below 100, in a forked process. It has no threads yet."""
    if not (pid := os.fork()):
        result = 255
        try:
            signal.alarm(60)
            result = function()
        finally:
            os._exit(int(result))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def helpers_after(call):
    def count():
        before = len(list(TASKS.iterdir()))
        call()
        return len(list(TASKS.iterdir())) - before

    return in_a_child(count)


@pytest.mark.parametrize("row", EXACT_ROWS)
@settings(max_examples=6)
@given(data=st.data(), threads=st.integers(2, 7))
def test_the_count_changes_no_byte(row, data, threads):
    case = data.draw(cases.cases_for_row(row))
    alone = case.layer(implementation=row, threads=1)
    shape = (min(3_000_000 // case.x.nbytes, 20_000_000 // alone.operations) + 1, *case.x.shape)
    x = np.broadcast_to(case.x, shape).reshape(-1, *case.x.shape[1:])
    shared = case.layer(implementation=row, threads=threads)
    np.testing.assert_equal(shared(x), alone(x))


@pytest.mark.parametrize("dtype", ["int8", "int32", "float32"])
@pytest.mark.parametrize("channels", [3, 72, 1100])
def test_threads_share_one_global_window(dtype, channels):
    x = np.random.default_rng(0).normal(9, 30, (1, 3_000_000 // channels, channels)).astype(dtype)
    alone, shared = (qpool.global_avg_pool(x, layout="NWC", threads=count) for count in (1, 3))
    assert shared.tobytes() == alone.tobytes()
    mean = x.mean(axis=1, keepdims=True, dtype=np.float64)
    if dtype == "float32":
        np.testing.assert_allclose(shared, mean, rtol=1e-5)
    else:
        np.testing.assert_array_equal(shared, np.rint(mean))


def test_a_helper_reports_its_nan():
    x = X.astype(np.float32)
    x[-1, -1, -1, -1] = np.nan
    for _ in range(5):
        assert np.isnan(qpool.max_pool(x, 2, threads=2)).sum() == 1


def test_one_layer_serves_many_threads_at_once():
    layer, inputs = stem(3), [X + np.uint8(n) for n in range(6)]
    expected = [stem(1)(x) for x in inputs]
    with ThreadPoolExecutor(6) as callers:
        results = callers.map(lambda n: (layer(inputs[n % 6]) == expected[n % 6]).all(), range(60))
        assert all(results)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
def test_a_fork_in_the_middle_of_a_call():
    layer, expected, stop = stem(3), stem(1)(X), threading.Event()

    def keep_calling():
        while not stop.is_set():
            layer(X)

    with ThreadPoolExecutor(1) as background:
        calling = background.submit(keep_calling)
        try:
            results = [in_a_child(lambda: (layer(X) == expected).all()) for _ in range(8)]
        finally:
            stop.set()
        calling.result()
    assert results == [True] * 8


@on_linux
def test_small_inputs_stay_on_the_calling_thread():
    small = X[:1, :28, :28].copy()
    assert helpers_after(lambda: stem(4, small)(small)) == 0
    assert helpers_after(lambda: stem(4)(X)) == 3


@on_linux
def test_the_default_is_the_setting_or_else_the_usable_cores(monkeypatch):
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        stem(None)(X)

    monkeypatch.delenv("QPOOL_NUM_THREADS", raising=False)
    assert helpers_after(on_one_core) == 0
    monkeypatch.setenv("QPOOL_NUM_THREADS", "3")
    assert helpers_after(on_one_core) == 2
    assert helpers_after(lambda: stem(2)(X)) == 1


@on_linux
def test_idle_helpers_sleep():
    def awake():
        stem(3)(X)
        for _ in range(500):
            states = [
                (task / "stat").read_text().rpartition(") ")[2][0] for task in TASKS.iterdir()
            ]
            if states.count("R") == 1:
                break
            time.sleep(0.01)
        return states.count("R")

    assert in_a_child(awake) == 1


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5"])
def test_a_bad_setting_is_named(monkeypatch, setting):
    monkeypatch.setenv("QPOOL_NUM_THREADS", setting)
    with pytest.raises(ValueError, match=f"QPOOL_NUM_THREADS.*{setting}"):
        stem(None)
