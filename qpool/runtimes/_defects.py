"""Wrong behaviour that several runtimes have. Each yields nothing for a layer that it spares."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qpool._descriptions.layer import Layer
from qpool._descriptions.status import Problem, warning
from qpool.runtimes import _rules
from qpool.runtimes._rules import Problems
from qpool.runtimes._runtime import Runtime


def crash(runtime: Runtime, what: str, hint: str) -> Problem:
    return Problem("crash", f"{runtime.name} accepts {what}, and then crashes", hint)


def garbage(runtime: Runtime, what: str, hint: str) -> Problem:
    return Problem("garbage", f"{runtime.name} accepts {what}, and returns garbage", hint)


def not_modelled(runtime: Runtime, what: str) -> Problem:
    return warning(
        "not-modelled",
        f"qpool does not model how {runtime.name} rounds {what}, and computes it exactly",
        "Expect differences of one step from the real runtime.",
    )


def as_warnings(problems: Problems) -> Problems:
    return (replace(problem, severity="warning", imitated=True) for problem in problems)


def has_outputs(layer: Layer) -> bool:
    return min(layer.batch, layer.channels, *(axis.count for axis in layer.axes)) > 0


def empty_output(layer: Layer) -> Problems:
    return as_warnings(_rules.too_few_outputs(axis) for axis in layer.axes if axis.count < 1)


def empty_windows(layer: Layer, outcome: str) -> Problems:
    """Unlike `_rules.windows_hold_cells`, this also sees kernels and sizes below 1."""
    if has_outputs(layer):
        yield from (_rules.empty_window(a, outcome) for a in layer.axes if not a.cells.all())


def largest_window(layer: Layer) -> int:
    return math.prod(int(axis.cells.max(initial=0)) for axis in layer.axes)


def divides_otherwise(runtime: Runtime, layer: Layer) -> bool:
    """Whether some average of input cells has another divisor than the configuration asks for."""
    return layer.op in ("avg", "rms") and any(
        np.any((runtime.divisors(layer, a) != Runtime.divisors(runtime, layer, a)) & (a.cells > 0))
        for a in layer.axes
    )


def counted_overhang(runtime: Runtime, layer: Layer) -> Problems:
    if divides_otherwise(runtime, layer):
        yield warning(
            "overhang-counted",
            f"{runtime.name} divides by the whole kernel where the last window hangs past the "
            "padding, which shrinks those averages",
            "Pad so that the windows fit"
            + (", or turn count_include_pad off." if layer.config.count_include_pad else "."),
        )


def raw_zero_padding(runtime: Runtime, layer: Layer) -> Problems:
    counts = any(np.any(runtime.divisors(layer, axis) != axis.cells) for axis in layer.axes)
    if layer.op == "avg" and layer.zero_point and counts:
        yield warning(
            "padding-raw-zero",
            f"{runtime.name} counts padding as a stored 0, and real zero is stored as "
            f"{layer.zero_point}: averages at the borders are off by up to that many steps",
            "Turn count_include_pad off, or pad with the zero point in a step of its own.",
        )


def wrapping_sum(runtime: Runtime, layer: Layer, hint: str) -> Problem:
    return warning(
        "sum-wraps",
        f"{runtime.name} holds the total of {largest_window(layer)} {layer.dtype} cells in 32 "
        "bits, and large values wrap around",
        hint,
    )


def float32_integers(runtime: Runtime) -> Problem:
    return warning(
        "float32-precision",
        f"{runtime.name} takes these integers through float32, which changes values and sums "
        "beyond 2**24",
        "Keep each window's total within 2**24 of zero.",
    )


def truncated_mean(runtime: Runtime, how: str, hint: str) -> Problem:
    return warning("mean-biased", f"{runtime.name} {how}", hint)


def rounded_offset(runtime: Runtime, layer: Layer, stored: float) -> Problems:
    """`stored` is the whole number that stands for the input's zero point, in output steps."""
    error = layer.zero_point * layer.scale / layer.out_scale - stored
    if abs(error) >= 0.01:  # less is float32's own noise
        yield warning(
            "offset-rounded",
            f"{runtime.name} converts the input's zero point {layer.zero_point} to a whole number "
            f"of output steps, which shifts every output by {error:+.2f} steps before rounding",
            "Keep the input's scale, or choose scales that make zero_point * scale / out_scale "
            "a whole number.",
        )
