"""A `PoolingLayer` between tensors: one class for each way in which they hold their values."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from qpool._core.arguments import Array, as_instance
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.tensor import CHANNELS_FIRST, CHANNELS_LAST, QuantParams, TensorInfo
from qpool._execution.layer import PoolingLayer
from qpool._native.addresses import ArrayMaker
from qpool.torch._bfloat16 import BitsLayer, bits_layer
from qpool.torch._tensors import (
    STORED_AS,
    check_channel_axis,
    has_channels_last,
    is_dense_with_channels_last,
    quant_of,
    quantization_key,
)

_MOST_POOLED_AXES = 3
_SMALL_OUTPUT_VALUES = 2**16
_CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class TensorLayer(Protocol):
    """Pools tensors of one shape, dtype, quantization and memory order."""

    def run(self, tensor: torch.Tensor) -> Any: ...


def tensor_layer(
    tensor: torch.Tensor, config: PoolConfig, rank: int | None, options: dict[str, Any]
) -> TensorLayer:
    """Plan for tensors like this one. `rank` is a module's, and `options` are `PoolingLayer`'s."""
    rank = rank or _rank_of(config, tensor.ndim)
    if tensor.ndim not in (rank + 1, rank + 2):
        raise InputValueError(
            f"a pool in {rank} dimensions takes a tensor of {rank + 2} axes, or {rank + 1} without "
            f"a batch, and this one has shape {tuple(tensor.shape)}"
        )
    is_per_channel = getattr(options["out_quant"], "axis", None) is not None or (
        tensor.is_quantized and tensor.qscheme() is not torch.per_tensor_affine
    )
    order = _Order(tensor, rank, is_per_channel)
    if tensor.is_quantized:
        return _QuantizedLayer(tensor, order, config, options)
    if options["out_quant"] is not None:
        raise InputValueError(f"out_quant is for a quantized tensor, and this is {tensor.dtype}")
    if tensor.dtype is torch.bfloat16:
        in_float32 = _PlainLayer(order, "float32", config, options)
        bits = bits_layer(in_float32.layer, options) if order.channels_last else None
        return _Bfloat16Layer(tensor, order, bits) if bits else _WidenedLayer(in_float32)
    return _PlainLayer(order, STORED_AS[tensor.dtype], config, options)


def _rank_of(config: PoolConfig, ndim: int) -> int:
    """How many axes a configuration pools: one for each of its sizes, or all but N and C."""
    for sizes in (config.kernel, config.output_size):
        if isinstance(sizes, tuple) and 1 <= len(sizes) <= _MOST_POOLED_AXES:
            return len(sizes)
    return min(max(ndim - 2, 1), _MOST_POOLED_AXES)


class _Order:
    """How a tensor's axes become those of an array that has a batch, and runs through memory."""

    def __init__(self, tensor: torch.Tensor, rank: int, is_per_channel: bool) -> None:
        self.is_per_channel = is_per_channel
        self.is_batched = tensor.ndim == rank + 2
        self.channel_axis = 1 if self.is_batched else 0
        # PyTorch has no channels-last kernel for a lone sample, and no such per-channel 1-D tensor.
        can_be_last = self.is_batched and (rank > 1 or not is_per_channel)
        self.channels_last = can_be_last and has_channels_last(tensor)
        self.layout = (CHANNELS_LAST if self.channels_last else CHANNELS_FIRST)[rank - 1]
        first = CHANNELS_FIRST[rank - 1]
        self._to_array = tuple(first.index(letter) for letter in self.layout)
        self._to_tensor = tuple(self.layout.index(letter) for letter in first)
        sizes = tuple(tensor.shape) if self.is_batched else (1, *tensor.shape)
        self.shape = tuple(sizes[axis] for axis in self._to_array)
        # An array of one-cell planes is in both orders, so a runtime takes it for channels last.
        self.hides_channels_first = not self.channels_last and set(sizes[2:]) == {1} and rank < 3

    def array(self, values: Array) -> Array:
        """A view of values that have the tensor's axes, in `layout`."""
        return values.transpose(self._to_array) if self.is_batched else values[np.newaxis]

    def restored(self, y: Array) -> Array:
        """A view of an output, with the tensor's axes."""
        if not self.is_batched:
            sample: Array = y[0]
            return sample
        return y.transpose(self._to_tensor) if y.ndim > 2 else y


class _PlainLayer:
    """For the dtypes that NumPy has too."""

    def __init__(
        self, order: _Order, dtype: str, config: PoolConfig, options: dict[str, Any]
    ) -> None:
        self._order = order
        self.layer = PoolingLayer(TensorInfo(order.shape, dtype, order.layout), config, **options)

    def run(self, tensor: torch.Tensor) -> Any:
        order = self._order
        y = self.layer(order.array(tensor.numpy(force=True)))
        if type(y) is tuple:
            return tuple(torch.from_numpy(order.restored(each)) for each in y)
        return torch.from_numpy(order.restored(y))


