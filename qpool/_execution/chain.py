"""A layer on one runtime, as a chain of ops: its verdict, its windows, and a way to run it."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from qpool import runtimes
from qpool._core import ops
from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool._core.errors import InputValueError, NotModelledError
from qpool._core.geometry import Axis, distinct_outputs, taps_below
from qpool._core.layer import Layer, LayerSpec, output_layout
from qpool._core.padding import Padding
from qpool._core.plan import Plan
from qpool._core.status import Problem, Status
from qpool._core.tensor import TensorInfo, channels_last, moved_to, spatial_axes
from qpool._execution.ops import (
    BoundOp,
    ClampOp,
    ElementwiseOp,
    MapOp,
    PadOp,
    ReduceOp,
    TransposeOp,
    trimming,
)
from qpool._execution.output_rule import Range
from qpool._execution.planning import divisors_along
from qpool._execution.reviewing import ordered_status, review, steps_of, with_path
from qpool.runtimes import Runtime

MAX_DISTINCT_WINDOWS = 2**12  # along one axis, which takes a padding of thousands


class WindowEdge(NamedTuple):
    """One output's window along one axis."""

    output: int
    taps: range  # the input positions that it reads
    divisor: int
    is_whole: bool  # no tap falls outside the pool's input
    padded: tuple[int, int] = (0, 0)  # its taps in a pad op's elements, before and after `taps`
    skipped: int = 0  # its taps before the pool's input


class OutputWindow(NamedTuple):
    """One output's window along all the axes."""

    taps: tuple[range, ...]
    cells: int
    divisor: int
    is_whole: bool
    padded: tuple[tuple[int, int], ...]
    skipped: tuple[int, ...]

    @classmethod
    def from_edges(cls, edges: Iterable[WindowEdge]) -> OutputWindow:
        _, taps, divisors, wholes, padded, skipped = zip(*edges, strict=True)
        cells = math.prod(map(len, taps))
        return cls(taps, cells, math.prod(divisors), all(wholes), padded, skipped)

    def view(self, x: Array, layout: str) -> Array:
        """Its elements in `x`, as [image, *position, channel]."""
        slices = (slice(r.start, r.stop, r.step) if r else slice(0) for r in self.taps)
        return channels_last(x, layout)[(slice(None), *slices)]


