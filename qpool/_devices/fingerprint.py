"""What a device's outputs show of its arithmetic, when no runtime gives them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from qpool._core.arguments import Array
from qpool._core.layer import LayerSpec
from qpool._devices import rules
from qpool._devices.window_totals import (
    Windows,
    is_function_of_sum,
    windows_of,
    without_repeats,
)
from qpool._execution.chain import Chain

_WORDS = {
    "rounding": {
        "nearest": "to nearest",
        "floor": "down (floor)",
        "ceiling": "up (ceiling)",
        "truncate": "truncates toward real zero",
        "truncate-stored": "truncates toward a stored 0",
        "other": "within one LSB of the real value, by no rule that qpool knows",
    },
    "ties": {
        "even": "to even",
        "up": "up",
        "down": "down",
        "away-from-zero": "away from zero (the zero point)",
        "toward-zero": "toward zero (the zero point)",
        "stored-even": "to the even stored value",
        "away-from-stored-zero": "away from a stored 0",
        "toward-stored-zero": "toward a stored 0",
        "other": "both ways, by no rule that qpool knows",
    },
    "borders": {
        "input-cells": "only the input's elements count",
        "padding-as-zero": "the padding counts, as real zeros",
        "padding-as-stored-zero": "the padding counts, as stored 0s",
        "kernel-as-zero": "the whole kernel counts, with real zeros outside the input",
        "kernel-as-stored-zero": "the whole kernel counts, with stored 0s outside the input",
        "other": "they differ from the interior, by no rule that qpool knows",
    },
    "requantization": {
        "applied": "the output's scale and zero point are applied",
        "scale-ignored": "the output's scale is ignored",
        "zero-point-ignored": "the output's zero point is ignored",
        "both-ignored": "the output's scale and zero point are ignored",
    },
    "overflow": {
        "saturate": "saturates",
        "wrap": "wraps around instead of saturating",
        "other": "follows no rule that qpool knows",
    },
}
_NOT_SHOWN = {
    "rounding": "no output shows a fraction",
    "ties": "no output shows a tie",
    "borders": "no output shows a border",
    "requantization": "no output shows a change of parameters",
    "overflow": "no output shows an overflow",
}


@dataclass(frozen=True)
class Fingerprint:
    """What a device's outputs show of its arithmetic. It speaks of those outputs alone.

    A field is None where they cannot tell, and "other" where they fit none of its named values.
    "Zero" is real zero, which is stored as the zero point.

    Attributes
    ----------
    function_of_total : bool or None
        Whether windows of one size and one sum (for a max, one largest element) give one output.
    rounding : str or None
        "nearest", "floor", "ceiling", "truncate" (toward zero), "truncate-stored" (toward a
        stored 0), or "other" (within one LSB of the real value).
    ties : str or None
        Where halves go: "even", "up", "down", "away-from-zero", "toward-zero", "stored-even",
        "away-from-stored-zero", "toward-stored-zero" or "other". None, too, if `rounding` is
        known and is not "nearest".
    borders : str or None
        What counts in a window that leaves the input, and so its divisor: "input-cells",
        "padding-as-zero", "padding-as-stored-zero", "kernel-as-zero", "kernel-as-stored-zero" or
        "other". The kernel is named only where it reaches past the padding.
    requantization : str or None
        What becomes of the output's parameters: "applied", "scale-ignored", "zero-point-ignored"
        or "both-ignored".
    overflow : str or None
        What becomes of an output beyond its dtype: "saturate", "wrap" or "other".
    accumulator : str or None
        The type of a sum that is seen to overflow, such as "int16" or "int16-saturating".
    undecided : dict of str to tuple of str
        For a field that is None though the outputs rule some values out, the values that are left.
    findings : tuple of str
        The same in words, a line each.

    Examples
    --------
    >>> x = np.array([40, 44, 48, 52], np.int8).reshape(1, 2, 2, 1)
    >>> quants = {"quant": qpool.QuantParams(1.0), "out_quant": qpool.QuantParams(0.25)}
    >>> found = qpool.identify(x, np.int8([-72]), qpool.PoolConfig("avg", 2), **quants)
    >>> found.fingerprint.overflow, found.fingerprint.ties
    ('wrap', None)
    """

    function_of_total: bool | None = None
    rounding: str | None = None
    ties: str | None = None
    borders: str | None = None
    requantization: str | None = None
    overflow: str | None = None
    accumulator: str | None = None
    undecided: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    findings: tuple[str, ...] = ()


def fingerprint_of(nearest: Chain, x: Array, y: Array) -> Fingerprint | None:
    """What `y`, in the shape of the nearest runtime's output, shows. None if it has no sums."""
    spec = nearest.spec
    if not spec.is_integer or spec.config.op not in ("avg", "mean", "sum", "max"):
        return None
    exact = Chain(spec, "exact")
    if not exact.status or exact.pad or exact.counts != nearest.counts:
        return None
    windows = windows_of(exact, x, y)
    of_sum = is_function_of_sum(windows)
    findings = [_of_sum_in_words(of_sum, spec.config.op)]
    windows = without_repeats(windows)
    fitting = rules.fitting_rules(spec, windows)
    if not fitting:
        findings.append("Rounding, ties, borders, overflow: no rule that qpool knows fits.")
        return Fingerprint(of_sum, findings=tuple(findings))

    decided: dict[str, str] = {}
    undecided: dict[str, tuple[str, ...]] = {}
    for aspect, choices in _choices(spec, windows).items():
        if aspect == "ties" and decided.get("rounding", "nearest") != "nearest":
            continue
        left = _distinct(getattr(rule, aspect) for rule in fitting)
        words = ", or ".join(_WORDS[aspect][value] for value in left)
        if set(left) == set(choices):
            words = f"cannot tell, as {_NOT_SHOWN[aspect]}"
        elif len(left) == 1:
            decided[aspect] = left[0]
        else:
            undecided[aspect] = left
            words += "; the data cannot tell which"
        findings.append(f"{aspect.capitalize()}: {words}.")

    if narrow := _distinct(rule.accumulator.name for rule in fitting if rule.accumulator):
        findings.append(f"Accumulator: too narrow, the sum overflows as {' or '.join(narrow)}.")
        if len(narrow) == 1:
            decided["accumulator"] = narrow[0]
        else:
            undecided["accumulator"] = narrow
    return Fingerprint(of_sum, **decided, undecided=undecided, findings=tuple(findings))


def _choices(spec: LayerSpec, windows: Windows) -> dict[str, Iterable[str]]:
    """The values that were tried, for each aspect that is worth a line."""
    roundings, ties = zip(*rules.rounding_choices(windows), strict=True)
    choices: dict[str, Iterable[str]] = {
        "rounding": roundings,
        "ties": ties,
        "borders": rules.border_choices(spec, windows),
    }
    if len(requantizations := rules.requantization_choices(windows)) > 1:
        choices["requantization"] = requantizations
    return choices | {"overflow": ("saturate", "wrap")}


def _distinct(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


def _of_sum_in_words(of_sum: bool | None, op: str) -> str:
    total = "largest element" if op == "max" else "total"
    if of_sum is None:
        answer = "cannot tell, as too few different windows share one"
    else:
        answer = "yes" if of_sum else f"no, windows with the same {total} give different outputs"
    return f"A function of the window's {total}: {answer}."
