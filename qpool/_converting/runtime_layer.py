"""A layer on one runtime: the verdict, the windows, the plan, and a way to run it."""

from __future__ import annotations

import math
import warnings
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from qpool import runtimes
from qpool._converting.layouts import to_layout
from qpool._converting.requantizing import RequantizeStep
from qpool._converting.windows import OutputWindow, WindowEdge
from qpool._core.arguments import Array
from qpool._core.arithmetic import CellFormula
from qpool._core.errors import InputValueError
from qpool._core.geometry import Axis, distinct_outputs, taps_below
from qpool._core.layer import Layer, LayerSpec, output_layout
from qpool._core.plan import Plan
from qpool._core.status import Problem
from qpool._core.tensor import TensorInfo, spatial_axes
from qpool._dispatch.table import unfitted_kernel
from qpool._execution.layer import PoolingLayer, UnfittedLayer, cells_read
from qpool._execution.planning import divisors_along, plan_for, stored_bounds
from qpool._execution.reviewing import review
from qpool.runtimes import Runtime

MAX_DISTINCT_WINDOWS = 2**12  # along one axis, which takes a padding of thousands


class RuntimeLayer:
    """What the tools know of a layer on one runtime.

    `spec` is the layer as the user gave it. `converted` is the layer as a converter spells it, and
    `translations` says in words how the two differ. With `pads`, its `pad_value` is a step before
    the pool. With `requantizes`, the pool keeps the input's quantization, and a step follows it.

    Arrays go in and come out in the layout of `spec`. `dst` and `layer` describe the whole chain
    in the layout of `converted`, while `pool_spec` and `plan` describe the pool alone.
    """

    def __init__(
        self,
        spec: LayerSpec,
        runtime: str | Runtime,
        converted: LayerSpec | None = None,
        translations: tuple[str, ...] = (),
        *,
        pads: bool = False,
        requantizes: bool = False,
    ) -> None:
        self.spec = spec
        self.converted = converted or spec
        self.translations = translations
        self.out_layout = output_layout(spec.src, spec.config)
        self._pads, self._requantizes = pads, requantizes
        self._up_to_pool = self.converted
        if requantizes:
            self._up_to_pool = replace(self.converted, out_quant=None, out_dtype=None)
        self._review = review(self._up_to_pool, runtime, may_pad=pads)
        self.runtime = self._review.runtime
        self.name = self.runtime.name
        self.status = self._review.status
        self.dst = self._as_output(self._review.dst)
        self.pad = self._review.pad
        self._edges: dict[tuple[int, int], WindowEdge] = {}

    def handed_to(self, runtime: Runtime) -> RuntimeLayer:
        """The same steps on another runtime."""
        steps = {"pads": self._pads, "requantizes": self._requantizes}
        return RuntimeLayer(self.spec, runtime, self.converted, self.translations, **steps)

    def standing_for(self, spec: LayerSpec, translation: str) -> RuntimeLayer:
        """The same steps, as a conversion of `spec`, which `translation` made this layer."""
        steps = {"pads": self._pads, "requantizes": self._requantizes}
        words = (translation, *self.translations)
        return RuntimeLayer(spec, self.runtime, self.converted, words, **steps)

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
    def caveat(self) -> str | None:
        """For bytes that are only the likeliest ones, a sentence that says so."""
        if not (self.has_bytes and self.spec.is_integer and self._pool.has_outputs):
            return None
        if self.requantize and not (self.requantize.is_known or self.requantize.is_exact):
            return f"the rounding of {self.name}'s requantize step is not known"
        arithmetic = self.runtime.arithmetic(self._pool)
        if isinstance(arithmetic, CellFormula) and not arithmetic.is_exact:
            return f"{self.name}'s order of addition is not known, so near ties may differ"
        return None

    @property
    def has_bounds_only(self) -> bool:
        """Whether a window's cells leave its output open, so that a proof must use bounds."""
        return bool(self.caveat or (self.requantize and not self.requantize.is_exact))

    @cached_property
    def layer(self) -> Layer:
        """The whole chain as one layer, with a pad step's cells as its padding."""
        layer = replace(self._pool, dst=self._as_output(self._pool.dst))
        if self.pad is None:
            return layer
        return replace(layer, src=self.pad.src, axes=self.pad.on_its_input(layer.axes))

    @property
    def pool_spec(self) -> LayerSpec:
        """The pool as the runtime gets it, between the steps."""
        if self.pad is None:
            return self._up_to_pool
        src, padded = self.converted.src, self.pad.dst
        sizes = zip(src.shape, padded.shape, strict=True)
        shape = [None if given is None else size for given, size in sizes]
        src = TensorInfo(shape, src.dtype, src.layout, src.quant)
        return replace(self._up_to_pool, src=src, config=self._pool.config)

    @cached_property
    def requantize(self) -> RequantizeStep | None:
        """The step after the pool, if converting added one. The layer must be valid."""
        return RequantizeStep(self.layer, self.runtime) if self._requantizes else None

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
        """The pool's plan, with an activation that comes straight after it folded in."""
        plan = plan_for(self._pool, self.runtime)
        if self.bounds_afterwards is None or self._requantizes:
            return plan
        return replace(plan, bounds=self.bounds_afterwards)

    def edge(self, axis_number: int, output: int) -> WindowEdge:
        """The window of an output along one axis."""
        if (axis_number, output) not in self._edges:
            self._edges[axis_number, output] = self._find_edge(axis_number, output)
        return self._edges[axis_number, output]

    def _find_edge(self, axis_number: int, output: int) -> WindowEdge:
        axis, outer = self._pool_axes[axis_number], self.axes[axis_number]
        first_outputs, skipped_taps, divisors = self._distinct_windows[axis_number]
        if axis.table:
            first, cells = axis.table[output]
            return WindowEdge(output, range(first, first + cells), int(divisors[output]), True)
        row = first_outputs.searchsorted(output, "right") - 1
        first = output * axis.stride - outer.before + int(skipped_taps[row]) * axis.dilation
        taps = range(first, first + int(axis.cells[row]) * axis.dilation, axis.dilation or 1)
        divisor, is_whole = int(divisors[row]), len(taps) == axis.kernel
        if self.pad is None:
            return WindowEdge(output, taps, divisor, is_whole)
        start, end = bisect_left(taps, 0), bisect_left(taps, outer.size)
        return WindowEdge(output, taps[start:end], divisor, is_whole, (start, len(taps) - end))

    def window(self, position: Iterable[int]) -> OutputWindow:
        """The window of the output at a spatial position."""
        return OutputWindow.from_edges(self.edge(*pair) for pair in enumerate(position))

    def run(self, x: Array) -> Array:
        """The output for `x`, without indices."""
        return self._run_on(self._prepared, x)

    def run_once(self, x: Array) -> Array:
        """As `run`, but without fitting a fast kernel where that would take longer than pooling."""
        low, high = self.plan.total_range(self.plan.max_cells)
        outputs = len(x) * self.plan.channels * math.prod(self.counts)
        if outputs < high - low:  # fitting goes through every total
            return self._run_on(self._pooling_layer(UnfittedLayer), x)
        return self.run(x)

    def _run_on(self, pool: PoolingLayer, x: Array) -> Array:
        layout, runtimes_layout = self.spec.src.layout, self.converted.src.layout
        result = pool(self._before_pooling(x))
        y: Array = result[0] if self.converted.return_indices else result
        y = self._after_pooling(y, self.dst.layout)
        if self.spec.config.keep_dims:
            y = to_layout(y, runtimes_layout, layout)
        return np.ascontiguousarray(y)

    def run_at(self, x: Array, position: Sequence[int]) -> Array:
        """Each channel's output at one spatial position of the first image, and no other."""
        plan = self.plan
        if math.prod(axis.count for axis in plan.axes) > 1:
            plan = plan.of_one_output(
                (0, *position)[-len(plan.axes) :]
            )  # converting may add an axis
        image = self._before_pooling(x[:1])[cells_read(self._pool) or ...]
        y = np.empty((1, plan.channels), self._pool.dst.dtype)
        # Fitting would take longer than one window does.
        kernel = unfitted_kernel(replace(plan, numbering=None))
        kernel.run(np.ascontiguousarray(image), y, None, 1)
        return np.asarray(self._after_pooling(y, "NC")[0])

    @property
    def depends_on_batch(self) -> bool:
        """Whether `run` may give an image other bytes in another batch size than `spec` has."""
        if self.requantize and self.requantize.depends_on_position:
            return True
        return self.runtime.depends_on_batch(self._pool)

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

    @property
    def _pool(self) -> Layer:
        assert self._review.layer
        return self._review.layer

    @property
    def _pool_axes(self) -> tuple[Axis, ...]:
        return self._pool.axes[-len(self.axes) :]

    def _as_output(self, pooled: TensorInfo) -> TensorInfo:
        """The pool's output, once any requantize step has had it."""
        if not self._requantizes:
            return pooled
        converted = self.converted
        return TensorInfo(pooled.shape, converted.result_dtype, pooled.layout, converted.out_quant)

    def _before_pooling(self, x: Array) -> Array:
        x = to_layout(x, self.spec.src.layout, self.converted.src.layout)
        return self.pad.run(x) if self.pad else x

    def _after_pooling(self, y: Array, layout: str) -> Array:
        if self.requantize:
            y = self.requantize.run(y)
        if self.bounds_afterwards is None:
            return y
        low, high = (bound.astype(y.dtype) for bound in self.bounds_afterwards)
        clamped = np.clip(np.moveaxis(y, layout.index("C"), -1), low, high)
        return np.moveaxis(clamped, -1, layout.index("C"))

    @cached_property
    def bounds_afterwards(self) -> tuple[Array, Array] | None:
        """The stored bounds of an activation that the converter made a step of its own."""
        if self.converted.config.activation == self.spec.config.activation:
            return None
        return stored_bounds(replace(self.layer, config=self.spec.config), runtimes.get("exact"))

    @cached_property
    def _distinct_windows(self) -> list[tuple[Array, Array, Array]]:
        """Per axis and distinct window: the first output, taps before the input, and divisor."""
        return [
            (distinct_outputs(a), taps_below(a, 0), divisors_along(self._pool, self.runtime, a))
            for a in self._pool_axes
        ]

    @cached_property
    def _prepared(self) -> PoolingLayer:
        return self._pooling_layer()

    def _pooling_layer(self, kind: type[PoolingLayer] = PoolingLayer) -> PoolingLayer:
        spec = self.pool_spec
        with warnings.catch_warnings():  # the status carries them
            warnings.simplefilter("ignore", RuntimeWarning)
            return kind(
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
        firsts = {*distinct_outputs(a_axis).tolist(), *distinct_outputs(b_axis).tolist()}
        seconds = {at + 1 for at in firsts}  # a second one shows the stride
        outputs = sorted(at for at in firsts | seconds if at < a_axis.count)
        pairs.append([(a.edge(number, at), b.edge(number, at)) for at in outputs])
    return pairs