class Chain:
    """A layer's ops on one runtime. Without a `lowering`, that is the layer as it is written.

    Arrays go in and come out in the layout of `spec`. `dst` and `layer` describe the whole chain in
    the layout of its pools. `alternatives` are the other chains that the runtime may run instead.
    """

    def __init__(
        self,
        spec: LayerSpec,
        runtime: str | Runtime,
        lowering: ops.Lowering | None = None,
        translations: tuple[str, ...] = (),
    ) -> None:
        self.spec, self.runtime, self.lowering = spec, runtimes.get(runtime), lowering
        self.name, self.translations = self.runtime.name, translations
        self.alternatives: tuple[Chain, ...] = ()
        self.origin: object = None  # the node, if the runtime has lowered one
        self.out_layout = output_layout(spec.src, spec.config)
        self.ops = tuple(self._bound_ops())
        self.pools = [op for op in self.ops if isinstance(op, ReduceOp)]
        self.pad = next((op for op in self.ops if isinstance(op, PadOp)), None)
        self.out = next(op.dst for op in reversed(self.ops) if op.role != "transpose")
        stated = lowering.problems if lowering else ()
        statuses = [Status(tuple(stated), bool(Status(tuple(stated), True)))]
        statuses += [pool.review.status for pool in self.pools]
        problems = (problem for status in statuses for problem in status.problems)
        self.status = ordered_status(problems, all(status.accepted for status in statuses))
        self._edges: dict[tuple[int, int], WindowEdge] = {}

    def _bound_ops(self) -> list[BoundOp]:
        spec, lowering = self.spec, self.lowering
        runtime = self.runtime if lowering is None or lowering.ops else runtimes.get("exact")
        wanted = lowering.ops if lowering and lowering.ops else [ops.Reduce.of(spec)]
        has_steps = sum(isinstance(op, ops.Reduce) for op in wanted) > 1
        bound: list[BoundOp] = []
        for op in wanted:
            src = bound[-1].dst if bound else spec.src
            if isinstance(op, ops.Reduce):
                bound += _bound_reduce(
                    src, op, runtime, may_pad=lowering is not None, is_step=has_steps
                )
            elif isinstance(op, ops.Transpose):
                bound.append(TransposeOp(src, op.layout))
            elif isinstance(op, ops.Pad):
                bound.append(PadOp(src, Padding(src, op.widths, op.value)))
            else:
                bound.append(
                    MapOp(src, op, runtime) if isinstance(op, ops.Map) else ClampOp(src, op)
                )
        pools = [op for op in bound if isinstance(op, ReduceOp)]
        if not pools:
            raise InputValueError(f"{self.name} lowers the layer to ops with no Reduce among them")
        pool = pools[0]
        for each in bound:
            pool = each if isinstance(each, ReduceOp) else pool
            if isinstance(each, ElementwiseOp | PadOp):
                each.pool = pool
        out = bound[-1].dst
        if out.layout not in ("NC", self.out_layout) and len(out.shape) == len(out.layout):
            bound.append(TransposeOp(out, self.out_layout))
        return bound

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
        """If the runtime runs the layer and its bytes are not known, a sentence that says why."""
        if not (self.status and self.runtime.verdicts_only):
            return self.status._unknown
        sentence = f"{self.name} runs the layer, but its bytes are not known"
        if self.runtime.likely_bytes:
            return f"{sentence} (the best guess is {self.runtime.likely_bytes})"
        return sentence

    @property
    def has_bytes(self) -> bool:
        """Whether `run` and `plan` may be used."""
        return bool(self.status) and not self.unknown

    def require_bytes(self) -> None:
        self.status.raise_if_invalid()
        if self.unknown:
            raise NotModelledError(self.unknown)

    @cached_property
    def caveat(self) -> str | None:
        """If some inputs' bytes are only bounded, a sentence that says why."""
        if not (self.has_bytes and self.spec.is_integer and self.layer.has_outputs):
            return None
        if self.alternatives:
            return f"{self.name} may run the pool in several ways, so near ties may differ"
        for op in self.ops:
            if isinstance(op, MapOp) and not (op.is_known or op.is_exact):
                return f"the rounding of {self.name}'s {op.role} step is not known"
            if isinstance(op, ReduceOp) and not op.is_exact:
                return f"{self.name}'s order of addition is not known, so near ties may differ"
        return None

    @property
    def evidence(self) -> str:
        """For a device's bytes, what they rest on."""
        return self.runtime.evidence(self.pools[0].layer) if self.has_bytes else ""

    @property
    def has_bounds_only(self) -> bool:
        """Whether a window's elements leave its output open, so that a proof must use bounds."""
        return bool(self.caveat) or not all(op.is_exact for op in self.ops)

    def has(self, *roles: str) -> bool:
        """Whether some op has one of these roles."""
        return any(op.role in roles for op in self.ops)

    @property
    def is_one_pool(self) -> bool:
        """Whether one reduce, with at most transposes and a clamp, is all that there is."""
        is_plain = all(op.role in ("transpose", "reduce", "clamp") for op in self.ops)
        return is_plain and len(self.pools) == 1 and not self.alternatives

    @property
    def plan(self) -> Plan:
        """The first pool's plan."""
        return self.pools[0].plan

    @property
    def read_dtype(self) -> np.dtype[Any]:
        """The dtype as which the input's bytes are compared and added."""
        return (
            self.plan.dtype
            if self.pools[0].src.dtype == self.spec.src.dtype
            else self.spec.src.dtype
        )

    @property
    def clamp(self) -> Range | None:
        """The stored bounds of the output's activation, or None if it clamps nothing."""
        last = next(op for op in reversed(self.ops) if op.role != "transpose")
        if isinstance(last, ClampOp):
            return last.bounds
        return last.plan.bounds if isinstance(last, ReduceOp) else None

    @cached_property
    def _whole(self) -> ReduceOp:
        """A reduce with the windows of the whole chain."""
        if len(self.pools) == 1:
            return self.pools[0]
        spec = replace(self.spec, src=moved_to(self.spec.src, self.pools[0].src.layout))
        return ReduceOp(spec, review(spec, "exact"), is_step=False)

    @cached_property
    def layer(self) -> Layer:
        """The whole chain as one layer, with a pad op's elements as its padding."""
        layer, src, out = self._whole.layer, self.spec.src, self.out
        shape = self.pad.padding.src.shape if self.pad else layer.src.shape
        quant = (
            moved_to(src, layer.src.layout).quant if src.layout != layer.src.layout else src.quant
        )
        return replace(
            layer,
            src=TensorInfo(shape, src.dtype, layer.src.layout, quant),
            dst=TensorInfo(layer.dst.shape, out.dtype, layer.dst.layout, out.quant),
            axes=self.pad.padding.on_its_input(layer.axes) if self.pad else layer.axes,
        )

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The spatial axes of `spec`, without one that converting added."""
        return self.layer.axes[-len(spatial_axes(self.spec.src.layout)) :]

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of outputs along each axis."""
        return tuple(axis.count for axis in self.axes)

    @property
    def has_few_windows(self) -> bool:
        """Whether each axis has few enough distinct windows to go through them one by one."""
        return all(len(axis.cells) <= MAX_DISTINCT_WINDOWS for axis in self.axes)

    @property
    def depends_on_batch(self) -> bool:
        """Whether `run` may give an image other bytes in another batch size than `spec` has."""
        if any(isinstance(op, MapOp) and op.depends_on_position for op in self.ops):
            return True
        return any(pool.review.runtime.depends_on_batch(pool.layer) for pool in self.pools)

    def edge(self, axis_number: int, output: int) -> WindowEdge:
        """The window of an output along one axis."""
        if (axis_number, output) not in self._edges:
            self._edges[axis_number, output] = self._find_edge(axis_number, output)
        return self._edges[axis_number, output]

    def window(self, position: Iterable[int]) -> OutputWindow:
        """The window of the output at a spatial position."""
        return OutputWindow.from_edges(self.edge(*pair) for pair in enumerate(position))

    def _find_edge(self, axis_number: int, output: int) -> WindowEdge:
        axis, first_outputs, skipped_taps, divisors = self._distinct_windows[axis_number]
        if axis.table:
            first, elements = axis.table[output]
            return WindowEdge(output, range(first, first + elements), int(divisors[output]), True)
        outer = self.axes[axis_number]
        row = first_outputs.searchsorted(output, "right") - 1
        first = output * axis.stride - outer.before + int(skipped_taps[row]) * axis.dilation
        taps = range(first, first + int(axis.cells[row]) * axis.dilation, axis.dilation or 1)
        divisor, is_whole = int(divisors[row]), len(taps) == axis.kernel
        skipped = int(skipped_taps[row])
        if self.pad is None:
            return WindowEdge(output, taps, divisor, is_whole, skipped=skipped)
        start, end = bisect_left(taps, 0), bisect_left(taps, outer.size)
        padded = start, len(taps) - end
        return WindowEdge(output, taps[start:end], divisor, is_whole, padded, skipped)

    @cached_property
    def _distinct_windows(self) -> list[tuple[Axis, Array, Array, Array]]:
        """Each axis with, per distinct window: the first output, taps before the input, divisor."""
        layer, runtime = self._whole.layer, self._whole.review.runtime
        return [
            (
                axis,
                distinct_outputs(axis),
                taps_below(axis, 0),
                divisors_along(layer, runtime, axis),
            )
            for axis in layer.axes[-len(self.axes) :]
        ]

    def output(self, x: Array, *, is_once: bool = False) -> Array:
        """The likeliest output for `x`. With `is_once`, planning is not worth much time."""
        for op in self.ops:
            x = op.estimate_once(x) if is_once and isinstance(op, ReduceOp) else op.estimate(x)
        return np.ascontiguousarray(x)

    def known_output(self, x: Array) -> Array:
        """The output for `x`, without indices. Raises `NotModelledError` if it is in doubt."""
        ways = (self, *self.alternatives)
        y, *others = (reduce(lambda y, op: op.run(y), way.ops, x) for way in ways)
        if not all(np.array_equal(y, other, equal_nan=True) for other in others):
            raise NotModelledError(
                f"{self.name} may run the pool in several ways, which differ on this input"
            )
        return np.ascontiguousarray(y)

    def output_at(self, x: Array, position: Sequence[int]) -> Array:
        """Each channel's output at one spatial position of the first image, and no other."""
        if len(self.pools) > 1:
            y = channels_last(self.output(x[:1], is_once=True), self.out_layout)[0]
            return np.asarray(y[tuple(position)] if y.ndim > 1 else y)
        y = x[:1]
        for op in self.ops:
            y = op.run_at(y, tuple(position)) if isinstance(op, ReduceOp) else op.estimate(y)
        return y.ravel()

    def outputs(self, x: Array) -> dict[str, Array]:
        """The "output" for `x`, and the "indices" if the layer has them."""
        if not self.spec.return_indices:
            return {"output": self.known_output(x)}
        if self.translations or len(self.ops) > 1:
            changes = ", ".join(self.translations or [op.role for op in self.ops])
            raise InputValueError(
                f"{self.name} would number the indices of another layer than yours ({changes}): "
                "ask for indices without converting"
            )
        y, indices = self.pools[0].prepared(x)
        return {"output": y, "indices": indices}


