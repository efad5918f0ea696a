"""The arithmetic of several integer operators in a row, each of which rounds and saturates."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from qpool._core.tensor import value_range
from qpool._homes.tflite.operators import Operation
from qpool._homes.tflite.sum_and_factor import function_of
from qpool.models._tflite.steps import FACTORS
from qpool.runtimes import Arithmetic, CellFormula, Cells, Formula, Layer, Runtime, Windows

_MOST_TOTALS = 2**22  # that are tried, to bound one reduction's rounding
_SLACK = 1e-6  # of a step, for the float64 in which the bounds are worked out


def arithmetic(runtime: Runtime, operations: list[Operation], layer: Layer) -> Arithmetic:
    if layer.op == "max":  # every max picks a stored integer, so the last has the say
        return runtime.arithmetic(operations[-1].layer)
    stages: list[_Stage] = []
    for operation in operations:
        if operation.operator in FACTORS:
            stages[-1].rules.append(_rule(runtime, operation))
        else:
            stages.append(_Stage([_rule(runtime, operation)]))
    bands = tuple(sorted({band for stage in stages for band in stage.rules[0].bands}))
    if len(stages) == 1:
        return Formula(_OneReduction(stages[0], layer), bands)
    in_steps = _InSteps(stages, bands)
    return CellFormula(in_steps, bands, in_steps.bounds if in_steps.is_small else None)


@dataclass(frozen=True)
class _Rule:
    operation: Operation
    function: Callable[[Windows], Any]
    bands: tuple[int, ...] = ()


def _rule(runtime: Runtime, operation: Operation) -> _Rule:
    if operation.operator in ("SUM", *FACTORS):
        return _Rule(operation, function_of(runtime, operation))
    formula = runtime.arithmetic(operation.layer)
    assert isinstance(formula, Formula)
    return _Rule(operation, formula.function, formula.bands)


@dataclass
class _Stage:
    """A pool or a reduction, with the factor after it: a function of a total."""

    rules: list[_Rule]
    _tables: dict[int, tuple[Any, Any]] = field(default_factory=dict, compare=False)

    @property
    def reduction(self) -> Operation:
        return self.rules[0].operation

    @property
    def extreme_totals(self) -> tuple[int, int]:
        low, high = value_range(self.reduction.layer.dtype)
        return low * self.reduction.cells, high * self.reduction.cells

    @property
    def is_small(self) -> bool:
        low, high = self.extreme_totals
        return high - low < _MOST_TOTALS

    def outputs(self, totals: Any, cells: int, channel: int) -> Any:
        values = totals
        for rule in self.rules:
            unsaturated = rule.function(Windows(values.copy(), cells, cells, channel))
            limits = value_range(rule.operation.layer.dst.dtype)
            values = np.clip(unsaturated, *limits).astype(np.int64)
        return values

    def table(self, channel: int) -> tuple[Any, Any]:
        """Every total, and its output."""
        if channel not in self._tables:
            low, high = self.extreme_totals
            totals = np.arange(low, high + 1)
            self._tables[channel] = totals, self.outputs(totals, self.reduction.cells, channel)
        return self._tables[channel]


@dataclass(frozen=True)
class _OneReduction:
    stage: _Stage
    layer: Layer

    def __call__(self, windows: Windows) -> Any:
        cells, totals = windows.cells, windows.total
        if self.layer.config.count_include_pad:  # a PAD has filled the rest with the zero point
            totals = totals + (windows.divisor - cells) * self.layer.zero_point
            cells = windows.divisor
        return self.stage.outputs(totals, cells, windows.channel)


class _InSteps:
    """Reductions over one axis after another. The output depends on how the cells are placed."""

    def __init__(self, stages: list[_Stage], bands: tuple[int, ...]) -> None:
        self._stages, self._bands = stages, bands
        self.is_small = all(stage.is_small for stage in stages)

    def __eq__(self, other: object) -> bool:
        """Two runtimes are proved equal if each of their stages is, for every total."""
        return isinstance(other, _InSteps) and self._content == other._content

    def __hash__(self) -> int:
        return hash(self._content)

    @cached_property
    def _content(self) -> Hashable:
        if not self.is_small:
            return id(self)
        return tuple(
            (stage.reduction.reduced_axes, channel, stage.table(channel)[1].tobytes())
            for stage in self._stages
            for channel in (0, *self._bands)
        )

    def __call__(self, cells: Cells) -> Any:
        values = cells.values.reshape(-1, *cells.shape)
        for stage in self._stages:
            axes = tuple(1 + axis for axis in stage.reduction.reduced_axes)
            totals = values.sum(axes, keepdims=True)
            values = stage.outputs(totals.ravel(), stage.reduction.cells, cells.channel)
            values = values.reshape(totals.shape)
        return values.ravel()

    def bounds(self, windows: Windows) -> tuple[Any, Any]:
        """Each early stage stays within a band round a line, which bounds the next one's total."""
        low = high = windows.total
        *early, last = self._stages
        for stage, outputs_added in zip(early, self._outputs_added, strict=True):
            totals, outputs = stage.table(windows.channel)
            slope = (outputs[-1] - outputs[0]) / max(totals[-1] - totals[0], 1)
            offsets = outputs - slope * totals
            ends = (slope * low, slope * high)
            low = np.ceil(np.minimum(*ends) + outputs_added * offsets.min() - _SLACK)
            high = np.floor(np.maximum(*ends) + outputs_added * offsets.max() + _SLACK)
        totals, outputs = last.table(windows.channel)
        # These two keep order even where a total wraps.
        least_from = np.minimum.accumulate(outputs[::-1])[::-1]
        most_up_to = np.maximum.accumulate(outputs)
        lowest, highest = (np.clip(end, totals[0], totals[-1]) - totals[0] for end in (low, high))
        return least_from[lowest.astype(np.int64)], most_up_to[highest.astype(np.int64)]

    @cached_property
    def _outputs_added(self) -> list[int]:
        """For each early stage, how many of its outputs go into one output of the node."""
        cells = [stage.reduction.cells for stage in self._stages]
        return [math.prod(cells[index:]) for index in range(1, len(cells))]
