"""Which runtime gave these bytes?"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool import reference
from qpool._analysis.comparison import largest_step
from qpool._analysis.deployment import Targets, deploy_on_each
from qpool._analysis.differences import mismatches, steps_between
from qpool._analysis.measuring import real_values
from qpool._core.arguments import Array, as_array, as_bool, as_dtype
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.geometry import interior
from qpool._core.layer import LayerSpec
from qpool._core.results import Table, Tabular
from qpool._core.status import ValidationError
from qpool._core.tensor import QuantParams, TensorInfo, channels_last, scales_of
from qpool._core.text import abridged, percent
from qpool._devices.fingerprint import Fingerprint, fingerprint_of
from qpool._execution.chain import Chain

# Fewer differences than this fall on one side, or into another order, by chance.
_ENOUGH = 4
_REORDERED = "the same values in another order: check the layout"
_NO_PATTERN = "none that qpool knows"
_BY_CHANCE = 0.01  # a pattern that is likelier than this by chance is not reported
_SHOWN_CHANNELS = 16
# How far from a half the float64 reference may put a true tie: absolute, and relative.
_TIE_ERROR, _TIE_RELATIVE_ERROR = 1e-9, 1e-14


@dataclass(frozen=True, repr=False)
class Identification(Tabular):
    """What `identify` found. If nothing `matches`, the other fields describe the `nearest`.

    Attributes
    ----------
    matches : list of str
        The runtimes that give the output.
    nearest : list of str
        The runtimes that come closest. They give the same bytes as each other.
    differing : float
        The share of outputs that are not theirs.
    max_steps : float or None
        The largest difference. None if nothing could be compared.
    pattern : str
        What the differences have in common, such as "ties only" or "borders only".
    index : tuple of int, or None
        The first output that differs.
    unknown : tuple of str
        The runtimes that run the layer and give verdicts only. Any of them may be the source.
    fingerprint : Fingerprint or None
        If nothing matches, what the output shows of the device's arithmetic. It is given for
        an average, a sum or a max from integers to integers.
    processors : dict of str to str
        The processor that each of the runtimes named here stands for.
    converted_matches : tuple of str
        If nothing matches the layer as it is written, the runtimes that match with `convert`.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> config, quant = qpool.PoolConfig("avg", 2), qpool.QuantParams(0.5)
    >>> y = np.array([5], np.int8)
    >>> found = qpool.identify(x, y, config, quant=quant, runtimes=["exact", "tflite"])
    >>> found.matches, found.nearest, found.max_steps
    ([], ['exact'], 3)
    """

    matches: list[str]
    nearest: list[str]
    differing: float = 0.0
    max_steps: float | None = 0
    pattern: str = ""
    index: tuple[int, ...] | None = None
    unknown: tuple[str, ...] = ()
    fingerprint: Fingerprint | None = None
    processors: dict[str, str] = field(default_factory=dict)
    converted_matches: tuple[str, ...] = ()

    def _table(self) -> Table:
        if self.matches:
            lines = [f"The output is that of: {', '.join(self.matches)}"]
            lines += self._by_processor(self.matches)
        else:
            lines = ["None of the runtimes tried gives this output."]
            if self.converted_matches:
                names = ", ".join(self.converted_matches)
                lines.append(f"With the layer converted (--convert), it is that of: {names}")
            if self.nearest:
                lines.append(f"Nearest: {', '.join(self.nearest)}")
                lines += self._by_processor(self.nearest)
            if self.index is not None:
                lines.append(
                    f"{percent(self.differing)} of the outputs differ, by at most "
                    f"{self.max_steps:g}; the first is {self.index}."
                )
            if self.pattern:
                lines.append(f"Pattern: {self.pattern}")
            if self.fingerprint:
                lines.append("What these outputs show:")
                lines += [f"  {finding}" for finding in self.fingerprint.findings]
        if self.unknown:
            lines.append(f"Not tried, as their bytes are not known: {', '.join(self.unknown)}")
            lines += self._by_processor(self.unknown)
        return Table("\n".join(lines), [], [], [])

    def _by_processor(self, names: Iterable[str]) -> list[str]:
        """A line for each processor that some of the runtimes stand for."""
        sharing: dict[str, list[str]] = {}
        for name in names:
            sharing.setdefault(self.processors.get(name, "any"), []).append(name)
        sharing.pop("any", None)
        return [f"  on {processor}: {', '.join(each)}" for processor, each in sharing.items()]


@in_standard_floats
def identify(
    x: Any,
    y: Any,
    config: PoolConfig,
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    return_indices: bool = False,
    runtimes: Targets | None = None,
    convert: bool = False,
    one_at_a_time: bool = False,
) -> Identification:
    """Name the runtimes that turn `x` into `y`: bit for bit, or for floats to rounding error.

    Parameters
    ----------
    x : array_like
        The input.
    y : array_like
        The output to account for. It may be flat.
    config : PoolConfig
        The operation and its window.
    layout : str, default "NHWC"
        The order of the input's axes.
    quant : QuantParams, optional
        The input's scale and zero point.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype, optional
        The output's dtype. The default is `y`'s, unless `y` looks like 8-bit values that were
        read with the wrong sign.
    return_indices : bool, default False
        Whether the layer is a max that also gives indices. A runtime may refuse that. The indices
        themselves are not compared.
    runtimes : str, Runtime, or an iterable of them, optional
        Runtimes, their names, or groups. The default is the group "all".
    convert : bool, default False
        Whether each runtime gets the layer as a model converter would write it.
    one_at_a_time : bool, default False
        Whether each image of `x` was pooled in a batch of its own, as golden vectors are. A few
        runtimes choose their kernel by the batch size.

    Returns
    -------
    Identification
        The matches, or else the nearest runtimes, the pattern of the differences, and what the
        output shows of the device's arithmetic.

    Examples
    --------
    >>> x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    >>> config, quant = qpool.PoolConfig("avg", 2), qpool.QuantParams(0.5)
    >>> y = np.array([3], np.int8)
    >>> qpool.identify(x, y, config, quant=quant, runtimes=["exact", "tflite"]).matches
    ['tflite']
    """
    x, y = as_array(x), as_array(y, "y")
    shape = (1, *x.shape[1:]) if as_bool(one_at_a_time, "one_at_a_time") and x.size else x.shape
    src = TensorInfo(shape, x.dtype, layout, quant)
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    chosen = "all" if runtimes is None else runtimes
    if isinstance(chosen, Iterator):  # it may be needed twice
        chosen = list(chosen)
    if spec.out_dtype is not None:
        return _identified(spec, x, y, chosen, convert)
    as_input, as_saved = replace(spec, out_dtype=src.dtype), replace(spec, out_dtype=y.dtype)
    if _seems_misread(spec, y):
        return _identified(as_input, x, y, chosen, convert)
    if not _differ_in_sign(src.dtype, y.dtype) or not Chain(as_input, "exact").status:
        return _identified(as_saved, x, y, chosen, convert)
    if not Chain(as_saved, "exact").status:
        return _identified(as_input, x, y, chosen, convert)
    # The layer may change the sign, or the file may have the wrong one: the bytes decide.
    found = _identified(as_saved, x, y, chosen, convert)
    if found.matches:
        return found
    misread = _identified(as_input, x, y, chosen, convert)
    return misread if misread.nearest and misread.differing == 0 else found


def _identified(
    spec: LayerSpec, x: Array, y: Array, runtimes: Targets, convert: bool
) -> Identification:
    """`identify`, once the output's dtype is settled."""
    dtype = spec.result_dtype
    is_misread = _differ_in_sign(dtype, y.dtype)
    if as_dtype(y.dtype) != dtype and not is_misread:
        raise InputValueError(
            f"the output holds {y.dtype.name}, and the layer gives {dtype.name}: "
            "see out_dtype (--out-dtype)"
        )
    targets = deploy_on_each(spec, runtimes, convert)
    if not targets:
        raise InputValueError("runtimes is empty")
    if not any(target.status for target in targets.values()):
        raise ValidationError(next(iter(targets.values())).status)

    found = _nearest(targets, x, y.view(dtype) if is_misread else y)
    if is_misread:
        patterns = filter(None, [f"{dtype} bytes read as {y.dtype}", found.pattern])
        found = replace(found, matches=[], pattern="; ".join(patterns))
    elif not (found.matches or convert):
        _, mismatched = _compared(deploy_on_each(spec, runtimes, convert=True), x, y)
        found = replace(found, converted_matches=tuple(_matches(mismatched)))
    unknown = tuple(name for name in targets if targets[name].unknown)
    processors = {name: targets[name].runtime.processor for name in (*found.nearest, *unknown)}
    return replace(found, unknown=unknown, processors=processors)


