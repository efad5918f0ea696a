"""Random cases and the crash-proof recording loop for LiteRT, ONNX Runtime and PyTorch.

The other recorders take their small helpers from here too.
"""

from __future__ import annotations

import ctypes
import math
import os
import pickle
import re
import signal
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from corpus import DEFAULTS, Case, Corpus, destinations

Arrays = dict[str, np.ndarray]
Rng = np.random.Generator
Run = Callable[[Case, np.ndarray], Arrays]

SEED = 20261
QUOTAS = {"arrays": 350, "accepted": 110, "undefined": 15, "rejected": 125}
CHANNELS = [1, 3, 8, 17, 33, 70] * 3 + [2, 7, 16, 32, 64]
DTYPES = ["uint8", "int8", "int16", "int32", "float16", "float32", "float64"]
INPUT_BYTES = 2600
M_PERTURB = -6


class Rejected(Exception):
    """The runtime itself refused the configuration."""


def pick(rng: Rng, options: Sequence[Any]) -> Any:
    return options[rng.integers(len(options))]


def chance(rng: Rng, p: float) -> bool:
    return bool(rng.random() < p)


def between(rng: Rng, low: int, high: int) -> int:
    return int(rng.integers(low, high + 1))


def f32(value: float) -> float:
    return float(np.float32(value))


def is_integer(case: Case) -> bool:
    return np.dtype(case["dtype"]).kind in "iu"


def channels_last(case: Case) -> bool:
    return case["layout"].endswith("C")


def spatial_axes(case: Case) -> range:
    first = 1 if channels_last(case) else 2
    return range(first, first + len(case["shape"]) - 2)


def spatial(case: Case) -> list[int]:
    return [case["shape"][axis] for axis in spatial_axes(case)]


def window(case: Case) -> tuple[list[int], list[int], list[int]]:
    """Kernel, stride and dilation with the defaults filled in."""
    kernel = spatial(case) if case["kernel"] == "global" else case["kernel"]
    return kernel, case["stride"] or kernel, case["dilation"] or [1] * len(kernel)


def draw_quant(rng: Rng, dtype: str) -> list[Any]:
    info = np.iinfo(dtype)
    scale = pick(rng, [2.0 ** between(rng, -8, 1), 6 / 255, 0.1, *10 ** rng.uniform(-2.7, 0, 3)])
    if info.bits > 8:
        return [f32(scale), pick(rng, [0, 0, between(rng, -300, 300)])]
    middle = (info.min + info.max + 1) // 2
    anywhere = [between(rng, info.min, info.max) for _ in range(4)]
    return [f32(scale), pick(rng, [info.min, middle, info.max, *anywhere])]


def draw_out_quant(rng: Rng, case: Case) -> list[Any]:
    ratio = pick(rng, [1, 0.5, 2, 0.125, *2 ** rng.uniform(-2.5, 1.5, 4)])
    zero_point = pick(rng, [case["quant"][1], *(draw_quant(rng, case["dtype"])[1] for _ in "ab")])
    return [f32(case["quant"][0] * ratio), zero_point]


