"""Times contenders side by side, and prepares qpool as one of them."""

from __future__ import annotations

import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from peers.case import Case, Peer, after, is_right, reference

import qpool

BATCH_SECONDS = 1e-3
# A call that is shorter than this is warmed up before it is timed.
WARM_UP_SECONDS = 5 * BATCH_SECONDS
LEAST_ROUNDS = 5
ROUNDS_FOR_ALL = 2
# Those in the table whether or not they are fast: qpool, qpool on one thread, the memory limit.
ALWAYS_TIMED = ("qpool", "alone", "limit")


def race(
    contenders: Mapping[str, Peer], seconds: float = 0.25, threads: int = 1
) -> dict[str, float]:
    """Return each contender's best seconds per call, from interleaved warm batches.

    After two rounds, those over three times slower than the third fastest drop out, which
    leaves the time to those that matter.
    """
    timers = {name: timeit.Timer(peer.run) for name, peer in contenders.items()}
    best = dict.fromkeys(timers, float("inf"))
    deadline = timeit.default_timer() + seconds
    rounds = 0
    while rounds < LEAST_ROUNDS or timeit.default_timer() < deadline:
        fastest_three = sorted(best.values())[:3]
        cutoff = 3 * max(fastest_three)
        for name, timer in timers.items():
            if rounds >= ROUNDS_FOR_ALL and best[name] > cutoff and name not in ALWAYS_TIMED:
                continue
            contenders[name].select()
            if threads > 1:
                settle(timer)
            calls = max(1, int(BATCH_SECONDS / best[name]))
            if best[name] < WARM_UP_SECONDS:
                timer.timeit(2)  # bring this contender's buffers back into the caches
            best[name] = min(best[name], timer.timeit(calls) / calls)
        rounds += 1
    return best


def time_ratio(call: Callable[[], Any], baseline: Callable[[], Any]) -> float:
    times = race({"call": Peer(call, call), "baseline": Peer(baseline, baseline)}, seconds=0.015)
    return times["call"] / times["baseline"]


class Usage(NamedTuple):
    seconds: float  # of processor time
    megabytes: float  # at the peak of the largest process


# A process inherits its parent's peak memory, so a small one starts the one that is measured.
_METER = """
import os, subprocess, sys
child = subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL)
_, status, used = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def usage(*arguments: str) -> Usage:
    """What a new Python with these arguments uses, with its children. It needs Linux."""
    done = subprocess.run(
        [sys.executable, "-c", _METER, *arguments], capture_output=True, text=True
    )
    status, seconds, megabytes = map(float, done.stdout.split())
    if status not in (0, 1) or "Traceback" in done.stderr:  # a command's finding is 1
        raise RuntimeError(f"{arguments} failed: {done.stderr}")
    return Usage(seconds, megabytes)


def settle(timer: timeit.Timer) -> None:
    """Let the last contender's threads stop spinning, and wake this one's."""
    time.sleep(0.03)
    spent = 0.0
    while spent < WARM_UP_SECONDS:
        spent += timer.timeit(1)


def describe(case: Case) -> tuple[qpool.TensorInfo, qpool.PoolConfig, qpool.QuantParams | None]:
    """The case as qpool's input, configuration and output quantization."""
    layer, q = case.layer, case.quant
    top, left, bottom, right = layer.pads
    padding = ((top, bottom), (left, right))
    config = qpool.PoolConfig(layer.op, layer.kernel, stride=layer.stride, padding=padding)
    quant = out_quant = None
    if q:
        quant = qpool.QuantParams(q.in_scale, q.in_zero)
        out_quant = qpool.QuantParams(q.out_scale, q.out_zero)
    return qpool.TensorInfo(layer.shape, case.x.dtype, "NHWC", quant), config, out_quant


def ours(case: Case, **options: Any) -> Peer:
    """A prepared layer that writes to `out`, its output checked."""
    src, config, out_quant = describe(case)
    layer = qpool.PoolingLayer(src, config, out_quant=out_quant, threads=case.threads, **options)
    run = partial(layer, case.x, case.out)
    contender = Peer(run, after(run, lambda: case.out), keep=layer)
    case.out.fill(0)
    if not is_right(case, contender.result(), reference(case), steps=0.5 + 1e-9):
        raise AssertionError(f"qpool is wrong on {case.layer.name} {case.kind}")
    return contender
