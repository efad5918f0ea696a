"""The layers of the general probe, and what they vary."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.geometry import Axis, ceil_div
from qpool._core.layer import Layer, LayerSpec
from qpool._core.tensor import QuantParams, TensorInfo, is_per_channel, real_range, value_range
from qpool.models import PoolingNode

RUNS = 16
_OPERATORS = (
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool", "ReduceMean"),
)
_BYTES_A_RUN = 600  # that a layer's input aims at
# On both sides of the blocks in which vector loops take channels.
_CHANNELS = (1, 2, 3, 4, 5, 8, 9, 12, 13, 16, 19, 24, 27, 32, 35, 48, 64, 67)
_KERNELS = (
    *((n, n) for n in (2, 3, 2, 3, 3, 5, 7, 3, 4, 6, 2, 5, 1)),
    *((3, 2), (9, 9), (1, 4), (7, 2), (5, 6), (17, 18), (20, 19)),
)
_PLANES = (
    *((n, n) for n in (2, 7, 3, 6, 4, 14, 10, 1)),
    (25, 5),
    (3, 8),
    (17, 18),
    (20, 19),
    (56, 56),
)
# Many devices take only zero points of 0 and scales that are powers of two. So that family is
# complete in itself.
_SYMMETRIC_KERNELS = (
    *((n, n) for n in (2, 3, 2, 3, 4, 5, 7, 6, 8)),
    *((3, 2), (1, 7), (5, 4), (3, 3), (2, 2), (5, 5), (6, 6), (7, 7), (16, 16)),
)
_SYMMETRIC_PLANES = (*((n, n) for n in (2, 7, 3, 6, 4, 5, 8, 10, 14)), (7, 13), (16, 16), (28, 28))
_OBLONG = tuple((h, w) for h in range(1, 8) for w in range(1, 8) if h != w)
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
        "a divisor_override": layer.config.divisor_override is not None,
        "padding and a zero point": layer.is_padded and has_zero_point,
        "windows that pooling in place would spoil": any(map(_starts_on_earlier_outputs, axes)),
        "a window that ceil mode adds": any(axis.overhangs for axis in axes),
        "a window past the input that ceil mode drops": layer.config.ceil_mode
        and any(axis.count <= ceil_div(axis.room, axis.stride) for axis in axes),
        "an odd zero point": bool((layer.zero_point | layer.out_zero_point) & 1),
        "a zero point": has_zero_point,
        "another zero point for the output": layer.zero_point != layer.out_zero_point,
        "a scale that is no power of two": math.frexp(layer.scale)[0] != 0.5
        or math.frexp(layer.out_scale)[0] != 0.5,
        "outputs that saturate": reach[0] < low or high < reach[1],
        "channels that 16 divides": layer.channels % 16 == 0,
        "channels that 4 does not divide": layer.channels % 4 != 0,
        "over 32 channels": layer.channels > 32,
        "a sum of over 128 elements, in 8 channels or more": layer.op == "avg"
        and layer.kernel_cells > 128
        and layer.channels >= 8,
        "rows of over 32 outputs": axes[-1].count > 32,
        "a kernel that is not square": len(set(layer.kernel)) > 1,
        "windows that overlap": has_windows and any(axis.stride < axis.kernel for axis in axes),
        "gaps between windows": has_windows and any(axis.stride > axis.kernel for axis in axes),
    }
    return {trait for trait, holds in traits.items() if holds}


def _starts_on_earlier_outputs(axis: Axis) -> bool:
    """A start at 0 does not count: that window holds all of the first, so a max hides the fault."""
    places = range(1, min(axis.count, axis.before + 2))
    return any(0 != place * axis.stride - axis.before < place for place in places)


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
    families = itertools.product(("int8", "uint8"), ops, (False, True), (False, True))
    for number, (dtype, (op, is_global), rescales, is_symmetric) in enumerate(families):
        drawer = _Drawer(format, dtype, op, rescales, is_symmetric, np.random.default_rng(number))
        if is_global:
            planes = _SYMMETRIC_PLANES if is_symmetric else _PLANES
            planes = (*planes[:4], *planes[-3 :: 2 - is_symmetric]) if op == "max" else planes
            layers = list(map(drawer.whole_plane, planes))
        else:
            kernels = _SYMMETRIC_KERNELS if is_symmetric else _KERNELS
            if op == "max":
                kernels = (*kernels[:7], (2, 3), (13, 13), (3, 2), (2, 2), (3, 3))
            elif dtype == "int8" and not rescales:
                kernels += _OBLONG[is_symmetric::2]
            layers = list(map(drawer.windowed, kernels))
        yield from layers
        if rescales and not is_symmetric:
            yield _with_ties_at_an_odd_zero_point(layers[0])


def _with_ties_at_an_odd_zero_point(spec: LayerSpec) -> LayerSpec:
    """The drawn ratios seldom give exact ties, and the drawn zero points share their parity."""
    layer = Layer.of(spec.src, spec.config)
    src = replace(spec.src, quant=QuantParams(layer.scale, layer.zero_point + 1))
    return replace(spec, src=src, out_quant=QuantParams(2 * layer.scale, layer.zero_point))


class _Drawer:
    """Draws the layers of one class. Each option goes round its values, so that all are met."""

    def __init__(
        self,
        format: str,
        dtype: str,
        op: str,
        rescales: bool,
        is_symmetric: bool,
        rng: np.random.Generator,
    ) -> None:
        self._format, self._dtype, self._op, self._rescales = format, dtype, op, rescales
        self._is_symmetric, self._rng, self._turn = is_symmetric, rng, -1
        self._bytes = _BYTES_A_RUN // (3 if op == "max" else 1)

    def whole_plane(self, plane: tuple[int, int]) -> LayerSpec:
        self._turn += 1
        keeps_dims = self._op != "mean" or self._turn % 4 != 1
        config = PoolConfig(self._op, "global", padding=((0, 0),) * 2, keep_dims=keeps_dims)
        return self._layer(plane, self._channels(2 * self._bytes, plane), config)

    def windowed(self, kernel: tuple[int, int]) -> LayerSpec:
        self._turn += 1
        turn, rng, is_small = self._turn, self._rng, max(kernel) <= 8
        is_wide, is_padded = turn in (2, 3), turn in (1, 3, 5) or (turn > 5 and turn % 3 == 1)
        strides = [kernel, (1, 1), (2, 2), kernel, (kernel[0] + 1, 3), (2, 2), (1, 1)]
        stride = (2, 2) if is_wide else strides[turn % len(strides)]
        counts = [1, 37] if is_wide else [2, 2] if is_small else [1, 1]
        sizes = [(n - 1) * s + k for n, s, k in zip(counts, stride, kernel, strict=True)]
        channels = self._channels(self._bytes, sizes)
        config = PoolConfig(self._op, kernel, stride=stride, padding=((0, 0), (0, 0)))
        if is_padded and is_small:
            sizes = [n + int(rng.integers(step)) for n, step in zip(sizes, stride, strict=True)]
            config = self._padded(config, sizes)
        return self._layer(sizes, channels, config)

    def _padded(self, config: PoolConfig, sizes: list[int]) -> PoolConfig:
        src = TensorInfo((1, *sizes, 1), self._dtype)
        axes = Layer.of(src, replace(config, padding="same")).axes
        padding = tuple((axis.before, axis.after) for axis in axes)
        if self._format == "tflite":
            return replace(config, padding=padding)
        way = self._turn // 2  # the first is SAME
        if way % 3:
            padding = tuple((axis.kernel // 2,) * 2 for axis in axes)
        is_counted = self._op == "avg" and way % 2 == 1
        return replace(config, padding=padding, ceil_mode=way % 3 > 0, count_include_pad=is_counted)

    def _channels(self, room: int, plane: Sequence[int]) -> int:
        """The first two layers have many channels, and the others about as many as fill `room`."""
        if self._turn in (0, 2) and plane[1] < 5:
            return 67 if self._turn else 48
        if plane[0] in (16, 17) and self._op != "max":  # narrow sums overflow, in blocks and tails
            return 17 if plane[0] == 17 and room > self._bytes else 9
        most = max(
            room // math.prod(plane), min(2400 // math.prod(plane), 5), 1 + (self._op != "max")
        )
        fitting = sorted(n for n in _CHANNELS if n <= most)
        return 35 if self._turn == 1 and plane[1] < 6 else fitting[-1 - self._turn % 2 * (most > 3)]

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
        if self._is_symmetric:
            scale = 2.0 ** -int(rng.integers(2, 8))
            ratio = _POWERS[turn % len(_POWERS)] if self._rescales else 1
            return QuantParams(scale), QuantParams(scale / ratio)
        anywhere = rng.integers(low + 16, high - 16, 2) // 2 * 2 + turn // 2 % 2
        usual = {3: (low, low), 1: (0, 0), 4: (0, 0), 6: (0, 0), 9: (0, 0)}
        zero_point, out_zero_point = usual.get(turn % 12, anywhere.tolist())
        scale = float(np.float32(np.exp(rng.uniform(-6, 0))))
        if not self._rescales:
            return (QuantParams(scale, zero_point),) * 2
        ratios = {4: _FINEST, 5: _COARSEST, 10: 1, 13: rng.uniform(1, 4)}
        out_scale = np.float32(scale) / np.float32(ratios.get(turn, _RATIOS[turn % len(_RATIOS)]))
        return QuantParams(scale, zero_point), QuantParams(float(out_scale), out_zero_point)
