"""One output element, step by step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from qpool._accuracy.converting import Runtimes, ports_for
from qpool._accuracy.job import Job, of_channel
from qpool._accuracy.port import Port, Window, unequal
from qpool._accuracy.response import Response
from qpool._accuracy.tables import Table, Tabular
from qpool._descriptions.arguments import Array, as_array, as_int, is_sequence
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.tensor import QuantParams, TensorInfo

# The step that each of these warnings spoils.
_STEPS_OF_WARNINGS = {
    "max-wrong-sign": "maximum",
    "edge-read": "window",
    "padding-raw-zero": "padding",
    "sum-wraps": "sum",
    "float32-precision": "sum",
    "quant-ignored": "scaling",
    "offset-rounded": "scaling",
    "rounded-twice": "rounding",
    "mean-biased": "rounding",
}
_SHOWN_CELLS = 64


@dataclass(frozen=True)
class Outcome:
    """One runtime's value, or None if it has none. `step` is where it parts from `exact`.

    The steps are "refusal", "shape", "window", "padding", "maximum", "sum", "divisor", "scaling",
    "rounding" and "activation". It is None where the values agree.
    """

    value: float | None
    step: str | None = None
    reason: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Tabular):
    """How `exact` reaches one output, and what each runtime makes of it."""

    index: tuple[int, ...]
    op: str
    window: Array  #: the input cells, as stored
    total: float  #: their sum or maximum; for `l2` and `rms`, the squares less the zero point
    divisor: int
    exact_value: Fraction | float  #: in the output's stored units, before rounding and clamping
    results: dict[str, Outcome]

    def _table(self) -> Table:
        cells = self.window.ravel()[:_SHOWN_CELLS]
        shown = " ".join(map(str, cells)) + " ..." * (self.window.size > _SHOWN_CELLS)
        total = {"max": "maximum", "l2": "sum of squares", "rms": "sum of squares"}
        divisor = f", divisor {self.divisor}" * (self.op in ("avg", "rms"))
        title = (
            f"output {self.index}, window {'x'.join(map(str, self.window.shape))}: {shown}\n"
            f"{total.get(self.op, 'sum')} {self.total}{divisor}, "
            f"exact value {float(self.exact_value):.12g}"
        )
        groups: dict[Outcome, list[str]] = {}
        for name, outcome in self.results.items():
            groups.setdefault(outcome, []).append(name)
        rows = [
            [", ".join(names), str(each.value), each.step or "", each.reason]
            for each, names in groups.items()
            if each.step != "refusal"
        ]
        notes = [f"{n} refuses: {o.reason}" for n, o in self.results.items() if o.step == "refusal"]
        return Table(title, ["runtimes", "result", "parts at", "because"], rows, notes)


def explain(
    x: Any,
    config: PoolConfig,
    index: Sequence[int],
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    runtimes: Runtimes = None,
    convert: bool = False,
) -> Explanation:
    """Trace the output element at `index`, and say where each runtime parts from `exact`."""
    x = as_array(x)
    job = Job(TensorInfo(x.shape, x.dtype, layout, quant), config, out_quant)
    return explain_job(job, x, index, runtimes, convert)


def explain_job(
    job: Job, x: Array, index: Sequence[int], runtimes: Runtimes, convert: bool
) -> Explanation:
    exact = Port(job, "exact")
    element = _Element(exact, x, _checked_index(index, exact.run(x).shape))
    results = {
        name: element.outcome(port) for name, port in ports_for(job, runtimes, convert).items()
    }
    return Explanation(
        element.index,
        exact.layer.op,
        element.cells.copy(),
        element.total,
        element.window.divisor,
        element.value,
        results,
    )


def _checked_index(index: Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    if not is_sequence(index) or len(index) != len(shape):
        raise InputValueError(
            f"index must have one entry for each axis of the output {shape}: {index}"
        )
    pairs = [(as_int(at, "each index"), size) for at, size in zip(index, shape, strict=True)]
    if not all(-size <= at < size for at, size in pairs):
        raise InputValueError(
            f"index {tuple(at for at, _ in pairs)} lies outside the output {shape}"
        )
    return tuple(at % size for at, size in pairs)


class _Element:
    def __init__(self, exact: Port, x: Array, index: tuple[int, ...]) -> None:
        self.exact, self.index, self.x = exact, index, x[index[0] : index[0] + 1]
        places = dict(zip(exact.out_layout, index, strict=True))
        self.channel = places["C"]
        self.position = [places.get(a, 0) for a in exact.job.src.layout if a not in "NC"]
        self.window = exact.window(self.position)
        self.cells = self.window.view(self.x, exact.job.src.layout)[0, ..., self.channel]
        self.result = exact.run(self.x)[(0, *index[1:])]
        with np.errstate(all="ignore"):
            self.total, self.value = self._total_and_value()

    def _total_and_value(self) -> tuple[float, Fraction | float]:
        layer, divisor = self.exact.layer, self.window.divisor
        scale, zero_point = of_channel(layer.src.quant, self.channel)
        out_scale, out_zero_point = of_channel(layer.dst.quant, self.channel)
        cells = self.cells.astype(np.float64 if layer.is_float else np.int64)
        if layer.op in ("l2", "rms"):
            total = np.square(cells - zero_point).sum().item()
            return total, math.sqrt(total / divisor) * scale / out_scale + out_zero_point
        total = (cells.max() if layer.op == "max" else cells.sum()).item()
        centred = total - zero_point * (1 if layer.op == "max" else cells.size)
        return total, centred * Fraction(scale) / Fraction(out_scale) / divisor + out_zero_point

    def outcome(self, port: Port) -> Outcome:
        if port.refusal:
            return Outcome(None, "refusal", port.refusal)
        if any(at >= count for at, count in zip(self.position, port.counts, strict=True)):
            return Outcome(None, "shape", f"it has only {port.counts} outputs a channel")
        value = port.run(self.x)[(0, *self.index[1:])]
        if not unequal(value, self.result):
            return Outcome(value.item())
        return Outcome(value.item(), *self._parting(port, value.item()))

    def _parting(self, port: Port, value: float) -> tuple[str, str]:
        window = port.window(self.position)
        if window.taps != self.window.taps:
            return "window", f"it reads the positions {_positions(window)}"
        if window.divisor != self.window.divisor:
            return "divisor", f"it divides by {window.divisor}"
        is_near = abs(value - self.value) < 1 and port.job.is_integer
        warned = {_STEPS_OF_WARNINGS.get(problem.code): problem for problem in port.warnings}
        if window.is_whole:
            warned.pop("padding", None)
        for step in ("window", "padding", "maximum", "sum", "scaling", "rounding"):
            if step in warned and (not is_near or step in ("window", "maximum", "rounding")):
                return step, warned[step].message
        if not port.job.is_integer or port.plan.reduction == "squares":
            return "sum", "it adds in another order"
        response = Response(port.plan, window, self.channel)
        usual = Response(self.exact.plan, self.window, self.channel)
        for own, other in zip(response.limits, usual.limits, strict=True):
            if own != other and (value == own or self.result == other):
                return "activation", f"it clamps at {own}, not at {other}"
        if response.ordered:
            with np.errstate(all="ignore"):
                added = response.ordered.sums(self.cells.reshape(1, -1).astype(np.int64))[0]
            if not response.ordered.is_true_sum(added, int(self.total)):
                return "sum", f"it adds real values in float32, and reaches {float(added):.9g}"
        if not is_near:
            return "scaling", "its arithmetic for the scales is not exact"
        direction = "up" if value > self.value else "down"
        if abs(value - self.value) == Fraction(1, 2):
            return "rounding", f"it takes this tie {direction}, and exact to an even step"
        return "rounding", f"it goes {direction}, by truncation or an inexact multiplier"


def _positions(window: Window) -> str:
    return " x ".join(f"{taps[0]}..{taps[-1]}" if taps else "none" for taps in window.taps)
