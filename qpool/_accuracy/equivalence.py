"""Whether two runtimes agree on every input of a layer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from qpool._accuracy.converting import port_for
from qpool._accuracy.job import Job, TooLargeError
from qpool._accuracy.port import Port, Window, telling_spans
from qpool._accuracy.probes import probes
from qpool._accuracy.proof import Prover
from qpool._accuracy.response import Response
from qpool._descriptions.arguments import Array
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.plan import Exact
from qpool._descriptions.tensor import QuantParams, TensorInfo, scales_of
from qpool.runtimes import Runtime

_PROBES = 12
# Warnings of a behaviour that qpool does not imitate.
_NOT_IMITATED = ("not-modelled", "max-floor", "float16-sum")


@dataclass(frozen=True, eq=False)
class Equivalence:
    """A verdict with its reason. True only if the verdict is "equal"."""

    verdict: Literal["equal", "different", "unknown"]
    reason: str
    counterexample: Array | None = field(default=None, repr=False)  #: an input, if "different"
    index: tuple[int, ...] | None = None  #: an output element that differs on it
    # Float averages with the same windows and divisors: "unknown", but only by rounding error.
    _is_close: bool = field(default=False, repr=False)

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


def equivalent(
    src: TensorInfo,
    config: PoolConfig,
    a: str | Runtime,
    b: str | Runtime,
    *,
    out_quant: QuantParams | None = None,
    convert: bool = False,
) -> Equivalence:
    """Prove that runtimes `a` and `b` agree on all inputs, or find one on which they differ.

    With `convert`, each gets the layer as a model converter would hand it over.
    """
    job = Job(src, config, out_quant)
    return decide(port_for(job, a, convert), port_for(job, b, convert))


def decide(a: Port, b: Port) -> Equivalence:
    for port in (a, b):
        if port.refusal:
            return Equivalence("unknown", f"{port.name} cannot run the layer: {port.refusal}")
    if a.runtime is b.runtime and a.handed == b.handed:
        return Equivalence("equal", "they are the same runtime")
    for problem in (*a.warnings, *b.warnings):
        if problem.code in _NOT_IMITATED:
            return Equivalence("unknown", problem.message)
    if None in a.job.src.shape[1:]:
        return Equivalence("unknown", f"it depends on the unknown sizes in {a.job.src.shape}")
    try:
        return _decide_by_windows(a, b)
    except TooLargeError as error:
        return Equivalence("unknown", f"they seem to differ, but {error}")


def _decide_by_windows(a: Port, b: Port) -> Equivalence:
    if a.counts != b.counts:
        reason = f"{a.name} gives {_sizes(a)} outputs a channel, and {b.name} {_sizes(b)}"
        return Equivalence("different", reason, a.job.blank_input())
    if 0 in a.counts or not a.layer.channels:
        return Equivalence("equal", "the output is empty")
    spans = telling_spans(a, b)
    pairs = [pair for along in spans for pair in along.values()]
    if any(one.taps != other.taps for one, other in pairs):
        return _search(a, b, "their windows lie in different places")
    edges = {port.axes if port.plan.outside == "edge" else None for port in (a, b)}
    if a.plan.dtype != b.plan.dtype or len(edges) > 1:
        return _search(a, b, "they take the maximum over different values")
    if not a.job.is_integer or a.plan.reduction == "squares":
        return _decide_alike(a, b, all(one.divisor == other.divisor for one, other in pairs))

    prover = Prover()
    kinds = [{(len(x.taps), *x[1:], *y[1:]): (x, y) for x, y in along.values()} for along in spans]
    # Windows wholly inside come first, since they make the plainest examples.
    for kind in itertools.product(
        *([v for _, v in sorted(k.items(), reverse=True)] for k in kinds)
    ):
        windows = [Window.of(side) for side in zip(*kind, strict=True)]
        for channel in _telling_channels(a, b):
            responses = Response(a.plan, windows[0], channel), Response(b.plan, windows[1], channel)
            if (cells := prover.differing_window(*responses)) is not None:
                x = a.job.blank_input()
                view = windows[0].view(x, a.job.src.layout)[..., channel]
                view[...] = cells.astype(x.dtype).reshape(view.shape)
                if (found := _shown(a, b, x)) is not None:
                    return found
                prover.doubt = "they differ on a total that no input was found to reach"
    if prover.doubt:
        return Equivalence("unknown", prover.doubt)
    return Equivalence("equal", "they agree on every reachable total, divisor and channel")


def _decide_alike(a: Port, b: Port, divide_alike: bool) -> Equivalence:
    """For results that are no function of an integer total, only the same rule proves anything."""
    if not divide_alike:
        return _search(a, b, "their divisors differ")
    if (a.plan.arithmetic, a.plan.outside) != (b.plan.arithmetic, b.plan.outside):
        return _search(a, b, "they treat the scales or the borders differently")
    if not np.array_equal(a.plan.bounds or (), b.plan.bounds or ()):
        return _search(a, b, "they clamp to different bounds")
    if a.job.is_integer:
        return Equivalence("equal", "they follow the same rule")
    if a.plan.reduction == "max" and a.plan.keeps_values:
        return Equivalence("equal", "they take the maximum of the same cells, if those are finite")
    reason = "windows and divisors agree, but each runtime adds floats in an order of its own"
    return Equivalence("unknown", reason, _is_close=True)


def _telling_channels(a: Port, b: Port) -> Iterator[int]:
    rules = [port.plan.arithmetic for port in (a, b)]
    quants = [q for rule in rules if isinstance(rule, Exact) for q in (rule.quant, rule.out_quant)]
    if any(len(scales_of(quant)) > 1 for quant in (*quants, a.layer.dst.quant)):
        return iter(range(a.layer.channels))
    return iter(sorted({*a.plan.bands, *b.plan.bands}))


def _search(a: Port, b: Port, why: str) -> Equivalence:
    for _, x in itertools.islice(probes(a, np.random.default_rng(0)), _PROBES):
        if (found := _shown(a, b, x, f"{why}: ")) is not None:
            return found
    return Equivalence("unknown", f"{why}, yet no input was found that shows it")


def _shown(a: Port, b: Port, x: Array, why: str = "") -> Equivalence | None:
    """The verdict, if `x` really gives different outputs."""
    ours, theirs = a.run(x), b.run(x)
    if not (differs := a.departures(x, ours, theirs)).any():
        return None
    at = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
    reason = f"{why}{a.name} gives {ours[at]} where {b.name} gives {theirs[at]}"
    return Equivalence("different", reason, x, at)


def _sizes(port: Port) -> str:
    return "x".join(map(str, port.counts))
