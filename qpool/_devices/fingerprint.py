"""What a device's outputs for one layer show of its arithmetic, when no runtime gives them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.layer import Layer
from qpool._core.tensor import channels_last
from qpool._core.text import abridged
from qpool._devices.rules import outlines as outlining
from qpool._devices.rules.formulas import term
from qpool._devices.rules.grammar import X
from qpool._devices.rules.outlines import Outline
from qpool._devices.rules.search import CONDITIONS, Rule, Search
from qpool._devices.rules.windows import Kind, Windows, kinds_of
from qpool._devices.rules.wording import legend, written
from qpool._execution.chain import Chain

_MOST_WINDOWS, _MOST_ELEMENTS = 2**18, 2**22  # a larger layer is sampled
_MOST_SEARCHED = 2**12  # distinct windows. What the search finds is then checked on all.
# A rule fits a few outputs by chance. A loose one needs this many distinct sums, one of the
# thousands of inexact formulas needs more, and a fault must show in several outputs.
_ENOUGH_SUMS, _ENOUGH_FOR_INEXACT, _ENOUGH = 16, 48, 4
_ENOUGH_SHARED_SUMS = 8
_FAR = 2  # LSBs that no rounding accounts for
# A device holds a ratio of scales to about float32's precision, which decides a value that is all
# but a tie or a whole number. Such a value says nothing of the rounding.
_RATIO_ERROR, _MOST_SLACK = 2.0**-22, 0.01
_PARAMETERS = ("scale", "zero_point", "out_scale", "out_zero_point")
_WITH_SCALE = {"scale-ignored": "applied", "both-ignored": "zero-point-ignored"}

# For each function of the grammar: the `rounding` and `ties` on a real value, and on a stored one.
_ROUNDINGS = {
    "even": [("nearest", "even"), ("nearest", "stored-even")],
    "up": [("nearest", "up")],
    "down": [("nearest", "down")],
    "away": [("nearest", "away-from-zero"), ("nearest", "away-from-stored-zero")],
    "inward": [("nearest", "toward-zero"), ("nearest", "toward-stored-zero")],
    "floor": [("floor", "down")],
    "ceil": [("ceiling", "up")],
    "trunc": [("truncate", "toward-zero"), ("truncate-stored", "toward-stored-zero")],
}
_WORDS = {
    "rounding": {
        "nearest": "to nearest",
        "floor": "down (floor)",
        "ceiling": "up (ceiling)",
        "truncate": "truncates toward real zero",
        "truncate-stored": "truncates toward a stored 0",
        "other": "within one LSB of the real value, but not by rounding it once",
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
        "other": "not always one way",
    },
    "borders": outlining.BORDERS | {"other": "they do not follow the interior's rule"},
    "requantization": outlining.REQUANTIZATIONS,
    "overflow": outlining.OVERFLOWS | {"other": "follows no rule that qpool knows"},
}
_NOT_SHOWN = {
    "rounding": "a fraction",
    "ties": "a tie",
    "borders": "a border",
    "requantization": "a change of parameters",
    "overflow": "an overflow",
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
        What becomes of an output beyond its dtype: "saturate", "symmetric" (saturates one above the
        lowest value), "wrap" or "other".
    accumulator : str or None
        The type of a sum that is seen to overflow, such as "int10" or "int16-saturating".
    undecided : dict of str to tuple of str
        For a field that is None though the outputs rule some values out, the values that are left.
    findings : tuple of str
        The same in words, a line each.
    formula : str or None
        The simplest formula found that gives every output, such as "up(total * 21 / 2**10)", with
        the borders, accumulator and overflow above. Others may fit as well.
    partial_formulas : dict of str to str
        If no one formula does, those that give a part of the outputs, such as "channels 16 to 23".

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
    formula: str | None = None
    partial_formulas: dict[str, str] = field(default_factory=dict, hash=False)


class _Fit(NamedTuple):
    """The outlines in which some windows fit, and the simplest rule, if one is known."""

    outlines: list[Outline]
    rule: Rule | None


class _Reading:
    """Fits rules to parts of some windows. A part is a mask over all of them."""

    def __init__(self, windows: Windows, chosen: Array) -> None:
        self.windows, self._chosen = windows, chosen
        searched = windows.take(chosen)
        self._exact, self._any = Search(searched, is_exact_only=True), Search(searched)
        self._sums = _labels(*_sum_key(searched))

    def has_enough(self, part: Array, sums: int) -> bool:
        outputs = self._any.windows["output"][part[self._chosen]]
        return len(outputs) >= sums and len(np.unique(outputs)) >= _ENOUGH

    def by_rule(self, part: Array) -> _Fit | None:
        """Find the plainest rules that give every output of a part."""
        own, searched = self.windows.take(part), part[self._chosen]
        for rules in self._rules(part, searched):
            outlines = [each for each in {r.outline: 0 for r in rules} if _is_shown(each, own)]
            single = (r._replace(bits=(b,)) for r in rules if r.outline in outlines for b in r.bits)
            if rule := next((each for each in single if _gives(each, own)), None):
                wrapping = rule.outline._replace(overflow="wrap")
                is_open = _gives(rule._replace(outline=wrapping), own)
                return _Fit([_unfolded(o, own) for o in outlines + [wrapping] * is_open], rule)
        return None

    def _rules(self, part: Array, searched: Array) -> Iterator[Sequence[Rule]]:
        exact = self._exact.fitting(searched)
        is_plain = any(rule.outline._replace(overflow="saturate") == Outline() for rule in exact)
        is_narrow = any(rule.outline.accumulator for rule in exact)
        if is_plain or self.has_enough(part, _ENOUGH_SUMS if is_narrow else _ENOUGH):
            yield exact
        # Only the formulas that read each element can give one sum two outputs.
        by_sum = not _variants(self._sums[searched], self._any.windows["output"][searched])
        if self.has_enough(part, _ENOUGH_FOR_INEXACT) and (by_sum or part.all()):
            rules = self._any.fitting(searched)
            if by_sum and (not rules or "b" in rules[0].formula.names):
                yield self._any.by_multiplier(searched, is_sure=False)  # a number says more
            yield rules

    def loosely(self, part: Array) -> _Fit | None:
        """Find the plainest outlines in which every output of a part is within one LSB."""
        own = self.windows.take(part)
        for near in self._exact.near_outlines(part[self._chosen]):
            close = [each for each in near if _is_close(each, own) and _is_shown(each, own)]
            if close and self.has_enough(part, _ENOUGH_SUMS):
                wrapping = close[0]._replace(overflow="wrap")
                return _Fit(close + [wrapping] * _is_close(wrapping, own), None)
        return None

    def roundings(self, fit: _Fit, part: Array) -> set[tuple[str, str]]:
        """Return the ways of rounding the real value that give a part's outputs."""
        outline, windows = fit.outlines[0], self.windows
        ideal = outline.ideal(windows)
        slack = np.minimum(np.abs(ideal - windows["out_zero_point"]) * _RATIO_ERROR, _MOST_SLACK)
        off = np.abs(ideal - np.rint(2 * ideal) / 2)
        is_clear = (off == 0) | (off > slack) | (windows["scale"] == windows["out_scale"])
        own, found = windows.take(part & is_clear), set()
        for rule in self._exact.fitting((part & is_clear)[self._chosen]):
            if rule.outline in fit.outlines and _gives(rule, own):
                exact = {each.formula: each for each in self._exact.candidates(rule.outline)}
                way = exact[rule.formula]
                found |= _named(way.rounding, windows, is_stored=way.is_stored)
        distance = outline.distances(own).max(initial=0)
        if found or distance > 1:
            return found
        return {("nearest" if distance <= 0.5 else "other", "other")}


