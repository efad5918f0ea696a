"""Each operator of a node, as a layer that the real runtime's own rules can judge."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from qpool._core.config import PoolConfig
from qpool._core.tensor import QuantParams, TensorInfo, spatial_axes
from qpool.models import PoolingNode
from qpool.models._tflite.steps import FACTORS, PADS, POOLS, REDUCTIONS, Step, Steps
from qpool.runtimes import Layer


@dataclass(frozen=True)
class Operation:
    """A pool, a reduction or a factor, at the sizes and the scales of one layer."""

    step: Step
    # A sum is given as a mean, which shares its checks. A factor is a mean of one cell.
    layer: Layer
    # The sizes of a reduction's input, and the node's spatial axes that it reduces.
    input_shape: tuple[int, ...]
    reduced_axes: tuple[int, ...]

    @property
    def operator(self) -> str:
        return self.step.operator

    @property
    def cells(self) -> int:
        return self.layer.kernel_cells


def operations_of(node: PoolingNode, steps: Steps, layer: Layer) -> list[Operation]:
    """The steps that compute. The others only move values, or convert them at an island's edge."""
    letters = [layer.src.layout[axis] for axis in spatial_axes(layer.src.layout)]
    sizes = {letter: axis.size for letter, axis in zip(letters, layer.axes, strict=True)}
    if any(step.operator in PADS for step in steps):
        for letter, axis in zip(letters, layer.axes, strict=True):
            sizes[letter] += axis.before + axis.after
    sizes.update(N=layer.batch, C=layer.channels)
    dtype, quant = layer.dtype.name, layer.src.quant
    operations = []
    for step, out_quant in zip(steps, _out_quants(node, steps, layer), strict=True):
        if step.operator in (*POOLS, *REDUCTIONS, *FACTORS):
            plane, config = _window(step, sizes)
            src = TensorInfo((layer.batch, *plane, layer.channels), dtype, "NHWC", quant)
            alone = Layer.of(src, config)
            dst = TensorInfo(alone.dst.shape, step.out_dtype, alone.dst.layout, out_quant)
            input_shape = tuple(sizes[letter] for letter in step.layout)
            reduced = tuple(letters.index(letter) for letter in step.reduced)
            operations.append(Operation(step, replace(alone, dst=dst), input_shape, reduced))
            sizes.update(dict.fromkeys(step.reduced, 1))
        dtype, quant = step.out_dtype, out_quant
    return operations


def _window(step: Step, sizes: dict[str, int]) -> tuple[tuple[int, int], PoolConfig]:
    """A plane and a configuration for which a runtime picks the kernel that it does for the step.

    Only a MEAN that keeps the two middle axes of four has a kernel to itself, and a global max
    without its axes is REDUCE_MAX.
    """
    if step.window:
        return (sizes["H"], sizes["W"]), step.window
    *outer, inner = [1, *(sizes[letter] for letter in step.reduced)]
    plane = (math.prod(outer), inner)
    if step.operator == "REDUCE_MAX":
        return plane, PoolConfig("max", "global", keep_dims=False)
    is_image = len(step.layout) == len("NHWC") and step.reduced == step.layout[1:3]
    return plane, PoolConfig("mean", "global", keep_dims=step.keep_dims and is_image)


def _out_quants(node: PoolingNode, steps: Steps, layer: Layer) -> list[QuantParams | None]:
    """The quantization after each step. One that the user has changed changes wherever it was."""
    assert node.src
    assert node.dst
    changed = {node.dst.quant: layer.dst.quant, node.src.quant: layer.src.quant, None: None}
    quants = [changed.get(step.out_quant, step.out_quant) for step in steps]
    sets_a_scale = (*POOLS, *REDUCTIONS, *FACTORS, "QUANTIZE")
    last = max(index for index, step in enumerate(steps) if step.operator in sets_a_scale)
    return [layer.dst.quant if index >= last else quant for index, quant in enumerate(quants)]
