"""`pool` for the commonest operations, with the options of `PoolConfig` as keywords."""

from __future__ import annotations

from typing import Any, Literal, overload

from numpy.typing import DTypeLike

from qpool._core.arguments import Array
from qpool._core.config import Activation, Padding, Sizes
from qpool._core.tensor import QuantParams
from qpool._execution.functions import run
from qpool.runtimes import Runtime


@overload
def max_pool(
    x: Any,
    kernel: Sizes | str,
    *,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    dilation: Sizes = ...,
    ceil_mode: bool = ...,
    count_include_pad: bool = ...,
    activation: Activation = ...,
    keep_dims: bool = ...,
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
def max_pool(
    x: Any,
    kernel: Sizes | str,
    *,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    dilation: Sizes = ...,
    ceil_mode: bool = ...,
    count_include_pad: bool = ...,
    activation: Activation = ...,
    keep_dims: bool = ...,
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
def max_pool(
    x: Any,
    kernel: Sizes | str,
    *,
    stride: Sizes | None = ...,
    padding: Padding = ...,
    dilation: Sizes = ...,
    ceil_mode: bool = ...,
    count_include_pad: bool = ...,
    activation: Activation = ...,
    keep_dims: bool = ...,
    layout: str = ...,
    quant: QuantParams | None = ...,
    out_quant: QuantParams | None = ...,
    out_dtype: DTypeLike | None = ...,
    runtime: str | Runtime = ...,
    return_indices: bool,
    out: Array | None = ...,
    threads: int | None = ...,
) -> Array | tuple[Array, Array]: ...
def max_pool(
    x: Any,
    kernel: Sizes | str,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    activation: Activation = None,
    keep_dims: bool = True,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    return_indices: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array | tuple[Array, Array]:
    """Take the largest element of each window: `pool` with the op "max".

    Parameters
    ----------
    x : array_like
        The input, with its axes in the order of `layout`.
    kernel : int, sequence of int, or "global"
        The window's size: one for all spatial axes, or one for each.
    stride : int or sequence of int, optional
        How far apart the windows start. The default is the kernel's size.
    padding : int, sequence, or {"valid", "same", "same_lower"}, default 0
        Cells added at the ends of each axis. See `PoolConfig`.
    dilation : int or sequence of int, default 1
        How far apart the taps of one window are.
    ceil_mode : bool, default False
        Whether to keep a last window that reaches past the padded input.
    count_include_pad : bool, default False
        As in `PoolConfig`. A max has no divisor to count padding in.
    activation : {"relu", "relu6", "relu_n1_to_1"} or (low, high), optional
        Real bounds to clamp the result to.
    keep_dims : bool, default True
        With False, a global pool drops its spatial axes, and gives shape (batch, channels).
    layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads
        As for `pool`.

    Returns
    -------
    ndarray, or a pair of them
        As for `pool`.

    Examples
    --------
    >>> x = np.array([1, 5, 7, 2], np.int8).reshape(1, 4, 1)
    >>> y, indices = qpool.max_pool(x, 2, layout="NWC", return_indices=True)
    >>> y.ravel().tolist(), indices.ravel().tolist()
    ([5, 7], [1, 2])
    """
    window = (
        "max",
        kernel,
        activation,
        keep_dims,
        None,
        stride,
        padding,
        dilation,
        ceil_mode,
        count_include_pad,
    )
    y: Array | tuple[Array, Array] = run(
        x, None, window, layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads
    )
    return y


def avg_pool(
    x: Any,
    kernel: Sizes | str,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
    activation: Activation = None,
    keep_dims: bool = True,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    return_indices: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Average each window: `pool` with the op "avg".

    Parameters
    ----------
    x : array_like
        The input, with its axes in the order of `layout`.
    kernel : int, sequence of int, or "global"
        The window's size: one for all spatial axes, or one for each.
    stride : int or sequence of int, optional
        How far apart the windows start. The default is the kernel's size.
    padding : int, sequence, or {"valid", "same", "same_lower"}, default 0
        Cells added at the ends of each axis. See `PoolConfig`.
    dilation : int or sequence of int, default 1
        How far apart the taps of one window are.
    ceil_mode : bool, default False
        Whether to keep a last window that reaches past the padded input.
    count_include_pad : bool, default False
        Whether the divisor counts padding as well as input elements.
    divisor_override : int, optional
        What to divide every window's sum by, in place of its number of elements.
    activation : {"relu", "relu6", "relu_n1_to_1"} or (low, high), optional
        Real bounds to clamp the result to.
    keep_dims : bool, default True
        With False, a global pool drops its spatial axes, and gives shape (batch, channels).
    layout, quant, out_quant, out_dtype, runtime, out, threads
        As for `pool`.
    return_indices : bool, default False
        Only a max has indices, so True is refused.

    Returns
    -------
    ndarray
        The output, in the input's layout.

    Examples
    --------
    >>> x = np.array([6, 12, 18], np.uint8).reshape(1, 3, 1)
    >>> window = {"stride": 1, "padding": 1, "layout": "NWC"}
    >>> qpool.avg_pool(x, 3, **window).ravel().tolist()
    [9, 12, 15]
    >>> qpool.avg_pool(x, 3, **window, count_include_pad=True).ravel().tolist()
    [6, 12, 10]
    """
    window = (
        "avg",
        kernel,
        activation,
        keep_dims,
        None,
        stride,
        padding,
        dilation,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )
    y: Array = run(
        x, None, window, layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads
    )
    return y


def global_avg_pool(
    x: Any,
    *,
    keep_dims: bool = True,
    activation: Activation = None,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    return_indices: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Average each channel of each sample: `pool` with the op "avg" and a global kernel.

    Parameters
    ----------
    x : array_like
        The input, with its axes in the order of `layout`.
    keep_dims : bool, default True
        With False, a global pool drops its spatial axes, and gives shape (batch, channels).
    activation : {"relu", "relu6", "relu_n1_to_1"} or (low, high), optional
        Real bounds to clamp the result to.
    layout, quant, out_quant, out_dtype, runtime, out, threads
        As for `pool`.
    return_indices : bool, default False
        Only a max has indices, so True is refused.

    Returns
    -------
    ndarray
        The output, in which each spatial axis has size 1 or is dropped.

    Examples
    --------
    >>> x = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)
    >>> qpool.global_avg_pool(x, keep_dims=False).tolist()
    [[3.0, 4.0]]
    """
    window = ("avg", "global", activation, keep_dims)
    y: Array = run(
        x, None, window, layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads
    )
    return y
