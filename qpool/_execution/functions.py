"""Pooling in one call, with the plans of recent calls kept."""

from __future__ import annotations

import marshal
from functools import lru_cache
from types import NoneType
from typing import Any, Literal, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_array
from qpool._core.config import PoolConfig
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._execution.layer import PoolingLayer
from qpool.runtimes import Runtime
from qpool.runtimes._registry import is_built_in

_CACHED_LAYERS = 128
_by_call: dict[tuple[Any, ...], PoolingLayer] = {}  # for a call just like an earlier one

# PoolConfig's arguments, unchecked: the op, the kernel, and then as many of `_OPTIONS` as needed.
Window = tuple[Any, ...]
_OPTIONS = (
    *("activation", "keep_dims", "output_size", "stride", "padding", "dilation"),
    *("ceil_mode", "count_include_pad", "divisor_override"),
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

    The plans of the last 128 layers for built-in runtimes are reused, at any batch size. A runtime
    of your own is asked afresh on each call, so a change to it shows at once. To plan once, make a
    `PoolingLayer`.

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
    out_dtype : dtype_like, optional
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
    result: Array | tuple[Array, Array] = run(
        x, config, None, layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads
    )
    return result


def run(
    x: Any,
    config: PoolConfig | None,
    window: Window | None,
    layout: str,
    quant: QuantParams | None,
    out_quant: QuantParams | None,
    out_dtype: DTypeLike | None,
    runtime: str | Runtime,
    return_indices: bool,
    out: Array | None,
    threads: int | None,
) -> Any:
    """`pool`, by a `config` or else a `window`. Making a config takes longer than a small pool."""
    if type(x) is not np.ndarray:
        x = as_array(x)
    try:
        # marshal tells (1, 1) from (1, True) and (1, 1.0), and copies what a list holds now.
        call: tuple[Any, ...] = (
            x.shape,
            runtime,
            x.dtype,
            config,
            window and marshal.dumps(window, 2),
            layout,
            quant,
            out_quant,
            out_dtype,
            return_indices,
            type(return_indices),
            threads,
            type(threads),
        )
        layer = _by_call.get(call)
    except (TypeError, ValueError):  # an argument that cannot be a key
        call, layer = (), None
    if layer is not None:
        return layer(x, out)

    if window is not None and not _is_plain(window):  # marshal takes NumPy's numbers for bytes
        options = (layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads)
        return run(x, _config_of(window), None, *options)
    is_kept = bool(call) and is_built_in(runtime)
    known = _at_any_batch(x.shape[1:], call[1:]) if is_kept and x.ndim else []
    layer = next(iter(known), None)
    if layer is None or not layer._serves_batch(len(x)):
        config = config if window is None else _config_of(window)
        layer = PoolingLayer(
            TensorInfo(x.shape, x.dtype, layout, quant),
            cast(PoolConfig, config),
            out_quant=out_quant,
            out_dtype=out_dtype,
            runtime=runtime,
            return_indices=return_indices,
            threads=threads,
        )
        known[:] = [layer]
    if is_kept:
        if len(_by_call) >= _CACHED_LAYERS:
            _by_call.clear()
        _by_call[call] = layer
    return layer(x, out)


@lru_cache(maxsize=_CACHED_LAYERS)
def _at_any_batch(*call_less_its_batch: Any) -> list[PoolingLayer]:
    """A place for the layer that was planned last for such a call."""
    return []


def _config_of(window: Window) -> PoolConfig:
    op, kernel, *options = window
    return PoolConfig(op, kernel, **dict(zip(_OPTIONS, options, strict=False)))


def _is_plain(values: Window | list[Any]) -> bool:
    """Whether these are all of Python's own types, which marshal keeps apart."""
    return all(
        type(each) in (int, bool, str, float, NoneType)
        or (type(each) in (tuple, list) and _is_plain(each))
        for each in values
    )