def _bound_reduce(
    src: TensorInfo, op: ops.Reduce, runtime: Runtime, *, may_pad: bool, is_step: bool
) -> list[BoundOp]:
    """The reduce, after a pad if its configuration has a `pad_value`."""
    outputs = {
        "out_quant": op.out_quant,
        "out_dtype": op.out_dtype,
        "return_indices": op.return_indices,
    }
    spec = LayerSpec(src, op.config, **outputs)  # type: ignore[arg-type]
    runtime = trimming(runtime) if op.trims else runtime
    reviewed = review(spec, with_path(runtime, op.path) if op.path else runtime, may_pad=may_pad)
    if None not in src.shape[1:] and not reviewed.pad and (steps := steps_of(reviewed)):
        return [ReduceOp(*step, is_step=True, part_of=spec) for step in steps]
    if not (reviewed.pad and reviewed.layer):
        return [ReduceOp(spec, reviewed, is_step)]
    pad = PadOp(src, reviewed.pad)
    return [
        pad,
        ReduceOp(replace(spec, src=pad.dst, config=reviewed.layer.config), reviewed, is_step),
    ]


def paired_edges(a: Chain, b: Chain) -> list[list[tuple[WindowEdge, WindowEdge]]]:
    """Per axis, both chains' windows at enough outputs to stand for all. The counts must agree."""
    pairs = []
    for number, (a_axis, b_axis) in enumerate(zip(a.axes, b.axes, strict=True)):
        firsts = {*distinct_outputs(a_axis).tolist(), *distinct_outputs(b_axis).tolist()}
        seconds = {at + 1 for at in firsts}  # a second one shows the stride
        outputs = sorted(at for at in firsts | seconds if at < a_axis.count)
        pairs.append([(a.edge(number, at), b.edge(number, at)) for at in outputs])
    return pairs


def have_same_windows(a: Chain, b: Chain, *, and_divisors: bool) -> bool:
    if a.counts != b.counts:
        return False
    pairs = list(itertools.chain.from_iterable(paired_edges(a, b)))
    if and_divisors and any(one.divisor != other.divisor for one, other in pairs):
        return False
    return all(one.taps == other.taps for one, other in pairs)
