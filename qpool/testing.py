"""Tests for a pooling kernel of your own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from qpool import identify, runtimes
from qpool._analysis.differences import mismatches
from qpool._core.arguments import Array
from qpool._core.errors import InputTypeError
from qpool._core.floats import Floats, in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.results import Result
from qpool._core.text import abridged
from qpool._devices.suite import Recipe, Trial, fitted, suite, trial_of

__all__ = ["KernelCheck", "check_kernel"]

_Kernel = Callable[[Array, LayerSpec], Any]
# A small layer has few outputs, so it takes many inputs to be sure that it passes.
_AIMS = ("ties", "lowest", "highest", "both limits", *("random", "ties", "typical", "ties") * 11)
_FEWEST_INPUTS, _MOST_ELEMENTS = 5, 2**13
_SIZES = (0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65)
_LARGE_WINDOW = 128  # elements; about so many bytes overflow an int16
_SHOWN_VALUES, _SHOWN_RUNTIMES = 40, 6
# What to suspect, if a layer passes with a simpler value in this field of its recipe.
_CAUSES = {
    "batch": "the images after the first (needs a batch of {})",
    "channels": "a vector block or the channel tail (needs {} channels)",
    "padding": "the divisor or the padding's value at the borders (needs padding)",
    "count_include_pad": "the divisor (needs count_include_pad)",
    "ceil_mode": "the last window, which overhangs the input (needs ceil_mode)",
    "activation": "the clamp, or the rounding of its bounds (needs the activation {})",
    "scale_ratio": "requantization (needs another output scale)",
    "zero_point_shift": "requantization (needs another output zero point)",
    "stride": "the strides, or their order (needs the stride {})",
    "zero_point": "the use of the zero point (needs a zero point other than 0)",
}


@dataclass(frozen=True)
class KernelCheck(Result):
    """What `check_kernel` ran, all of which passed.

    Attributes
    ----------
    runtime : str
        The runtime whose outputs the kernel gave.
    checked : dict of str to int
        The number of layers for each dtype and op, such as "int8 avg".
    declined : int
        The number of layers that the kernel declined.
    left_out : int
        The number of further layers of those dtypes and ops, for which the runtime has no bytes.
    """

    runtime: str
    checked: dict[str, int]
    declined: int
    left_out: int


class _Failure(NamedTuple):
    kind: str  # shrinking keeps it, so as not to slip to another bug
    message: str
    trial: Trial
    x: Array
    error: Exception | None = None


@in_standard_floats
def check_kernel(
    function: _Kernel,
    runtime: str | runtimes.Runtime = "exact",
    dtypes: DTypeLike | Iterable[DTypeLike] | None = None,
    ops: str | Iterable[str] | None = None,
) -> KernelCheck:
    """Run a kernel through hard layers, and compare its outputs with a runtime's.

    The layers aim at vector tails, borders, ties, activations, and sums that overflow narrow
    accumulators. Integers must be equal, and floats equal to rounding error.

    Parameters
    ----------
    function : callable
        `function(x, spec)` returns the output for a C-contiguous array and its `LayerSpec`. The
        layout is NHWC, or NCHW where the runtime takes no NHWC. The kernel and the stride are
        pairs (a "mean" is "global"), and the padding is a `(before, after)` for each axis. To
        decline a layer, it returns `NotImplemented` or raises `NotImplementedError`.
    runtime : str or Runtime, default "exact"
        Whose outputs to expect. Layers that it refuses, or whose bytes are not known, are left out.
    dtypes : dtype_like or iterable of them, optional
        The default is those of uint8 and int8 that the runtime takes.
    ops : str or iterable of str, optional
        The default is "max" and "avg".

    Returns
    -------
    KernelCheck

    Raises
    ------
    AssertionError
        If the kernel gives a wrong output, raises, or changes its input. The message has the
        smallest failing layer that was found, and the likely cause. Declining all is a failure too.
    InputError
        If a dtype or an op is unknown, or leaves no layer on this runtime.

    Examples
    --------
    >>> def global_max(x, spec):
    ...     config = spec.config
    ...     if config.kernel != x.shape[1:3] or np.any(config.padding) or spec.out_quant:
    ...         return NotImplemented
    ...     return x.max(axis=(1, 2), keepdims=True)
    >>> qpool.testing.check_kernel(global_max, dtypes="int8", ops="max").checked
    {'int8 max': 3}
    """
    if not callable(function):
        raise InputTypeError(f"function must be callable, not {type(function).__name__}")
    runtime = runtimes.get(runtime)
    trials, left_out = suite(runtime, dtypes, ops)
    checked = Counter[str]()
    for trial in trials:
        outcome = _run(function, trial)
        if isinstance(outcome, _Failure):
            smallest = _shrunk(function, outcome)
            raise AssertionError(_report(function, outcome, smallest)) from smallest.error
        checked[f"{trial.recipe.dtype} {trial.recipe.op}"] += outcome
    if not checked.total():
        raise AssertionError(f"The kernel declined all {len(trials)} layers: nothing was checked.")
    return KernelCheck(runtime.name, dict(checked), len(trials) - checked.total(), left_out)


def _call(function: _Kernel, trial: Trial, x: Array, wanted: Array) -> Array | _Failure | None:
    """The kernel's output, if that has the right form. None if the kernel declines."""
    given, spec = x.copy(), trial.recipe.spec()
    try:
        with Floats(standard=False):  # the caller's settings, as in real use
            y = function(given, spec)
    except NotImplementedError:
        return None
    except Exception as error:
        return _Failure(type(error).__name__, f"raised {error!r}", trial, x, error)
    if y is NotImplemented:
        return None
    if given.tobytes() != x.tobytes():
        return _Failure("input", "changed its input", trial, x)
    if not isinstance(y, np.ndarray):
        return _Failure("type", f"returned {type(y).__name__}, not a NumPy array", trial, x)
    if y.dtype != wanted.dtype:
        return _Failure("dtype", f"returned dtype {y.dtype}, not {wanted.dtype}", trial, x)
    if y.shape != wanted.shape:
        return _Failure("shape", f"returned shape {y.shape}, not {wanted.shape}", trial, x)
    return np.array(y)  # a copy, since the kernel may reuse its buffer


