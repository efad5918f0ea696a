"""A layer on one runtime: the verdict, the windows, the plan, and a way to run it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from qpool import runtimes
from qpool._converting.layouts import to_layout
from qpool._converting.windows import OutputWindow, WindowEdge
from qpool._descriptions.arguments import Array
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.geometry import Axis, distinct_outputs, taps_below
from qpool._descriptions.layer import Layer, output_layout
from qpool._descriptions.plan import Plan
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.status import Problem
from qpool._descriptions.tensor import spatial_axes
from qpool._dispatch.table import find_row, select
from qpool._running.layer import PoolingLayer, cells_read
from qpool._running.lowering import divisors_along, plan_for, stored_bounds
from qpool._running.planning import review
from qpool.runtimes import Runtime

MAX_DISTINCT_WINDOWS = 2**12  # along one axis, which takes a padding of thousands


class RuntimeLayer:
    """What the tools know of a layer on one runtime.

    `spec` is the layer as the user gave it. `converted` is the layer as the runtime gets it, and
    `translations` says in words how the two differ. Arrays go in and come out in the layout of
    `spec`, while `dst` and `layer` describe `converted`.
    """

    def __init__(
        self,
        spec: LayerSpec,
        runtime: str | Runtime,
        converted: LayerSpec | None = None,
        translations: tuple[str, ...] = (),
    ) -> None:
        self.spec = spec
        self.converted = converted or spec
        self.translations = translations
        self.out_layout = output_layout(spec.src, spec.config)
        self._review = review(self.converted, runtime)
        self.runtime = self._review.runtime
        self.name = self.runtime.name
        self.status = self._review.status
        self.dst = self._review.dst

    @property
    def errors(self) -> tuple[Problem, ...]:
        return tuple(each for each in self.status.problems if each.severity == "error")

    @property
    def warnings(self) -> tuple[Problem, ...]:
        return tuple(each for each in self.status.problems if each.severity == "warning")

    @property
    def refusal(self) -> str | None:
        """Why the runtime cannot run the layer, or None if it can."""
        return "; ".join(error.message for error in self.errors) or None

    @property
    def unknown(self) -> str | None:
        """For a runtime that runs the layer and gives verdicts only, a sentence that says so."""
        if not (self.status and self.runtime.verdicts_only):
            return None
        sentence = f"{self.name} runs the layer, but its bytes are not known"
        if self.runtime.likely_bytes:
            return f"{sentence} (the best guess is {self.runtime.likely_bytes})"
        return sentence

    @property
    def has_bytes(self) -> bool:
        """Whether `run` and `plan` may be used."""
        return bool(self.status) and not self.runtime.verdicts_only

    def require_bytes(self) -> None:
        self.status.raise_if_invalid()
        if self.unknown:
            raise InputValueError(self.unknown)

    @property
    def layer(self) -> Layer:
        assert self._review.layer
        return self._review.layer

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The spatial axes of `spec`, without one that converting added."""
        rank = len(spatial_axes(self.spec.src.layout))
        return self.layer.axes[-rank:]

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of outputs along each axis."""
        return tuple(axis.count for axis in self.axes)

    @cached_property
    def plan(self) -> Plan:
        """The runtime's plan, with any activation that follows it folded in."""
        plan = plan_for(self.layer, self.runtime)
        if self._bounds_afterwards is None:
            return plan
        return replace(plan, bounds=self._bounds_afterwards)

    def edge(self, axis_number: int, output: int) -> WindowEdge:
        """The window of an output along one axis."""
        axis = self.axes[axis_number]
        first_outputs, skipped_taps, divisors = self._distinct_windows[axis_number]
        row = first_outputs.searchsorted(output, "right") - 1
        first = output * axis.stride - axis.before + int(skipped_taps[row]) * axis.dilation
        taps = range(first, first + int(axis.cells[row]) * axis.dilation, axis.dilation or 1)
        return WindowEdge(output, taps, int(divisors[row]), len(taps) == axis.kernel)

    def window(self, position: Iterable[int]) -> OutputWindow:
        """The window of the output at a spatial position."""
        return OutputWindow.from_edges(self.edge(*pair) for pair in enumerate(position))

    def run(self, x: Array) -> Array:
        """The output for `x`, without indices."""
        layout, runtimes_layout = self.spec.src.layout, self.converted.src.layout
        result = self._prepared(to_layout(x, layout, runtimes_layout))
        y: Array = result[0] if self.converted.return_indices else result
        if self.spec.config.keep_dims:
            y = to_layout(y, runtimes_layout, layout)
        return np.ascontiguousarray(self._after_pooling(y))

    def run_at(self, x: Array, position: Sequence[int]) -> Array:
        """Each channel's output at one spatial position of the first image, and no other."""
        plan = self.plan
        if math.prod(axis.count for axis in plan.axes) > 1:
            plan = plan.of_one_output(
                (0, *position)[-len(plan.axes) :]
            )  # converting may add an axis
        image = to_layout(x[:1], self.spec.src.layout, self.converted.src.layout)
        image = image[cells_read(self.layer) or ...]
        y = np.empty((1, plan.channels), self.dst.dtype)
        # This row needs no fitting, which would take longer than one window does.
        _, kernel = select(replace(plan, numbering=None), find_row("generic"))
        kernel.run(np.ascontiguousarray(image), y, None, 1)
        return y[0]

    @property
    def depends_on_batch(self) -> bool:
        """Whether `run` may give an image other bytes in another batch size than `spec` has."""
        return self.runtime.depends_on_batch(self.layer)

    @property
    def has_few_windows(self) -> bool:
        """Whether each axis has few enough distinct windows to go through them one by one."""
        return all(len(axis.cells) <= MAX_DISTINCT_WINDOWS for axis in self.axes)

    def outputs(self, x: Array) -> dict[str, Array]:
        """The "output" for `x`, and the "indices" if the layer has them."""
        if not self.spec.return_indices:
            return {"output": self.run(x)}
        if self.translations:
            raise InputValueError(
                f"{self.name} would number the indices of another layer than yours "
                f"({', '.join(self.translations)}): ask for indices without converting"
            )
        y, indices = self._prepared(x)
        return {"output": y, "indices": indices}

    def _after_pooling(self, y: Array) -> Array:
        """The steps that the converter put after the pool."""
        if self._bounds_afterwards is None:
            return y
        low, high = (bound.astype(y.dtype) for bound in self._bounds_afterwards)
        clamped = np.clip(np.moveaxis(y, self.out_layout.index("C"), -1), low, high)
        return np.moveaxis(clamped, -1, self.out_layout.index("C"))

    @cached_property
    def _bounds_afterwards(self) -> tuple[Array, Array] | None:
        """The stored bounds of an activation that the converter made a step of its own."""
        if self.converted.config.activation == self.spec.config.activation:
            return None
        return stored_bounds(replace(self.layer, config=self.spec.config), runtimes.get("exact"))

    @cached_property
    def _distinct_windows(self) -> list[tuple[Array, Array, Array]]:
        """Per axis and distinct window: the first output, taps before the input, and divisor."""
        return [
            (distinct_outputs(a), taps_below(a, 0), divisors_along(self.layer, self.runtime, a))
            for a in self.axes
        ]

    @cached_property
    def _prepared(self) -> PoolingLayer:
        spec = self.converted
        with warnings.catch_warnings():  # the status carries them
            warnings.simplefilter("ignore", RuntimeWarning)
            return PoolingLayer(
                spec.src,
                spec.config,
                out_quant=spec.out_quant,
                out_dtype=spec.out_dtype,
                runtime=self.runtime,
                return_indices=spec.return_indices,
            )


def paired_edges(a: RuntimeLayer, b: RuntimeLayer) -> list[list[tuple[WindowEdge, WindowEdge]]]:
    """Per axis, both layers' windows at enough outputs to stand for all. The counts must agree."""
    pairs = []
    for number, (a_axis, b_axis) in enumerate(zip(a.axes, b.axes, strict=True)):
        firsts = np.union1d(distinct_outputs(a_axis), distinct_outputs(b_axis))
        outputs = np.union1d(firsts, firsts + 1)  # a second one shows the stride
        outputs = outputs[outputs < a_axis.count]
        pairs.append([(a.edge(number, at), b.edge(number, at)) for at in outputs.tolist()])
    return pairs
