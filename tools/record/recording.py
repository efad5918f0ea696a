"""The recording loops, and the call that turns a case into a verdict. Live tests share it."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from corpus import Arrays, Case, Corpus, destinations
from drawing import INPUT_BYTES, Rng, chance, draw_input
from host import is_arm
from isolation import fill_fresh_memory, in_child

SEED = 20261
# How many cases of each kind a corpus holds. Undefined ones are kept as they come, up to theirs.
QUOTAS = {"arrays": 350, "accepted": 110, "undefined": 15, "rejected": 125}
OUTPUT_BYTES = 2 * INPUT_BYTES
HEAP_FILLS = (0x5A, 0xC3)
MESSAGE_LENGTH = 220
UNSPOILED_CASES = 400
WARM_UP_CASES = 30

Run = Callable[[Case, np.ndarray], Arrays]
Undefined = Callable[[Case, list[int]], str | None]


@dataclass(frozen=True)
class Library:
    """One library, set up one way: how to call it, and which cases to ask it."""

    #: The name of its corpus.
    name: str
    #: The version and how it ran, for the corpus's header.
    recorded_with: str
    #: Pools an input as the case says, or raises `Rejected`.
    run: Run
    #: An ordinary case. The flag asks for one that is too large to store.
    draw: Callable[[Rng, bool], Case]
    #: Pushes a case to the edge of what the library allows, in place.
    spoil: Callable[[Rng, Case], None]
    #: Why an accepted case with this result shape has no defined output, or None.
    undefined: Undefined


def random_stream(seed: int, name: str) -> Rng:
    """Each name draws its own cases from the same seed."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def observe(library: Library, case: Case, x: np.ndarray) -> tuple[Case, Arrays]:
    """The case with the library's verdict added, and the library's outputs."""
    return observe_run(library.run, case, x, library.undefined)


def observe_run(
    run: Run, case: Case, x: np.ndarray, undefined: Undefined | None = None
) -> tuple[Case, Arrays]:
    """As `observe`, for a recorder that draws its cases in a way of its own."""

    def run_over_each_fill() -> list[Arrays]:
        results = []
        for fill in HEAP_FILLS:
            fill_fresh_memory(fill)
            results.append(run(case, x.copy()))
        return results

    outcome = in_child(run_over_each_fill)
    if outcome.state == "rejected":
        return {**case, "accepted": False, "error": tidy(outcome.value)}, {}
    if outcome.state == "crashed":
        what = "hangs" if outcome.value == "SIGALRM" else f"crash: {outcome.value}"
        return {**case, "accepted": True, "undefined": what}, {}

    first, second = outcome.value
    observed = {**case, "accepted": True, "result_shape": list(first["y"].shape)}
    if case.get("indices") and "indices" not in first:
        observed["undefined"] = "garbage: the indices output is never made"
    elif undefined and (why := undefined(case, observed["result_shape"])):
        observed["undefined"] = why
    elif any(first[name].tobytes() != second[name].tobytes() for name in first):
        observed["undefined"] = "garbage: the output changes from run to run"
    return observed, first


def tidy(message: str) -> str:
    """One short line, without the folders of the machine that built the library."""
    message = re.sub(r"(?<![\w.])(/[\w.+-]+)+/", "", message)
    return " ".join(message.split())[:MESSAGE_LENGTH]


def kind_of(case: Case) -> str:
    if not case["accepted"]:
        return "rejected"
    return "undefined" if "undefined" in case else "accepted"


def write_corpus(name: str, recorded_with: str, fill: Callable[[Corpus, Rng], None]) -> None:
    """Has `fill` add the cases, and saves them, for each folder and seed that was asked for."""
    for folder, seed in destinations(SEED):
        corpus = Corpus(name, recorded_with, folder)
        fill(corpus, random_stream(seed, name))
        corpus.save()
        print(f"{name}: {len(corpus.cases)} cases in {folder}", flush=True)


def add_ordinary(corpus: Corpus, run: Run, case: Case, x: np.ndarray) -> None:
    """Adds a case with its arrays. The library must accept it, and give a defined output."""
    case, arrays = observe_run(run, case, x)
    if kind_of(case) != "accepted":
        raise RuntimeError(f"an ordinary case failed: {case}")
    corpus.add(case, x=x, **arrays)


def record(library: Library) -> None:
    """Writes the library's corpus: first the cases with arrays, then those with a verdict alone."""

    def fill(corpus: Corpus, rng: Rng) -> None:
        add_outputs(library, corpus, rng)
        add_verdicts(library, corpus, rng)

    if is_arm():
        warm_up(library)
    write_corpus(library.name, library.recorded_with, fill)


def record_unspoiled(name: str, recorded_with: str, run: Run, draw: Callable[[Rng], Case]) -> None:
    """Writes a corpus that seeks no refusals. Every case that has a defined output stores it."""

    def fill(corpus: Corpus, rng: Rng) -> None:
        for _ in range(UNSPOILED_CASES):
            case = draw(rng)
            x = draw_input(rng, case)
            case, arrays = observe_run(run, case, x)
            if kind_of(case) == "accepted":
                corpus.add(case, x=x, **arrays)
            else:
                corpus.add(case)

    write_corpus(name, recorded_with, fill)


def warm_up(library: Library) -> None:
    """Runs some cases in this process, once a child has survived them.

    An emulator translates code when it first runs, and a child's translations end with the child.
    Those made here are inherited by every child.
    """
    rng = random_stream(SEED, "warm-up")
    for _ in range(WARM_UP_CASES):
        case = library.draw(rng, False)
        x = draw_input(rng, case)
        observed, _ = observe(library, case, x)
        if kind_of(observed) == "accepted":
            library.run(case, x)


def add_outputs(library: Library, corpus: Corpus, rng: Rng) -> None:
    while len(corpus.cases) < QUOTAS["arrays"]:
        case = library.draw(rng, False)
        x = draw_input(rng, case)
        case, arrays = observe(library, case, x)
        is_small = sum(array.nbytes for array in arrays.values()) <= OUTPUT_BYTES
        if kind_of(case) == "accepted" and arrays["y"].size > 0 and is_small:
            corpus.add(case, x=x, **arrays)


def add_verdicts(library: Library, corpus: Corpus, rng: Rng) -> None:
    wanted = dict(QUOTAS)
    while wanted["accepted"] > 0 or wanted["rejected"] > 0:
        case = library.draw(rng, chance(rng, 0.25))
        if chance(rng, 0.9):
            library.spoil(rng, case)
        case, _ = observe(library, case, draw_input(rng, case))
        if wanted[kind_of(case)] > 0:
            wanted[kind_of(case)] -= 1
            corpus.add(case)
