"""A job on one runtime. Its arrays keep the job's layout, whatever the runtime was handed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qpool._accuracy.job import Job, channels_last
from qpool._descriptions.arguments import Array
from qpool._descriptions.geometry import Axis, distinct_outputs, taps_below
from qpool._descriptions.layer import Layer, output_layout
from qpool._descriptions.plan import Plan
from qpool._descriptions.status import Problem
from qpool._running.layer import PoolingLayer
from qpool._running.lowering import divisors_along, plan_for, stored_bounds
from qpool.runtimes import Runtime, get

# What two sound float kernels may differ by, relative to the same pooling of |x|.
_FLOAT_TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-13}


class Span(NamedTuple):
    """A window along one axis."""

    taps: range  # those on the input
    divisor: int
    is_whole: bool


class Window(NamedTuple):
    taps: tuple[range, ...]
    cells: int
    divisor: int
    is_whole: bool

    @classmethod
    def of(cls, spans: Iterable[Span]) -> Window:
        taps, divisors, wholes = zip(*spans, strict=True)
        return cls(taps, math.prod(map(len, taps)), math.prod(divisors), all(wholes))

    def view(self, x: Array, layout: str) -> Array:
        """Its cells, as [image, *position, channel]."""
        slices = (slice(r.start, r.stop, r.step) if r else slice(0) for r in self.taps)
        return channels_last(x, layout)[(slice(None), *slices)]


class Port:
    """`handed` is the job as the runtime gets it, and `translations` says how that differs."""

    def __init__(
        self,
        job: Job,
        runtime: str | Runtime,
        handed: Job | None = None,
        translations: tuple[str, ...] = (),
    ) -> None:
        self.job, self.handed, self.translations = job, handed or job, translations
        self._review = self.handed.review(runtime)
        self.runtime, self.status = self._review.runtime, self._review.status
        self.name, self.dst = self.runtime.name, self._review.dst  # `dst` is as handed
        self.out_layout = output_layout(job.src, job.config)

    @property
    def refusal(self) -> str | None:
        errors = (each.message for each in self.status.problems if each.severity == "error")
        return "; ".join(errors) or None

    @property
    def translated(self) -> str:
        """The translations in brackets, to end a sentence."""
        return f" ({', '.join(self.translations)})" if self.translations else ""

    @property
    def warnings(self) -> tuple[Problem, ...]:
        return tuple(each for each in self.status.problems if each.severity == "warning")

    @property
    def layer(self) -> Layer:
        assert self._review.layer
        return self._review.layer

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.layer.axes[2 - len(self.job.src.layout) :]

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.axes)

    @cached_property
    def plan(self) -> Plan:
        return replace(plan_for(self.layer, self.runtime), **self._own_activation)

    @cached_property
    def _own_activation(self) -> dict[str, Any]:
        """The bounds of an activation that was taken out of the layer, to follow it."""
        if self.handed.config.activation == self.job.config.activation:
            return {}
        return {"bounds": stored_bounds(replace(self.layer, config=self.job.config), get("exact"))}

    @cached_property
    def _tables(self) -> list[tuple[Array, Array, Array]]:
        return [
            (distinct_outputs(a), taps_below(a, 0), divisors_along(self.layer, self.runtime, a))
            for a in self.axes
        ]

    def span(self, number: int, output: int) -> Span:
        axis, (outputs, skips, divisors) = self.axes[number], self._tables[number]
        at = outputs.searchsorted(output, "right") - 1
        first = output * axis.stride - axis.before + int(skips[at]) * axis.dilation
        taps = range(first, first + int(axis.cells[at]) * axis.dilation, axis.dilation or 1)
        return Span(taps, int(divisors[at]), len(taps) == axis.kernel)

    def window(self, position: Iterable[int]) -> Window:
        return Window.of(self.span(*pair) for pair in enumerate(position))

    @cached_property
    def _prepared(self) -> PoolingLayer:
        with warnings.catch_warnings():  # the status carries them
            warnings.simplefilter("ignore", RuntimeWarning)
            return self.handed.prepare(self.runtime)

    def run(self, x: Array) -> Array:
        ours, theirs = self.job.src.layout, self.handed.src.layout
        extra_axes = tuple(range(1, 1 + len(theirs) - len(ours)))
        x = np.expand_dims(channels_last(x, ours), extra_axes)
        result = self._prepared(np.moveaxis(x, -1, theirs.index("C")))
        y: Array = channels_last(result[0] if self.handed.return_indices else result, theirs)
        if bounds := self._own_activation.get("bounds"):
            y = np.clip(y, *(bound.astype(y.dtype) for bound in bounds))
        if self.job.config.keep_dims:
            y = np.moveaxis(y.squeeze(extra_axes), -1, ours.index("C"))
        return np.ascontiguousarray(y)

    def outputs(self, x: Array) -> dict[str, Array]:
        """The output, with the indices if the job asks for them. Such a job is never converted."""
        if not self.job.return_indices:
            return {"output": self.run(x)}
        return dict(zip(("output", "indices"), self._prepared(x), strict=True))

    def departures(self, x: Array, own: Array, other: Array) -> Array:
        """Where `other` is not this port's output `own`: for floats, beyond rounding error."""
        differs = unequal(own, other)
        if own.dtype.kind != "f" or (self.layer.op == "max" and x.dtype == own.dtype):
            return differs
        with np.errstate(all="ignore"):
            size = np.maximum(np.abs(own), self.run(np.abs(x)) if x.dtype.kind == "f" else 0)
            allowed = _FLOAT_TOLERANCES[own.dtype.name] * size.astype(np.float64)
            allowed = np.where(np.isfinite(allowed), allowed, 0) + np.finfo(own.dtype).tiny
            return np.asarray(differs & ~(np.abs(np.subtract(own, other, dtype=float)) <= allowed))


def unequal(a: Array, b: Array) -> Array:
    return np.asarray((a != b) & ~((a != a) & (b != b)))


def telling_spans(a: Port, b: Port) -> list[dict[int, tuple[Span, Span]]]:
    """Per axis, both ports' windows at enough outputs to stand for all. The counts must agree."""
    spans = []
    for number, axes in enumerate(zip(a.axes, b.axes, strict=True)):
        firsts = np.union1d(*map(distinct_outputs, axes))
        outputs = np.union1d(firsts, firsts + 1)  # a second one shows the stride
        outputs = outputs[outputs < axes[0].count]
        spans.append({at: (a.span(number, at), b.span(number, at)) for at in outputs.tolist()})
    return spans
