"""MNN's Pooling operator by its own fields: its shape rule and its count of operations."""

from __future__ import annotations

from dataclasses import dataclass

from qpool.runtimes import Axis, Layer
from qpool.runtimes.rounding import ceil_div, trunc_div

Pair = tuple[int, int]  # height, width

_CHANNEL_PACK = 4  # tensors are NC4HW4


@dataclass(frozen=True)
class PoolFields:
    kernel: Pair
    stride: Pair
    pad_type: str = "CAFFE"
    pad: Pair = (0, 0)  # padY, padX
    pads: tuple[int, ...] | None = None  # top, left, bottom, right; or top, bottom
    ceil_model: bool = True
    is_global: bool = False


def as_operator(layer: Layer) -> tuple[PoolFields, Pair]:
    """The layer as MNN's operator, and its input's sizes. A single axis runs as the height."""
    rows, columns, *_ = (*layer.requested_axes, Axis("width", size=1, kernel=1))
    padding = layer.config.padding
    pool = PoolFields(
        kernel=(rows.kernel, columns.kernel),
        stride=(rows.stride, columns.stride),
        pad_type=padding.upper() if isinstance(padding, str) else "CAFFE",
        pads=(rows.before, columns.before, rows.after, columns.after),
        ceil_model=layer.config.ceil_mode,
        is_global=layer.is_global,
    )
    return pool, (rows.size, columns.size)


def output_sizes(pool: PoolFields, sizes: Pair) -> Pair:
    """The output's height and width."""
    if pool.is_global:
        return 1, 1
    height, width = (
        _output_size(pool, size + padding, kernel, stride)
        for size, padding, kernel, stride in zip(
            sizes, _total_padding(pool), pool.kernel, pool.stride, strict=True
        )
    )
    return height, width


def accepts(pool: PoolFields, sizes: Pair) -> bool:
    """Whether MNN's shape inference succeeds."""
    has_stray_pad = pool.pad_type != "CAFFE" and any(pool.pad) and not pool.is_global
    return not has_stray_pad and min(output_sizes(pool, sizes)) > 0


def flops(pool: PoolFields, batch: int, channels: int, sizes: Pair) -> int:
    """MNN's count of operations, in which the stored kernel counts even if the pool is global."""
    height, width = output_sizes(pool, sizes)
    packed_channels = _CHANNEL_PACK * int(ceil_div(channels, _CHANNEL_PACK))
    return batch * packed_channels * height * width * pool.kernel[0] * pool.kernel[1]


def _total_padding(pool: PoolFields) -> Pair:
    match pool.pads:
        case None:
            return 2 * pool.pad[0], 2 * pool.pad[1]
        case (top, left, bottom, right):
            return top + bottom, left + right
        case (top, bottom):
            return top + bottom, 0
    return 0, 0


def _output_size(pool: PoolFields, padded: int, kernel: int, stride: int) -> int:
    if stride == 0:  # CAFFE divides by it, which gives 0 where it does not trap, and then adds 1
        return 1 if pool.pad_type == "CAFFE" else 0
    room = padded - min(kernel, padded)
    if pool.pad_type == "CAFFE":
        return trunc_div(room + stride - 1 if pool.ceil_model else room, stride) + 1
    return int(ceil_div(padded if pool.pad_type == "SAME" else room + 1, stride))
