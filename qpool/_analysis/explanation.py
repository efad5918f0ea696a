"""One output element, step by step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._analysis.deployment import Targets, deploy_on_each
from qpool._analysis.differences import unequal
from qpool._analysis.sweep import WindowFunction
from qpool._core.arguments import Array, as_array, as_int, is_sequence
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.results import Result, Table, Tabular
from qpool._core.tensor import QuantParams, TensorInfo, of_channel
from qpool._core.text import abridged, processor_lines, shape_text
from qpool._execution.chain import Chain, OutputWindow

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
# The steps in order, each with whether a fault in it may leave the value within one LSB of exact's.
_MAY_BE_SLIGHT = {
    "window": True,
    "padding": False,
    "maximum": True,
    "sum": False,
    "scaling": False,
    "rounding": True,
}
_NAMES_OF_SUMS = {"max": "maximum", "l2": "sum of squares", "rms": "sum of squares"}
_SHOWN_ELEMENTS = 64


@dataclass(frozen=True)
class Outcome(Result):
    """What one runtime makes of the element in an `Explanation`.

    Attributes
    ----------
    value : int, float or None
        The runtime's output there, or None if it has none or that is not known.
    step : str or None
        Where it parts from `exact`: "refusal", "shape", "window", "padding", "maximum", "sum",
        "divisor", "scaling", "rounding" or "activation". It is "unknown" for a runtime that gives
        verdicts only, and None where the values agree.
    reason : str
        What it does at that step.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> config, quant = qpool.PoolConfig("avg", 2), qpool.QuantParams(0.5)
    >>> traced = qpool.explain(x, config, (0, 0, 0, 0), quant=quant)
    >>> traced.results["tflite"].value, traced.results["tflite"].step
    (3, 'rounding')
    """

    value: float | None
    step: str | None = None
    reason: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Tabular):
    """How `exact` reaches one output, and what each runtime makes of it. It prints as a table.

    Attributes
    ----------
    index : tuple of int
        The output element.
    op : str
        The operation, with "mean" as "avg".
    window : ndarray
        The input elements that it reads, as stored.
    total : int or float
        Their sum or maximum. For "l2" and "rms", the sum of their squares about the zero point.
    divisor : int
        What the sum is divided by.
    exact_value : Fraction or float
        The result in the output's stored units, before rounding and clamping.
    results : dict of str to Outcome
        What each runtime gives.
    processors : dict of str to str
        The processor that each runtime stands for.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> config, quant = qpool.PoolConfig("avg", 2), qpool.QuantParams(0.5)
    >>> traced = qpool.explain(x, config, (0, 0, 0, 0), quant=quant)
    >>> traced.total, traced.divisor, traced.exact_value
    (10, 4, Fraction(5, 2))
    """

    index: tuple[int, ...]
    op: str
    window: Array
    total: float
    divisor: int
    exact_value: Fraction | float
    results: dict[str, Outcome]
    processors: dict[str, str] = field(default_factory=dict)

    def _table(self) -> Table:
        cells = abridged(list(self.window.flat[: _SHOWN_ELEMENTS + 1]), _SHOWN_ELEMENTS, " ")
        divisor = f", divisor {self.divisor}" if self.op in ("avg", "rms") else ""
        title = (
            f"output {self.index}, window {shape_text(self.window.shape)}: {cells}\n"
            f"{_NAMES_OF_SUMS.get(self.op, 'sum')} {self.total}{divisor}, "
            f"exact value {float(self.exact_value):.12g}"
        )
        groups: dict[Outcome, list[str]] = {}
        for name, outcome in self.results.items():
            groups.setdefault(outcome, []).append(name)
        rows = [
            [", ".join(names), str(each.value), each.step or "", each.reason]
            for each, names in groups.items()
            if each.step not in ("refusal", "unknown")
        ]
        notes = processor_lines(self.processors)
        notes += [
            f"{n} refuses: {o.reason}" for n, o in self.results.items() if o.step == "refusal"
        ]
        notes += [each.reason for each in self.results.values() if each.step == "unknown"]
        return Table(title, ["runtimes", "result", "first differs in", "because"], rows, notes)


@in_standard_floats
def explain(
    x: Any,
    config: PoolConfig,
    index: Sequence[int],
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    return_indices: bool = False,
    runtimes: Targets | None = None,
    convert: bool = False,
) -> Explanation:
    """Trace the output element at `index`, and say where each runtime parts from `exact`.

    Parameters
    ----------
    x : array_like
        The input.
    config : PoolConfig
        The operation and its window.
    index : sequence of int
        The element, with one entry for each axis of the output. Negative ones count from the end.
    layout : str, default "NHWC"
        The order of the input's axes.
    quant : QuantParams, optional
        The input's scale and zero point.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype_like, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether the layer is a max that also gives indices. A runtime may refuse that. The indices
        themselves are not compared.
    runtimes : str, Runtime, or an iterable of them, optional
        Runtimes, their names, or groups. The default is the group "all".
    convert : bool, default False
        Whether each runtime gets the layer as a model converter would write it.

    Returns
    -------
    Explanation

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> config, quant = qpool.PoolConfig("avg", 2), qpool.QuantParams(0.5)
    >>> traced = qpool.explain(x, config, (0, 0, 0, 0), quant=quant)
    >>> traced.results["tflite"].reason
    'it takes this tie up, and exact to an even step'
    """
    x = as_array(x)
    src = TensorInfo(x.shape, x.dtype, layout, quant)
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    exact = Chain(spec, "exact")
    element = _Element(exact, x, _checked_index(index, exact.output(x).shape))
    targets = deploy_on_each(spec, "all" if runtimes is None else runtimes, convert)
    results = {name: element.outcome(target) for name, target in targets.items()}
    return Explanation(
        element.index,
        exact.layer.op,
        element.cells.copy(),
        element.total,
        element.window.divisor,
        element.value,
        results,
        {name: target.runtime.processor for name, target in targets.items()},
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
    """One output element under `exact`, to compare other runtimes with."""

    def __init__(self, exact: Chain, x: Array, index: tuple[int, ...]) -> None:
        self.exact, self.index = exact, index
        self.batch = x
        self.x = x[index[0] : index[0] + 1]  # only the element's own image
        places = dict(zip(exact.out_layout, index, strict=True))
        self.channel = places["C"]
        self.position = [places.get(a, 0) for a in exact.spec.src.layout if a not in "NC"]
        self.window = exact.window(self.position)
        self.cells = self.window.view(self.x, exact.spec.src.layout)[0, ..., self.channel]
        self._input_sum = int(self.cells.sum(dtype=np.int64)) if exact.spec.is_integer else 0
        if exact.pad:
            values = exact.pad.padding.stored_values
            value = values[self.channel % len(values)]
            self.cells = np.pad(self.cells, self.window.padded, constant_values=value)
        self.result = exact.output(self.x)[(0, *index[1:])]
        with np.errstate(all="ignore"):
            self.total, self.value = self._sum_and_value()

    def _sum_and_value(self) -> tuple[float, Fraction | float]:
        layer, divisor = self.exact.layer, self.window.divisor
        scale, zero_point = of_channel(layer.src.quant, self.channel)
        out_scale, out_zero_point = of_channel(layer.dst.quant, self.channel)
        elements = self.cells.astype(np.float64 if layer.is_float else np.int64)
        if layer.op in ("l2", "rms"):
            total = np.square(elements - zero_point).sum().item()
            return total, math.sqrt(total / divisor) * scale / out_scale + out_zero_point
        total = (elements.max() if layer.op == "max" else elements.sum()).item()
        centred = total - zero_point * (1 if layer.op == "max" else elements.size)
        return total, centred * Fraction(scale) / Fraction(out_scale) / divisor + out_zero_point

    def outcome(self, target: Chain) -> Outcome:
        if target.refusal:
            return Outcome(None, "refusal", target.refusal)
        if any(at >= count for at, count in zip(self.position, target.counts, strict=True)):
            return Outcome(None, "shape", f"it has only {target.counts} outputs a channel")
        if target.unknown:
            return Outcome(None, "unknown", target.unknown)
        x, index = (
            (self.batch, self.index) if target.depends_on_batch else (self.x, (0, *self.index[1:]))
        )
        value = target.output(x, is_once=True)[index]
        if doubt := self._doubt(target, value):
            return Outcome(None, "unknown", doubt)
        if not unequal(value, self.result):
            return Outcome(value.item())
        return Outcome(value.item(), *self._parting(target, value.item()))

    def _doubt(self, target: Chain, value: float) -> str | None:
        """Why this one output of the target is not known, if it is not."""
        if target.layer.is_float:
            lowest = target.runtime.lowest_known_float(target.layer)
            is_known = lowest is None or (math.isfinite(value) and value >= lowest)
            return (
                None if is_known else f"qpool does not model what {target.name} gives for {value}"
            )
        if not target.caveat:
            return None
        function = WindowFunction(target, self.position, self.channel)
        window = function.window.view(self.x, target.spec.src.layout)[0, ..., self.channel]
        with np.errstate(all="ignore"):
            low, high = function.of_windows(
                window.astype(target.read_dtype).astype(np.int64).reshape(1, -1)
            )
        return target.caveat if low < high else None

    def _parting(self, target: Chain, value: float) -> tuple[str, str]:
        """The first step that accounts for the target's other value, and what it does there."""
        window = target.window(self.position)
        if window.taps != self.window.taps:
            return "window", f"it reads the positions {_positions(window)}"
        if window.divisor != self.window.divisor:
            return "divisor", f"it divides by {window.divisor}"
        is_near = abs(value - self.value) < 1 and target.spec.is_integer
        warned = {_STEPS_OF_WARNINGS.get(problem.code): problem for problem in target.warnings}
        if window.is_whole:
            warned.pop("padding", None)
        for step, may_be_slight in _MAY_BE_SLIGHT.items():
            if step in warned and (may_be_slight or not is_near):
                return step, warned[step].message
        if not target.spec.is_integer or target.plan.reduction == "squares":
            return "sum", "it adds in another order"
        function = WindowFunction(target, self.position, self.channel)
        usual = WindowFunction(self.exact, self.position, self.channel)
        for own, other in zip(function.limits, usual.limits, strict=True):
            if own != other and (value == own or self.result == other):
                return "activation", f"it clamps at {own}, not at {other}"
        if target.has("requantize"):
            return "rounding", "it rounds at the input's scale, and again in a requantize step"
        if function.ordered:
            rule, ordered, shift = function.ordered
            elements = self.cells.reshape(1, -1).astype(np.int64) + shift
            with np.errstate(all="ignore"):
                added = float(rule.ordered_sums(ordered, elements)[0])
            weight = float(np.float32(ordered.scale)) * float(rule.weight(ordered))
            if added != int((elements - ordered.zero_point).sum()) * weight:
                return "sum", f"it adds real values in float32, and reaches {added:.9g}"
        elif function.depends_on_elements:
            with np.errstate(all="ignore"):
                low, high = function.bounds(np.array([self._input_sum]))
            if low < high:
                return "sum", "it adds the elements in a way of its own, which decides this output"
        if not is_near:
            return "scaling", "its arithmetic for the scales is not exact"
        direction = "up" if value > self.value else "down"
        if abs(value - self.value) == Fraction(1, 2):
            return "rounding", f"it takes this tie {direction}, and exact to an even step"
        return "rounding", f"it goes {direction}, by truncation or an inexact multiplier"


def _positions(window: OutputWindow) -> str:
    return " x ".join(f"{taps[0]}..{taps[-1]}" if taps else "none" for taps in window.taps)
