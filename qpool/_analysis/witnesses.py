"""Inputs that show two runtimes to differ, each confirmed by running both."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qpool._analysis.differences import mismatches
from qpool._analysis.probes import blank_input, input_limits, probes
from qpool._core.arguments import Array
from qpool._core.tensor import channels_last
from qpool._execution.chain import Chain

_PROBES = 12  # inputs to try where no proof applies
# Whole images are pooled while they take no more taps than this. Past it, single windows are.
_TAPS_OF_A_SMALL_LAYER = 2**22
_ELEMENTS_FOR_SINGLE_WINDOWS = 2**25  # in all, over the windows that are tried


class Witness(NamedTuple):
    """An input, an output element, and the value of that element on each runtime."""

    x: Array
    position: tuple[int, ...]  # in the output
    values: tuple[Any, Any]


def witness_in_window(
    a: Chain, b: Chain, x: Array, position: Sequence[int], channel: int | None = None
) -> Witness | None:
    """Where the two differ on `x` at one spatial position: in `channel`, or else in the first."""
    ours, theirs = a.output_at(x, position), b.output_at(x, position)
    differs = mismatches(a, x, ours, theirs, run=partial(a.output_at, position=position))
    channel = int(differs.argmax()) if channel is None else channel
    if not differs[channel]:
        return None
    along_axes = iter(position)
    outer = {"N": 0, "C": channel}
    index = tuple(outer[axis] if axis in outer else next(along_axes) for axis in a.out_layout)
    if _needs_whole_batch(a, b):
        x = np.broadcast_to(x, (a.layer.batch, *x.shape[1:]))
    return Witness(x, index, (ours[channel], theirs[channel]))


def _needs_whole_batch(a: Chain, b: Chain) -> bool:
    """Whether one image alone might run on another kernel than the stated batch does."""
    return a.layer.batch > 1 and (a.depends_on_batch or b.depends_on_batch)


def search(a: Chain, b: Chain, suspects: Sequence[Sequence[int]]) -> Witness | None:
    """Try seeded inputs. In a large layer, only the windows at the `suspects` are looked at."""
    outputs = a.layer.channels * math.prod(a.counts)
    taps = outputs * max(a.layer.largest_window, b.layer.largest_window)
    inputs = a.layer.channels * a.layer.plane_cells
    if max(taps, inputs) > _TAPS_OF_A_SMALL_LAYER or _needs_whole_batch(a, b):
        return _search_windows(a, b, suspects)
    for _, x in itertools.islice(probes(a, np.random.default_rng(0)), _PROBES):
        ours, theirs = a.output(x), b.output(x)
        differs = mismatches(a, x, ours, theirs)
        if differs.any():
            index = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
            return Witness(x, index, (ours[index], theirs[index]))
    return None


def _search_windows(a: Chain, b: Chain, suspects: Sequence[Sequence[int]]) -> Witness | None:
    x, elements_left = blank_input(a.spec), _ELEMENTS_FOR_SINGLE_WINDOWS
    for position in suspects:
        regions = [target.window(position).view(x, a.spec.src.layout) for target in (a, b)]
        for _ in _fillings(a, x, *regions):
            if found := witness_in_window(a, b, x, position):
                return found
            elements_left -= x.size // 8 + sum(
                region.size for region in regions
            )  # it may be copied
            if elements_left < 0:
                return None
    return None


def _fillings(target: Chain, x: Array, ours: Array, theirs: Array) -> Iterator[None]:
    """Fill two windows of `x`, which may overlap, in each of several telling ways in turn."""
    low, high = input_limits(target)
    for first, second in ((ours, theirs), (theirs, ours)):
        # An element that only one runtime reads then stands out.
        first[...] = high
        second[...] = low
        yield
    ours[...] = theirs[...] = high  # shows another divisor
    yield
    channels_last(x, target.spec.src.layout)[0, ..., 0] = high  # shows an element read from outside
    ours[...] = low
    yield
    rng = np.random.default_rng(0)
    ours[...] = rng.integers(low, high, ours.shape, np.int32, endpoint=True)
    yield
