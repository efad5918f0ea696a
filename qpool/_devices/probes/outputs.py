"""Reading what a device made of a probe, and telling a mix-up from a device that pools badly."""

from __future__ import annotations

import itertools
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.tensor import QuantParams, along_axis, spatial_axes, value_range
from qpool._core.text import abridged
from qpool._devices.probes.cases import ProbeCase, integers_of
from qpool._io.arrays import read_arrays
from qpool._io.dumps import SELF_DESCRIBING, read_dump
from qpool.reference import pool_along

_RUN_SUFFIX = re.compile(r"(.+?)[._-](?:run[_-]?)?(\d+)")
_FITS, _MISSES = 0.95, 0.6  # shares of the values that lie within an LSB or so of the ideal
_LEAST_EVIDENCE = 12  # values that only a rearrangement explains
_SAMPLED_RUNS, _SAMPLED_VALUES = 8, 256


def outputs_in(cases: Sequence[ProbeCase], outputs: Any) -> dict[str, Array]:
    by_name = {case.name: case for case in cases}
    if isinstance(outputs, str | os.PathLike):
        path = Path(outputs)
        outputs = _in_folder(path, by_name) if path.is_dir() else _in_archive(path, by_name)
    elif not isinstance(outputs, Mapping):
        raise InputTypeError(
            "outputs must be a mapping of the cases' names to arrays, a folder or a .npz file, "
            f"not {type(outputs).__name__}"
        )
    if strangers := [repr(name) for name in outputs if name not in by_name]:
        raise InputValueError(
            f"the probe has no case {abridged(strangers, 3)}, so the outputs are misnamed or from "
            f"another probe: its cases are {abridged(list(by_name), 3)}"
        )
    given = {
        name: _as_array(outputs[name], name) for name in by_name if outputs.get(name) is not None
    }
    if not given:
        raise InputValueError("there are no outputs: run at least one of the probe's cases")
    if odd := [name for name in given if _has_other_windows(by_name[name], given[name])]:
        fault = f"the device counts the windows of ceil mode differently in {abridged(odd, 3)}"
        if len(odd) == len(given):
            raise InputValueError(f"{fault}, so no output has its layer's shape")
        warnings.warn(f"{fault}, whose outputs are left out", RuntimeWarning, stacklevel=2)
        given = {name: values for name, values in given.items() if name not in odd}
    results, unrelated, ideals = {}, [], _Ideals(by_name)
    for name, values in given.items():
        y = results[name] = _in_shape(by_name[name], values, ideals)
        if _share(y, ideals[name][1]) < 1:
            _refuse_mix_up(by_name[name], y, values.shape, ideals)
            unrelated += [] if _is_related(y, *ideals[name]) else [name]
    if 2 * len(unrelated) >= len(given):
        raise InputValueError(
            f"the outputs of {len(unrelated)} of {len(given)} cases ({abridged(unrelated, 3)}) "
            "bear no relation to their inputs: they are from another probe, or the device was "
            "not given these inputs"
        )
    return results


def _has_other_windows(case: ProbeCase, values: Array) -> bool:
    """Say whether the size is that of a window more or less, as libraries differ in ceil mode."""
    if not case.spec.config.ceil_mode:
        return False
    counts = [(axis.count, axis.count - 1, axis.count + 1) for axis in case.layer.axes]
    own, *others = map(math.prod, itertools.product(*counts))
    return values.size / (len(case.inputs) * case.layer.channels) in set(others) - {own, 0}


def _as_array(values: Any, name: str) -> Array:
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputValueError(f"the runs of {name} differ in size: one is cut short") from error


def _in_archive(path: Path, cases: Collection[str]) -> dict[str, Array]:
    path.stat()
    if path.suffix.lower() != ".npz":
        raise InputValueError(f"{path} is neither a folder of outputs nor a .npz file")
    return {label.removeprefix(f"{path}[")[:-1]: array for label, array in read_arrays(path, "*")}


