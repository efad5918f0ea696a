"""What a rule does round its formula: borders, the accumulator, requantization and overflow."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._devices.rules.formulas import Term, evaluate
from qpool._devices.rules.windows import Windows

BORDERS = {
    "input-cells": "only the input's elements count",
    "padding-as-zero": "the padding counts, as real zeros",
    "padding-as-stored-zero": "the padding counts, as stored 0s",
    "kernel-as-zero": "the whole kernel counts, with real zeros outside the input",
    "kernel-as-stored-zero": "the whole kernel counts, with stored 0s outside the input",
    "asked-padding-as-zero": "the padding counts if the layer asks, as real zeros",
    "asked-padding-as-stored-zero": "the padding counts if the layer asks, as stored 0s",
    "asked-kernel-as-zero": "the whole kernel counts if the layer asks, with real zeros",
    "asked-kernel-as-stored-zero": "the whole kernel counts if the layer asks, with stored 0s",
}
REQUANTIZATIONS = {
    "applied": "the output's scale and zero point are applied",
    "always": "it requantizes even between equal scales",
    "scale-ignored": "the output's scale is ignored",
    "zero-point-ignored": "the output's zero point is ignored",
    "both-ignored": "the output's scale and zero point are ignored",
}
OVERFLOWS = {
    "saturate": "saturates",
    "symmetric": "saturates, one above the lowest value",
    "wrap": "wraps around instead of saturating",
    "wrap-below": "saturates at the top, and wraps around at the bottom",
}
# As in "int16-saturating-centred". A centred sum is of the elements less their zero point.
ACCUMULATOR = re.compile(r"(u?)int(\d\d?)(-saturating)?(-centred)?")
_ACCUMULATOR_BITS = (*range(8, 25), 32)
FINE_COSTS = 3  # the first lists of outlines differ by an LSB, and the others grossly
_COARSEST = 0.07  # the relative error of a multiplier of 4 bits


class Outline(NamedTuple):
    borders: str = "input-cells"
    requantization: str = "applied"
    overflow: str = "saturate"
    accumulator: str = ""  # empty if it is wide enough

    def variables(self, windows: Windows) -> dict[Any, Any]:
        """What a formula reads. Outside an average, `total` is as of one element."""
        own = windows.columns
        values = {
            name: own[name] for name in ("lowest", "highest", "sign_shift", "scale", "zero_point")
        }
        values["out_scale"] = own["scale" if self._ignores("scale") else "out_scale"]
        values["out_zero_point"] = own["zero_point" if self._ignores("zero") else "out_zero_point"]
        extent = (
            "padded"
            if "padding" in self.borders
            else "taps"
            if "kernel" in self.borders
            else "cells"
        )
        is_counted = own["is_counted"] if self.borders.startswith("asked") else True
        for name in ("rows", "columns"):
            values[name] = np.where(is_counted, own[f"{extent}_{name}"], own[f"cells_{name}"])[()]
        count = values["rows"] * values["columns"]
        filler = 0 if "stored" in self.borders else own["zero_point"]
        if windows.op == "max":
            filled = np.maximum(own["stored"], filler)
            return values | {"total": np.where(count > own["cells"], filled, own["stored"]), "n": 1}
        total = self._accumulated(windows) + (count - own["cells"]) * filler
        if windows.op == "sum":
            return values | {"total": total - (count - 1) * own["zero_point"], "n": 1}
        return values | {"total": total, "n": count}

    def _ignores(self, part: str) -> bool:
        return self.requantization.startswith((part, "both"))

    def _accumulated(self, windows: Windows) -> Any:
        own = windows.columns
        if not (parts := ACCUMULATOR.fullmatch(self.accumulator)):
            return own["stored"]
        is_unsigned, bits, saturates, is_centred = parts.groups()
        size, offset = 2.0 ** int(bits), own["cells"] * own["zero_point"] if is_centred else 0
        low, total = 0 if is_unsigned else -size / 2, own["stored"] - offset
        narrowed = np.clip(total, low, low + size - 1) if saturates else (total - low) % size + low
        return narrowed + offset

    def stored(self, values: Any, windows: Windows) -> Any:
        """Whole numbers, after the activation and in the output's dtype."""
        own = windows.columns
        if windows.is_clamped:
            ends = (np.rint(own[end] / own["out_scale"]) for end in ("least", "most"))
            values = np.clip(values, *(end + own["out_zero_point"] for end in ends))
        low, high = own["lowest"], own["highest"]
        if self.overflow.startswith("wrap"):
            values = values if self.overflow == "wrap" else np.minimum(values, high)
            return (values - low) % (high - low + 1) + low
        return np.minimum(np.maximum(values, low + (self.overflow == "symmetric")), high)

    def ideal(self, windows: Windows) -> Array:
        """Each output, before it is rounded."""
        values = self.variables(windows)
        real = (values["total"] - values["n"] * values["zero_point"]) * values["scale"]
        return np.asarray(real / (values["n"] * values["out_scale"]) + values["out_zero_point"])

    def distances(self, windows: Windows) -> Array:
        """How far each output is from the ideal one, in LSBs."""
        distances = np.abs(self.stored(self.ideal(windows), windows) - windows["output"])
        if self.overflow.startswith("wrap"):
            return np.asarray(
                np.minimum(distances, windows["highest"] - windows["lowest"] + 1 - distances)
            )
        return np.asarray(distances)

    def is_near(self, windows: Windows) -> Array:
        """Where some formula, however coarse, might give the output."""
        values = self.variables(windows)
        mean, ratio = values["total"] / values["n"], values["scale"] / values["out_scale"]
        size = np.maximum(np.abs(mean), np.abs(mean - values["zero_point"]))
        is_near = self.distances(windows) <= 2 + ratio * (1 + _COARSEST * size)
        if self.overflow == "symmetric":
            is_near &= windows["output"] > windows["lowest"]
        return np.asarray(is_near)

    def evaluator(self, windows: Windows) -> Evaluator:
        return Evaluator(self, windows)


