"""Chooses the inputs: the usual cases, and counterexamples for the runtimes that those miss."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from qpool._converting.runtime_layer import RuntimeLayer
from qpool._core.arguments import Array
from qpool._proof.probes import MAX_MADE_ELEMENTS, TooLargeError, blank_input, probes
from qpool._vectors.separation import Lookalikes, rivals_of

_USUAL_CASES = 12


class Case(NamedTuple):
    aim: str
    input: Array


class Choice(NamedTuple):
    cases: list[Case]
    alike: tuple[str, ...]  # the other runtimes that give the target's outputs for the cases
    is_complete: bool  # no counterexample was left out


def choose_cases(target: RuntimeLayer, count: int | None, seed: int) -> Choice:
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
