"""PyTorch 2.13 with the qnnpack engine, in its x86 build. What QNNPACK declines runs as `torch`."""

from __future__ import annotations

from functools import partial
from typing import Any

from qpool._descriptions.geometry import Axis, Ints, has_borders
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Formula, Outside, Windows
from qpool._descriptions.status import warning
from qpool.runtimes import _defects, _rules
from qpool.runtimes._features import cannot_express
from qpool.runtimes._numbers import f32, ties_even
from qpool.runtimes._rules import Problems
from qpool.runtimes._torch import Torch, centred


class QnnPack(Torch):
    name = "torch-qnnpack"
    version = "PyTorch 2.13.0, qnnpack engine"

    def refusals(self, layer: Layer) -> Problems:
        yield from super().refusals(layer)
        if layer.src.quant and layer.op == "max" and len(layer.axes) == 3:
            yield cannot_express(self, "a quantized 3-D max", "Use the x86 engine, or floats.")
        is_global_average = layer.op == "avg" and layer.is_global
        if _runs_qnnpack(layer) and set(layer.kernel) == {1} and not is_global_average:
            yield cannot_express(self, "a window of one cell", "Slice the input instead.")

    def _most_padding(self, layer: Layer, axis: Axis) -> int:
        if _runs_qnnpack(layer) and layer.op == "max" and len(layer.axes) == 2:
            return axis.span // 2
        return super()._most_padding(layer, axis)

    def _checks_little(self, layer: Layer) -> bool:
        return super()._checks_little(layer) and not _runs_qnnpack(layer)

    def defects(self, layer: Layer) -> Problems:
        yield from super().defects(layer)
        if _defects.divides_otherwise(self, layer):
            yield warning(
                "padding-miscounted",
                "torch-qnnpack ignores count_include_pad=False: padding counts, as real zero",
                "Train with count_include_pad=True, or use the x86 engine.",
            )
        is_exposed = any(axis.dilation > 1 and has_borders(axis) for axis in layer.axes)
        if layer.op == "max" and _runs_qnnpack(layer) and is_exposed:
            yield warning(
                "edge-read",
                "torch-qnnpack reads the nearest edge cell in place of padding, so a dilated max "
                "can return a cell that is not in its window",
                "Pad with the lowest value in a step of its own, or use the x86 engine.",
            )

    def divisors(self, layer: Layer, axis: Axis) -> Ints:
        return _rules.whole_kernel(axis) if _runs_qnnpack(layer) else super().divisors(layer, axis)

    def arithmetic(self, layer: Layer) -> Arithmetic:
        if layer.op == "avg" and _runs_qnnpack(layer):
            return Formula(partial(_average, layer))
        return super().arithmetic(layer)

    def _outside(self, layer: Layer) -> Outside:
        return "edge" if _runs_qnnpack(layer) else "skip"


def _runs_qnnpack(layer: Layer) -> bool:
    is_quint8 = layer.dtype == "uint8" and layer.src.quant is not None
    return is_quint8 and len(layer.axes) < 3 and (layer.is_global or not layer.config.ceil_mode)


def _average(layer: Layer, w: Windows) -> Any:
    reciprocal = f32(layer.scale) / (f32(layer.scale) * f32(w.divisor))
    return ties_even(centred(layer, w) * reciprocal) + layer.zero_point
