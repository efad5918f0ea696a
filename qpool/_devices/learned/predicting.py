"""From what a device was seen to do, to the arithmetic of one layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from qpool import runtimes
from qpool._analysis.sweep import WindowFunction
from qpool._core.arguments import Array
from qpool._core.arithmetic import CellFormula, Cells, Formula
from qpool._core.arithmetic import Windows as Totals
from qpool._core.layer import Layer, LayerSpec
from qpool._core.ops import Lowering, Reduce
from qpool._core.tensor import value_range
from qpool._devices.learned.tables import Table, Tables
from qpool._devices.probes.aiming import every_total, rows_with_totals, thresholds
from qpool._devices.rules.formulas import SUMS
from qpool._devices.rules.outlines import Evaluator
from qpool._devices.rules.search import Path, Rule, channel_bands, outputs_of
from qpool._devices.rules.windows import Kind, Windows, kinds_of
from qpool._execution.chain import Chain, have_same_windows
from qpool._execution.converting import as_defined, between_shifts, converted, with_signs_changed

# What may follow a runtime's name and a comma: how it gets the layer.
WAYS = ("", ", converted", ", as uint8")
_DRAWN_ELEMENTS = 2**18  # for one kind of window, where rules that read the elements must agree
_MOST_DRAWS = 8  # for each total
_NEAR_A_HALF = 2**-8  # in LSBs: a margin for the rounding of a float32 sum, and no proved bound


class UnknownError(Exception):
    """The probe does not settle a layer's bytes. Its arguments are why, and perhaps a hint."""


class Behaviour(NamedTuple):
    """All that gives some outputs of a device. Known runtimes come before rules."""

    like: tuple[str, ...] = ()
    paths: tuple[Path, ...] = ()


class _Outputs(NamedTuple):
    """What a device gives for one kind of window, in one band of channels."""

    bounds: Callable[[Array], tuple[Array, Array]] | None  # for totals
    of_rows: Callable[[Array], Array] | None = None  # if the elements matter


_Key = tuple[tuple[int, ...], int, int]  # a window's shape, its divisor, and a band's first channel


def chain_like(name: str, spec: LayerSpec) -> Chain | None:
    """The layer on a known runtime, if that has the bytes of the same windows."""
    runtime = runtimes.get(name.partition(",")[0])
    if name.endswith("as uint8") and spec.src.dtype == "int8":
        unsigned = with_signs_changed(spec, "int8")
        chain = Chain(
            spec, runtime, Lowering(between_shifts(spec, unsigned, [Reduce.of(unsigned)]))
        )
    else:
        chain = converted(spec, runtime) if name.endswith("converted") else Chain(spec, runtime)
    # A pool that reads its bytes with the other sign follows no total of the stored values.
    is_usable = chain.has_bytes and all(pool.plan.dtype == pool.src.dtype for pool in chain.pools)
    return (
        chain
        if is_usable and have_same_windows(chain, as_defined(spec), and_divisors=False)
        else None
    )


def measured_arithmetic(layer: Layer, tables: Tables) -> Formula | CellFormula:
    found: dict[_Key, _Outputs] = {}
    kept: dict[_Key, Table] = {}
    for band, own in tables.items():
        for kind, table in zip(kinds_of(layer), own, strict=True):
            key = _key(kind, band)
            if not all(map(np.array_equal, table, kept.setdefault(key, table))):
                raise UnknownError("windows of one size follow two rules")
            found[key] = _Outputs(table.bounds)
    is_exact = all(table.is_complete for table in kept.values())
    return _arithmetic(layer, found, is_exact=is_exact)