class Evaluator:
    """Evaluates formulas within one outline, on some windows."""

    def __init__(self, outline: Outline, windows: Windows) -> None:
        self._outline, self._windows = outline, windows
        self._variables = outline.variables(windows)
        self._add = partial(windows.sum_of, variables=self._variables, key=outline[:2])
        self._shared: dict[object, dict[Any, Any]] = {}

    @property
    def requantizes(self) -> bool:
        own = self._variables
        changes = (np.any(own[name] != own[f"out_{name}"]) for name in ("scale", "zero_point"))
        return self._outline.requantization == "always" or any(changes)

    @np.errstate(all="ignore")
    def outputs(self, formula: Term, bits: tuple[float, ...], *, shares: bool = False) -> Array:
        """As [bits, window]. With `shares`, the terms are kept for later formulas."""
        values = self._shared.get(bits) if shares else None
        if values is None:
            values = {**self._variables, "b": np.array(bits, np.float64)[:, None]}
            self._shared |= {bits: values} if shares else {}
        stored = self._outline.stored(evaluate(formula, values, self._add), self._windows)
        return np.broadcast_to(stored, (len(bits), len(self._windows)))


def border_choices(windows: Windows) -> list[str]:
    """The treatments of a border that can differ on these windows."""
    extents = ["padding"] * bool((windows["padded"] != windows["cells"]).any())
    extents += ["kernel"] * bool((windows["taps"] != windows["padded"]).any())
    if 0 < windows["is_counted"].sum() < windows["is_padded"].sum() and windows.op == "avg":
        extents += [f"asked-{extent}" for extent in extents]
    fills = [] if windows.op == "sum" else ["zero"]  # real zeros leave a sum as it is
    fills += ["stored-zero"] * bool(windows["zero_point"].any())
    return ["input-cells", *(f"{extent}-as-{fill}" for extent in extents for fill in fills)]


def requantization_choices(windows: Windows) -> list[str]:
    """What a device could ignore of the output's parameters, where they are not the input's."""
    ignorable = [
        f"{name.replace('_', '-')}-ignored"
        for name in ("scale", "zero_point")
        if (windows[name] != windows[f"out_{name}"]).any()
    ]
    return ["applied", *ignorable, *["both-ignored"] * (len(ignorable) == 2)]


def outlines_by_cost(windows: Windows) -> Iterator[list[Outline]]:
    """Lists of outlines, each of which assumes more than the one before."""
    plain = list(itertools.product(border_choices(windows), requantization_choices(windows)))
    yield from ([Outline(*each, end) for each in plain] for end in ("saturate", "symmetric"))
    is_idle = len(requantization_choices(windows)) == 1
    yield [Outline(borders, "always") for borders, _ in plain if is_idle]
    yield [Outline(*each, end) for each in plain for end in ("wrap", "wrap-below")]
    if windows.op == "max":
        return
    narrow = []
    for centring in ("", "-centred")[: 1 + bool(windows["zero_point"].any())]:
        for bits, sign, way in itertools.product(_ACCUMULATOR_BITS, ("", "u"), ("", "-saturating")):
            outline = Outline(accumulator=f"{sign}int{bits}{way}{centring}")
            if (outline._accumulated(windows) != windows["stored"]).any():
                narrow.append(outline.accumulator)
    for overflow in ("saturate", "wrap"):
        yield [Outline(*each, overflow, accumulator) for each in plain for accumulator in narrow]
