"""MNN's Pooling operator by its own fields: its shape rule and its count of operations."""

from __future__ import annotations

from dataclasses import dataclass

from qpool._descriptions.geometry import ceil_div, trunc_div

Pair = tuple[int, int]  # height, width


@dataclass(frozen=True)
class PoolFields:
    kernel: Pair
    stride: Pair
    pad_type: str = "CAFFE"
    pad: Pair = (0, 0)  # padY, padX
    pads: tuple[int, ...] | None = None  # top, left, bottom, right; or top, bottom
    ceil_model: bool = True
    is_global: bool = False


def output_sizes(pool: PoolFields, sizes: Pair) -> Pair:
    """A stride of 0 gives 0 here; under CAFFE, MNN itself divides by it."""
    if pool.is_global:
        return 1, 1
    height, width = (
        _output_size(pool, size + padding, kernel, stride) if stride else 0
        for size, padding, kernel, stride in zip(
            sizes, _total_padding(pool), pool.kernel, pool.stride, strict=True
        )
    )
    return height, width


def accepts(pool: PoolFields, sizes: Pair) -> bool:
    has_stray_pad = pool.pad_type != "CAFFE" and any(pool.pad) and not pool.is_global
    return not has_stray_pad and min(output_sizes(pool, sizes)) > 0


def flops(pool: PoolFields, batch: int, channels: int, sizes: Pair) -> int:
    """Channels come in fours, and the stored kernel counts even if the pool is global."""
    height, width = output_sizes(pool, sizes)
    return int(batch * 4 * ceil_div(channels, 4) * height * width * pool.kernel[0] * pool.kernel[1])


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
    room = padded - min(kernel, padded)
    if pool.pad_type == "CAFFE":
        return trunc_div(room + (stride - 1) * pool.ceil_model, stride) + 1
    return int(ceil_div(padded if pool.pad_type == "SAME" else room + 1, stride))
