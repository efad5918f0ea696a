"""Compares a device's output with the runtimes', and says what the differences have in common."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qpool import reference
from qpool._analysis.differences import mismatches, steps_between, unequal
from qpool._analysis.measuring import real_values
from qpool._core.arguments import Array
from qpool._core.config import activation_bounds
from qpool._core.errors import NotModelledError
from qpool._core.geometry import Axis, interior, per_output
from qpool._core.layer import LayerSpec
from qpool._core.tensor import channels_last, scales_of
from qpool._core.text import abridged
from qpool._execution.chain import Chain, have_same_windows
from qpool.runtimes import Runtime

# Fewer differences than this fall on one side, or into another order, by chance.
ENOUGH = 4
_BY_CHANCE = 0.01  # a pattern that is likelier than this by chance is not reported
_SHOWN_CHANNELS = 16
_FIRST_LOOK = 1024  # values, before a large output is sorted
# How far from a half the float64 reference may put a true tie: absolute, and relative.
_TIE_ERROR, _TIE_RELATIVE_ERROR = 1e-9, 1e-14
# Other ways to place a layer's windows, as changes to its configuration.
_CONVENTIONS: dict[str, dict[str, Any]] = {
    "ceil mode": {"ceil_mode": True},
    "floor mode": {"ceil_mode": False},
    'padding "same"': {"padding": "same", "ceil_mode": False},
    'padding "same_lower"': {"padding": "same_lower", "ceil_mode": False},
    "no padding": {"padding": 0},
    "a stride of 1": {"stride": 1},
    "a stride of the kernel's size": {"stride": None},
    "no dilation": {"dilation": 1},
}
# Significant bits, and the least and greatest exponent of a normal number as `frexp` gives it.
_FLOATS = {"float32": (24, -125, 128), "float16": (11, -13, 16), "bfloat16": (8, -125, 128)}
_ROUNDING_ERRORS = 4  # in units in the last place, for a kernel that also adds in a narrow float


def known_outputs(targets: Mapping[str, Chain], x: Array) -> dict[str, Array]:
    """Run each target whose bytes for `x` are known. One with a batch of 1 takes each image."""
    outputs = {}
    for name, target in targets.items():
        if target.has_bytes:
            batches = [x] if target.spec.src.shape == x.shape else np.split(x, len(x))
            with contextlib.suppress(NotModelledError):
                outputs[name] = np.concatenate([target.known_output(each) for each in batches])
    return outputs


def compared(
    targets: Mapping[str, Chain], outputs: Mapping[str, Array], x: Array, y: Array
) -> dict[str, Array]:
    """Return where each output differs from `y`, for those whose shape agrees."""
    return {
        name: mismatches(targets[name], x, own, y.reshape(own.shape))
        for name, own in outputs.items()
        if _has_shape(y, own.shape)
    }


def _has_shape(y: Array, shape: tuple[int, ...]) -> bool:
    return y.squeeze().shape in ((math.prod(shape),), tuple(size for size in shape if size != 1))


def _is_varied(y: Array) -> bool:
    """Return whether `y` has too many values to fit an explanation by chance."""
    return any(len(np.unique(part)) >= ENOUGH for part in (y.flat[:_FIRST_LOOK], y))


def reorderings(y: Array, outputs: Mapping[str, Array]) -> list[str]:
    """Name the outputs that hold the same values as `y`."""
    if y.dtype.kind != "f":  # a sum that wraps rules out most of them, and is quick
        checksum = partial(np.sum, dtype=y.dtype.type)
        wanted = checksum(y)
        outputs = {name: own for name, own in outputs.items() if checksum(own) == wanted}
    return [n for n, own in outputs.items() if np.array_equal(np.sort(y, None), np.sort(own, None))]


def of_shape(
    targets: Mapping[str, Chain], outputs: Mapping[str, Array], x: Array, y: Array
) -> list[str]:
    """Say what accounts for an output whose shape is none of the targets'."""
    spec = next(iter(targets.values())).spec
    others = dict(_conventions(spec, len(x), y))
    runtimes = [target.runtime for target in targets.values()]
    if fitting := ", or ".join(n for n, other in others.items() if _gives(other, runtimes, x, y)):
        return [f"that {'is' if _is_varied(y) else 'may be'} {fitting}"]
    for own in outputs.values():
        for moved, order in ((np.moveaxis(own, -1, 1), "first"), (np.moveaxis(own, 1, -1), "last")):
            if moved.shape == y.shape and not unequal(moved, y).any():
                return [f"it has its channels {order}: check the layout"]
    causes = []
    if others:
        causes.append(f"{' or '.join(others)} would give that shape, but other values")
    if y.squeeze().ndim <= 1 and y.size < (least := min(own.size for own in outputs.values())):
        causes.append(f"with {y.size:,} of {least:,} values, it may be cut short")
    return causes