def _gives(rule: Rule, windows: Windows) -> bool:
    outputs = rule.outline.evaluator(windows).outputs(rule.formula, rule.bits)
    return bool((outputs == windows["output"]).all())


def _is_close(outline: Outline, windows: Windows) -> bool:
    return bool((outline.distances(windows) <= 1).all())


def _is_shown(outline: Outline, windows: Windows) -> bool:
    """Return whether several outputs call for an outline's narrow sum or symmetric range."""
    if outline.accumulator:
        wide = outline._replace(accumulator="", overflow="saturate")
        return bool(np.count_nonzero(wide.distances(windows) > _FAR) >= _ENOUGH)
    if outline.overflow == "symmetric":
        return bool(np.count_nonzero(outline.ideal(windows) <= windows["lowest"]) >= _ENOUGH)
    return True


def _unfolded(outline: Outline, windows: Windows) -> Outline:
    """A multiplier may hold the ratio of scales, which its formula then only seems to ignore."""
    if outline.requantization not in _WITH_SCALE or _is_close(outline, windows):
        return outline
    scaled = outline._replace(requantization=_WITH_SCALE[outline.requantization])
    return min(outline, scaled, key=lambda each: each.distances(windows).sum())


def _named(function: str, windows: Windows, *, is_stored: bool) -> set[tuple[str, str]]:
    """Name a rounding. "Stored" is said only where the zero points make it another one."""
    if not function:  # nothing is rounded
        ways = (_named(f, windows, is_stored=s) for f in _ROUNDINGS for s in (False, True))
        return set().union(*ways)
    zero_points = np.union1d(windows.columns["zero_point"], windows.columns["out_zero_point"])
    matters = (zero_points % 2 if function == "even" else zero_points).any()
    return {_ROUNDINGS[function][-1 if is_stored and matters else 0]}


