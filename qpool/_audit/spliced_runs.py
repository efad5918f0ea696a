"""Runs a model for all the targets at once, each with its own bytes at the pools."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from qpool._audit.splices import Splice
from qpool._core.arguments import Array
from qpool.models._inference.network import Key
from qpool.models._inference.samples import Batch
from qpool.models._inference.stages import Cutter


class SplicedModel:
    """A model in stages: one up to each splice, and the last up to the output."""

    def __init__(self, cutter: Cutter, splices: Iterable[Splice], output: Key) -> None:
        self._splices = sorted(splices, key=lambda splice: cutter.turn_of(splice.source))
        self._output = output
        goals = [*(splice.source for splice in self._splices), output]
        self._stages = cutter.stages(goals, (splice.result for splice in self._splices))

    def outputs(self, batch: Batch, runtimes: set[str]) -> Iterator[tuple[set[str], Array]]:
        """The output of each run, with the runtimes that shared it.

        Runtimes share a run up to the first pool at which their bytes differ, on this batch.
        """
        waiting = [(0, runtimes, batch.tensors)]
        while waiting:
            number, sharers, tensors = waiting.pop()
            tensors = self._stages[number].run(tensors)
            if number == len(self._splices):
                yield sharers, tensors[self._output]
                continue
            splice = self._splices[number]
            for names, result in splice.outcomes(tensors[splice.source], batch, sharers):
                waiting.append((number + 1, names, {**tensors, splice.result: result}))
