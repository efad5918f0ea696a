"""Chooses the inputs: the usual cases, and counterexamples for the runtimes that those miss."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qpool import runtimes
from qpool._analysis.deployment import deploy
from qpool._analysis.differences import mismatches
from qpool._analysis.equivalence import decide
from qpool._analysis.probes import MAX_MADE_ELEMENTS, TooLargeError, blank_input, probes
from qpool._core.arguments import Array
from qpool._execution.chain import Chain

_USUAL_CASES = 12


class Case(NamedTuple):
    aim: str
    input: Array


class Choice(NamedTuple):
    cases: list[Case]
    alike: tuple[str, ...]  # the other runtimes that give the target's outputs for the cases
    is_complete: bool  # no counterexample was left out


def choose_cases(target: Chain, count: int | None, seed: int) -> Choice:
    """Exactly `count` cases; or without it, the usual ones and then all the counterexamples."""
    affordable = MAX_MADE_ELEMENTS // blank_input(target.spec).size
    usual_count = count or _USUAL_CASES
    if usual_count > affordable:
        raise TooLargeError(f"{usual_count:,} such inputs have over {MAX_MADE_ELEMENTS:,} elements")
    aimed = probes(target, np.random.default_rng(seed))
    usual = [Case(aim, x) for aim, x in itertools.islice(aimed, usual_count)]

    lookalikes = Lookalikes(target, rivals_of(target))
    # Later cases only repeat the first ones' aims, so they are not run on every runtime.
    needed = {n for n, case in enumerate(usual[:_USUAL_CASES]) if lookalikes.split_by(case.input)}
    room = count or affordable
    further: list[Case] = []
    is_complete = True
    for x in lookalikes.counterexamples():
        if len(needed) + len(further) == room:
            is_complete = False
            break
        lookalikes.split_by(x)
        further.append(Case("counterexample", x))

    # Where there is no room for both, the last cases that told nothing apart give way.
    spare = [n for n in reversed(range(len(usual))) if n not in needed]
    displaced = set(spare[: max(len(usual) + len(further) - room, 0)])
    kept = [case for n, case in enumerate(usual) if n not in displaced]
    return Choice(kept + further, lookalikes.names(), is_complete)


_Pair = tuple[Chain, Chain]


def rivals_of(target: Chain) -> list[Chain]:
    """The layer on every runtime that has bytes for it, as written and as converted."""
    rivals = []
    for name in runtimes.names():
        written = deploy(target.spec, name, convert=False)
        converted = deploy(target.spec, name, convert=True)
        rivals += [written, converted] if converted.translations else [written]
    return [rival for rival in rivals if rival.has_bytes]


class Lookalikes:
    """The pairs, among a target and its rivals, that no input has told apart so far."""

    def __init__(self, target: Chain, rivals: list[Chain]) -> None:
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
            y = side.output(x)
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


def _agree(target: Chain, x: Array, own: Array, other: Array) -> bool:
    if own is other:
        return True
    if own.dtype.kind != "f" or own.shape != other.shape:
        return False
    return not mismatches(target, x, own, other).any()
