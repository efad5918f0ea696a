"""The layers of the general probe, and what they vary."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.layer import Layer, LayerSpec
from qpool._core.tensor import QuantParams, TensorInfo, is_per_channel, real_range, value_range
from qpool.models import PoolingNode

RUNS = 16
_OPERATORS = (
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool", "ReduceMean"),
)
_BYTES_A_RUN = 900  # that a layer's input aims at
# On both sides of the blocks in which vector loops take channels.
_CHANNELS = (19, 8, 35, 4, 27, 16, 3, 32, 13, 1, 48, 7, 67, 12, 24, 64, 45, 5, 20, 9)
_SMALL = ((2, 2), (3, 3), (2, 2), (3, 3), (2, 2), (3, 3), (4, 4), (5, 5), (6, 6), (7, 7), (1, 1))
_OBLONG = tuple((h, w) for h in range(1, 8) for w in range(1, 8) if h != w)
_FEW_OBLONG = ((1, 2), (3, 2), (2, 5), (4, 3), (7, 2), (5, 6), (1, 7), (2, 1), (6, 4), (3, 1))
_PLANES = (
    *((n, n) for n in (7, 2, 3, 4, 6, 8, 14, 5, 10, 1, 12)),
    (25, 5),
    (3, 8),
    (6, 7),
    (1, 10),
)
# Windows whose sums pass 16 bits, each with its channels.
_LARGE = (((17, 18), 4), ((20, 19), 5), ((18, 18), 17))
_LARGEST = ((56, 56), 3)
# Many totals lie within a float's error of a tie at these ratios, which tells spellings apart.
_RATIOS = (1.5, 2.5, 3, 0.75, 5, 1.25, 0.3, 7, 1.2, 0.6)
_POWERS = (2, 0.5, 4, 0.25, 8, 0.125, 16)
_FINEST, _COARSEST = 40, 1 / 20  # the ratios at both ends


def class_of(layer: Layer) -> str:
    """Libraries have a kernel for each of these, so each is learned apart."""
    config = layer.config
    shape = "" if config.op == "mean" else "global_" if layer.is_global else "window_"
    return f"{layer.dtype.name}_{shape}{config.op}{'_rescaling' if layer.requantizes else ''}"


def traits_of(layer: Layer) -> set[str]:
    """What a probe must have varied, for a rule to predict this layer."""
    axes, reach = layer.axes, real_range(layer.dtype, layer.src.quant)
    low, high = real_range(layer.dst.dtype, layer.dst.quant)
    has_zero_point = bool(layer.zero_point or layer.out_zero_point)
    has_windows = any(axis.count > 1 for axis in axes)
    traits = {
        f"the layout {layer.src.layout}": True,
        "an activation": layer.config.activation is not None,
        "dilation": any(axis.dilation > 1 for axis in axes),
        "a scale for each channel": is_per_channel(layer.src.quant, layer.dst.quant),
        "another dtype for the output": layer.dst.dtype != layer.dtype,
        "a window of padding alone": any(0 in axis.cells for axis in axes),
        "a mean that drops its axes": layer.config.op == "mean" and not layer.config.keep_dims,
        "padding": layer.is_padded,
        "counted padding": layer.is_padded and layer.config.count_include_pad and layer.op == "avg",
        "padding and a zero point": layer.is_padded and has_zero_point,
        "a window that ceil mode adds": any(axis.overhangs for axis in axes),
        "a zero point": has_zero_point,
        "another zero point for the output": layer.zero_point != layer.out_zero_point,
        "a scale that is no power of two": math.frexp(layer.scale)[0] != 0.5
        or math.frexp(layer.out_scale)[0] != 0.5,
        "outputs that saturate": reach[0] < low or high < reach[1],
        "channels that 16 divides": layer.channels % 16 == 0,
        "channels that 4 does not divide": layer.channels % 4 != 0,
        "over 32 channels": layer.channels > 32,
        "rows of over 32 outputs": axes[-1].count > 32,
        "a kernel that is not square": len(set(layer.kernel)) > 1,
        "windows that overlap": has_windows and any(axis.stride < axis.kernel for axis in axes),
        "gaps between windows": has_windows and any(axis.stride > axis.kernel for axis in axes),
    }
    return {trait for trait, holds in traits.items() if holds}


def is_written_like_the_probe(node: PoolingNode) -> bool:
    """Whether a node is one of the probe's operators, with nothing that a toolchain may merge."""
    assert node.graph
    if len(node.steps) > 1 or node.pad or node.gain or node.has_merged_pairs:
        return False
    is_qdq = node.graph.format == "onnx"
    return node.operator in _OPERATORS and (node.is_qdq == is_qdq or node.operator == "MaxPool")


