"""The pools that are spelled as reductions: in one step or several, or as a sum and a factor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from qpool._core.config import PoolConfig
from qpool._core.tensor import CHANNELS_FIRST, CHANNELS_LAST, scales_of, spatial_axes
from qpool.models._problems import FirstProblem, Unreadable
from qpool.models._shapes import layout_of
from qpool.models._tflite.graph import Graph, Operator, Tensor
from qpool.models._tflite.span import Span, plain_step
from qpool.models._tflite.steps import FACTORS, REDUCTIONS, Step

_POOLED_RANKS = {len(layout) for layout in CHANNELS_LAST}
# How far a factor may be from 1 / cells: a float16 constant's rounding, or an 8-bit one's.
_FLOAT_TOLERANCE = 2**-10
_QUANTIZED_TOLERANCE = 2**-7
_CENTRES = ("SUB", "SQUARED_DIFFERENCE")
_SQUARES = ("SQUARE", "SQUARED_DIFFERENCE")
# A normalization uses its statistic at once, so only this many of its readers are looked at.
_READERS_SEEN = 8


@dataclass(frozen=True)
class _Stage:
    """One reduction of a row of them. Axes are numbered as in the input of the row's first."""

    operator: Operator
    present: tuple[int, ...]
    reduced: frozenset[int]
    factor: Operator | None  # the MUL or DIV that makes a mean of the sums so far

    @property
    def operators(self) -> list[Operator]:
        return [self.operator, self.factor] if self.factor else [self.operator]


def read_reduction(graph: Graph, operator: Operator, channel_axis: int | None) -> Span | None:
    """The pool that starts at this reduction, or None if it is no pool."""
    x = operator.x
    span = Span([operator], x.shape)
    if x.shape is not None and x.rank not in _POOLED_RANKS:
        return None
    axes = span.problems.attempt(_axes, operator)
    span.layout = span.problems.attempt(layout_of, x.shape, channels_last=True)
    if axes is None or span.layout is None:
        return span
    stages = _stages(graph, operator)
    while stages:
        if layout := _pooled_layout(graph, stages, channel_axis):
            span.layout = layout
            span.operators = [each for stage in stages for each in stage.operators]
            span.config = span.problems.attempt(_config, stages, layout)
            span.steps = span.problems.attempt(_steps, stages, layout) or []
            if len(span.operators) > 1:
                kinds = ", then ".join(each.kind for each in span.operators)
                span.notes.append(f"The file spells it as {kinds}.")
            return span
        stages.pop()
    return None


def _axes(operator: Operator) -> list[int]:
    tensor = operator.input(1)
    if tensor.dtype.kind != "i":
        raise Unreadable(f"its axes are {tensor.dtype}, not integers")
    if tensor.integers is None:
        raise Unreadable("its axes are computed at run time, so they may not be the spatial ones")
    return tensor.integers


def _keeps_dims(operator: Operator) -> bool:
    options = operator.options("ReducerOptions")
    return options is not None and options.number("KeepDims") != 0


def _stages(graph: Graph, first: Operator) -> list[_Stage]:
    """The reductions of one kind that follow each other, each over axes of its own."""
    shape = first.x.shape or ()
    present = tuple(range(len(shape)))
    stages: list[_Stage] = []
    undivided: list[int | None] = []  # the sizes that are summed over, and not yet divided by
    operator: Operator | None = first
    while operator:
        axes = FirstProblem().attempt(_axes, operator)
        if not axes or not all(-len(present) <= axis < len(present) for axis in axes):
            break
        reduced = frozenset(present[axis] for axis in axes)
        if reduced & _all_reduced(stages):
            break
        if stages and not FirstProblem().attempt(_can_lie_inside, operator.x, first.x):
            break
        factor = None
        if operator.kind == "SUM":
            undivided += [shape[axis] for axis in reduced]
            factor = FirstProblem().attempt(_factor_after, graph, operator, undivided)
        stages.append(_Stage(operator, present, reduced, factor))
        if factor:
            undivided = []
        if not _keeps_dims(operator):
            present = tuple(axis for axis in present if axis not in reduced)
        operator = graph.after(factor or operator, first.kind)
    # A mean that is then summed is two pools.
    while any(stage.factor for stage in stages) and not stages[-1].factor:
        stages.pop()
    return stages


def _can_lie_inside(tensor: Tensor, x: Tensor) -> bool:
    """Whether a tensor between two steps is sound. Only a node's two ends are validated."""
    if tensor.dtype != x.dtype or (tensor.quant is None) != (x.quant is None):
        return False
    quant = tensor.quant
    return quant is None or (quant.axis is None and 0 < scales_of(quant)[0] < math.inf)


def _all_reduced(stages: list[_Stage]) -> set[int]:
    return {axis for stage in stages for axis in stage.reduced}


