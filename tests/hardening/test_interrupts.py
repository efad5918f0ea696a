import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from commands import qpool_run

import qpool
from qpool._native import counting
from qpool.calibration import Observer

# Each of the million windows has half a million cells: over a minute of work, in little memory.
SCRIPT = """
    import os, signal, sys, threading, numpy as np, qpool
    x = np.ones((1, 1_500_000, 16), sys.argv[1])
    src = qpool.TensorInfo(x.shape, x.dtype, "NWC")
    config = qpool.PoolConfig("avg", 500_000, stride=1)
    layer = qpool.PoolingLayer(src, config, runtime=sys.argv[2], threads=int(sys.argv[3]))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        layer(x)
    except KeyboardInterrupt:
        print(qpool.avg_pool(x, 2, layout="NWC", threads=2).min())
"""


@pytest.mark.parametrize(
    ("dtype", "runtime", "threads"),
    [("uint8", "exact", 1), ("uint8", "exact", 3), ("float64", "exact", 2), ("int8", "onednn", 2)],
)
def test_ctrl_c_ends_a_long_call_and_the_next_one_works(dtype, runtime, threads):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(SCRIPT), dtype, runtime, str(threads)],
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert float(result.stdout) == 1, result.stderr


@pytest.mark.parametrize(("step", "batches_kept"), [("measure", 1), ("count", 2)])
def test_an_interrupted_observer_holds_whole_batches(step, batches_kept, monkeypatch, request):
    def interrupting(*arguments):
        signal.raise_signal(signal.SIGINT)
        original(*arguments)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    batches = np.random.default_rng(0).normal(0, [[1], [3]], (2, 200_000))
    observer, expected = Observer().update(batches[0]), Observer().update(batches[:batches_kept])
    original = getattr(counting, step)
    monkeypatch.setattr(counting, step, interrupting)
    with pytest.raises(KeyboardInterrupt):
        observer.update(batches[1])
    assert observer.count == expected.count
    assert observer.quant_params(method="mse") == expected.quant_params(method="mse")


def test_ctrl_c_and_a_closed_pipe_are_not_findings(monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(qpool.runtimes, "names", interrupted)
    qpool_run("info", 130)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        ended = subprocess.run([sys.executable, "-m", "qpool", "info"], stdout=pipe)
    assert ended.returncode == -signal.SIGPIPE
