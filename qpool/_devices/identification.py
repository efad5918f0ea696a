"""Which runtime gave these bytes?"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._analysis.comparison import largest_step
from qpool._analysis.deployment import Targets, deploy_on_each
from qpool._analysis.differences import steps_between
from qpool._core.arguments import Array, as_array, as_bool, as_dtype
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.results import Table, Tabular
from qpool._core.status import ValidationError
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._core.text import percent
from qpool._devices import symptoms
from qpool._devices.fingerprint import Fingerprint, fingerprint_of
from qpool._execution.chain import Chain

_REORDERED = "the same values in another order: check the layout"
_NO_PATTERN = "none that qpool knows"
_ONE_LAYER = "This holds for this layer and input only. For a whole device, run `qpool probe`."


@dataclass(frozen=True, repr=False)
class Identification(Tabular):
    """What `identify` found. If nothing `matches`, the other fields describe the `nearest`.

    Attributes
    ----------
    matches : list of str
        The runtimes that give the output. On another layer or input, they may differ from it.
    nearest : list of str
        The runtimes that come closest. They give the same bytes as each other.
    differing : float
        The share of outputs that are not theirs.
    max_steps : float or None
        The largest difference, in LSBs or units in the last place. None if nothing was compared.
    pattern : str
        What the differences have in common, such as "ties only" or "borders only".
    index : tuple of int, or None
        The first output that differs.
    unknown : tuple of str
        The runtimes that run the layer, but whose bytes for this input are not known. Any of them
        may be the source.
    fingerprint : Fingerprint or None
        If nothing matches, what the output shows of the device's arithmetic. It is given for
        an average, a sum or a max from integers to integers.
    processors : dict of str to str
        The processor that each of the runtimes named here stands for.
    converted_matches : tuple of str
        If nothing matches the layer as it is written, the runtimes that match with `convert`.
    max_difference : float or None
        For floats that differ, the largest difference as a real value.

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
    max_difference: float | None = None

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
                most = self.max_steps if self.max_difference is None else self.max_difference
                lines.append(
                    f"{percent(self.differing)} of the outputs differ, by at most "
                    f"{most:g}; the first is {self.index}."
                )
            if self.pattern:
                lines.append(f"Pattern: {self.pattern}")
            if self.fingerprint:
                lines.append("What these outputs show:")
                lines += [f"  {finding}" for finding in self.fingerprint.findings]
        if self.unknown:
            lines.append(f"Not tried, as their bytes are not known: {', '.join(self.unknown)}")
            lines += self._by_processor(self.unknown)
        return Table("\n".join([*lines, _ONE_LAYER]), [], [], [])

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
    out_dtype : dtype_like, optional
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

    outputs = symptoms.known_outputs(targets, x)
    found = _nearest(targets, outputs, x, y.view(dtype) if is_misread else y)
    if is_misread:
        patterns = filter(None, [f"{dtype} bytes read as {y.dtype}", found.pattern])
        found = replace(found, matches=[], pattern="; ".join(patterns))
    elif not (found.matches or convert):
        converted = {
            name: target
            for name, target in deploy_on_each(spec, runtimes, convert=True).items()
            if target.translations or name not in outputs  # the others have been compared
        }
        mismatched = symptoms.compared(converted, symptoms.known_outputs(converted, x), x, y)
        found = replace(found, converted_matches=tuple(_matches(mismatched)))
    unknown = tuple(name for name in targets if targets[name].status and name not in outputs)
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


def _matches(mismatched: dict[str, Array]) -> list[str]:
    return [name for name, differs in mismatched.items() if not differs.any()]


def _nearest(
    targets: Mapping[str, Chain], outputs: dict[str, Array], x: Array, y: Array
) -> Identification:
    """Describe the targets whose `outputs` come closest to `y`."""
    mismatched = symptoms.compared(targets, outputs, x, y)
    if not outputs:
        return Identification([], [], max_steps=None)
    if matches := _matches(mismatched):
        return Identification(matches, matches)
    if not mismatched:
        shapes = " or ".join(dict.fromkeys(str(own.shape) for own in outputs.values()))
        pattern = f"its shape is {y.shape}, not {shapes}"
        causes = symptoms.of_shape(targets, outputs, x, y)
        return Identification([], [], 1.0, None, "; ".join([pattern, *causes]))

    counts = {name: int(np.count_nonzero(differs)) for name, differs in mismatched.items()}
    reordered = symptoms.reorderings(
        y, {name: outputs[name] for name in counts if counts[name] >= symptoms.ENOUGH}
    )
    best = min(reordered or counts, key=counts.__getitem__)
    own, differs = outputs[best], mismatched[best]
    y = y.reshape(own.shape)
    patterns, fingerprint = [_REORDERED], None
    if not reordered:
        patterns = symptoms.of_values(targets[best], x, y, own, differs)
        channels = symptoms.confining_channels(targets[best], differs)
        fingerprint = fingerprint_of(targets[best], x, y, differs, channels)
    if fingerprint and fingerprint.overflow == "wrap":
        patterns.append("wraps around instead of saturating")
    theirs, ours = y[differs], own[differs]
    return Identification(
        [],
        [name for name in counts if counts[name] == counts[best] and _is_same(outputs[name], own)],
        counts[best] / differs.size,
        largest_step(steps_between(theirs, ours), own.dtype),
        "; ".join(patterns) or _NO_PATTERN,
        tuple(map(int, np.unravel_index(differs.argmax(), differs.shape))),
        fingerprint=fingerprint,
        max_difference=_largest_difference(theirs, ours),
    )


def _is_same(a: Array, b: Array) -> bool:
    return a.tobytes() == b.tobytes()


@np.errstate(all="ignore")
def _largest_difference(y: Array, own: Array) -> float | None:
    if own.dtype.kind != "f":
        return None
    distances = np.abs(np.subtract(y, own, dtype=np.float64))
    return float(np.where(np.isnan(distances), np.inf, distances).max())
