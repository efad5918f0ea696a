"""Arm Compute Library 25.02: NEPoolingLayer."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from qpool._descriptions.geometry import has_borders, last_start
from qpool._descriptions.layer import Layer, output_shape
from qpool._descriptions.plan import Arithmetic, Exact, Formula, Outside, Windows
from qpool._descriptions.status import warning
from qpool.runtimes import _defects, _rules
from qpool.runtimes._acl_common import AclCommon, Requantizer
from qpool.runtimes._numbers import inverse
from qpool.runtimes._rules import Problems

# The assembly path's multipliers for 1 / n, in [2**30, 2**31). Other sizes take float32's 1 / n.
_MULTIPLIERS = {3: 0x55555556, 5: 0x66666666, 6: 0x55555556, 7: 0x49249249, 9: 0x71C71C72}
# float16 has 11 bits, so a sum of more cells than this can be off by over 1%.
_FLOAT16_CELLS = 49


class Acl(AclCommon):
    name = "acl"
    version = "Arm Compute Library 25.02"
    dtypes = ("uint8", "int8", "float16", "float32")

    def refusals(self, layer: Layer) -> Problems:
        yield from self._inexpressible(layer)
        if _runs_assembly(layer):
            return
        yield from self._common_refusals(layer)
        yield from _rules.outputs_at_least(layer, 1)
        if not layer.is_float and _counts_padding_alone(layer):
            for axis in layer.axes:
                rule = "a quantized window must not lie wholly in counted padding"
                yield from _rules.padding_at_most(axis, axis.kernel - 1, rule)

    def destination_faults(self, layer: Layer) -> Problems:
        if not _runs_assembly(layer):
            yield from _rules.destination_faults(layer)

    def defects(self, layer: Layer) -> Problems:
        if _runs_assembly(layer) and (faults := list(self._assembly_faults(layer))):
            yield from faults
            return
        yield from super().defects(layer)
        if self._outside(layer) == "zero" and any(map(has_borders, layer.axes)):
            yield warning(
                "padding-raw-zero",
                "acl's float16 2x2 max takes padding as 0, which beats negative values",
                "Use float32, or pad with -inf in a step of its own.",
            )
        if layer.dtype == "float16" and layer.op == "rms" and layer.channels_last:
            message = "acl's float16 NHWC rms can return NaN for a window of zeros"
            yield warning("float16-sum", message, "Use float32 for this layer.")
        elif layer.dtype == "float16" and layer.op != "max" and layer.kernel_cells > _FLOAT16_CELLS:
            message = f"acl adds {layer.kernel_cells} cells in float16, which drifts or overflows"
            yield warning("float16-sum", message, "Use float32 for this layer.")
        yield from _defects.raw_zero_padding(self, layer)

    def _assembly_faults(self, layer: Layer) -> Problems:
        """What the assembly path lets through, since it skips the other checks."""
        yield from _rules.at_least_one(layer, "kernel", "stride")
        yield from _rules.outputs_at_least(layer, 1)
        for axis in filter(_rules.is_well_formed, layer.axes):
            if axis.count > 0 and last_start(axis) > axis.size:
                what = f"a window that starts past the end of the {axis.name}"
                yield _defects.crash(self, what, "Turn ceil_mode off, or pad less at the end.")
            elif axis.before > axis.kernel or (layer.kernel_cells == 1 and not axis.cells.all()):
                yield _rules.empty_window(axis, "acl returns other cells' values there")

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if layer.op == "max" and not layer.requantizes:
            return Exact()
        if not layer.channels_last:
            is_late = layer.kernel != (3, 3) or layer.axes[1].stride != 2
            to_output = Requantizer.offset_last if is_late else Requantizer.offset_first
            return self._nchw_formula(layer, to_output, pads_with=0)
        if not layer.requantizes:
            return Formula(_assembly_average)
        bands = (layer.channels // 16 * 16, layer.channels // 8 * 8)
        return Formula(partial(_requantized_nhwc, layer, *bands), bands)

    def _outside(self, layer: Layer) -> Outside:
        is_2x2 = all((axis.kernel, axis.stride) == (2, 1) for axis in layer.axes)
        is_affected = layer.dtype == "float16" and layer.op == "max" and is_2x2
        return "zero" if is_affected and _runs_assembly(layer) else "skip"


def _counts_padding_alone(layer: Layer) -> bool:
    return (
        layer.config.count_include_pad
        and 0 not in layer.kernel
        and any(axis.kernel <= max(axis.before, axis.after) for axis in layer.axes)
    )


def _runs_assembly(layer: Layer) -> bool:
    """validate() accepts these layers outright."""
    return (
        layer.channels_last
        and layer.op in ("max", "avg")
        and not layer.indices
        and not _counts_padding_alone(layer)
        and not (layer.dtype == "uint8" and layer.config.count_include_pad and layer.is_padded)
        and _assembly_takes_destination(layer)
    )


def _assembly_takes_destination(layer: Layer) -> bool:
    """It compares the shape's numbers, and not the layout that they are labelled with."""
    shape, described = output_shape(layer), layer.dst.shape
    if len(shape) == 4 and min(shape[1:3]) < 1:
        if all(size is None for size in described):
            return True  # no such destination can be described, so none is compared
        shape = (1, shape[1], 1, 1) if shape[2] == 0 < shape[1] else ()  # a width of 0 clears it
    return not layer.requantizes and not any(_rules.shape_faults(layer.dst, "dst", shape))


def _assembly_average(w: Windows) -> Any:
    if w.divisor == 1:
        return w.total
    fraction, exponent = math.frexp(inverse(w.divisor))
    product = w.total * _MULTIPLIERS.get(w.divisor, int(fraction * 2**31)) >> 31
    return product + (1 << -exponent >> 1) >> -exponent


def _requantized_nhwc(layer: Layer, sixteens: int, eights: int, w: Windows) -> Any:
    requantizer = Requantizer.of(layer, w.divisor)
    if w.channel < sixteens:
        return requantizer.offset_last(w.total)
    if w.channel < eights and layer.op == "max":
        return requantizer.offset_first(w.total)
    return requantizer.by_division(w.total)
