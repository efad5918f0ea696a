import signal
import subprocess
import sys
import textwrap

import pytest

# Each of the million windows has half a million cells: over a minute of work, in little memory.
SCRIPT = """
    import os, signal, sys, threading, numpy as np, qpool
    x = np.ones((1, 1_500_000, 16), sys.argv[1])
    src, config = qpool.TensorInfo(x.shape, x.dtype, "NWC"), qpool.PoolConfig("avg", 500_000, stride=1)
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
