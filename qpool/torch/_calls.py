"""Calls of PyTorch's functions, read as pools."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from qpool._core.arguments import is_sequence
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError
from qpool.torch._modules import KINDS

_POOL = re.compile(r"(?:_|quantized_)?(\w+_pool)([123])d(?:_with_indices)?")
_REDUCTIONS = {"mean": "mean", "amax": "max"}
_WINDOW = {"kernel_size": None, "stride": None}
_PADDED = {**_WINDOW, "padding": 0}
# For each family of functions: its module, and its parameters after the input, with their defaults.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "max_pool": ("MaxPool", {**_PADDED, "dilation": 1, "ceil_mode": False}),
    "avg_pool": (
        "AvgPool",
        {**_PADDED, "ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    ),
    "lp_pool": ("LPPool", {"norm_type": None, **_WINDOW, "ceil_mode": False}),
    "adaptive_avg_pool": ("AdaptiveAvgPool", {"output_size": None}),
    "adaptive_max_pool": ("AdaptiveMaxPool", {"output_size": None}),
}


class PoolCall(NamedTuple):
    """One call that pools."""

    input: torch.Tensor  # channels first
    config: Callable[[], PoolConfig]  # raises `InputError` if qpool cannot express the pool


def pool_call(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PoolCall | None:
    """Read a call that PyTorch has accepted. Return None if it is no pool."""
    pool = _POOL.fullmatch(function)
    if not pool and function not in _REDUCTIONS:
        return None
    tensor = args[0] if args else kwargs.get("input", kwargs.get("self"))
    if not isinstance(tensor, torch.Tensor):
        return None
    if pool:
        return PoolCall(tensor, partial(_config, pool[1], int(pool[2]), args[1:], kwargs))
    given = dict(zip(("dim", "keepdim"), args[1:], strict=False)) | kwargs
    dims = given.get("dim", given.get("axis"))  # PyTorch takes NumPy's names too
    keeps_dims = bool(given.get("keepdim", given.get("keepdims")))
    return _reduction(_REDUCTIONS[function], tensor, dims, keeps_dims)


def _config(family: str, rank: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PoolConfig:
    """Read the arguments as the attributes of the module that makes the same call."""
    if family not in _FAMILIES:
        raise InputValueError(f"qpool lacks {family}{rank}d")
    module, defaults = _FAMILIES[family]
    settings = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    return KINDS[getattr(nn, f"{module}{rank}d")].config(SimpleNamespace(**settings), rank)


def _reduction(op: str, tensor: torch.Tensor, dims: Any, keeps_dims: bool) -> PoolCall | None:
    """Read a reduction of axes that follow the channels, or of all that lie before them."""
    if dims is None or not 3 <= tensor.ndim <= 5:
        return None
    axes = {dim % tensor.ndim for dim in (dims if is_sequence(dims) else [dims])}
    plane = range(2, tensor.ndim)
    if axes == {axis - 1 for axis in plane}:
        tensor, axes = tensor.movedim(-1, 1), set(plane)
    if axes == set(plane):
        return PoolCall(tensor, partial(PoolConfig, op, "global", keep_dims=keeps_dims))
    if axes and axes < set(plane):
        kernel = [tensor.shape[axis] if axis in axes else 1 for axis in plane]
        return PoolCall(tensor, partial(PoolConfig, op, kernel))
    return None
