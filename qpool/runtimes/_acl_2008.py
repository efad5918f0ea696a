"""Arm Compute Library 20.08, as Debian builds it: NEPoolingLayer, without float16."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qpool._descriptions.geometry import Axis, overhangs
from qpool._descriptions.layer import Layer, output_shape
from qpool._descriptions.plan import Arithmetic, Exact, Formula, Outside
from qpool._descriptions.status import warning
from qpool.runtimes import _defects, _rules
from qpool.runtimes._acl_common import AclCommon, Requantizer, has_own_nchw_kernel
from qpool.runtimes._numbers import f32, inverse
from qpool.runtimes._rules import Problems


class Acl2008(AclCommon):
    name = "acl-20.08"
    version = "Arm Compute Library 20.08, Debian's build"
    dtypes = ("uint8", "int8", "float32")

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        axis = super().shape(layer, axis)
        return replace(axis, count=max(axis.count, 1))

    def refusals(self, layer: Layer) -> Problems:
        yield from self._inexpressible(layer)
        yield from self._common_refusals(layer)

    def destination_faults(self, layer: Layer) -> Problems:
        """Only the height and the width are compared."""
        yield from _rules.layout_faults(layer, layer.dst, "dst")
        if _rules.has_shape(layer) and len(layer.dst.layout) == len(layer.src.layout):
            layout = layer.dst.layout if layer.config.keep_dims else "NC"
            sizes = zip(layout, output_shape(layer, layout), strict=True)
            plane = tuple(None if letter in "NC" else size for letter, size in sizes)
            yield from _rules.shape_faults(layer.dst, "dst", plane)

    def defects(self, layer: Layer) -> Problems:
        yield from _rules.destination_faults(layer)
        yield from super().defects(layer)
        if layer.channels_last:
            if layer.dtype == "int8" and layer.op == "avg" and not layer.requantizes:
                how = "adds 0.5 and truncates, which pulls negative int8 averages up by one"
                yield _defects.truncated_mean(self, how, "Use uint8, or a later version.")
        elif overhangs(layer.axes[1]) and not has_own_nchw_kernel(layer):
            what = "an NCHW window that reads past the right padding, into the next row"
            yield _defects.garbage(self, what, "Use NHWC, or pad so that the windows fit.")
        elif layer.op == "avg" and _padding_value(layer) and any(map(overhangs, layer.axes)):
            yield warning(
                "overhang-counted",
                "where an NCHW window hangs past the padding, acl-20.08 adds the zero point for "
                "cells that it does not count, and the average can wrap around",
                "Turn count_include_pad off, or pad so that the windows fit.",
            )

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if layer.op == "max" and not layer.requantizes:
            return Exact()
        if not layer.channels_last:
            return self._nchw_formula(layer, Requantizer.offset_first, _padding_value(layer))
        if layer.requantizes:
            return Formula(lambda w: Requantizer.of(layer, w.divisor).offset_first(w.total))
        return Formula(lambda w: np.trunc(f32(w.total) * inverse(w.divisor) + f32(0.5)))

    def _outside(self, layer: Layer) -> Outside:
        return "skip" if layer.channels_last else "edge"


def _padding_value(layer: Layer) -> int:
    return layer.zero_point if layer.config.count_include_pad else 0
