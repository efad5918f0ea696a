"""Runs a vector loop on memory whose channels lie the other way round.

The loops are fastest with the channels last. So a plan with the channels first is pooled a group of
channels at a time, each moved into scratch and back. The same moves fill up a narrow pixel to a
vector, and serve a *swapped* input: an array of the layer's shape whose memory is in the other
layout.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from qpool._core.arithmetic import Exact
from qpool._core.geometry import interior
from qpool._core.plan import Plan
from qpool._dispatch.buffered import buffered_kernel
from qpool._dispatch.loops import (
    BINNED,
    BOX,
    FLAT,
    NARROWEST_VECTOR_BYTES,
    PACKED,
    Loop,
    in_order,
    is_global,
)
from qpool._dispatch.vectors import Fallback, vector_kernel, vector_reduction
from qpool._native import calls

# A group's input and output should share the first-level cache, if one vector of channels can.
_GROUP_BYTES = 24 << 10
_MOST_SCRATCH_BYTES = 32 << 20  # for each thread
_MOVED_BYTES_PER_NANOSECOND = 40
_LONG_ROW_BYTES, _LONG_ROW_BYTES_WITHOUT_BORDERS = 1024, 64
_LONG_FLAT_ROW_ELEMENTS = 128
_BOX_MOST_CHANNELS, _BOX_MOST_COLUMN_BYTES = 4, 256
_LONGEST_RUNNING_SIDE = 257
_TALL_WINDOW_BYTES = 512  # from here on "binned" is faster, where it applies
_FEWEST_BYTES_READ_FOR_A_PIXEL = 256  # by a direct loop, whose windows overlap


class Side(NamedTuple):
    """`Side` in `transposed.h`."""

    pixels: int
    item_bytes: int
    is_planar: bool


class Inner(NamedTuple):
    """A kernel that pools `group` channels at a time: as a batch of planes, or as one image."""

    kernel: calls.Kernel
    group: int
    pools_planes: bool
    loop: Loop | None = None  # None if it is the layer's own, or "buffered"


class TransposedBinding(NamedTuple):
    """What a `TransposedKernel` needs."""

    loop: calls.CompiledLoop
    inner: Inner
    input: Side
    output: Side
    channels: int
    nanoseconds_to_move: float  # for one group
    fallback: Fallback  # redoes a call that meets NaN or overflows


@cache
def transposing_loop(build: str) -> calls.CompiledLoop | None:
    return calls.find_loop(build, "transposed", reduction="", dtype="")


def transposed_kernel(build: str, plan: Plan) -> calls.Kernel | None:
    """A kernel for planes or for narrow pixels, or None where moving them would not pay."""
    if plan.numbering or (plan.channels_last and not _repays_spare_channels(plan)):
        return None
    if _is_faster_flat(build, plan):
        return None
    if _treats_channels_alike(plan) and _is_faster_in_planes(build, plan):
        return None
    group = _group(build, plan)
    if group * _channel_bytes(plan) > _MOST_SCRATCH_BYTES:
        return None
    inner = _with_channels_last(build, plan, group)
    return inner and _bind(build, plan, inner, reads_planes=not plan.channels_last)


def swapped_kernel(
    build: str, plan: Plan, own: calls.Kernel, own_loop: Loop | None, is_forced: bool
) -> calls.Kernel | None:
    """A kernel that gives the bytes of `own` for a swapped input, or None if there is none."""
    if isinstance(own, calls.TransposedKernel):
        inner = own.binding.inner
        own_loop = inner.loop
    elif isinstance(own, calls.VectorKernel) and not plan.numbering:
        group = plan.channels if plan.channels_last else _group(build, plan)
        inner = Inner(own, group, pools_planes=not plan.channels_last)
    else:
        return None
    # Whole pixels are read where they lie, and planes a group at a time.
    group = _group(build, plan) if plan.channels_last else plan.channels
    other = None if is_forced else _with_channels_last(build, plan, group)
    if other and _round_alike(plan, own_loop, other.loop):
        inner = other
    return _bind(build, plan, inner, reads_planes=plan.channels_last)


def _round_alike(plan: Plan, loop: Loop | None, other: Loop | None) -> bool:
    """Whether two loops give the same bits. A float sum depends on the order of its taps."""
    if plan.dtype.kind != "f" or plan.reduction == "max":
        return True
    if loop is None or other is None:
        return False
    # The loops for global and large windows choose their order by the number of channels.
    is_same = loop is other and not (is_global(plan) or loop.sums_in_doubles)
    return is_same or (loop.adds_in_order and other.adds_in_order)


def _has_few_channels(plan: Plan) -> bool:
    return plan.channels * plan.dtype.itemsize < NARROWEST_VECTOR_BYTES


def _is_faster_flat(build: str, plan: Plan) -> bool:
    """Whether "flat" or "box" takes the plan, and the channels are few or, for a max, rows long."""
    if plan.reduction != "max":
        # A short row may fill only a narrower vector.
        kernels = (vector_kernel(each, BOX, plan) for each in _builds_from(build))
        return _has_few_channels(plan) and not _outruns_box(plan) and any(kernels)
    is_long = plan.axes[-1].size >= _LONG_FLAT_ROW_ELEMENTS
    return (_has_few_channels(plan) or is_long) and vector_kernel(build, FLAT, plan) is not None


def _outruns_box(plan: Plan) -> bool:
    """Whether a 2-D loop on filled pixels beats "box", which reads each of a window's rows."""
    if len(plan.axes) != 2 or max(axis.kernel for axis in plan.axes) > _LONGEST_RUNNING_SIDE:
        return False
    column_bytes = plan.axes[0].kernel * plan.channels * plan.dtype.itemsize
    return plan.channels > _BOX_MOST_CHANNELS or column_bytes > _BOX_MOST_COLUMN_BYTES