class _Bfloat16Layer:
    """Reads bfloat16 where it lies, adds in float32, and rounds to bfloat16 at the end."""

    def __init__(self, tensor: torch.Tensor, order: _Order, bits: BitsLayer) -> None:
        self._bits, self._is_dense = bits, is_dense_with_channels_last(tensor)
        sizes: Any = bits.dst.shape
        y = order.restored(np.empty(sizes, np.int8))
        self._new_output = partial(
            torch.empty_strided, y.shape, y.strides, dtype=torch.bfloat16, device="cpu"
        )
        self._input_at = ArrayMaker(order.shape, bits.dst.dtype).at
        self._output_at = ArrayMaker(sizes, bits.dst.dtype).at

    def run(self, tensor: torch.Tensor) -> Any:
        if tensor.is_neg() or not self._is_dense:
            tensor = tensor.resolve_neg().movedim(1, -1).contiguous()
        y = self._new_output()
        self._bits(self._input_at(tensor.data_ptr()), self._output_at(y.data_ptr()))
        return y


class _WidenedLayer:
    """The same through a float32 copy, for the layers that no loop takes in bfloat16."""

    def __init__(self, in_float32: _PlainLayer) -> None:
        self._layer = in_float32

    @in_standard_floats
    def run(self, tensor: torch.Tensor) -> Any:
        y = self._layer.run(tensor.float())
        return (y[0].bfloat16(), y[1]) if type(y) is tuple else y.bfloat16()


class _QuantizedLayer:
    """Reads and writes the tensors' own memory: PyTorch gives their integers only as a copy."""

    def __init__(
        self, tensor: torch.Tensor, order: _Order, config: PoolConfig, options: dict[str, Any]
    ) -> None:
        quant = quant_of(tensor, order.channel_axis, order.layout)
        src = TensorInfo(order.shape, STORED_AS[tensor.dtype], order.layout, quant)
        out_quant, out_key = options["out_quant"], quantization_key(tensor)
        if out_quant is not None:
            out_key = (as_instance(out_quant, QuantParams, "out_quant").scale, out_quant.zero_point)
            if out_quant.axis is not None:
                check_channel_axis(out_quant.axis, tensor.ndim, order.channel_axis, "out_quant")
                out_quant = QuantParams(*out_key, axis=order.layout.index("C"))
        options = options | {"out_quant": out_quant}
        if (
            order.channels_last
            and tensor.is_contiguous()
            and tensor.ndim == len("NCHW")
            and not order.is_per_channel
        ):
            # In both orders at once, PyTorch may mix the channels up, which this refuses.
            PoolingLayer(TensorInfo(tensor.shape, src.dtype, "NCHW", quant), config, **options)
        self._layer = PoolingLayer(src, config, **options)
        self._new_output = _allocator(self._layer.dst, order, tensor.dtype, *out_key[:2])
        if config.op == "avg" and order.hides_channels_first and not order.is_per_channel:
            src = _channels_as_samples(src, order.shape)
            self._layer = PoolingLayer(src, config, **options)
        self._order = order
        self._is_dense = order.channels_last or tensor.is_contiguous()
        self._input_at = ArrayMaker(src.shape, src.dtype).at
        self._output_at = ArrayMaker(self._layer.dst.shape, src.dtype).at

    def run(self, tensor: torch.Tensor) -> Any:
        if not self._is_dense:
            tensor = tensor.contiguous()
        y = self._new_output()
        result = self._layer(self._input_at(tensor.data_ptr()), self._output_at(y.data_ptr()))
        if type(result) is tuple:
            return y, torch.from_numpy(self._order.restored(result[1]))
        return y


def _channels_as_samples(src: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
    """The same memory with one channel, which PyTorch rounds as its channels-first kernel does."""
    batch, channels, *plane = shape
    return TensorInfo((batch * channels, 1, *plane), src.dtype, src.layout, src.quant)


def _allocator(
    dst: TensorInfo, order: _Order, dtype: torch.dtype, scale: Any, zero_point: Any
) -> Callable[[], torch.Tensor]:
    """Makes empty quantized tensors whose memory is in the order of `dst`."""
    sizes: Any = dst.shape
    shape = order.restored(np.broadcast_to(0, sizes)).shape
    memory_format = torch.contiguous_format
    if order.channels_last:
        memory_format = _CHANNELS_LAST_FORMATS.get(len(shape), memory_format)
    if isinstance(scale, tuple):
        return partial(
            torch._empty_per_channel_affine_quantized,
            shape,
            scales=torch.tensor(scale, dtype=torch.float64, device="cpu"),
            zero_points=torch.tensor(zero_point, device="cpu"),
            axis=order.channel_axis,
            dtype=dtype,
            memory_format=memory_format,
            device="cpu",
        )
    # One value, repeated: `empty_like` takes half the time of a call that spells all this out.
    like = torch._empty_affine_quantized(
        (), scale=scale, zero_point=zero_point, dtype=dtype, device="cpu"
    )
    if dst.layout == "NWC":  # PyTorch has no memory format for it
        return lambda: torch.empty_like(like.expand(sizes)).transpose(1, 2)
    allocate = partial(torch.empty_like, like.expand(shape), memory_format=memory_format)
    if math.prod(shape) <= _SMALL_OUTPUT_VALUES:  # a whole one is quicker still to take after
        return partial(torch.empty_like, allocate())
    return allocate