def _conventions(spec: LayerSpec, images: int, y: Array) -> Iterator[tuple[str, LayerSpec]]:
    """Yield the layer in each convention that has other windows, and gives the shape of `y`."""
    own = Chain(spec, "exact")
    for name, changes in () if isinstance(spec.config.kernel, str) else _CONVENTIONS.items():
        other = Chain(replace(spec, config=replace(spec.config, **changes)), "exact")
        if other.status and _has_shape(y, (images, *other.layer.output_shape()[1:])):
            is_same = own.status and have_same_windows(own, other, and_divisors=False)
            yield from [] if is_same else [(name, other.spec)]


def _gives(spec: LayerSpec, runtimes: Iterable[Runtime], x: Array, y: Array) -> bool:
    """Return whether `exact` or one of some runtimes turns `x` into `y`."""
    for runtime in ("exact", *runtimes):
        targets = {"": Chain(spec, runtime)}  # type: ignore[arg-type]
        if not compared(targets, known_outputs(targets, x), x, y).get("", np.True_).any():
            return True
    return False


def of_values(target: Chain, x: Array, y: Array, own: Array, differs: Array) -> list[str]:
    """Say what the places where `y` differs from the target's `own` output have in common."""
    count, steps = int(differs.sum()), steps_between(y[differs], own[differs])
    channels = confining_channels(target, differs)
    inside = (slice(r.start, r.stop) for r in map(interior, target.axes) if y.ndim > 2)
    inner = channels_last(differs, target.out_layout)[(slice(None), *inside)]
    others = _conventions(target.spec, len(x), y) if count >= ENOUGH and _is_varied(y) else ()
    sure = [name for name, other in others if _gives(other, [target.runtime], x, y)]
    found = {
        f"that is {', or '.join(sure)}": sure,
        "ties only": np.abs(steps).max() == 1 and _are_ties(target, x, differs),
        "borders only": inner.size and not inner.any(),
        f"some channels only ({abridged(channels, _SHOWN_CHANNELS)})": channels,
        f"always {steps[0]:+g}": count >= ENOUGH and (steps == steps[0]).all(),
    }
    patterns = [pattern for pattern, holds in found.items() if holds]
    if y.dtype.kind == "f":
        cause = _narrow_float(target, x, y, own) or _divisor(target, x, y, count)
        patterns += filter(None, [cause])
    return patterns


def confining_channels(target: Chain, differs: Array) -> list[int]:
    """List the channels that differ, if so many differences are unlikely to fall into so few."""
    total = target.layer.channels
    by_channel = channels_last(differs, target.out_layout).reshape(-1, total)
    channels: list[int] = np.flatnonzero(by_channel.any(axis=0)).tolist()
    is_run = len(channels) == channels[-1] - channels[0] + 1  # such as a vector's tail
    choices = total if is_run else math.comb(total, len(channels))
    chance = math.log(choices) + np.count_nonzero(differs) * math.log(len(channels) / total)
    return channels if chance < math.log(_BY_CHANCE) else []


def _are_ties(target: Chain, x: Array, differs: Array) -> bool:
    spec = target.spec
    exact = Chain(spec, "exact")
    if target.layer.dst.dtype.kind == "f" or not exact.status or exact.counts != target.counts:
        return False
    real = reference.pool(real_values(x, spec.src.quant), spec.config, layout=spec.src.layout)
    steps = channels_last(real, target.out_layout) / scales_of(target.layer.dst.quant)
    steps = steps[channels_last(differs, target.out_layout)]
    from_half = np.abs(steps % 1 - 0.5)
    return bool((from_half <= _TIE_ERROR + _TIE_RELATIVE_ERROR * np.abs(steps)).all())