def _is_faster_in_planes(build: str, plan: Plan) -> bool:
    if is_global(plan) and vector_reduction(plan):
        return True
    if _has_few_channels(plan):
        return not _repays_spare_channels(plan)
    if plan.max_elements * plan.dtype.itemsize >= _TALL_WINDOW_BYTES:
        return vector_kernel(build, BINNED, plan) is not None
    return _has_long_rows(plan) and vector_kernel(build, PACKED, plan) is not None


def _has_long_rows(plan: Plan) -> bool:
    """Whether the loop "packed" would be faster. It takes each window at a border by itself."""
    columns = plan.axes[-1]
    row_bytes = columns.size * plan.dtype.itemsize
    if len(interior(columns)) == columns.count and plan.max_elements <= 4:
        return row_bytes >= _LONG_ROW_BYTES_WITHOUT_BORDERS
    return columns.is_regular and plan.max_elements <= 9 and row_bytes >= _LONG_ROW_BYTES


def _repays_spare_channels(plan: Plan) -> bool:
    """Whether too few channels for any vector gain from being filled up to one."""
    if not _has_few_channels(plan):
        return False
    inputs, outputs = _pixels(plan)
    reads = outputs * plan.max_elements * plan.channels * plan.dtype.itemsize
    return reads >= _FEWEST_BYTES_READ_FOR_A_PIXEL * inputs and _treats_channels_alike(plan)


def _treats_channels_alike(plan: Plan) -> bool:
    arithmetic = plan.arithmetic
    quants = (arithmetic.quant, arithmetic.out_quant) if isinstance(arithmetic, Exact) else ()
    return (
        len(plan.bands) == 1
        and all(quant is None or quant.axis is None for quant in quants)
        and all(len(bound) == 1 for bound in plan.bounds or ())
    )


def _group(build: str, plan: Plan) -> int:
    """How many channels to pool at a time: whole vectors, in groups of nearly the same size."""
    if not _treats_channels_alike(plan):
        return plan.channels
    if _repays_spare_channels(plan):
        return NARROWEST_VECTOR_BYTES // plan.dtype.itemsize
    lanes = _loop_of(build).lanes // plan.dtype.itemsize
    vectors = math.ceil(plan.channels / lanes)
    groups = math.ceil(vectors / max(_GROUP_BYTES // (lanes * _channel_bytes(plan)), 1))
    return min(math.ceil(vectors / groups) * lanes, plan.channels)


def _with_channels_last(build: str, plan: Plan, group: int) -> Inner | None:
    """The first loop that takes pixels of `group` channels, in that build or a narrower one."""
    plan = replace(plan, channels=group, channels_last=True)
    for each, loop in in_order(_builds_from(build)):
        if kernel := vector_kernel(each, loop, plan):
            return Inner(kernel, group, pools_planes=False, loop=loop)
    kernel = buffered_kernel(build, plan)
    is_compiled = isinstance(kernel, calls.VectorKernel)  # NumPy may have to finish it
    return Inner(kernel, group, pools_planes=False) if kernel and is_compiled else None


def _builds_from(build: str) -> list[str]:
    builds = list(calls.ISA_OF_BUILD)
    return builds[builds.index(build) :]


def _loop_of(build: str) -> calls.CompiledLoop:
    loop = transposing_loop(build)
    assert loop is not None, "the widest build of each instruction set has every loop"
    return loop


def _pixels(plan: Plan) -> tuple[int, int]:
    """Those of the input, and those of the output."""
    inputs = math.prod(axis.size for axis in plan.axes)
    return inputs, math.prod(axis.count for axis in plan.axes)


def _channel_bytes(plan: Plan) -> int:
    """The bytes of one channel, in the input and the output together."""
    inputs, outputs = _pixels(plan)
    return inputs * plan.dtype.itemsize + outputs * plan.out_dtype.itemsize


def _bind(build: str, plan: Plan, inner: Inner, reads_planes: bool) -> calls.Kernel:
    inputs, outputs = _pixels(plan)
    binding = TransposedBinding(
        _loop_of(build),
        inner,
        input=Side(inputs, plan.dtype.itemsize, is_planar=reads_planes),
        output=Side(outputs, plan.out_dtype.itemsize, is_planar=not plan.channels_last),
        channels=plan.channels,
        nanoseconds_to_move=inner.group * _channel_bytes(plan) / _MOVED_BYTES_PER_NANOSECOND,
        fallback=Fallback(plan),
    )
    return calls.TransposedKernel(binding)
