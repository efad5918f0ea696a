"""Pooling a tensor in one call, with the layers of recent calls kept."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from qpool._core.arguments import as_bool, is_sequence
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError
from qpool._core.tensor import QuantParams
from qpool.runtimes import Runtime
from qpool.runtimes._registry import is_built_in
from qpool.torch._layers import TensorLayer, tensor_layer
from qpool.torch._modules import KINDS, kind_of
from qpool.torch._tensors import check_tensor, quantization_key

_CACHED_LAYERS = 256
# A key holds values and never a module, so a module whose attributes change gets another layer.
_layers: dict[tuple[Any, ...], TensorLayer] = {}


def pool(
    tensor: torch.Tensor,
    module_or_config: nn.Module | PoolConfig,
    *,
    runtime: str | Runtime = "exact",
    out_quant: QuantParams | None = None,
    return_indices: bool | None = None,
    threads: int | None = None,
) -> Any:
    """Pool a tensor as it comes, exactly or as another runtime would.

    Channels-last memory is not copied, gives a channels-last result, and is what the runtime is
    told of: under PyTorch's names it chooses the kernel, as it does in PyTorch.

    Parameters
    ----------
    tensor : torch.Tensor
        On the CPU, with its channels before the pooled axes, and with or without a batch axis.
        Floats, bfloat16, plain integers, or a quantized tensor, which brings its own scale.
    module_or_config : torch.nn.Module or PoolConfig
        A module that `config_of` takes. With a configuration, the tensor has a batch axis unless
        the sizes for each axis leave no room for one.
    runtime : str or Runtime, default "exact"
        Whose checks, shapes and rounding to follow. For PyTorch's own bytes, that is "torch" with
        AVX-512, "torch-avx2" with AVX2, and "torch-qnnpack" or "torch-arm" with that engine.
    out_quant : QuantParams, optional
        The scale and zero point of a quantized tensor's output. The default is the input's.
    return_indices : bool, optional
        Whether a max also gives the position of each maximum. The default is the module's.
    threads : int, optional
        The most threads to use, as in `qpool.pool`.

    Returns
    -------
    y : torch.Tensor
        A tensor of the input's dtype. A backward pass through it raises `InputError`.
    indices : torch.Tensor
        Only with `return_indices`.

    Raises
    ------
    ValidationError
        If the runtime cannot run the layer.

    Examples
    --------
    >>> import qpool.torch, torch
    >>> x = torch.tensor([[1.0, 2.0, 4.0, 8.0]])
    >>> qpool.torch.pool(x, torch.nn.AvgPool1d(2))
    tensor([[1.5000, 6.0000]])
    """
    # A small layer runs in a microsecond, so nothing is checked until the cache has missed.
    kind, key, layer = KINDS.get(type(module_or_config)), None, None
    try:
        key = (
            kind.settings(module_or_config) if kind else module_or_config,
            type(module_or_config),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_cpu,
            quantization_key(tensor) if tensor.is_quantized else None,
            runtime,
            out_quant,
            return_indices,
            threads,
            type(threads),  # 1.0 equals 1, and is refused
        )
        layer = _layers.get(key)
    except (AttributeError, RuntimeError, TypeError):
        pass  # no dense tensor, or a list among the module's attributes: `_find_layer` sees to it
    if layer is None:
        options = {"runtime": runtime, "out_quant": out_quant, "threads": threads}
        layer = _find_layer(key, tensor, module_or_config, return_indices, options)
    if tensor.requires_grad and torch.is_grad_enabled():
        return _WithoutGradient.apply(tensor, layer)
    return layer.run(tensor)


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Keeps the pool in the autograd graph, so that a backward pass cannot skip it in silence."""

    @staticmethod
    def forward(_context: Any, tensor: torch.Tensor, layer: TensorLayer) -> Any:
        return layer.run(tensor)

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> Any:
        raise InputValueError(
            "qpool.torch.pool has no gradient: train with PyTorch's own pool, or detach the tensor"
        )


def _find_layer(
    key: tuple[Any, ...] | None,
    tensor: torch.Tensor,
    module_or_config: Any,
    return_indices: bool | None,
    options: dict[str, Any],
) -> TensorLayer:
    """Check the arguments, and plan their layer unless it is kept under their plain values."""
    check_tensor(tensor)
    if isinstance(module_or_config, PoolConfig):
        config, rank, settings = module_or_config, None, module_or_config
    else:
        kind = kind_of(module_or_config)
        config, rank = kind.config(module_or_config, kind.rank), kind.rank
        settings = _frozen(kind.settings(module_or_config))
    if return_indices is None:
        return_indices = getattr(module_or_config, "return_indices", False)
    options["return_indices"] = as_bool(return_indices, "return_indices")
    # A user's runtime may answer differently next time.
    is_shared = is_built_in(options["runtime"]) and _is_plain(return_indices, options["threads"])
    if key is None or not is_shared or not isinstance(options["out_quant"], QuantParams | None):
        return tensor_layer(tensor, config, rank, options)
    key = (settings, *key[1:])
    layer = _layers.get(key) or tensor_layer(tensor, config, rank, options)
    if len(_layers) >= _CACHED_LAYERS:
        _layers.clear()
    _layers[key] = layer
    return layer


def _frozen(value: Any) -> Any:
    """The value with nothing in it that can change in place, as a list or a tensor can."""
    if is_sequence(value):
        return tuple(_frozen(each) for each in value)
    return value.item() if hasattr(value, "item") else value


def _is_plain(*values: object) -> bool:
    return all(value is None or isinstance(value, int) for value in values)
