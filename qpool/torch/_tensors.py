"""What a tensor is, in qpool's terms."""

from __future__ import annotations

from typing import Any

import torch

from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.tensor import DTYPES, QuantParams

# PyTorch has deprecated these dtypes.
_QUANTIZED = {
    getattr(torch, name): stored
    for name, stored in {"quint8": "uint8", "qint8": "int8", "qint32": "int32"}.items()
    if hasattr(torch, name)
}
# The NumPy dtype that holds each one's values.
STORED_AS = {getattr(torch, name): name for name in DTYPES} | _QUANTIZED
STORED_AS[torch.bfloat16] = "float32"


def check_tensor(tensor: Any) -> None:
    """Refuse all but a dense tensor in main memory, of a dtype that can be pooled."""
    if not isinstance(tensor, torch.Tensor):
        raise InputTypeError(
            f"tensor must be a torch.Tensor, not {type(tensor).__name__}: pass the images of a "
            "DataLoader's batch alone, and an array to qpool.pool"
        )
    if not tensor.is_cpu:
        raise InputValueError(
            f"the tensor is on the device {tensor.device}, and qpool runs on the CPU: "
            "pass tensor.cpu()"
        )
    if tensor.is_nested:
        raise InputTypeError("the tensor is nested: pool each part of tensor.unbind()")
    if tensor.layout != torch.strided:
        raise InputTypeError(f"the tensor's layout is {tensor.layout}: pass tensor.to_dense()")
    if tensor.dtype not in STORED_AS:
        known = ", ".join(str(dtype).removeprefix("torch.") for dtype in STORED_AS)
        raise InputTypeError(f"qpool cannot pool {tensor.dtype}: it takes {known}")


def quantization_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A quantized tensor's scale and zero point; or its scales, zero points and their axis."""
    try:
        return tensor.q_scale(), tensor.q_zero_point()
    except RuntimeError:  # asking for its scheme first would slow every small layer
        return (
            tuple(tensor.q_per_channel_scales().tolist()),
            tuple(tensor.q_per_channel_zero_points().tolist()),
            tensor.q_per_channel_axis(),
        )


def quant_of(tensor: torch.Tensor, channel_axis: int, layout: str) -> QuantParams:
    """The parameters of a quantized tensor, for an array of its integers in `layout`."""
    if tensor.qscheme() is torch.per_tensor_affine:
        return QuantParams(*quantization_key(tensor))
    if tensor.qscheme() is not torch.per_channel_affine:
        raise InputValueError(f"qpool lacks {tensor.qscheme()}: zero points must be integers")
    scales, zero_points, axis = quantization_key(tensor)
    check_channel_axis(axis, tensor.ndim, channel_axis, "the tensor")
    return QuantParams(scales, zero_points, axis=layout.index("C"))


def check_channel_axis(axis: int, ndim: int, channel_axis: int, what: str) -> None:
    if axis not in (channel_axis, channel_axis - ndim):
        raise InputValueError(
            f"{what} is quantized along axis {axis}, and qpool takes scales only along the "
            f"channels, which are axis {channel_axis}"
        )


def has_channels_last(batch: torch.Tensor) -> bool:
    """Whether PyTorch would pool a batch with its channels-last kernel."""
    if batch.is_quantized:  # these kernels take no gaps
        return is_dense_with_channels_last(batch)
    strides = [step for size, step in zip(batch.shape, batch.stride(), strict=True) if size > 1]
    return not batch.is_contiguous() and batch.shape[1] > 1 and batch.stride(1) == min(strides) > 0


def is_dense_with_channels_last(batch: torch.Tensor) -> bool:
    """Whether memory holds a batch in the order N...C, without gaps, whatever its rank."""
    expected = 1
    for axis in (1, *range(batch.ndim - 1, 1, -1), 0):
        if batch.shape[axis] > 1 and batch.stride(axis) != expected:
            return False
        expected *= batch.shape[axis]
    return True