def predicted_arithmetic(layer: Layer, behaviours: Sequence[Behaviour]) -> Formula | CellFormula:
    """Raises `UnknownError` unless all that fits the probe agrees on this layer."""
    spec = LayerSpec(layer.src, layer.config, out_quant=layer.dst.quant, out_dtype=layer.dst.dtype)
    chains = [
        chain for each in behaviours for name in each.like if (chain := chain_like(name, spec))
    ]
    path_lists = [each.paths for each in behaviours if not each.like]
    if not chains and len(path_lists) < len(behaviours):
        raise UnknownError("the runtimes that fit the probe have no bytes for it")
    if any(p.review.runtime.depends_on_batch(p.layer) for chain in chains for p in chain.pools):
        raise UnknownError("a runtime that fits the probe picks this kernel by the batch size")
    bands = {band for chain in chains for pool in chain.pools for band in pool.plan.bands}
    if any(path.conditions for paths in path_lists for path in paths):
        bands.update(channel_bands(layer.channels))
    found: dict[_Key, _Outputs] = {}
    for kind in kinds_of(layer):
        for band in sorted({0, *bands}):
            functions = [_function_for(kind, band, chain) for chain in chains]
            rules = [rule for paths in path_lists for rule in _rules_for(kind, band, paths)]
            own = _of_runtime(functions[0]) if functions else _of_rule(kind, rules[0])
            first = found.setdefault(_key(kind, band), own)
            if first is not own or len(functions) + sum(len(rule.bits) for rule in rules) > 1:
                _check_agreement(kind, first, functions, rules)
            elif functions and not functions[0].is_exact:
                _check_agreement(kind, first, functions, [])
    return _arithmetic(layer, found, is_exact=True)


def _function_for(kind: Kind, band: int, chain: Chain) -> WindowFunction:
    """One function stands for a kind's windows, so it must not matter which side is padded."""
    first, last = (
        WindowFunction(chain, [int(edge.outputs[end]) for edge in kind.edges], band)
        for end in (0, -1)
    )
    if first.depends_on_elements and first.key != last.key:
        raise UnknownError("the order of a window's sum depends on which side is padded")
    return first


def _key(kind: Kind, band: int) -> _Key:
    layer = kind.layer
    is_counted = layer.config.count_include_pad
    sizes = (edge.padded if is_counted else edge.cells for edge in kind.edges)
    return kind.shape, math.prod(sizes) if layer.op in ("avg", "rms") else 1, band


def _rules_for(kind: Kind, band: int, paths: Iterable[Path]) -> list[Rule]:
    """Those of each path that some window of this kind may take."""
    columns = kind.facts() | {"channel": band, "column": kind.edges[-1].outputs}
    rules: list[Rule] = []
    is_covered = np.zeros(len(kind.edges[-1].outputs), bool)
    for path in paths:
        if np.any(holds := path.holds_for(columns)):
            if kind.cells > path.most_cells:
                raise UnknownError(f"its rule was seen on up to {path.most_cells} elements")
            rules += path.rules
            is_covered |= holds
    if not is_covered.all():
        raise UnknownError("no rule was found for its kernel")
    return list(dict.fromkeys(rules))


def _of_runtime(function: WindowFunction) -> _Outputs:
    if function.depends_on_elements:
        return _Outputs(function.bounds, lambda rows: function.of_windows(rows)[0])
    return _Outputs(function.bounds)


def _of_rule(kind: Kind, rule: Rule) -> _Outputs:
    def outputs(make: Callable[[Kind, Array], Windows], values: Array) -> Array:
        found = Evaluator(rule.outline, make(kind, values)).outputs(rule.formula, rule.bits[:1])
        return found[0].astype(np.int64)  # type: ignore[no-any-return]

    if _reads_elements(rule):
        return _Outputs(None, partial(outputs, Windows.of_rows))
    return _Outputs(lambda totals: (outputs(Windows.of_totals, totals),) * 2)


def _reads_elements(rule: Rule) -> bool:
    return not rule.formula.names.isdisjoint(SUMS)


