"""Passes a tensor to the compiled loops of `quantize` and `dequantize`."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.checks import require_sound_quant
from qpool._core.errors import InputValueError
from qpool._core.geometry import ceil_div
from qpool._core.tensor import INTEGER_DTYPES, QuantParams, scales_of, zero_points_of
from qpool._dispatch.isa import enabled_isas
from qpool._native.quantizing import Conversion

# A loop runs over items of one channel, or over a table with an entry for each item. Either must
# be this long to fill vectors.
_SHORTEST_RUN = 16
_SHORTEST_TABLE = 512
_ENDLESS_RUN = 2**62
_BUFFER_ITEMS = 8192


def converted(source: Array, quant: QuantParams, dtype: np.dtype[Any]) -> Array:
    """`source` quantized to an integer `dtype`, or else dequantized. `quant.axis` is one it has."""
    if source.flags.c_contiguous:
        return _in_c_order(source, quant, quant.axis, dtype)
    # The result's axes lie in memory as those of `source` do, so that both are walked in order.
    order = sorted(range(source.ndim), key=lambda axis: -abs(source.strides[axis]))
    axis = None if quant.axis is None else order.index(quant.axis % source.ndim)
    return _in_c_order(source.transpose(order), quant, axis, dtype).transpose(np.argsort(order))


def _in_c_order(source: Array, quant: QuantParams, axis: int | None, dtype: np.dtype[Any]) -> Array:
    channels, run = 1, _ENDLESS_RUN
    if axis is not None:
        channels, *inner_sizes = source.shape[axis:]
        run = max(math.prod(inner_sizes), 1)
    conversion = _prepared(source.dtype, dtype, quant, channels, run, "avx2" in enabled_isas())
    target = np.empty(source.shape, dtype)
    if conversion.takes(source, target):
        is_converted = conversion.run(source, target, 0)
    else:
        is_converted = _run_through_buffers(conversion, source, target)
    if not is_converted:
        raise InputValueError("x holds NaN, which no integer stands for")
    return target


@lru_cache(maxsize=16)
def _prepared(
    source: np.dtype[Any],
    target: np.dtype[Any],
    quant: QuantParams,
    channels: int,
    run: int,
    with_avx2: bool,
) -> Conversion:
    """The loop for a tensor whose channels follow each other with `run` items each."""
    quantizes = target.kind != "f"
    real, stored = (source, target) if quantizes else (target, source)
    require_sound_quant(quant, stored, channels)
    parameters = np.array([scales_of(quant), zero_points_of(quant)], np.float64)
    if run < _SHORTEST_RUN:
        periods = ceil_div(_SHORTEST_TABLE, channels * run)
        parameters, run = np.tile(parameters.repeat(run, axis=1), periods), 1
    # A dtype that has no loop goes through one that holds its values, or else through float64.
    fits_float32 = np.can_cast(real, np.float32) if quantizes else real == np.float32
    real = np.dtype(np.float32 if fits_float32 else np.float64)
    stored = np.dtype(stored.name if stored.name in INTEGER_DTYPES else np.float64)
    with np.errstate(over="ignore", under="ignore"):
        return Conversion(real, stored, parameters, run, quantizes=quantizes, with_avx2=with_avx2)


def _run_through_buffers(conversion: Conversion, source: Array, target: Array) -> bool:
    """For arrays that are strided, unaligned, byte-swapped, or of a dtype that has no loop."""
    # NumPy's annotations misspell the flag "contig".
    pieces = np.nditer(  # type: ignore[call-overload]
        np.atleast_1d(source, target),  # NumPy 1 leaves the buffer of a 0-d array unfilled
        flags=["buffered", "external_loop", "zerosize_ok"],
        op_flags=[["readonly", "contig", "aligned"], ["writeonly", "contig", "aligned"]],
        op_dtypes=[conversion.source_dtype, conversion.target_dtype],
        order="C",
        casting="same_kind",
        buffersize=_BUFFER_ITEMS,
    )
    with np.errstate(all="ignore"), pieces:
        return all(conversion.run(read, written, pieces.iterindex) for read, written in pieces)
