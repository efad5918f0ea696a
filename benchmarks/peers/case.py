"""A layer with its data, and the check that every contender's output must pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from suite import QUANTIZATION, Layer, Quantization

Array = NDArray[Any]
CACHE_LINE = 64


@dataclass(frozen=True)
class Case:
    """A layer with its data. Peers share ``x`` and ``out`` where their API allows it."""

    layer: Layer
    kind: str
    x: Array
    out: Array
    quant: Quantization | None
    threads: int = 1

    @property
    def requantizes(self) -> bool:
        return self.kind.endswith("-rq")


@dataclass(frozen=True)
class Peer:
    run: Callable[[], object]  # the call to time
    result: Callable[[], Array]  # runs it and returns the NHWC output
    pads: tuple[int, int, int, int] | None = None  # where the peer pads differently
    select: Callable[[], None] = lambda: None  # call before each batch of `run`
    keep: object = None  # owners of memory that `run` uses


class Unsupported(Exception):
    """The peer has no NHWC kernel for this case."""


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return a zeroed, resident array that starts on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.full(size + CACHE_LINE, 0, np.uint8)
    start = (-raw.ctypes.data) % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def make_case(layer: Layer, kind: str, threads: int = 1) -> Case:
    dtype = np.dtype(kind.removesuffix("-rq"))
    rng = np.random.default_rng(0)
    x = aligned(layer.shape, dtype)
    if dtype.kind == "f":
        x[...] = rng.random(layer.shape, np.float32) - 0.25
    elif dtype.itemsize == 4:  # small enough for peers that average in float32
        x[...] = rng.integers(-(2**19), 2**19, layer.shape, dtype)
    else:
        x[...] = np.frombuffer(rng.bytes(x.size), dtype).reshape(layer.shape)
    return Case(layer, kind, x, aligned(layer.out_shape, dtype), QUANTIZATION.get(kind), threads)


def _ends(batch: Array) -> Array:
    """The first and the last image, which are all that is checked."""
    return batch[[0, -1]] if len(batch) > 2 else batch


def _fold(x: Array, layer: Layer, op: np.ufunc, fill: float) -> Array:
    """Reduce each window with `op`, one axis after the other, with `fill` as padding."""
    top, left, bottom, right = layer.pads
    x = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=fill)
    for axis, size, step in zip((1, 2), layer.kernel, layer.stride, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)
        strided = windows[:, ::step] if axis == 1 else windows[:, :, ::step]
        x = op.reduce(strided, axis=-1)
    return x


def reference(case: Case, pads: tuple[int, int, int, int] | None = None) -> Array:
    """Return the unrounded float64 result for the batch's first and last image."""
    layer = case.layer._replace(pads=pads or case.layer.pads)
    x = _ends(case.x).astype(np.float64)
    if layer.op == "max":
        return _fold(x, layer, np.maximum, -np.inf)
    mean = _fold(x, layer, np.add, 0) / _fold(np.ones_like(x[:1, ..., :1]), layer, np.add, 0)
    if (q := case.quant) is None:
        return mean
    limits = np.iinfo(case.x.dtype)
    real = (mean - q.in_zero) * (q.in_scale / q.out_scale) + q.out_zero
    return np.clip(real, limits.min, limits.max)


def is_right(case: Case, got: Array, expected: Array, steps: float = 1.5) -> bool:
    """Maxima must be exact. Integer averages may be `steps` from the unrounded mean."""
    if got.dtype != case.x.dtype or got.size != case.out.size:
        return False
    error = np.abs(_ends(got.reshape(case.out.shape)) - expected).max()
    if case.layer.op == "max":
        return bool(error == 0)
    allowed = 1e-4 if got.dtype.kind == "f" else steps
    return bool(error <= allowed)


def after(run: Callable[[], object], output: Callable[[], Array]) -> Callable[[], Array]:
    """A `Peer.result` for a call that leaves its output elsewhere."""

    def result() -> Array:
        run()
        return output()

    return result
