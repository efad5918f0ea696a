"""Pooling in one call, with the plans of recent calls kept."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_array
from qpool._core.config import PoolConfig
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._execution.layer import PoolingLayer
from qpool.runtimes import Runtime
from qpool.runtimes._registry import is_built_in

_CACHED_LAYERS = 128


class _NotShared(Exception):
    """Keeps a plan out of the cache: a user's runtime may answer differently next time."""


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
    x: Any,
    config: PoolConfig,
    *,
    layout: str = ...,
    quant: QuantParams | None = ...,
    out_quant: QuantParams | None = ...,
    out_dtype: DTypeLike | None = ...,
    runtime: str | Runtime = ...,
    return_indices: Literal[True],
    out: Array | None = ...,
    threads: int | None = ...,
) -> tuple[Array, Array]: ...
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
    return_indices: bool,
    out: Array | None = ...,
    threads: int | None = ...,
) -> Array | tuple[Array, Array]: ...
def pool(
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
) -> Array | tuple[Array, Array]:
    """Pool an array, exactly or as another runtime would.

    The last 128 plans for built-in runtimes are reused. A runtime of your own is asked afresh on
    each call, so a change to it shows at once. To plan once, make a `PoolingLayer`.

    Parameters
    ----------
    x : array_like
        The input, with its axes in the order of `layout`.
    config : PoolConfig
        The operation and its window.
    layout : {"NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW"}, default "NHWC"
        The order of the axes: N is the batch, C the channels, and D, H and W are pooled.
    quant : QuantParams, optional
        The input's scale and zero point. Without them, integers stand for themselves.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype, optional
        The output's dtype. The default is the input's.
    runtime : str or Runtime, default "exact"
        Whose checks, shapes and rounding to follow. See `qpool.runtimes.names()`.
    return_indices : bool, default False
        Whether a max also gives the position of each maximum.
    out : ndarray, optional
        An array of the output's shape and dtype, to write to and return.
    threads : int, optional
        The most threads to use. The default is `QPOOL_NUM_THREADS`, or else the number of cores
        that the process may use.

    Returns
    -------
    y : ndarray
        The output, in the input's layout.
    indices : ndarray
        Only with `return_indices`. For "exact", each is a row-major position in one channel of
        one sample, as `max_unpool` takes them.

    Raises
    ------
    ValidationError
        If the runtime cannot run the layer, which is exactly when `validate` is false.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.uint8).reshape(1, 2, 2, 1)
    >>> config = qpool.PoolConfig("avg", 2)
    >>> qpool.pool(x, config).item()  # 2.5 goes to the even neighbour
    2
    >>> qpool.pool(x, config, quant=qpool.QuantParams(0.1), runtime="tflite").item()
    3
    """
    x = as_array(x)
    request: tuple[Any, ...] = (
        runtime,
        x.shape,
        x.dtype,
        config,
        layout,
        quant,
        out_quant,
        out_dtype,
        return_indices,
        threads,
    )
    layer = None
    try:
        layer = _cached_layer(*request)
    except _NotShared:
        pass
    except TypeError:
        if _is_hashable(request):  # so the error came from planning, and not from the cache
            raise
    if layer is None:  # for a user's runtime, or an argument that cannot be hashed
        layer = _new_layer(*request)
    result: Array | tuple[Array, Array] = layer(x, out)
    return result


def _new_layer(
    runtime: str | Runtime,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    config: PoolConfig,
    layout: str,
    quant: QuantParams | None,
    out_quant: QuantParams | None,
    out_dtype: DTypeLike | None,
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


# Typed, so that `threads=1.0` is refused even when the layer for `threads=1` is in the cache.
@lru_cache(maxsize=_CACHED_LAYERS, typed=True)
def _cached_layer(runtime: str | Runtime, *description: Any) -> PoolingLayer:
    """A layer that later calls share. The runtime is checked here, so that a hit pays nothing."""
    if not is_built_in(runtime):
        raise _NotShared
    return _new_layer(runtime, *description)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