def _factor_after(graph: Graph, total: Operator, sizes: list[int | None]) -> Operator | None:
    """The MUL or DIV by a constant that divides this sum by its number of cells."""
    operator = graph.after(total, *FACTORS)
    if operator is None or None in sizes or operator.y.rank != total.y.rank:
        return None
    if not _can_lie_inside(total.y, total.x):
        return None
    options = operator.options("MulOptions") or operator.options("DivOptions")
    constant = _constant_of(operator, total.y)
    if constant is None or constant.values is None or constant.values.size != 1:
        return None
    if operator.y.dtype != total.y.dtype or (options and options.number("FusedActivationFunction")):
        return None
    value, tolerance = float(constant.values[0]), _FLOAT_TOLERANCE
    if quant := constant.quant:
        if isinstance(quant.scale, tuple) or isinstance(quant.zero_point, tuple):
            return None
        value, tolerance = (value - quant.zero_point) * quant.scale, _QUANTIZED_TOLERANCE
    cells = math.prod(size or 0 for size in sizes)
    product, expected = (value * cells, 1) if operator.kind == "MUL" else (value, cells)
    return operator if cells and math.isclose(product, expected, rel_tol=tolerance) else None


def _constant_of(factor: Operator, total: Tensor) -> Tensor | None:
    """What the total is multiplied or divided by. A float16 model dequantizes its constants."""
    if factor.kind == "DIV" and factor.x is not total:
        return None
    other = factor.input(1) if factor.x is total else factor.x
    if other.dtype != total.dtype:
        return None
    if other.writer and other.writer.kind == "DEQUANTIZE" and other.writer.x.dtype.kind == "f":
        return other.writer.x
    return other


def _pooled_layout(graph: Graph, stages: list[_Stage], channel_axis: int | None) -> str | None:
    """The layout in which these reductions are a pool, if there is one."""
    rank, reduced = len(stages[0].present), _all_reduced(stages)
    (last,) = (layout for layout in CHANNELS_LAST if len(layout) == rank)
    (first,) = (layout for layout in CHANNELS_FIRST if len(layout) == rank)
    if channel_axis == 1:
        layout = first
    elif channel_axis == rank - 1 or rank - 1 not in reduced:
        layout = last
    elif len(reduced) > 1:
        layout = first
    else:  # the last axis alone is far more often the channels than a width
        return None
    spatial = set(spatial_axes(layout))
    if not reduced <= spatial:
        return None
    # An instance normalization's mean is a global average, whatever is done with it.
    is_plain_global = layout == last and reduced == spatial and stages[0].operator.kind != "SUM"
    return layout if is_plain_global or not _normalizes(graph, stages) else None


def _normalizes(graph: Graph, stages: list[_Stage]) -> bool:
    """Whether the result is a statistic by which the input is centred or scaled."""
    x, y = stages[0].operator.x, stages[-1].operators[-1].y
    if writer := x.writer:
        multiplies_by_itself = writer.kind == "MUL" and len(set(writer.inputs)) == 1
        if writer.kind in _SQUARES or multiplies_by_itself:
            return True
    readers = graph.readers(y)[:_READERS_SEEN]
    return any(reader.kind in (*_CENTRES, "DIV") and x in reader.inputs for reader in readers)


def _config(stages: list[_Stage], layout: str) -> PoolConfig:
    first = stages[0].operator
    op = "mean" if stages[-1].factor else REDUCTIONS[first.kind]
    reduced, spatial = _all_reduced(stages), spatial_axes(layout)
    if reduced == set(spatial):
        drops_all = not any(_keeps_dims(stage.operator) for stage in stages)
        return PoolConfig(op, "global", keep_dims=not drops_all)
    shape = first.x.shape or ()
    kernel = [shape[axis] if axis in reduced else 1 for axis in spatial]
    sizes = [size for size in kernel if size is not None]
    if len(sizes) < len(kernel):
        raise Unreadable("it reduces only some spatial axes, and the size of one is dynamic")
    return PoolConfig(op, sizes)


def _steps(stages: list[_Stage], layout: str) -> list[Step]:
    steps = []
    for stage in stages:
        reduction = replace(
            plain_step(stage.operator),
            layout="".join(layout[axis] for axis in stage.present),
            reduced="".join(layout[axis] for axis in sorted(stage.reduced)),
            keep_dims=_keeps_dims(stage.operator),
        )
        steps.append(reduction)
        if stage.factor:
            constant = _constant_of(stage.factor, stage.operator.y)
            assert constant
            assert constant.values is not None
            stored = constant.values[0].item()
            step = plain_step(stage.factor)
            steps.append(replace(step, constant=stored, constant_quant=constant.quant))
    return steps
