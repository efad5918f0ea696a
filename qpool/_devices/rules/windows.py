"""Windows as columns of numbers, on which a rule can be evaluated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool._core.config import activation_bounds
from qpool._core.geometry import Axis, per_output, taps_below
from qpool._core.layer import Layer
from qpool._core.tensor import channels_last, scales_of, value_range, zero_points_of
from qpool._devices.rules.formulas import Term, evaluate


class Edge(NamedTuple):
    """The windows of one size along one axis."""

    cells: int  # the taps on the input
    padded: int  # the taps on the input or on its padding
    taps: int
    outputs: Array
    firsts: Array  # each one's first element


class Kind(NamedTuple):
    """The windows of one size."""

    layer: Layer
    edges: tuple[Edge, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edge.cells for edge in self.edges)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def outputs(self) -> tuple[Any, ...]:
        """Indexes the spatial axes of an output."""
        return np.ix_(*(edge.outputs for edge in self.edges))

    @property
    def taps(self) -> tuple[Any, ...]:
        """Indexes the spatial axes of an input, and gives [*output, *tap]."""
        rank, indices = len(self.edges), []
        for number, (edge, axis) in enumerate(zip(self.edges, self.layer.axes, strict=True)):
            shape = [1] * 2 * rank
            shape[number], shape[rank + number] = len(edge.firsts), edge.cells
            indices.append(
                (edge.firsts[:, None] + np.arange(edge.cells) * axis.dilation).reshape(shape)
            )
        return tuple(indices)

    def elements(self, x: Array) -> Array:
        """A row for each window of `x`, in the order of [image, channel, *output]."""
        planes = np.moveaxis(x, self.layer.src.layout.index("C"), 1)
        return np.asarray(planes[:, :, *self.taps]).reshape(-1, self.cells)

    def results(self, y: Array) -> Array:
        """The entry of an output for each of those rows."""
        layer = self.layer
        planes = np.moveaxis(channels_last(y, layer.dst.layout), -1, 1)
        planes = planes.reshape(len(y), layer.channels, *(axis.count for axis in layer.axes))
        return np.asarray(planes[:, :, *self.outputs]).ravel()

    def totals(self, rows: Array) -> Array:
        is_max = self.layer.op == "max"
        return np.asarray(
            rows.max(axis=1) if is_max else rows.sum(axis=1, dtype=np.int64), np.int64
        )

    def facts(self) -> dict[str, Any]:
        """What all its windows have in common. The quantization is the first channel's."""
        layer, (*outer, last) = self.layer, self.edges
        low, high = value_range(layer.dst.dtype)
        facts = {
            **{"lowest": low, "highest": high, "sign_shift": 128 if low else -128},
            **{"scale": layer.scale, "zero_point": layer.zero_point},
            **{"out_scale": layer.out_scale, "out_zero_point": layer.out_zero_point},
            **dict(zip(("least", "most"), activation_bounds(layer.config), strict=True)),
            **{"channels": layer.channels, "width": layer.axes[-1].count},
            **{"stride": layer.axes[-1].stride, "is_padded": layer.is_padded},
            "is_counted": layer.is_padded and layer.config.count_include_pad,
        }
        for extent in ("cells", "padded", "taps"):
            rows, columns = (
                math.prod(getattr(each, extent) for each in outer),
                getattr(last, extent),
            )
            facts |= {f"{extent}_rows": rows, f"{extent}_columns": columns, extent: rows * columns}
        return facts


def kinds_of(layer: Layer) -> Iterator[Kind]:
    """Each size of window that holds an element, the largest first."""
    return (Kind(layer, edges) for edges in itertools.product(*map(_edges, layer.axes)))


def _edges(axis: Axis) -> list[Edge]:
    padded = axis.taps_within(-axis.before, axis.size + axis.after)
    sizes = np.stack([per_output(axis, each) for each in (axis.cells, padded, axis.taps)], axis=1)
    starts = np.arange(axis.count) * axis.stride - axis.before if axis.is_regular else axis.starts
    firsts = starts + per_output(axis, taps_below(axis, 0)) * axis.dilation
    edges = []
    for size in sorted(set(map(tuple, sizes.tolist())), reverse=True):
        outputs = np.flatnonzero((sizes == size).all(axis=1))
        edges += [Edge._make([*size, outputs, firsts[outputs]])] if size[0] else []
    return edges


