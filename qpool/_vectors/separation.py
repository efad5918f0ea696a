"""Finds the inputs that tell runtimes apart, so that a device's outputs are a fingerprint."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from qpool import runtimes
from qpool._converting.converter import on_runtime
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._core.arguments import Array
from qpool._proof.differences import mismatches
from qpool._proof.equivalence import decide

_Pair = tuple[RuntimeLayer, RuntimeLayer]


def rivals_of(target: RuntimeLayer) -> list[RuntimeLayer]:
    """The layer on every runtime that has bytes for it, as written and as converted."""
    rivals = []
    for name in runtimes.names():
        written = on_runtime(target.spec, name, convert=False)
        converted = on_runtime(target.spec, name, convert=True)
        rivals += [written, converted] if converted.translations else [written]
    return [rival for rival in rivals if rival.has_bytes]


class Lookalikes:
    """The pairs, among a target and its rivals, that no input has told apart so far."""

    def __init__(self, target: RuntimeLayer, rivals: list[RuntimeLayer]) -> None:
        self._target = target
        # The target's pairs come first, and so do their counterexamples.
        self._pairs: list[_Pair] = list(itertools.combinations([target, *rivals], 2))

    def names(self) -> tuple[str, ...]:
        """The other runtimes that have given the target's outputs."""
        alike = (b.name for a, b in self._pairs if a is self._target)
        return tuple(name for name in dict.fromkeys(alike) if name != self._target.name)

    def split_by(self, x: Array) -> bool:
        """Drops the pairs that differ on `x`, and says whether there were any."""
        distinct: dict[object, Array] = {}
        outputs = {}
        for side in dict.fromkeys(itertools.chain.from_iterable(self._pairs)):
            y = side.run(x)
            # Equal outputs share one array, which spares both memory and comparisons.
            outputs[side] = distinct.setdefault((y.shape, y.tobytes()), y)
        before = len(self._pairs)
        self._pairs = [(a, b) for a, b in self._pairs if _agree(a, x, outputs[a], outputs[b])]
        return len(self._pairs) < before

    def counterexamples(self) -> Iterator[Array]:
        """An input for each pair that can be shown to differ, and is still alike at its turn.

        The caller passes each one that it keeps to `split_by`.
        """
        # A runtime that is proved equal to an earlier one needs no proofs of its own.
        duplicates = set()
        for a, b in list(self._pairs):
            if a in duplicates or b in duplicates or (a, b) not in self._pairs:
                continue
            found = decide(a, b)
            if found.verdict == "equal":
                duplicates.add(b)
            elif found.counterexample is not None:
                yield found.counterexample


def _agree(target: RuntimeLayer, x: Array, own: Array, other: Array) -> bool:
    if own is other:
        return True
    if own.dtype.kind != "f" or own.shape != other.shape:
        return False
    return not mismatches(target, x, own, other).any()