def dumps_in(folder: Path, cases: Collection[str]) -> dict[str, list[tuple[int, Path]]]:
    """Each case's files with their runs: CASE, as run -1, or CASE_RUN. Others are passed over."""
    found = defaultdict[str, list[tuple[int, Path]]](list)
    for path in filter(Path.is_file, sorted(folder.iterdir())):
        stem = path.name if path.suffix[1:].isdigit() else path.stem
        if stem in cases:
            found[stem].append((-1, path))
        elif (match := _RUN_SUFFIX.fullmatch(stem)) and match[1] in cases:
            found[match[1]].append((int(match[2]), path))
    return found


def _in_folder(folder: Path, cases: Mapping[str, ProbeCase]) -> dict[str, Array]:
    if not (found := dumps_in(folder, cases)):
        raise InputValueError(
            f"{folder} has no outputs, or only those of another probe: name each file for its "
            f"case, as in {next(iter(cases))}.npy"
        )
    return {name: _read_runs(cases[name], sorted(files)) for name, files in found.items()}


def _read_runs(case: ProbeCase, files: list[tuple[int, Path]]) -> Array:
    (shape, dtype), runs, numbers = case.port(1), len(case.inputs), [run for run, _ in files]
    if numbers == [-1]:
        shape = (runs, *shape[1:])
    elif numbers not in (list(range(runs)), list(range(1, runs + 1))):
        fault = "are cut short" if len(files) < runs and numbers[0] >= 0 else "do not add up"
        raise InputValueError(
            f"the outputs of {case.name} {fault}: give one file, or one for each run from 0 to "
            f"{runs - 1}, and not {abridged([path.name for _, path in files], 4)}"
        )
    parts = [
        read_dump(path, None, None, None)
        if path.suffix.lower() in SELF_DESCRIBING
        else read_dump(path, None, shape, dtype, any_size=True)
        for _, path in files
    ]
    return _as_array(parts, case.name)  # a copy, which keeps no file mapped


class _Ideals(dict[str, tuple[Array, Array]]):
    """Each case's real results in LSBs, before and after they saturate, made on demand."""

    def __init__(self, cases: Mapping[str, ProbeCase]) -> None:
        self.cases = cases

    def __missing__(self, name: str) -> tuple[Array, Array]:
        case = self.cases[name]
        layer, x, dst, unit = case.layer, case.inputs, case.dst, QuantParams(1.0)
        scales, zero_points = along_axis(layer.src.quant or unit, x.ndim)
        axes = dict(zip(spatial_axes(layer.src.layout), layer.axes, strict=True))
        real = pool_along((x - zero_points.astype(np.float64)) * scales, axes, layer.config)
        scales, zero_points = along_axis(dst.quant or unit, len(dst.shape))
        steps = real.reshape([size or 0 for size in dst.shape]) / scales + zero_points
        self[name] = steps, steps.clip(*value_range(dst.dtype))
        return self[name]


def _in_shape(case: ProbeCase, values: Array, ideals: _Ideals) -> Array:
    shape, label = tuple(size or 0 for size in case.dst.shape), f"the output of {case.name}"
    # A window of one element gives its input, on a device that ignores the output's scale too.
    if values.size == case.inputs.size and case.layer.largest_window > 1:
        flat = values.ravel()
        if any(np.array_equal(flat, x.ravel()) for x in (case.inputs, case.fed())):
            raise InputValueError(f"{label} is its input: save what the model writes")
    if values.size == math.prod(shape):
        return integers_of(values.reshape(shape), case.dst, case.port(1), label)
    _refuse_swap(case, values, ideals)
    fault = "cut short" if values.size < math.prod(shape) else "of another dtype"
    raise InputValueError(
        f"{label} has {values.size:,} values, and its {shape[0]} runs give {math.prod(shape):,} "
        f"{shape}: it is {fault}, or from another probe"
    )


def _is_near(y: Array, ideal: Array) -> Array:
    return np.asarray(abs(y - ideal) < 1.5)


def _share(y: Array, ideal: Array) -> float:
    return np.count_nonzero(_is_near(y, ideal)) / y.size


