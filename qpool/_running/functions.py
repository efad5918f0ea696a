"""Pooling in one call."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from qpool._descriptions.arguments import Array, as_array
from qpool._descriptions.config import Activation, Padding, PoolConfig, Sizes
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._running.layer import PoolingLayer
from qpool.runtimes import Runtime

_CACHED_LAYERS = 128


@lru_cache(maxsize=_CACHED_LAYERS, typed=True)
def _layer(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    config: PoolConfig,
    layout: str,
    quant: QuantParams | None,
    out_quant: QuantParams | None,
    out_dtype: DTypeLike | None,
    runtime: str | Runtime,
    return_indices: bool,
    threads: int | None,
) -> PoolingLayer:
    return PoolingLayer(
        TensorInfo(shape, dtype, layout, quant),
        config,
        out_quant=out_quant,
        out_dtype=out_dtype,
        runtime=runtime,
        return_indices=return_indices,
        threads=threads,
    )


@overload
def pool(
    x: Any,
    config: PoolConfig,
    *,
    layout: str = ...,
    quant: QuantParams | None = ...,
    out_quant: QuantParams | None = ...,
    out_dtype: DTypeLike | None = ...,
    runtime: str | Runtime = ...,
    return_indices: Literal[False] = ...,
    out: Array | None = ...,
    threads: int | None = ...,
) -> Array: ...
@overload
def pool(
    x: Any, config: PoolConfig, *, return_indices: Literal[True], **options: Any
) -> tuple[Array, Array]: ...
@overload
def pool(x: Any, config: PoolConfig, *, return_indices: bool, **options: Any) -> Any: ...
def pool(  # type: ignore[misc]
    x: Any,
    config: PoolConfig,
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    return_indices: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Any:
    """Pool `x` as `runtime` does, and return `y`, or `(y, indices)`.

    Raises `ValidationError` exactly when `validate` is false. Recent plans are reused.
    """
    x = as_array(x)
    key: Any = (x.shape, x.dtype, config, layout, quant, out_quant, out_dtype, runtime)
    try:
        layer = _layer(*key, return_indices, threads)
    except TypeError:  # an argument cannot be hashed: plan without the cache, which names it
        layer = _layer.__wrapped__(*key, return_indices, threads)
    return layer(x, out)


def max_pool(
    x: Any,
    kernel: Sizes | str,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    activation: Activation = None,
    **options: Any,
) -> Any:
    """`pool` with the op "max". `options` are the other keywords of `PoolConfig` and `pool`."""
    window = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _pool_with(x, "max", kernel, activation=activation, **window, **options)


def avg_pool(
    x: Any,
    kernel: Sizes | str,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    activation: Activation = None,
    **options: Any,
) -> Any:
    """`pool` with the op "avg". `options` are the other keywords of `PoolConfig` and `pool`."""
    window = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    options.update(count_include_pad=count_include_pad, activation=activation)
    return _pool_with(x, "avg", kernel, **window, **options)


def global_avg_pool(
    x: Any, *, keep_dims: bool = True, activation: Activation = None, **options: Any
) -> Any:
    """The mean of each channel. `options` are the keywords of `pool`."""
    return pool(
        x, PoolConfig("avg", "global", keep_dims=keep_dims, activation=activation), **options
    )


def _pool_with(x: Any, op: str, kernel: Sizes | str, **options: Any) -> Any:
    window = {
        name: options.pop(name) for name in PoolConfig.__dataclass_fields__ if name in options
    }
    return pool(x, PoolConfig(op, kernel, **window), **options)
