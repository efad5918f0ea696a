"""Makes a device of the outputs that it gave for a probe."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qpool import runtimes
from qpool._analysis.differences import QuarterErrors, steps_between
from qpool._core.arguments import Array
from qpool._core.floats import in_standard_floats
from qpool._core.layer import Layer, LayerSpec
from qpool._core.tensor import value_range
from qpool._devices.learned.device import Device
from qpool._devices.learned.knowledge import (
    Coverage,
    LearnedClass,
    MeasuredPool,
    Seen,
    pooled_layer,
)
from qpool._devices.learned.predicting import WAYS, Behaviour, chain_like
from qpool._devices.learned.tables import tables_of
from qpool._devices.probes.general import class_of
from qpool._devices.probes.probe import Probe, ProbeCase
from qpool._devices.rules.outlines import Outline
from qpool._devices.rules.search import explanations
from qpool._devices.rules.windows import Windows
from qpool._execution.converting import as_defined
from qpool._io.writing import StrPath
from qpool.runtimes._registry import checked_name, is_built_in

_LEAST_CASES = 3  # from which a class is learned
_MOST_SEARCHED = 2**18  # outputs of a model's pool, on which rules are tried


class _Run(NamedTuple):
    spec: LayerSpec
    layer: Layer
    x: Array
    y: Array


@in_standard_floats
def learn(
    probe: Probe | StrPath, outputs: Mapping[str, Any] | StrPath, name: str = "device"
) -> Device:
    """Make a runtime of the outputs that a device gave for a probe.

    A model's probe gives a table for each pool, and needs no rule. The general probe gives every
    known runtime or rule that fits, and a layer is predicted only where all of those agree.

    Parameters
    ----------
    probe : Probe, str or path
        The probe, or the folder that it was saved to.
    outputs : mapping, str or path
        An array for each case by its name, or a folder of dumps. An absent case was not run.
    name : str, default "device"
        What reports call the device.

    Returns
    -------
    Device

    Examples
    --------
    >>> probe = qpool.probe()
    >>> cases = [c for c in probe.cases if c.name.startswith("int8_mean") and "resc" not in c.name]
    >>> outputs = {case.name: np.int8(np.floor(case.inputs.mean(axis=(1, 2)))) for case in cases}
    >>> print(qpool.learn(probe, outputs, name="npu"))
    npu, as predicted from a probe
    <BLANKLINE>
    int8_mean:
      y = floor(total / n)
    ...
    """
    name = checked_name(name)
    probe = probe if isinstance(probe, Probe) else Probe.load(probe)
    given = probe.outputs_in(outputs)
    runs = {case: _run_of(case, given[case.name]) for case in probe.cases if case.name in given}
    if probe.model:
        pools = [_measured(case, run) for case, run in runs.items()]
        return Device(name, probe.format, probe.ends, {}, pools)
    return Device(name, probe.format, probe.ends, _classes(list(runs.values())), [])


def _run_of(case: ProbeCase, y: Array) -> _Run:
    """The pool itself, on its input after any pad op."""
    chain = as_defined(case.spec)
    x = chain.pad.run(case.inputs) if chain.pad else case.inputs
    return _Run(chain.pools[0].spec, pooled_layer(case.spec), x, y)


def _classes(runs: Sequence[_Run]) -> dict[str, LearnedClass]:
    by_class: dict[str, list[_Run]] = {}
    for run in runs:
        by_class.setdefault(class_of(run.layer), []).append(run)
    # A case of each class in turn, so that a runtime that does not fit soon shows it.
    in_turn = list(filter(None, itertools.chain(*itertools.zip_longest(*by_class.values()))))
    everywhere, found = _runtimes_like(in_turn), {}
    for name, own in by_class.items():
        behaviour = _behaviour(own, everywhere) if len(own) >= _LEAST_CASES else Behaviour()
        found[name] = LearnedClass(Coverage.of([run.layer for run in own]), behaviour)
    return found


def _behaviour(runs: Sequence[_Run], like: tuple[str, ...] = ()) -> Behaviour:
    """`like` are the runtimes that fit the whole device. Any other counts only if no rule fits."""
    paths = explanations(Windows.observed([run[1:] for run in runs]), is_brief=bool(like))
    return Behaviour(like or (() if paths else _runtimes_like(runs)), tuple(paths))


def _runtimes_like(runs: Sequence[_Run]) -> tuple[str, ...]:
    names = [
        each.name
        for each in runtimes.select(filter(is_built_in, runtimes.names()))
        if not each.verdicts_only
    ]
    return next(filter(None, (_fitting([name + way for name in names], runs) for way in WAYS)), ())


def _fitting(names: Iterable[str], runs: Iterable[_Run]) -> tuple[str, ...]:
    def fits(name: str, run: _Run) -> bool:
        chain = chain_like(name, run.spec)
        return chain is not None and np.array_equal(chain.output(run.x, is_once=True), run.y)

    names = tuple(names)
    for run in runs:
        names = tuple(name for name in names if fits(name, run))
    return names


def _measured(case: ProbeCase, run: _Run) -> MeasuredPool:
    tables = tables_of(*run[1:])
    pool = MeasuredPool(case.spec, case.operators, _seen(run), tables)
    if tables and all(table.is_complete for own in tables.values() for table in own):
        return pool
    if any(end.quant and end.quant.axis is not None for end in (run.layer.src, run.layer.dst)):
        return pool
    return pool._replace(behaviour=_behaviour([run]))


def _seen(run: _Run) -> Seen:
    steps = steps_between(run.y, as_defined(run.spec).output(run.x))
    some = max(_MOST_SEARCHED // run.y[0].size, 1)
    windows = Windows.observed([(run.layer, run.x[:some], run.y[:some])])
    ideal = Outline("asked-padding-as-zero" if run.layer.op == "avg" else "input-cells").ideal(
        windows
    )
    errors, order = QuarterErrors(value_range(run.y.dtype)), ideal.argsort()
    order = order[Outline().stored(ideal, windows)[order] == ideal[order]]  # those in range
    errors.add(ideal[order], windows["output"][order], windows["output"][order])
    return Seen(int(np.abs(steps).max()), errors.is_biased)