def _explains(y: Array, ideal: Array) -> bool:
    """Say whether `y` fits, and varies enough that it cannot do so by chance."""
    if _share(y, ideal) < _FITS:
        return False
    misses = np.count_nonzero(~_is_near(y, np.roll(ideal, 1)))
    return bool(misses >= min(_LEAST_EVIDENCE, y.size / 2))


def _refuse_swap(case: ProbeCase, values: Array, ideals: _Ideals) -> None:
    for other in ideals.cases.values():
        if other is case or math.prod(size or 0 for size in other.dst.shape) != values.size:
            continue
        ideal = ideals[other.name][1]
        try:
            y = integers_of(values.reshape(ideal.shape), other.dst, other.port(1), "")
        except InputValueError:
            continue
        if _explains(y, ideal):
            raise InputValueError(
                f"the outputs are swapped: {case.name} has that of {other.name}. Match each "
                "output to its case by the tensor's name, and not by its position"
            )


def _refuse_mix_up(case: ProbeCase, y: Array, given: tuple[int, ...], ideals: _Ideals) -> None:
    """Raise if another order of the same values is the ideal result."""
    ideal, label = ideals[case.name][1], f"the output of {case.name}"
    if np.count_nonzero(~_is_near(y, ideal)) < min(_LEAST_EVIDENCE, y.size / 4):
        return
    if _share(y, ideal) < _FITS:
        for order in _other_orders(case.dst.layout):
            if _explains(y.reshape(ideal.transpose(order).shape), ideal.transpose(order)):
                layout = "".join(case.dst.layout[axis] for axis in order)
                raise InputValueError(
                    f"{label} is transposed: it is in the order {layout}, and the model writes "
                    f"{case.dst.layout} {y.shape}"
                )
        _refuse_swap(case, y, ideals)
    sizes, own = ([size for size in shape if size > 1] for shape in (given, y.shape))
    if sizes != own and sorted(sizes) == sorted(own):
        raise InputValueError(f"{label} is transposed: its shape is {given}, and not {y.shape}")
    rows, wanted = (each.reshape(len(y), -1) for each in (y, ideal))
    step = -(-rows.shape[1] // _SAMPLED_VALUES) | 1
    rows, wanted = rows[:, ::step], wanted[:, ::step]
    strays = np.flatnonzero(_is_near(rows, wanted).mean(axis=1) < _MISSES)[:_SAMPLED_RUNS]
    if len(strays):
        sources = _is_near(rows[strays, None], wanted).sum(axis=2).argmax(axis=1)
        misses = np.count_nonzero(~_is_near(rows[strays], wanted[strays]))
        if misses >= _LEAST_EVIDENCE and _explains(rows[strays], wanted[sources]):
            raise InputValueError(
                f"the runs of {case.name} are swapped: run {strays[0]} has the output of run "
                f"{sources[0]}. Keep the runs in the order of the inputs"
            )


def _other_orders(layout: str) -> Iterator[list[int]]:
    """The channels at the other end, the spatial axes reversed, both, and the runs last."""
    spatial, channel = list(spatial_axes(layout)) if layout != "NC" else [], layout.index("C")
    for axes in (spatial, spatial[::-1]):
        yield from ([0, channel, *axes], [0, *axes, channel])
    yield from ([*range(1, len(layout)), 0], list(range(len(layout)))[::-1])


def _is_related(y: Array, unbounded: Array, ideal: Array) -> bool:
    """Say whether `y` follows the ideal result, or is a function of it, as a sum that wraps is."""
    if _share(y, ideal) >= _FITS:
        return True
    y = y.ravel().astype(np.float64)
    for other in (unbounded.ravel(), ideal.ravel()):
        if y.std() and other.std() and np.corrcoef(y, other)[0, 1] > 0.5:
            return True
    order = np.argsort(unbounded, axis=None)
    is_repeat = np.diff(unbounded.ravel()[order]) < 1e-6
    agreements = np.diff(y[order])[is_repeat] == 0
    by_chance = np.square(np.unique(y, return_counts=True)[1] / len(y)).sum()
    return len(agreements) > 0 and bool(agreements.mean() > (1 + by_chance) / 2)