def fingerprint_of(
    nearest: Chain, x: Array, y: Array, differs: Array, channels: Sequence[int]
) -> Fingerprint | None:
    """Read `y`, which `differs` from the nearest runtime's output, perhaps in some `channels`."""
    spec = nearest.spec
    if not spec.is_integer or spec.config.op not in ("avg", "mean", "sum", "max"):
        return None
    exact = Chain(spec, "exact")
    if not exact.status or exact.pad or exact.counts != nearest.counts:
        return None
    if not (windows := _sampled(exact.layer, x, y, differs)):
        return None
    of_total = _is_function_of_total(windows)
    total = "largest element" if windows.op == "max" else "total"
    answer = {
        None: "cannot tell, as too few different windows share one",
        True: "yes",
        False: f"no, windows with the same {total} give different outputs",
    }[of_total]
    findings = [f"A function of the window's {total}: {answer}."]

    splits = _splits(windows, channels)
    reading = _Reading(windows, _distinct(windows, [mask for _, _, mask in splits]))
    fields: dict[str, Any] = {}
    rules: dict[str, Rule] = {}
    for excused, name, part in _parts(windows):
        fit = reading.by_rule(part) or reading.loosely(part)
        if fit and excused:
            rest = windows.take(~part)
            misses = (np.count_nonzero(each.distances(rest) > 1) for each in fit.outlines)
            is_shown = min(misses) >= _ENOUGH
            fit = fit if is_shown and reading.has_enough(part, _ENOUGH_SUMS) else None
        if fit:
            fields, lines = _aspects(fit, reading.roundings(fit, part), excused, windows)
            findings += lines
            if fit.rule and reading.has_enough(part, _ENOUGH_SUMS):
                rules = {name: fit.rule}
            break
    else:
        findings.append("Rounding, ties, borders, overflow: no one rule that qpool knows fits.")
    if "" not in rules:
        rules = _split_rules(reading, splits) or rules
    formulas = {name: written(rule) for name, rule in rules.items()}
    findings += _formula_lines(rules)
    if len(windows) < y.size:
        findings.append(f"This rests on {len(windows):,} of the {y.size:,} outputs.")
    formula = formulas.pop("", None)
    return Fingerprint(
        of_total, **fields, findings=tuple(findings), formula=formula, partial_formulas=formulas
    )