class Windows:
    """Columns of float64, with an entry for each window. `elements` holds all their elements."""

    def __init__(self, op: str, columns: dict[str, Any], elements: Array) -> None:
        self.op, self.columns, self._elements = op, columns, elements
        self._sums: dict[object, Array] = {}

    @classmethod
    def of_rows(cls, kind: Kind, rows: Array, /, **columns: Any) -> Windows:
        """Windows of one kind. A column may be a single number."""
        stored = kind.totals(rows).astype(np.float64)
        own = {"stored": stored, "start": np.arange(len(rows)) * kind.cells}
        return cls(kind.layer.op, kind.facts() | own | columns, rows.ravel())

    @classmethod
    def of_totals(cls, kind: Kind, totals: Array) -> Windows:
        """For rules that do not read the elements."""
        return cls(kind.layer.op, kind.facts() | {"stored": totals.astype(np.float64)}, totals[:0])

    @classmethod
    def observed(
        cls,
        runs: Sequence[tuple[Layer, Array, Array]],
        kinds: Callable[[Layer], Iterable[Kind]] = kinds_of,
    ) -> Windows:
        """The windows of some layers' inputs, each with its `output`. `kinds` may thin them."""
        parts: list[Windows] = []
        for number, (layer, x, y) in enumerate(runs):
            quants = (layer.src.quant, layer.dst.quant)
            for kind in kinds(layer):
                shape = len(x), layer.channels, *(len(edge.outputs) for edge in kind.edges)
                channel = np.arange(layer.channels).reshape(-1, *[1] * len(kind.edges))
                channel = np.broadcast_to(channel, shape).ravel()
                columns = {"channel": channel, "output": kind.results(y), "layer": number}
                columns["column"] = np.broadcast_to(kind.edges[-1].outputs, shape).ravel()
                for prefix, quant in zip(("", "out_"), quants, strict=True):
                    if quant and quant.axis is not None:
                        columns[f"{prefix}scale"] = np.take(scales_of(quant), channel, mode="wrap")
                        zero_points = np.take(zero_points_of(quant), channel, mode="wrap")
                        columns[f"{prefix}zero_point"] = zero_points
                parts.append(cls.of_rows(kind, kind.elements(x), **columns, kind=len(parts)))
        return cls._joined(parts)

    @classmethod
    def _joined(cls, parts: list[Windows]) -> Windows:
        counts = list(map(len, parts))
        columns: dict[str, Any] = {}
        for name in parts[0].columns:
            values = [part.columns[name] for part in parts]
            if any(isinstance(value, np.ndarray) for value in values):
                spread = map(np.broadcast_to, values, counts)
                columns[name] = np.concatenate(list(spread), dtype=np.float64)
            elif len(set(values)) == 1:
                columns[name] = float(values[0])
            else:
                columns[name] = np.repeat(np.array(values, np.float64), counts)
        sizes = [part._elements.size for part in parts]
        columns["start"] += np.repeat(np.cumsum(sizes) - sizes, counts)
        return cls(parts[0].op, columns, np.concatenate([part._elements for part in parts]))

    def __len__(self) -> int:
        return len(self.columns["stored"])

    def __getitem__(self, name: str) -> Array:
        return np.broadcast_to(self.columns[name], len(self))

    def take(self, chosen: Array) -> Windows:
        columns = {
            name: column[chosen] if isinstance(column, np.ndarray) else column
            for name, column in self.columns.items()
        }
        return Windows(self.op, columns, self._elements)

    @cached_property
    def is_clamped(self) -> bool:
        return any(np.isfinite(self.columns[end]).any() for end in ("least", "most"))

    @cached_property
    def _rows(self) -> list[tuple[Array, Array]]:
        """For each number of elements, which windows have it, and those elements."""
        found = []
        for cells in np.unique(self["cells"]):
            chosen = np.flatnonzero(self["cells"] == cells)
            places = self["start"][chosen, None].astype(np.intp) + np.arange(int(cells))
            found.append((chosen, self._elements[places].astype(np.float64)))
        return found

    def sum_of(self, formula: Term, variables: dict[Any, Any], key: object = None) -> Array:
        """Evaluate a sum over each window's elements. `key` stands for the variables."""
        if (formula, key) not in self._sums:
            sums, needed = np.empty(len(self)), formula.names & variables.keys()
            for chosen, rows in self._rows:
                values = {
                    name: variables[name][chosen, None]
                    if np.ndim(variables[name])
                    else variables[name]
                    for name in needed
                }
                terms = evaluate(formula.parts[0], {**values, "x": rows})
                is_ordered = formula.head == "sum32"
                sums[chosen] = terms.cumsum(1, np.float32)[:, -1] if is_ordered else terms.sum(1)
            self._sums[formula, key] = sums
        return self._sums[formula, key]
