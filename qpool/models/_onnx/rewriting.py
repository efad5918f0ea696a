"""Writes a pool with other operators that mean the same."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.geometry import requested_axes
from qpool._core.tensor import TensorInfo, of_channel
from qpool.models._onnx.editing import Editor, UnsafeEditError
from qpool.models._onnx.values import attributes_of, input_of

_OPSET_OF_PAD_INPUTS = 11
_ZERO_POINT = 2  # among the inputs of a QLinearAveragePool


def as_global_average(editor: Editor, output: str, layout: str) -> None:
    """Replace the ReduceMean that writes `output`, and reduces the whole plane."""
    mean = editor.writer(output)
    value, rank, is_last = mean.inputs[0], len(layout), layout.endswith("C")
    if is_last:
        value = editor.add(mean, "Transpose", [value], perm=[0, rank - 1, *range(1, rank - 1)])
    value = editor.add(mean, "GlobalAveragePool", [value])
    pool = value.producer()
    if not attributes_of(mean).get("keepdims", 1):
        shape = editor.add_constant("shape", np.zeros(2, np.int64))  # 0 keeps a size
        value = editor.add(mean, "Reshape", [value, shape])
    elif is_last:
        value = editor.add(mean, "Transpose", [value], perm=[0, *range(2, rank), 1])
    assert pool
    editor.swap_names(mean, pool)
    editor.substitute(mean.outputs[0], value)


def with_own_pad(
    editor: Editor, output: str, layout: str, src: TensorInfo, padded: PoolConfig
) -> None:
    """Move the padding of the average that writes `output` into a Pad, which runs on integers."""
    if editor.opset < _OPSET_OF_PAD_INPUTS:
        raise UnsafeEditError(f"a Pad of integers needs opset {_OPSET_OF_PAD_INPUTS}")
    pool = editor.writer(output)
    spatial = iter(_pairs(padded, len(layout) - 2))
    widths = np.array([(0, 0) if letter in "NC" else next(spatial) for letter in layout], np.int64)
    inputs = [pool.inputs[0], editor.add_constant("pads", widths.T.ravel())]
    if pool.op_type == "AveragePool":
        scale, zero_point = of_channel(src.quant, 0)
        parameters = [
            editor.add_constant("scale", np.array(scale, np.float32)),
            editor.add_constant("zero_point", np.array(zero_point, src.dtype)),
        ]
        value = editor.add(pool, "QuantizeLinear", [editor.add(pool, "Pad", inputs), *parameters])
        value = editor.add(pool, "DequantizeLinear", [value, *parameters])
    else:
        value = editor.add(pool, "Pad", [*inputs, input_of(pool, _ZERO_POINT)])
    editor.set_input(pool, 0, value)
    editor.set_attributes(pool, pads=None, auto_pad=None, ceil_mode=int(padded.ceil_mode))


def _pairs(config: PoolConfig, count: int) -> Sequence[tuple[int, int]]:
    return [(axis.before, axis.after) for axis in requested_axes(config, (1,) * count)]