@np.errstate(all="ignore")
def _narrow_float(target: Chain, x: Array, y: Array, own: Array) -> str | None:
    """Name a narrower float that holds all of `y`, and whose rounding accounts for it."""
    narrower = [name for name, (bits, *_) in _FLOATS.items() if bits <= np.finfo(y.dtype).nmant]
    names = [name for name in narrower if not unequal(_rounded(y, name), y).any()]

    def is_rounding_of(wide: Array, name: str) -> bool:
        half = _spacing(y, name) / 2
        closest = np.where(unequal(_rounded(wide, name), y), np.clip(wide, y - half, y + half), y)
        differs = mismatches(target, x, wide, closest.astype(y.dtype))
        return not (differs & unequal(_rounded(wide, name), y)).any()

    for name in names:
        if is_rounding_of(own, name):
            return f"equal to {name} rounding"
    if x.dtype.kind != "f":
        return None
    for name in names:
        if is_rounding_of(target.output(_rounded(x, name)), name):
            return f"equal to {name} rounding, of the input as well"
    for name in names if _is_varied(y) else ():
        allowed = _ROUNDING_ERRORS * _spacing(np.fmax(target.output(np.abs(x)), np.abs(own)), name)
        if not (unequal(y, own) & ~(np.abs(y - own) <= allowed)).any():
            return f"only {name} values, within {_ROUNDING_ERRORS} of its units in the last place"
    return None


def _spacing(values: Array, name: str) -> Array:
    bits, least, _ = _FLOATS[name]
    exponents = np.where(values == 0, least, np.maximum(np.frexp(values)[1], least))
    return np.asarray(np.ldexp(1.0, exponents - bits))


def _rounded(values: Array, name: str) -> Array:
    """Round to a narrower float, and keep the dtype."""
    spacing = _spacing(values, name)
    nearest = np.rint(values / spacing) * spacing
    overflows = np.abs(nearest) >= 2.0 ** _FLOATS[name][2]
    return np.where(overflows, nearest * np.inf, nearest).astype(values.dtype)


@np.errstate(all="ignore")
def _divisor(target: Chain, x: Array, y: Array, count: int) -> str | None:
    """Say what a float average is divided by, if that gives all of `y`."""
    spec, exact = target.spec, Chain(target.spec, "exact")
    if target.layer.op != "avg" or not exact.status or exact.pad or exact.counts != target.counts:
        return None
    summing = replace(
        spec.config, op="sum", activation=None, count_include_pad=False, divisor_override=None
    )
    sums = reference.pool(real_values(x, spec.src.quant), summing, layout=spec.src.layout)
    extents: dict[str, Callable[[Axis], Any]] = {
        "the number of the input's elements": lambda axis: axis.cells,
        "the number of elements with the padding": (
            lambda axis: axis.taps_within(-axis.before, axis.size + axis.after)
        ),
        "the whole kernel": lambda axis: axis.taps,
    }
    divisors = {}
    for words, extent in extents.items() if y.ndim > 2 else ():
        sizes = functools.reduce(np.multiply.outer, (per_output(a, extent(a)) for a in exact.axes))
        said = words if np.ptp(sizes) else f"{sizes.flat[0]} everywhere"
        divisors[said] = np.expand_dims(sizes, (0, target.out_layout.index("C")))
    ratios = (sums / y)[np.isfinite(sums / y)]
    if count >= ENOUGH and ratios.size and (usual := np.rint(np.median(ratios))) > 0:
        divisors.setdefault(f"{usual:.0f} everywhere", usual)
    for words, divisor in divisors.items():
        own = np.clip(sums / divisor, *activation_bounds(spec.config)).astype(y.dtype)
        if not mismatches(target, x, own, y).any():
            return f"the sums are divided by {words}"
    return None
