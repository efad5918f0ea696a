"""PyTorch's pooling modules, read as configurations."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from qpool._core.arguments import as_float, as_int, is_sequence
from qpool._core.config import PoolConfig
from qpool._core.errors import InputTypeError, InputValueError


class ModuleKind(NamedTuple):
    """One of PyTorch's pooling classes."""

    rank: int  # how many axes it pools
    config: Callable[[Any, int], PoolConfig]  # of a module and that rank
    settings: Callable[[Any], Any]  # every attribute that a module's result depends on


def config_of(module: nn.Module) -> PoolConfig:
    """Describe a PyTorch pooling module, with PyTorch's own defaults.

    An adaptive average to one element is the "global" one, which every runtime knows.
    `return_indices` is no part of a configuration: `qpool.torch.pool` reads it from the module.

    Parameters
    ----------
    module : torch.nn.Module
        A MaxPool, AvgPool, LPPool, AdaptiveAvgPool or AdaptiveMaxPool, in 1 to 3 dimensions.

    Returns
    -------
    PoolConfig

    Raises
    ------
    InputError
        For an option that qpool lacks, which it names, or a subclass with its own `forward`.

    Examples
    --------
    >>> import qpool.torch, torch
    >>> qpool.torch.config_of(torch.nn.AvgPool2d(3, 2, 1))
    PoolConfig('avg', 3, stride=2, padding=1, count_include_pad=True)
    """
    kind = kind_of(module)
    return kind.config(module, kind.rank)


def kind_of(module: object) -> ModuleKind:
    """The pooling class whose work a module does."""
    name = type(module).__name__
    for base, kind in KINDS.items():
        if isinstance(module, base):
            if type(module).forward is not base.forward:
                raise InputTypeError(
                    f"{name} has a forward of its own, so it may not pool as {base.__name__} "
                    "does: describe it with a PoolConfig"
                )
            return kind
    if isinstance(module, type):
        raise InputTypeError(f"pass an instance of {module.__name__}, and not the class")
    raise InputTypeError(
        f"{name} is not a pooling module that qpool knows: those are torch.nn's MaxPool, AvgPool, "
        "LPPool, AdaptiveAvgPool and AdaptiveMaxPool, in 1 to 3 dimensions"
    )


def _max(module: Any, rank: int) -> PoolConfig:
    padding, dilation = _sizes(module, "padding", rank), _sizes(module, "dilation", rank)
    return _windowed("max", module, rank, padding=padding, dilation=dilation)


def _average(module: Any, rank: int) -> PoolConfig:
    return _windowed(
        "avg",
        module,
        rank,
        padding=_sizes(module, "padding", rank),
        count_include_pad=module.count_include_pad,
        divisor_override=None if rank == 1 else module.divisor_override,
    )


def _norm(module: Any, rank: int) -> PoolConfig:
    op = {1.0: "sum", 2.0: "l2"}.get(as_float(module.norm_type, "norm_type"))
    if op is None:
        raise InputValueError(f"qpool lacks norm_type={module.norm_type}: it takes 1 or 2")
    if module.ceil_mode:
        raise InputValueError(
            "qpool lacks ceil_mode=True for an LPPool, where PyTorch scales a window that "
            "overhangs up to the full size"
        )
    return _windowed(op, module, rank)


def _adaptive_average(module: Any, rank: int) -> PoolConfig:
    config = PoolConfig("avg", "adaptive", output_size=module.output_size)
    if config.output_size in (1, (1,) * rank):
        return PoolConfig("avg", "global")
    return config


def _adaptive_max(module: Any, rank: int) -> PoolConfig:
    return PoolConfig("max", "adaptive", output_size=module.output_size)


def _windowed(op: str, module: Any, rank: int, **options: Any) -> PoolConfig:
    kernel, stride = _sizes(module, "kernel_size", rank), _sizes(module, "stride", rank)
    stride = None if stride == () else stride  # PyTorch's other way to say "the kernel's size"
    return PoolConfig(op, kernel, stride=stride, ceil_mode=module.ceil_mode, **options)


def _sizes(module: Any, attribute: str, rank: int) -> Any:
    """An attribute with a size for each axis. As in PyTorch, a sequence of one serves them all."""
    value = getattr(module, attribute)
    if not is_sequence(value):
        return None if value is None else as_int(value, attribute)
    sizes = tuple(as_int(size, f"each {attribute}") for size in value)
    return sizes[0] if len(sizes) == 1 and rank > 1 else sizes


_WINDOW = ("kernel_size", "stride", "ceil_mode")
_MAX = attrgetter(*_WINDOW, "padding", "dilation", "return_indices")
_AVERAGE_1D = attrgetter(*_WINDOW, "padding", "count_include_pad")
_AVERAGE = attrgetter(*_WINDOW, "padding", "count_include_pad", "divisor_override")
_NORM = attrgetter(*_WINDOW, "norm_type")
_ADAPTIVE_AVERAGE = attrgetter("output_size")
_ADAPTIVE_MAX = attrgetter("output_size", "return_indices")

KINDS: dict[Any, ModuleKind] = {
    nn.MaxPool1d: ModuleKind(1, _max, _MAX),
    nn.MaxPool2d: ModuleKind(2, _max, _MAX),
    nn.MaxPool3d: ModuleKind(3, _max, _MAX),
    nn.AvgPool1d: ModuleKind(1, _average, _AVERAGE_1D),
    nn.AvgPool2d: ModuleKind(2, _average, _AVERAGE),
    nn.AvgPool3d: ModuleKind(3, _average, _AVERAGE),
    nn.LPPool1d: ModuleKind(1, _norm, _NORM),
    nn.LPPool2d: ModuleKind(2, _norm, _NORM),
    nn.LPPool3d: ModuleKind(3, _norm, _NORM),
    nn.AdaptiveAvgPool1d: ModuleKind(1, _adaptive_average, _ADAPTIVE_AVERAGE),
    nn.AdaptiveAvgPool2d: ModuleKind(2, _adaptive_average, _ADAPTIVE_AVERAGE),
    nn.AdaptiveAvgPool3d: ModuleKind(3, _adaptive_average, _ADAPTIVE_AVERAGE),
    nn.AdaptiveMaxPool1d: ModuleKind(1, _adaptive_max, _ADAPTIVE_MAX),
    nn.AdaptiveMaxPool2d: ModuleKind(2, _adaptive_max, _ADAPTIVE_MAX),
    nn.AdaptiveMaxPool3d: ModuleKind(3, _adaptive_max, _ADAPTIVE_MAX),
}
