"""Case generation and crash isolation for record_onednn.py, record_mnn.py and record_mxnet.py."""

from __future__ import annotations

import ctypes
import math
import os
import pickle
import signal
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from corpus import DEFAULTS, Case
from drawing import Rejected, pick

CHANNELS = (1, 3, 8, 17, 33, 70)
LAST = {1: "NWC", 2: "NHWC", 3: "NDHWC"}
FIRST = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def isolated(call: Callable[[], Any]) -> tuple[str, Any, str]:
    """Runs call in a child process; returns ("ok" | "rejected" | "crashed", value, its output)."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as answer:
        pid = os.fork()
        if pid == 0:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            signal.alarm(20)
            try:
                result = ("ok", call())
            except Rejected as refusal:
                result = ("rejected", str(refusal))
            except Exception as fault:  # a fault of the recorder, raised again in the parent
                result = ("fault", repr(fault))
            ctypes.CDLL(None).fflush(None)
            pickle.dump(result, answer)
            answer.flush()
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        log.seek(0)
        text = log.read().decode(errors="replace")
        if status:
            killed = os.WIFSIGNALED(status)
            return "crashed", signal.Signals(os.WTERMSIG(status)).name if killed else "exit", text
        answer.seek(0)
        state, value = pickle.load(answer)
    if state == "fault":
        raise RuntimeError(f"{value}\n{text}")
    return state, value, text


def arrange(layout: str, batch: int, channels: int, sizes: Sequence[int]) -> list[int]:
    return [batch, channels, *sizes] if layout[1] == "C" else [batch, *sizes, channels]


def draw(
    rng: np.random.Generator,
    *,
    op: str,
    dtype: str,
    layout: str,
    modes: Sequence[str],
    symmetric: bool = False,
    dilate: float = 0.0,
    wild: bool = False,
) -> Case:
    """One small case. With wild, kernels may exceed the input and padding may exceed the kernel."""
    rank, mode = len(layout) - 2, pick(rng, modes)
    channels = pick(rng, CHANNELS)
    budget = {1: 3400, 2: 1200, 4: 900, 8: 500}[np.dtype(dtype).itemsize]
    while True:
        sizes = [int(rng.integers(1, (25, 14, 7)[rank - 1])) for _ in range(rank)]
        batch = pick(rng, (1, 1, 1, 2))
        if batch * channels * math.prod(sizes) > budget:
            continue
        case = {
            **DEFAULTS,
            "op": op,
            "dtype": dtype,
            "layout": layout,
            "shape": arrange(layout, batch, channels, sizes),
            "kernel": "global",
            "count_include_pad": op == "avg" and bool(rng.integers(2)),
        }
        if mode == "global":
            return case
        kernel = [pick(rng, (1, 2, 2, 2, 3, 3, 3, 4, 5, 6, 7)) for _ in sizes]
        stride = [pick(rng, (1, 1, 2, 2, 3, 4)) for _ in sizes]
        dilation = [pick(rng, (1, 2, 2, 3)) for _ in sizes] if rng.random() < dilate else None
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation or [1] * rank, strict=True)]
        pads = [[0, 0] for _ in sizes]
        if mode in ("floor", "ceil", "overhang") and rng.random() < 0.85:
            pads = [[int(p) for p in rng.integers(0, k + 2 * wild, 2)] for k in kernel]
            if symmetric or rng.random() < 0.4:
                pads = [[p, p] for p, _ in pads]
        slack = [n + sum(p) - e for n, p, e in zip(sizes, pads, spans, strict=True)]
        if min(slack) < 0 and not wild and not mode.startswith("same"):
            continue
        last = [-(-room // s) * s - p[0] for room, s, p in zip(slack, stride, pads, strict=True)]
        if mode == "overhang" and all(start < n for start, n in zip(last, sizes, strict=True)):
            continue  # "overhang" wants a last window that starts past the input
        if (
            batch
            * channels
            * math.prod(max(r, 0) // s + 1 for r, s in zip(slack, stride, strict=True))
            > budget
        ):
            continue
        named = mode in ("valid", "same", "same_lower")
        case.update(kernel=kernel, stride=stride, dilation=dilation)
        case.update(padding=mode if named else pads, ceil_mode=mode in ("ceil", "overhang"))
        if stride == kernel and rng.integers(2):
            case["stride"] = None
        return case


def values(rng: np.random.Generator, case: Case) -> np.ndarray:
    """Input data: full range, near-ties, the type's ends, all negative, or NaN and infinities."""
    shape, dtype = case["shape"], np.dtype(case["dtype"])
    if dtype.kind == "f":
        kind = pick(rng, ("normal", "normal", "normal", "halves", "negative", "special"))
        x = rng.standard_normal(shape) * pick(rng, (1, 10, 100))
        if kind == "halves":
            x = rng.integers(-6, 7, shape) / 2
        elif kind == "negative":
            x = -np.abs(x) * (pick(rng, (1, 1e7)) if dtype.itemsize > 2 else 1)
        elif kind == "special" and case["op"] == "max":
            odd = rng.choice([np.nan, np.nan, -np.inf, -np.inf, np.inf], shape)
            x = np.where(rng.random(shape) < 0.45, odd, x)
        return x.astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    kinds = ["full", "full", "ties", "ties", "ends", "low", "high"]
    kind = pick(rng, kinds + ["16-bit", "26-bit", "26-bit"] * (dtype.itemsize == 4))
    if kind == "ends":
        x = rng.choice([low, high, high, high], shape) if rng.integers(2) else np.full(shape, high)
    else:
        base = pick(rng, (max(low, -2), max(low, -77), 100))
        first, last = {
            "full": (low, high),
            "ties": (base, base + 3),
            "low": (low, low + 2),
            "high": (high - 2, high),
            "16-bit": (-(2**15), 2**15),
            "26-bit": (-(2**26), 2**26),
        }[kind]
        x = rng.integers(first, last + 1, shape)
    return x.astype(dtype)


def tied(rng: np.random.Generator, dtype: str, layout: str) -> tuple[Case, np.ndarray]:
    """A 2-D integer average whose every output is an exact .5, to tell rounding schemes apart."""
    kernel = pick(rng, ([2, 3], [2, 5], [2, 7], [7, 2], [4, 7], [6, 7], [4, 11], [5, 6], [10, 10]))
    area, channels = math.prod(kernel), pick(rng, CHANNELS)
    count = max(min(2400 // (area * channels), 12), 1)
    low, high = max(np.iinfo(dtype).min, -4000), min(np.iinfo(dtype).max, 4000)
    halves = rng.permuted(np.tile(np.arange(area) % 2, (count, channels, 1)), axis=2)
    x = (rng.integers(low, high, (count, channels, 1)) + halves).reshape(count, channels, *kernel)
    x = np.ascontiguousarray(np.moveaxis(x, 1, layout.index("C"))).astype(dtype)
    case = {**DEFAULTS, "op": "avg", "dtype": dtype, "layout": layout, "shape": list(x.shape)}
    return {**case, "kernel": pick(rng, ("global", kernel))}, x