def general_layers(format: str) -> Iterator[LayerSpec]:
    """Only what the format can express, in its own layout."""
    ops = (("avg", False), ("avg", True), ("mean", True), ("max", False), ("max", True))
    for number, (dtype, (op, is_global), rescales) in enumerate(
        itertools.product(("int8", "uint8"), ops, (False, True))
    ):
        drawer = _Drawer(format, dtype, op, rescales, np.random.default_rng(number))
        if is_global:
            planes = _PLANES[:5] + _PLANES[-2:] if op == "max" else _PLANES
            sized = [*((plane, 0) for plane in planes), *_LARGE[: 1 if op == "max" else None]]
            yield from itertools.starmap(drawer.whole_plane, [*sized, _LARGEST])
            continue
        kernels = [*_SMALL, *_FEW_OBLONG, (8, 8), (9, 9)]
        if op == "max":
            kernels = [*_SMALL[:4], *_SMALL[7:], *_FEW_OBLONG[:3], (13, 13)]
        elif dtype == "int8" and not rescales:
            kernels += [kernel for kernel in _OBLONG if kernel not in kernels]
        sized = [*((kernel, 0) for kernel in kernels), *_LARGE[: 0 if op == "max" else 2]]
        yield from itertools.starmap(drawer.windowed, sized)


class _Drawer:
    """Draws the layers of one class. Each option goes round its values, so that all are met."""

    def __init__(
        self, format: str, dtype: str, op: str, rescales: bool, rng: np.random.Generator
    ) -> None:
        self._format, self._dtype, self._op, self._rescales = format, dtype, op, rescales
        self._rng, self._turn = rng, -1

    def whole_plane(self, plane: tuple[int, int], channels: int) -> LayerSpec:
        self._turn += 1
        channels = channels or self._channels(most=3 * _BYTES_A_RUN // math.prod(plane))
        keeps_dims = self._op != "mean" or self._turn % 4 != 1
        config = PoolConfig(self._op, "global", padding=((0, 0),) * 2, keep_dims=keeps_dims)
        return self._layer(plane, channels, config)

    def windowed(self, kernel: tuple[int, int], channels: int) -> LayerSpec:
        self._turn += 1
        turn, rng = self._turn, self._rng
        is_wide, is_padded = turn in (2, 3), turn % 2 == 1 - turn // 4 % 2 or turn == 7
        strides = [kernel, (1, 1), (2, 2), kernel, (kernel[0] + 1, 3)]
        stride = (2, 2) if is_wide else strides[turn % len(strides)]
        counts = [1, 37] if is_wide else [2, 2] if math.prod(kernel) < 50 else [1, 2]
        sizes = [(n - 1) * s + k for n, s, k in zip(counts, stride, kernel, strict=True)]
        channels = channels or {0: 67, 4: 48}.get(turn, 0)  # every class gets many channels
        channels = channels or self._channels(most=2 * _BYTES_A_RUN // math.prod(sizes))
        while math.prod(sizes) * channels < _BYTES_A_RUN // 2:
            sizes = [size + step for size, step in zip(sizes, stride, strict=True)]
        config = PoolConfig(self._op, kernel, stride=stride, padding=((0, 0), (0, 0)))
        if is_padded and math.prod(kernel) < 50:
            sizes = [
                size + int(rng.integers(step)) for size, step in zip(sizes, stride, strict=True)
            ]
            config = self._padded(config, sizes)
        return self._layer(sizes, channels, config)

    def _padded(self, config: PoolConfig, sizes: list[int]) -> PoolConfig:
        src = TensorInfo((1, *sizes, 1), self._dtype)
        axes = Layer.of(src, replace(config, padding="same")).axes
        padding = tuple((axis.before, axis.after) for axis in axes)
        if self._format == "tflite":
            return replace(config, padding=padding)
        way = self._turn // 2
        if way % 3:
            padding = tuple((axis.kernel // 2,) * 2 for axis in axes)
        is_counted = self._op == "avg" and way % 2 == 1
        return replace(config, padding=padding, ceil_mode=way % 3 > 0, count_include_pad=is_counted)

    def _channels(self, most: int) -> int:
        start = self._turn % len(_CHANNELS)
        return next(n for n in _CHANNELS[start:] + _CHANNELS if n <= max(most, 4))

    def _layer(
        self, plane: tuple[int, int] | list[int], channels: int, config: PoolConfig
    ) -> LayerSpec:
        quant, out_quant = self._quants()
        if self._format == "tflite":
            src = TensorInfo((1, *plane, channels), self._dtype, "NHWC", quant)
        else:
            src = TensorInfo((1, channels, *plane), self._dtype, "NCHW", quant)
        return LayerSpec(src, config, out_quant=out_quant)

    def _quants(self) -> tuple[QuantParams, QuantParams]:
        turn, rng, (low, high) = self._turn, self._rng, value_range(np.dtype(self._dtype))
        if turn % 3 == 2:  # many devices take only zero points of 0, and powers of two
            quant = QuantParams(2.0 ** -int(rng.integers(2, 8)))
            ratio = _POWERS[turn // 3 % len(_POWERS)] if self._rescales else 1
            return quant, QuantParams(quant.scale / ratio)  # type: ignore[operator]
        anywhere = rng.integers(low + 16, high - 16, 2).tolist()
        zero_point, out_zero_point = {3: (low, low), 6: (0, 0), 9: (0, 0)}.get(turn % 12, anywhere)
        scale = np.float32(np.exp(rng.uniform(-6, 0)))
        quant = QuantParams(float(scale), zero_point)
        if not self._rescales:
            return quant, quant
        ratios = {4: _FINEST, 7: _COARSEST, 10: 1, 13: rng.uniform(1, 4)}
        out_scale = scale / np.float32(ratios.get(turn, _RATIOS[turn * 2 // 3 % len(_RATIOS)]))
        return quant, QuantParams(float(out_scale), out_zero_point)