def _sampled(layer: Layer, x: Array, y: Array, differs: Array) -> Windows | None:
    """Take all the windows, or an even grid of them and the first output that differs."""
    if not (kinds := list(kinds_of(layer))):
        return None
    excess = y.size / min(_MOST_WINDOWS, max(_MOST_ELEMENTS // kinds[0].cells, 1))
    by_position = channels_last(differs, layer.dst.layout)
    image, *position, _ = np.unravel_index(by_position.argmax(), by_position.shape)
    images = np.arange(image % (step := int(np.ceil(excess))), len(x), step)
    long_axes = max(sum(axis.count > 1 for axis in layer.axes), 1)
    step = int(np.ceil((excess * len(images) / len(x)) ** (1 / long_axes)))

    def thinned(kind: Kind) -> Kind:
        edges = []
        for edge, at in zip(kind.edges, position or np.zeros(len(kind.edges), int), strict=True):
            kept = slice(int(np.abs(edge.outputs - at).argmin()) % step, None, step)
            edges.append(edge._replace(outputs=edge.outputs[kept], firsts=edge.firsts[kept]))
        return kind._replace(edges=tuple(edges))

    return Windows.observed([(layer, x[images], y[images])], lambda _: map(thinned, kinds))


def _labels(*columns: Any) -> Array:
    """Number the distinct rows of some columns, from 0. A column may be a single number."""
    arrays = [column for column in columns if np.ndim(column)]
    order = np.lexsort(arrays)
    starts = np.any([np.diff(each[order], prepend=each[order[0]]) != 0 for each in arrays], axis=0)
    labels = np.empty(len(order), np.intp)
    labels[order] = np.cumsum(starts)
    return labels


def _sum_key(windows: Windows) -> list[Any]:
    """List all that an output depends on, if it is a function of the sum."""
    return [windows.columns[name] for name in ("stored", "cells", "padded", *_PARAMETERS)]


def _variants(labels: Array, column: Array) -> int:
    """Count the labels that come with more than one value."""
    one = np.empty(labels.max(initial=0) + 1)
    one[labels] = column
    return len(np.unique(labels[one[labels] != column]))


def _is_function_of_total(windows: Windows) -> bool | None:
    sums = _labels(*_sum_key(windows))
    if _variants(sums, windows["output"]):
        return False
    squares = windows.sum_of(term("sum", X * X), {})  # tells apart most windows of one sum
    return True if _variants(sums, squares) >= _ENOUGH_SHARED_SUMS else None


def _distinct(windows: Windows, masks: list[Array]) -> Array:
    """Choose a window for each sum and output, on each side of each mask, up to a limit."""
    sides = sum(mask * 2**number for number, mask in enumerate(masks))
    labels = _labels(*_sum_key(windows), windows["output"], sides)
    firsts = np.unique(labels, return_index=True)[1]
    return np.sort(np.random.default_rng(0).permutation(firsts)[:_MOST_SEARCHED])


def _parts(windows: Windows) -> Iterator[tuple[str, str, Array]]:
    """Yield all the windows, and then those without one aspect: the aspect, a name and a mask."""
    yield "", "", np.ones(len(windows), bool)
    ideal = Outline().ideal(windows)
    in_range = (windows["lowest"] <= ideal) & (ideal <= windows["highest"])
    for each in (
        ("borders", "the interior", windows["cells"] == windows["taps"]),
        ("overflow", "results in range", in_range),
    ):
        if each[2].any() and not each[2].all():
            yield each


def _splits(windows: Windows, channels: Sequence[int]) -> list[tuple[str, str, Array]]:
    """List where a device may change its rule: a name for each side, and the first one's mask."""
    found = {}
    masks = [("channel", np.isin(windows["channel"], channels))]
    for place in ("channel", "column"):
        tests = (test for name, test in CONDITIONS.items() if name.startswith(f"the {place} "))
        masks += [(place, test(windows.columns)) for test in tests]
    for place, mask in masks:
        if mask.any() and not mask.all():
            inside = np.unique(windows[place][mask]).astype(int)
            found[f"{place}s {_listed(inside)}", f"the other {place}s"] = mask
    if 0 < (is_border := windows["cells"] != windows["taps"]).sum() < len(windows):
        found["the borders", "the interior"] = is_border
    return [(*names, mask) for names, mask in found.items()]


def _listed(numbers: Array) -> str:
    is_run = len(numbers) > 2 and numbers[-1] - numbers[0] + 1 == len(numbers)
    return f"{numbers[0]} to {numbers[-1]}" if is_run else abridged(numbers.tolist(), 16)


def _split_rules(reading: _Reading, splits: list[tuple[str, str, Array]]) -> dict[str, Rule]:
    """Find a split with a rule on each side."""
    for first, second, mask in splits:
        sides, rules = {second: ~mask, first: mask}, {}
        for name, part in sides.items():
            fit = reading.has_enough(part, _ENOUGH_FOR_INEXACT) and reading.by_rule(part)
            if not (fit and fit.rule):
                break
            rules[name] = fit.rule
        else:
            return {name: rules[name] for name in (first, second)}
    return {}


def _aspects(
    fit: _Fit, roundings: set[tuple[str, str]], excused: str, windows: Windows
) -> tuple[dict[str, Any], list[str]]:
    """Return the fields on which all that fits agrees, and a line for each aspect."""
    tried_roundings = _named("", windows, is_stored=False)
    tried = {
        "rounding": {rounding for rounding, _ in tried_roundings},
        "ties": {ties for _, ties in tried_roundings},
        "borders": set(outlining.border_choices(windows)),
        "requantization": set(outlining.requantization_choices(windows)),
        "overflow": {"saturate", "wrap"},
    }
    fitting = {name: {getattr(each, name) for each in fit.outlines} for name in Outline._fields}
    fitting |= {"rounding": {r for r, _ in roundings}, "ties": {t for _, t in roundings}}
    fitting[excused] = {"other"}
    if len(fitting["rounding"]) == 1 and "nearest" not in fitting["rounding"]:
        fitting["ties"] = set()
    if len(tried["requantization"]) == 1:
        fitting["requantization"] = set()
    left, lines = {}, []
    for aspect, words in _WORDS.items():
        if fitting[aspect] == tried[aspect]:
            said = f"cannot tell, as no output shows {_NOT_SHOWN[aspect]}"
        else:
            left[aspect] = tuple(value for value in words if value in fitting[aspect])
            said = ", or ".join(words[value] for value in left[aspect])
            said += "; the data cannot tell which" * (len(left[aspect]) > 1)
        lines += [f"{aspect.capitalize()}: {said}."] * bool(said)
    if narrow := sorted(fitting["accumulator"] - {""}):
        left["accumulator"] = tuple(dict.fromkeys(each.removesuffix("-centred") for each in narrow))
        lines.append(f"Accumulator: too narrow, the sum overflows as {' or '.join(narrow)}.")
    fields: dict[str, Any] = {name: each[0] for name, each in left.items() if len(each) == 1}
    return fields | {"undecided": {n: each for n, each in left.items() if len(each) > 1}}, lines


def _formula_lines(rules: dict[str, Rule]) -> list[str]:
    """State each formula, and then what its names mean."""
    lines = []
    for name, rule in rules.items():
        own = rule.outline._replace(requantization="applied")._asdict().items() if name else ()
        notes = "".join(f"; {key}: {value}" for key, value in own if value not in Outline())
        lines.append(f"A formula that fits{name and ' ' + name}: {written(rule)}{notes}")
    meanings = "; ".join(legend(" ".join(map(written, rules.values()))))
    return lines + [f"Here {meanings}."] * bool(lines)