def draw_base(rng: Rng, op: str, dtype: str, rank: int, last: bool, large: bool = False) -> Case:
    """An unpadded case whose kernel fits. `large` ones are too big to store."""
    channels, batch = pick(rng, CHANNELS), pick(rng, [1, 1, 1, 2])
    longest = {1: 40, 2: 24 if channels <= 3 else 12, 3: 7}[rank] * (4 if large else 1)
    cells = max(INPUT_BYTES // (np.dtype(dtype).itemsize * channels * batch), 2**rank)
    while True:
        dims = [between(rng, 1 if chance(rng, 0.1) else 2, longest) for _ in range(rank)]
        if large or min(cells, longest**rank) // 6 <= math.prod(dims) <= cells:
            break
    axes = "DHW"[-rank:]
    case = {
        **DEFAULTS,
        "op": op,
        "dtype": dtype,
        "layout": f"N{axes}C" if last else f"NC{axes}",
        "shape": [batch, *dims, channels] if last else [batch, channels, *dims],
    }
    style = rng.random()
    if style < 0.13:
        return {**case, "kernel": "global"}
    if style < 0.17:
        kernel = dims
    elif style < 0.50:
        kernel = [pick(rng, [2, 3])] * rank
    elif style < 0.85:
        kernel = [between(rng, 1, 5) for _ in dims]
    else:
        kernel = [between(rng, (d + 1) // 2, d) for d in dims]
    case["kernel"] = [min(k, d) for k, d in zip(kernel, dims, strict=True)]
    case["stride"] = pick(rng, [None, [1] * rank, [2] * rank, [between(rng, 1, 4) for _ in dims]])
    return case


def overhang(rng: Rng, case: Case) -> None:
    """Makes ceil mode propose a last window that starts in the trailing padding."""
    case.update(ceil_mode=True, dilation=None, kernel=[], stride=[], padding=[])
    for size in spatial(case):
        options = [
            (k, s, p)
            for k in range(1, 6)
            for s in range(1, 6)
            for p in range(k // 2 + 1)
            if size + 2 * p >= k and -((k - size - 2 * p) // s) * s >= size + p
        ]
        k, s, p = pick(rng, [o for o in options if o[2]] or options or [(1, 1, 0)])
        case["kernel"].append(k)
        case["stride"].append(s)
        case["padding"].append([p, p])


def spoil_geometry(rng: Rng, case: Case, kinds: Sequence[str]) -> None:
    """Moves one setting to, or just past, the edge of what is usually allowed."""
    kind, dims = pick(rng, kinds), spatial(case)
    if kind == "empty":
        case["shape"][rng.integers(len(case["shape"]))] = 0
        return
    if case["kernel"] == "global":
        return
    kernel, stride, dilation = (list(v) for v in window(case))
    axis = between(rng, 0, len(dims) - 1)
    if kind == "kernel":
        kernel[axis] = pick(rng, [0, 0, -1])
    elif kind == "stride":
        stride[axis] = pick(rng, [0, 0, -1])
    elif kind == "big kernel":
        kernel[axis] = dims[axis] + between(rng, 1, 7)
    elif kind == "unit kernel":
        kernel = [1] * len(dims)
    elif kind == "dilation":
        dilation[axis] = pick(rng, [0, -1, 2, 3, dims[axis] + 1])
        case["dilation"] = dilation
    elif kind == "padding":
        pads = [[0, 0] for _ in dims] if isinstance(case["padding"], str) else case["padding"]
        k = kernel[axis]
        pads[axis] = [pick(rng, [-1, k // 2, k // 2 + 1, k - 1, k, k + 1])] * 2
        case["padding"] = pads
    case.update(kernel=kernel, stride=stride)


def draw_input(rng: Rng, case: Case) -> np.ndarray:
    shape, dtype = case["shape"], np.dtype(case["dtype"])
    if dtype.kind == "f":
        x = rng.normal(pick(rng, [0, 0, -6, 3]), pick(rng, [1, 4]), shape)
        # Rounding makes equal maxima common; adding zero removes negative zeros.
        return (np.round(x) + 0.0 if chance(rng, 0.3) else x).astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if dtype == np.int32 and case["op"] != "max":  # keep a 32-bit window sum from wrapping
        cells = max(abs(math.prod(window(case)[0])), 1)
        high = min(pick(rng, [1000, 2**20, 2**30]), 2**30 // cells)
        low = -high
    style = rng.random()
    if style < 0.55:
        x = rng.integers(low, high + 1, shape)
    elif style < 0.70:  # close to the zero point, on both sides
        x = (case["quant"] or [0, 0])[1] + rng.integers(-6, 7, shape)
    elif style < 0.80:  # the ends of the range
        x = np.where(rng.random(shape) < pick(rng, [0.03, 0.5, 0.97]), low, high)
    else:  # a chessboard of two neighbours: every even window is an exact tie
        axes = spatial_axes(case)
        base = rng.integers(low, high, [1 if a in axes else n for a, n in enumerate(shape)])
        x = base + sum(np.indices(shape)[a] for a in axes) % 2
    return np.clip(x, low, high).astype(dtype)


def has_empty_window(case: Case, result_shape: Sequence[int], before: Sequence[int]) -> bool:
    """Whether some window holds no input cell, given the leading padding of each axis."""
    outputs = [result_shape[axis] for axis in spatial_axes(case)]
    return math.prod(result_shape) > 0 and any(
        not any(0 <= o * s - p + j * d < size for j in range(k))
        for size, count, p, k, s, d in zip(
            spatial(case), outputs, before, *window(case), strict=True
        )
        for o in range(count)
    )


def tidy(message: str) -> str:
    """One short line, without the folders of the machine that built the runtime."""
    message = re.sub(r"(?<![\w.])(/[\w.+-]+)+/", "", message)
    return " ".join(message.split())[:220]


def observe(run: Run, case: Case, x: np.ndarray) -> tuple[Case, Arrays]:
    """Runs twice over differently filled heaps, which exposes outputs that were never written."""
    results = []
    for fill in (0x5A, 0xC3):
        ctypes.CDLL(None).mallopt(M_PERTURB, fill)
        try:
            results.append(run(case, x.copy()))
        except Rejected as error:
            return {"accepted": False, "error": tidy(str(error))}, {}
    first, second = results
    verdict = {"accepted": True, "result_shape": list(first["y"].shape)}
    if any(first[name].tobytes() != second[name].tobytes() for name in first):
        verdict["undefined"] = "garbage: the output changes from run to run"
    return verdict, first


def isolated(run: Run, case: Case, x: np.ndarray) -> tuple[Case, Arrays]:
    """`observe` in a child process, so that a crash is a result."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.alarm(20)
        try:
            outcome: Any = observe(run, case, x)
        except Exception as error:  # a fault of the recorder, raised again in the parent
            outcome = RuntimeError(f"{error!r} in {case}")
        with os.fdopen(writer, "wb") as pipe:
            pickle.dump(outcome, pipe)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        payload = pipe.read()
    status = os.waitpid(pid, 0)[1]
    if os.WIFSIGNALED(status):
        name = signal.Signals(os.WTERMSIG(status)).name
        what = "hangs" if name == "SIGALRM" else f"crash: {name}"
        return {"accepted": True, "undefined": what}, {}
    outcome = pickle.loads(payload)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def record(
    runtime: str,
    recorded_with: str,
    run: Run,
    draw: Callable[[Rng, bool], Case],
    spoil: Callable[[Rng, Case], None],
    undefined: Callable[[Case, list[int]], str | None],
) -> None:
    """Writes first the cases with arrays, then the verdicts."""
    for folder, seed in destinations(SEED):
        rng = np.random.default_rng([seed, zlib.crc32(runtime.encode())])
        corpus, left = Corpus(runtime, recorded_with, folder), dict(QUOTAS)
        while left["arrays"] or left["accepted"] or left["rejected"]:
            with_arrays = left["arrays"] > 0
            case = draw(rng, not with_arrays and chance(rng, 0.25))
            if not with_arrays and chance(rng, 0.9):
                spoil(rng, case)
            x = draw_input(rng, case)
            verdict, arrays = isolated(run, case, x)
            if "result_shape" in verdict and (why := undefined(case, verdict["result_shape"])):
                verdict["undefined"] = why
            if not verdict["accepted"]:
                kind = "rejected"
            elif "undefined" in verdict:
                kind = "undefined"
            else:
                kind = "arrays" if with_arrays and arrays["y"].size else "accepted"
            too_big = sum(a.nbytes for a in arrays.values()) > 2 * INPUT_BYTES
            if not left[kind] or (with_arrays and (kind != "arrays" or too_big)):
                continue
            left[kind] -= 1
            corpus.add({**case, **verdict}, **({"x": x, **arrays} if with_arrays else {}))
        corpus.save()
        print(runtime, folder, {kind: QUOTAS[kind] - left[kind] for kind in QUOTAS}, flush=True)
