"""What a call costs beside its kernel, how time and memory grow, and how threads behave."""

from __future__ import annotations

import subprocess
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
from peers.case import aligned

import qpool
from qpool import PoolConfig

STEM = PoolConfig("max", 3, stride=2, padding=1)
LAYERS = {
    "max 3x3 stride 2": STEM,
    "avg 2x2": PoolConfig("avg", 2),
    "global avg": PoolConfig("avg", "global"),
}


def seconds(call: Callable[[], object], number: int = 1) -> float:
    """The best time of one call, over 30 batches of `number`."""
    return min(timeit.repeat(call, number=number, repeat=30)) / number


def prepared(
    shape: tuple[int, ...], config: PoolConfig, threads: int | None
) -> Callable[[], object]:
    """A call of a prepared uint8 layer, with its input and its `out`."""
    layer = qpool.PoolingLayer(qpool.TensorInfo(shape, "uint8"), config, threads=threads)
    x = aligned(shape, "uint8")
    return partial(layer, x, layer(x))


def row(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def calls() -> None:
    x, config = np.zeros((1, 2, 2, 64), np.uint8), PoolConfig("max", 2)
    src = qpool.TensorInfo(x.shape, x.dtype)
    for what, call in {
        "a prepared 2x2x64 layer, kernel and all, with `out`": prepared(x.shape, config, None),
        "the same, allocating the output": partial(qpool.PoolingLayer(src, config), x),
        "the same through `pool`, from its cache": partial(qpool.pool, x, config),
        "the same through `max_pool`": partial(qpool.max_pool, x, 2),
        "planning it": partial(qpool.PoolingLayer, src, config),
    }.items():
        row(what, f"{seconds(call, 200) * 1e6:.2f} µs")


def growth() -> None:
    for name, config in LAYERS.items():
        # Both sizes are far past the caches, so that only the work differs.
        small, large = (prepared((1, rows, 1024, 64), config, 1) for rows in (3072, 30720))
        row(f"time for ten times 201 MB, {name}", f"{seconds(large) / seconds(small):.1f} times")
    peaks = []
    for batch in (4, 40):
        src, config = qpool.TensorInfo((batch, 112, 112, 64), "int16"), PoolConfig("avg", 2)
        layer = qpool.PoolingLayer(src, config, runtime="tflite", implementation="generic")
        x = np.zeros(src.shape, np.int16)
        out = layer(x)
        tracemalloc.start()
        layer(x, out)
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()
    row("scratch of a formula finished in NumPy, batches of 4 and 40", ", ".join(peaks))


def threads() -> None:
    one, two = (prepared((8, 112, 112, 64), STEM, count) for count in (1, 2))

    def gain(pause: float) -> str:
        """One thread's time over two threads', with `pause` seconds idle before each call."""
        setup = partial(time.sleep, pause) if pause else "pass"
        times: dict[object, list[float]] = {one: [], two: []}
        for _ in range(10):
            for call in (one, two):
                times[call] += timeit.repeat(call, setup, number=1, repeat=20)
        return f"{median(times[one]) / median(times[two]):.2f}"

    row("two threads over one on 6.4 MB, back to back", gain(0))
    row("the same after 5 ms idle", gain(0.005))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            time.sleep(0.2)
            row("the same while another process takes a core", gain(0))
        finally:
            busy.kill()
    before = time.process_time()
    time.sleep(1)
    row("processor time in an idle second", f"{(time.process_time() - before) * 1e3:.1f} ms")


if __name__ == "__main__":
    print("| what | measured |\n| --- | ---: |")
    calls()
    growth()
    threads()
