"""`pool` for adaptive windows, which are given by the output's size."""

from __future__ import annotations

from typing import Any, Literal, overload

from numpy.typing import DTypeLike

from qpool._core.arguments import Array
from qpool._core.config import Activation, OutputSize
from qpool._core.tensor import QuantParams
from qpool._execution.functions import run
from qpool.runtimes import Runtime


def adaptive_avg_pool(
    x: Any,
    output_size: OutputSize,
    *,
    activation: Activation = None,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Average down to a given size: `pool` with the op "avg" and an adaptive kernel.

    Parameters
    ----------
    x : array_like
        The input, with its axes in the order of `layout`.
    output_size : int, or sequence of int or None
        The number of outputs: one for all spatial axes, or one for each. None keeps an axis.
    activation : {"relu", "relu6", "relu_n1_to_1"} or (low, high), optional
        Real bounds to clamp the result to.
    layout, quant, out_quant, out_dtype, runtime, out, threads
        As for `pool`.

    Returns
    -------
    ndarray
        The output, in the input's layout.

    Examples
    --------
    >>> x = np.array([10, 20, 30, 40, 50], np.uint8).reshape(1, 5, 1)
    >>> qpool.adaptive_avg_pool(x, 3, layout="NWC").ravel().tolist()  # of 2, 3 and 2 cells
    [15, 30, 45]
    """
    window = ("avg", "adaptive", activation, True, output_size)
    y: Array = run(
        x, None, window, layout, quant, out_quant, out_dtype, runtime, False, out, threads
    )
    return y


@overload
def adaptive_max_pool(
    x: Any,
    output_size: OutputSize,
    *,
    activation: Activation = ...,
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
def adaptive_max_pool(
    x: Any,
    output_size: OutputSize,
    *,
    activation: Activation = ...,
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
def adaptive_max_pool(
    x: Any,
    output_size: OutputSize,
    *,
    activation: Activation = ...,
    layout: str = ...,
    quant: QuantParams | None = ...,
    out_quant: QuantParams | None = ...,
    out_dtype: DTypeLike | None = ...,
    runtime: str | Runtime = ...,
    return_indices: bool,
    out: Array | None = ...,
    threads: int | None = ...,
) -> Array | tuple[Array, Array]: ...
def adaptive_max_pool(
    x: Any,
    output_size: OutputSize,
    *,
    activation: Activation = None,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    return_indices: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array | tuple[Array, Array]:
    """Take maxima down to a given size: `pool` with the op "max" and an adaptive kernel.

    Parameters
    ----------
    x : array_like
        The input, with its axes in the order of `layout`.
    output_size : int, or sequence of int or None
        The number of outputs: one for all spatial axes, or one for each. None keeps an axis.
    activation : {"relu", "relu6", "relu_n1_to_1"} or (low, high), optional
        Real bounds to clamp the result to.
    layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads
        As for `pool`.

    Returns
    -------
    ndarray, or a pair of them
        As for `pool`.

    Examples
    --------
    >>> x = np.array([1, 5, 7, 2, 4], np.int8).reshape(1, 5, 1)
    >>> y, indices = qpool.adaptive_max_pool(x, 3, layout="NWC", return_indices=True)
    >>> y.ravel().tolist(), indices.ravel().tolist()
    ([5, 7, 4], [1, 2, 4])
    """
    window = ("max", "adaptive", activation, True, output_size)
    y: Array | tuple[Array, Array] = run(
        x, None, window, layout, quant, out_quant, out_dtype, runtime, return_indices, out, threads
    )
    return y
