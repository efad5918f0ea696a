"""A pool's measured output for each total, in each size of window."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.layer import Layer
from qpool._devices.probes.aiming import every_total
from qpool._devices.rules.search import channel_bands
from qpool._devices.rules.windows import Kind, kinds_of


class Table(NamedTuple):
    """Runs of totals with one output. Totals between two runs were not tried."""

    firsts: Array
    lasts: Array
    outputs: Array

    @property
    def is_complete(self) -> bool:
        return bool((self.firsts[1:] == self.lasts[:-1] + 1).all())

    def bounds(self, totals: Array) -> tuple[Array, Array]:
        """The least and the greatest output for each total."""
        before = self.outputs[(self.firsts.searchsorted(totals, "right") - 1).clip(0)]
        after = self.outputs[self.lasts.searchsorted(totals).clip(max=len(self.lasts) - 1)]
        return np.minimum(before, after), np.maximum(before, after)


# By the first channel of a band: a table for each of `kinds_of` the layer.
Tables = dict[int, tuple[Table, ...]]


def tables_of(layer: Layer, x: Array, y: Array) -> Tables:
    """Empty unless the outputs are a function of the total, in each band of channels."""
    seen = [
        (kind, kind.totals(kind.elements(x)), kind.results(y).astype(np.int64))
        for kind in kinds_of(layer)
    ]
    for bands in _bands_to_try(layer):
        tables = {
            first: tuple(
                _table(
                    kind, *(each.reshape(len(x), layer.channels, -1)[:, first:end] for each in own)
                )
                for kind, *own in seen
            )
            for first, end in zip(bands, (*bands[1:], None), strict=True)
        }
        if all(None not in each for each in tables.values()):
            return tables  # type: ignore[return-value]
    return {}


def _bands_to_try(layer: Layer) -> Iterator[tuple[int, ...]]:
    if any(end.quant and end.quant.axis is not None for end in (layer.src, layer.dst)):
        yield tuple(range(layer.channels))
        return
    tails = channel_bands(layer.channels)
    yield from dict.fromkeys([(0,), *((0, first) for first in tails[1:]), tails])


def _table(kind: Kind, totals: Array, outputs: Array) -> Table | None:
    every = every_total(kind)
    places, is_seen = totals.ravel() - every.start, np.zeros(len(every), bool)
    by_total = np.empty(len(every), np.int64)
    by_total[places], is_seen[places] = outputs.ravel(), True
    if not (is_seen[0] and is_seen[-1]) or (by_total[places] != outputs.ravel()).any():
        return None
    totals, outputs = np.flatnonzero(is_seen) + every.start, by_total[is_seen]
    steps = np.diff(outputs)
    if (steps < 0).any() and not is_seen.all():  # so nothing bounds the totals that were not tried
        return None
    lasts = np.append(np.flatnonzero(steps), len(steps))
    return Table(totals[np.append(0, lasts[:-1] + 1)], totals[lasts], outputs[lasts])
