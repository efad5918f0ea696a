"""Inputs whose windows have chosen totals."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from qpool._analysis.probes import windows_with_sums
from qpool._core.arguments import Array
from qpool._core.geometry import Axis, ceil_div
from qpool._core.layer import Layer
from qpool._core.tensor import accumulators, value_range
from qpool._devices.rules.windows import Edge, Kind, kinds_of

_TIE_REPEATS = 3  # in a sweep: sums in float can round a tie both ways

# Takes a kind of window and a count, and gives that many totals.
Aim = Callable[[Kind, int, Generator], Array]


def aimed_inputs(layer: Layer, runs: int, aim: Aim, rng: Generator) -> Array:
    """Images in which windows that do not overlap have the totals that `aim` gives."""
    return _images(layer, runs, turns(layer, runs), aim, rng)


def swept_inputs(layer: Layer, runs: int, rng: Generator) -> Array:
    """Images with every total of every kind of window, or as many as `runs` can hold."""
    groups = _groups(layer)
    more = np.cumsum([0, *(_runs_for(group) - 1 for group in groups)])
    starts = np.arange(len(more)) + more * (runs - len(groups)) // max(more[-1], 1)
    shares = map(np.arange, starts[:-1], starts[1:])
    schedule = [(kind, own) for group, own in zip(groups, shares, strict=True) for kind in group]
    return _images(layer, runs, schedule, at_every_total, rng)


def sweep_runs(layer: Layer) -> tuple[int, int]:
    """Count the runs that reach every kind of window, and those that reach every total too."""
    groups = _groups(layer)
    return len(groups), sum(map(_runs_for, groups))


def _runs_for(kinds: list[Kind]) -> int:
    windows = (k.layer.channels * math.prod(len(edge.outputs) for edge in k.edges) for k in kinds)
    return int(max(map(ceil_div, map(sweep_length, kinds), windows)))


def _groups(layer: Layer) -> list[list[Kind]]:
    """Group the kinds of window, each cut down so that no two windows of a group overlap."""
    sides = zip(*(kind.edges for kind in kinds_of(layer)), strict=True)
    distinct = [list({edge[:3]: edge for edge in edges}.values()) for edges in sides]
    return [
        [Kind(layer, edges) for edges in itertools.product(*packings)]
        for packings in itertools.product(*map(_packings, distinct, layer.axes))
    ]


def _packings(edges: list[Edge], axis: Axis) -> list[list[Edge]]:
    """Lay windows side by side along an axis, again and again until each size has had a place."""
    packings, waiting = [], sorted(edges, key=lambda edge: len(edge.outputs))
    while waiting:
        is_taken, placed = np.zeros(axis.size, bool), [list[int]() for _ in waiting]
        for most in (1, axis.count):  # one window of each size comes first
            for edge, numbers in zip(waiting, placed, strict=True):
                for number, first in enumerate(edge.firsts.tolist()):
                    taps = is_taken[first :: axis.dilation][: edge.cells]
                    if len(numbers) < most and not taps.any():
                        taps[:] = True
                        numbers.append(number)
        pairs = list(zip(waiting, placed, strict=True))
        packings.append([_only(edge, numbers) for edge, numbers in pairs if numbers])
        waiting = [edge for edge, numbers in pairs if not numbers]
    return packings


def _only(edge: Edge, numbers: list[int]) -> Edge:
    return edge._replace(outputs=edge.outputs[numbers], firsts=edge.firsts[numbers])


def _images(
    layer: Layer, runs: int, schedule: list[tuple[Kind, Array]], aim: Aim, rng: Generator
) -> Array:
    low, high = value_range(layer.dtype)
    levels = rng.integers(low, high, (runs, layer.channels, *[1] * len(layer.axes)), endpoint=True)
    plane = tuple(axis.size for axis in layer.axes)
    noise = rng.integers(-32, 33, (runs, layer.channels, *plane), np.int8)
    x = np.clip(levels.astype(np.int32) + noise, low, high).astype(layer.dtype)
    for kind, chosen in schedule:
        images = x[chosen]
        shape = images[:, :, *kind.taps].shape
        totals = rng.permutation(aim(kind, math.prod(shape) // kind.cells, rng))
        images[:, :, *kind.taps] = rows_with_totals(kind, totals, rng).reshape(shape)
        x[chosen] = images
    return np.ascontiguousarray(np.moveaxis(x, 1, layer.src.layout.index("C")))


def turns(layer: Layer, runs: int) -> list[tuple[Kind, Array]]:
    """Each kind of window, with the runs that aim at it. Kinds that overlap share the runs."""
    kinds = list(map(_apart, kinds_of(layer)))
    if all(axis.stride >= axis.span for axis in layer.axes):
        return [(kind, np.arange(runs)) for kind in kinds]
    whole, *borders = kinds
    order = np.arange(runs) % (2 * len(borders) or 1)
    own = [(kind, np.flatnonzero(order == 2 * at + 1)) for at, kind in enumerate(borders)]
    return [(whole, np.arange(runs)), *(turn for turn in own if len(turn[1]))]


def _apart(kind: Kind) -> Kind:
    """Those of its windows that do not overlap."""
    edges = []
    for edge, axis in zip(kind.edges, kind.layer.axes, strict=True):
        kept, free = [], 0
        for number, first in enumerate(edge.firsts.tolist()):
            if first >= free:
                kept.append(number)
                free = first + (edge.cells - 1) * axis.dilation + 1
        edges.append(_only(edge, kept))
    return kind._replace(edges=tuple(edges))


def rows_with_totals(kind: Kind, totals: Array, rng: Generator) -> Array:
    low, high = value_range(kind.layer.dtype)
    if kind.layer.op != "max":
        return windows_with_sums(rng, totals, kind.cells, low, high)
    rows = rng.integers(low, totals[:, None], (len(totals), kind.cells), endpoint=True)
    rows[np.arange(len(totals)), rng.integers(0, kind.cells, len(totals))] = totals
    return np.asarray(rows)


def every_total(kind: Kind) -> range:
    return accumulators(kind.layer.dtype, kind.cells, is_max=kind.layer.op == "max")


def thresholds(kind: Kind, fraction: float) -> tuple[Array, Array]:
    """The totals nearest to each output plus `fraction`, and how many LSBs they miss it by."""
    layer, every, facts = kind.layer, every_total(kind), kind.facts()
    divisor = facts["padded" if facts["is_counted"] else "cells"] if layer.op == "avg" else 1
    unit = layer.out_scale / layer.scale * divisor
    low, high = value_range(layer.dst.dtype)
    outputs = np.unique(np.linspace(low - 1, high, 2**10).round()) + fraction - layer.out_zero_point
    wanted = outputs * unit + layer.zero_point * (1 if layer.op == "max" else kind.cells)
    wanted = wanted[(every[0] <= wanted) & (wanted <= every[-1])]
    if not len(wanted):
        wanted = np.array([every[0]], np.float64)
    return np.rint(wanted).astype(np.int64), np.abs(np.rint(wanted) - wanted) / unit


def at_hard_totals(kind: Kind, count: int, rng: Generator) -> Array:
    """For learning a rule: on and beside ties and whole numbers, anywhere, and at both ends."""
    every, eighth = every_total(kind), count // 8
    parts = [np.resize([every[0], every[-1]], max(count // 16, min(2, count)))]
    for fraction, size in ((0.5, 2 * eighth), (0, count // 5)):
        totals, misses = thresholds(kind, fraction)
        nearest = totals[np.lexsort((rng.random(len(totals)), misses.round(4)))]
        parts.append(
            np.resize(nearest[: max(len(nearest) // 2, 1)], size if fraction else size // 2)
        )
        # A coarse reciprocal shows first on the largest totals, from one side or the other.
        outer = np.append(totals[:6], totals[-6:])
        beside = np.where(
            rng.random(size) < 0.75, rng.choice(outer, size), rng.choice(totals, size)
        )
        parts.append(beside + np.resize([-1, 1, 0], size))
    parts.append(rng.integers(every.start, every.stop, count))
    return np.asarray(np.concatenate(parts)[:count].clip(every[0], every[-1]))


def sweep_length(kind: Kind) -> int:
    if kind.layer.op == "max":  # which has no sum to round in several ways
        return 2 * len(every_total(kind))
    return len(every_total(kind)) + _TIE_REPEATS * 2 * len(thresholds(kind, 0.5)[0])


def at_every_total(kind: Kind, count: int, rng: Generator) -> Array:
    """For measuring a pool: all totals or, if they are too many, those nearest to a threshold."""
    every = every_total(kind)
    edges = np.concatenate([rng.permutation(thresholds(kind, part)[0]) for part in (0.5, 0)])
    if count >= len(every):
        wanted = np.concatenate([np.arange(every.start, every.stop), np.tile(edges, _TIE_REPEATS)])
        return np.append(wanted[:count], rng.choice(wanted, max(count - len(wanted), 0)))
    reach = np.arange(1, count // len(edges) // 2 + 2)
    offsets = np.array([0, -1, 1, 0, *np.stack([-reach - 1, reach + 1], axis=1).ravel()])
    near = np.append([every[0], every[-1]], (edges + offsets[:, None]).ravel())
    return np.asarray(near[:count].clip(every[0], every[-1]))