def _check_agreement(
    kind: Kind, first: _Outputs, functions: Sequence[WindowFunction], rules: Sequence[Rule]
) -> None:
    """Rules that never fall agree everywhere, if they agree on both sides of each step of one."""
    totals = _round_the_steps(kind, first)
    reads_elements = any(each.depends_on_elements for each in functions)
    if first.of_rows or reads_elements or any(map(_reads_elements, rules)):
        draws = min(max(_DRAWN_ELEMENTS // (len(totals) * kind.cells), 1), _MOST_DRAWS)
        totals = np.repeat(totals, draws)
        rows = rows_with_totals(kind, totals, np.random.default_rng(0))
        windows, others = (
            Windows.of_rows(kind, rows),
            (f.of_windows(rows.copy()) for f in functions),
        )
    else:
        windows, others = Windows.of_totals(kind, totals), (f.bounds(totals) for f in functions)
    expected = first.of_rows(rows.copy()) if first.of_rows else first.bounds(totals)[0]  # type: ignore[misc]
    if any(np.any(np.asarray(each) != expected) for each in others):
        raise UnknownError("the runtimes that fit the probe leave it open")
    differences = (np.any(each != expected) for each in outputs_of(rules, windows))
    if _may_part_at_a_half(kind, rules) or any(differences):
        raise UnknownError("the rules that fit the probe disagree on it")


def _may_part_at_a_half(kind: Kind, rules: Sequence[Rule]) -> bool:
    """`away32` differs from `away` on one float32 just inside ±0.5, which draws would miss."""
    adders = [rule for rule in rules if rule.formula.head == "away32"]
    if len(adders) == len(rules) or not any(map(_reads_elements, adders)):
        return False
    stored = adders[0].outline.ideal(Windows.of_totals(kind, thresholds(kind, 0.5)[0]))
    return bool(np.any(abs(abs(stored) - 0.5) < _NEAR_A_HALF))


def _round_the_steps(kind: Kind, outputs: _Outputs) -> Array:
    every = every_total(kind)
    if outputs.bounds:
        steps = np.flatnonzero(np.diff(outputs.bounds(np.arange(every.start, every.stop))[0]))
        near = every.start + steps[:, None] + np.array([0, 1])
    else:
        near = np.append(thresholds(kind, 0.5)[0], thresholds(kind, 0)[0])[:, None] + [-1, 0, 1]
    return np.unique(np.append(near, [every[0], every[-1]]).clip(every[0], every[-1]))


def _arithmetic(
    layer: Layer, found: dict[_Key, _Outputs], *, is_exact: bool
) -> Formula | CellFormula:
    bands = tuple(sorted({band for _, _, band in found} - {0}))

    def bounds(w: Totals) -> tuple[Array, Array]:
        # A `CellFormula` is not told a window's shape, so its bounds are those of all the shapes.
        shapes = [w.shape] if w.shape else [s for s, _, _ in found if math.prod(s) == w.cells]
        keys = dict.fromkeys((shape, w.divisor, w.channel) for shape in shapes)
        functions = [found[key].bounds for key in keys if key in found]
        if not (functions and all(functions)):
            return tuple(np.full(len(w.total), end) for end in value_range(layer.dst.dtype))  # type: ignore[return-value]
        lows, highs = zip(*(each(w.total) for each in functions if each), strict=True)
        return np.min(lows, axis=0), np.max(highs, axis=0)

    def of_cells(cells: Cells) -> Array:
        own, rows = found[cells.shape, cells.divisor, cells.channel], cells.values
        return own.of_rows(rows) if own.of_rows else own.bounds(rows.sum(axis=1))[0]  # type: ignore[misc]

    if is_exact and not any(each.of_rows for each in found.values()):
        return Formula(lambda w: bounds(w)[0], bands, reads_shape=True)
    if layer.op == "max":
        raise UnknownError("the probe did not reach every maximum")
    has_bounds = all(each.bounds for each in found.values())
    return CellFormula(of_cells, bands, bounds if has_bounds else None, is_exact)