def _differ_in_sign(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    return {a.name, b.name} == {"uint8", "int8"}


def _seems_misread(spec: LayerSpec, y: Array) -> bool:
    """Whether `y` has the other sign than the input, and the layer cannot have changed it."""
    if not _differ_in_sign(spec.src.dtype, y.dtype) or spec.out_quant:
        return False
    if spec.src.quant:  # another dtype would need parameters of its own
        return True
    # A plain conversion saturates to the values that both dtypes hold, which have no top bit.
    stays_in_range = spec.config.op in ("max", "avg", "mean")
    return stays_in_range and bool((y.view(np.int8) < 0).any())


def _compared(
    targets: Mapping[str, Chain], x: Array, y: Array
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Each target's output; and where it differs from `y`, for those whose shape agrees."""
    outputs = {name: _run(target, x) for name, target in targets.items() if target.has_bytes}
    sizes = y.squeeze().shape
    mismatched = {
        name: mismatches(targets[name], x, own, y.reshape(own.shape))
        for name, own in outputs.items()
        if sizes in ((own.size,), own.squeeze().shape)
    }
    return outputs, mismatched


def _matches(mismatched: dict[str, Array]) -> list[str]:
    return [name for name, differs in mismatched.items() if not differs.any()]


def _nearest(targets: Mapping[str, Chain], x: Array, y: Array) -> Identification:
    """Runs each target once, and describes the ones that come closest to `y`."""
    outputs, mismatched = _compared(targets, x, y)
    if not outputs:
        return Identification([], [], max_steps=None)
    if matches := _matches(mismatched):
        return Identification(matches, matches)
    if not mismatched:
        shapes = " or ".join(dict.fromkeys(str(own.shape) for own in outputs.values()))
        pattern = f"its shape is {y.shape}, not {shapes}"
        if y.squeeze().ndim <= 1 and y.size < (least := min(own.size for own in outputs.values())):
            pattern += f"; with {y.size:,} of {least:,} values, it may be cut short"
        return Identification([], [], 1.0, None, pattern)

    counts = {name: np.count_nonzero(differs) for name, differs in mismatched.items()}
    values = np.sort(y, None)
    reordered = [
        name
        for name, count in counts.items()
        if count >= _ENOUGH and np.array_equal(np.sort(outputs[name], None), values)
    ]
    best = min(reordered or counts, key=counts.__getitem__)
    own, differs = outputs[best], mismatched[best]
    y = y.reshape(own.shape)
    patterns = [_REORDERED] if reordered else _patterns(targets[best], x, y, own, differs)
    fingerprint = None if reordered else fingerprint_of(targets[best], x, y)
    if fingerprint and fingerprint.overflow == "wrap":
        patterns.append("wraps around instead of saturating")
    return Identification(
        [],
        [name for name in mismatched if outputs[name].tobytes() == own.tobytes()],
        float(differs.mean()),
        largest_step(steps_between(y[differs], own[differs]), own.dtype),
        "; ".join(patterns) or _NO_PATTERN,
        tuple(np.argwhere(differs)[0].tolist()),
        fingerprint=fingerprint,
    )


def _run(target: Chain, x: Array) -> Array:
    """The output for `x`: an image at a time, if the layer was described with a batch of one."""
    if target.spec.src.shape == x.shape:
        return target.output(x)
    return np.concatenate([target.output(image) for image in np.split(x, len(x))])


def _patterns(target: Chain, x: Array, y: Array, own: Array, differs: Array) -> list[str]:
    """What the places where `y` differs from the target's `own` output have in common."""
    count, steps = int(differs.sum()), steps_between(y, own)[differs]
    by_channel = channels_last(differs, target.out_layout)
    channels = np.flatnonzero(by_channel.reshape(-1, target.layer.channels).any(axis=0)).tolist()
    listed = abridged(channels, _SHOWN_CHANNELS)
    inside = (slice(r.start, r.stop) for r in map(interior, target.axes) if y.ndim > 2)
    inner = by_channel[(slice(None), *inside)]
    found = {
        "ties only": np.abs(steps).max() == 1 and _are_ties(target, x, differs),
        "borders only": inner.size and not inner.any(),
        f"some channels only ({listed})": _is_confined(channels, target.layer.channels, count),
        f"always {steps[0]:+g}": count >= _ENOUGH and (steps == steps[0]).all(),
    }
    return [pattern for pattern, holds in found.items() if holds]


def _is_confined(channels: list[int], total: int, count: int) -> bool:
    """Whether `count` differences are unlikely to fall into so few of `total` channels."""
    is_run = len(channels) == channels[-1] - channels[0] + 1  # such as a vector's tail
    choices = total if is_run else math.comb(total, len(channels))
    return math.log(choices) + count * math.log(len(channels) / total) < math.log(_BY_CHANCE)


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