def _run(function: _Kernel, trial: Trial) -> _Failure | bool:
    """The first failure on a layer, or else whether any output was checked."""
    is_checked = False
    for _, x, wanted in trial.cases:
        y = _call(function, trial, x, wanted)
        if isinstance(y, _Failure):
            return y
        if y is None:
            continue
        if (differs := mismatches(trial.target, x, wanted, y)).any():
            at = tuple(np.argwhere(differs)[0].tolist())
            message = (
                f"gives {y[at]!s} at {at}, where {trial.target.name} gives {wanted[at]!s} "
                f"({differs.sum()} of {differs.size} outputs differ)"
            )
            return _Failure("values", message, trial, x)
        is_checked = True
    return is_checked


def _thorough(recipe: Recipe, runtime: runtimes.Runtime) -> Trial | None:
    """The layer with as many inputs as its size allows."""
    size = recipe.batch * recipe.channels * math.prod(recipe.plane)
    aims = _AIMS[: max(_MOST_ELEMENTS // size, _FEWEST_INPUTS)]
    return trial_of(recipe._replace(aims=aims), runtime)


def _simpler(value: Any, simplest: Any) -> Iterator[Any]:
    """Values to try in place of a field's, the simplest first."""
    yield simplest
    if isinstance(value, tuple):
        for at, size in enumerate(value):
            yield from ((*value[:at], n, *value[at + 1 :]) for n in _simpler(size, simplest[at]))
    elif type(value) is int:
        sizes = {*_SIZES, value // 2, value - 1}
        yield from sorted(size for size in sizes if simplest < size < value)


def _shrunk(function: _Kernel, failure: _Failure) -> _Failure:
    """Simplify one field at a time, for as long as the layer fails in the same way."""
    tried, before = set[Recipe](), None
    while failure is not before:
        before = failure
        for name, simplest in Recipe._field_defaults.items():
            recipe = failure.trial.recipe
            for value in _simpler(getattr(recipe, name), simplest):
                smaller = fitted(recipe._replace(**{name: value}))
                if smaller == recipe or smaller in tried:
                    continue
                tried.add(smaller)
                trial = _thorough(smaller, failure.trial.target.runtime)
                outcome = trial and _run(function, trial)
                if isinstance(outcome, _Failure) and outcome.kind == failure.kind:
                    failure = outcome
                    break
    return failure


def _report(function: _Kernel, first: _Failure, smallest: _Failure) -> str:
    spec, x = smallest.trial.recipe.spec(), smallest.x
    lines = [f"The kernel {smallest.message}.", "Smallest failing layer:"]
    lines += [f"  {spec.src}", f"  {spec.config}"]
    if spec.out_quant:
        lines.append(f"  out_quant={spec.out_quant}")
    if x.size > 1 and x.min() == x.max():
        lines.append(f"  x = {x.flat[0]!s} everywhere")
    else:
        lines.append(f"  x = [{abridged(list(x.flat), _SHOWN_VALUES)}]")
    lines += [f"  {warning}" for warning in smallest.trial.target.warnings]
    if causes := list(_causes(function, smallest)):
        lines += ["Likely cause:", *(f"  {cause}" for cause in causes)]
    if first.kind == "values" and (findings := list(_findings(function, first.trial))):
        spec = first.trial.recipe.spec()
        lines.append(f"On the first layer that failed, {spec.config} of {spec.src.shape}:")
        lines += [f"  {finding}" for finding in findings]
    return "\n".join(lines)


def _causes(function: _Kernel, failure: _Failure) -> list[str]:
    """What the layer could not lose in shrinking."""
    recipe, runtime = failure.trial.recipe, failure.trial.target.runtime
    causes = [
        cause.format(getattr(recipe, name))
        for name, cause in _CAUSES.items()
        if getattr(recipe, name) != Recipe._field_defaults[name]
    ]
    square: dict[str, Any] = {n: (max(getattr(recipe, n)),) * 2 for n in ("plane", "kernel")}
    squared = _thorough(fitted(recipe._replace(**square)), runtime)
    if (elements := math.prod(recipe.kernel)) >= _LARGE_WINDOW:
        causes.insert(0, f"a narrow accumulator or counter (needs {elements} elements a window)")
    elif squared and _run(function, squared) is True:
        causes.insert(0, "swapped height and width (a square plane and kernel pass)")
    if failure.kind == "values" and not causes:
        step = "the initial value or the comparison" if recipe.op == "max" else "the sum's rounding"
        causes.append(f"{step} (needs no option, and one channel)")
    return causes


def _findings(function: _Kernel, trial: Trial) -> Iterator[str]:
    """What `identify` makes of the kernel's outputs. A shrunk layer has too few of them."""
    target, spec = trial.target, trial.target.spec
    more = _thorough(trial.recipe, target.runtime) or trial
    calls = [(x, _call(function, trial, x, wanted)) for _, x, wanted in trial.cases + more.cases]
    pairs = [(x, y) for x, y in calls if isinstance(y, np.ndarray)]
    if not pairs:
        return
    x, y = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    layer: dict[str, Any] = {"layout": spec.src.layout, "quant": spec.src.quant}
    layer |= {"out_quant": spec.out_quant, "one_at_a_time": trial.recipe.batch == 1}
    found = identify(x, y, spec.config, runtimes=[target.runtime], **layer)
    if found.pattern:
        yield f"Pattern of the differences: {found.pattern}."
    yield from found.fingerprint.findings if found.fingerprint else ()
    if not found.matches and (matches := identify(x, y, spec.config, **layer).matches):
        yield f"These outputs are those of: {abridged(matches, _SHOWN_RUNTIMES)}"
