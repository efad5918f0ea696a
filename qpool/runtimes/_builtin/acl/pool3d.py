"""NEPooling3dLayer, which has no assembly path and no indices."""

from __future__ import annotations

from qpool.runtimes import Formula, Problem, Problems, checks, defects
from qpool.runtimes.rounding import f32, reciprocal, ties_even

from .common import AclPath
from .float16 import drifting_sum
from .requantizer import by_channel_blocks

_FLOAT_LANES = {"float16": 8, "float32": 4}


class Pool3d(AclPath):
    def refusals(self) -> Problems:
        layer, name = self.layer, self.runtime.name
        if layer.indices:
            yield checks.cannot_express(self.runtime, "indices in three dimensions", "Drop them.")
        if layer.op == "avg" and layer.config.count_include_pad and not layer.is_float:
            yield Problem(
                "counted-padding",
                f"{name} refuses count_include_pad in a quantized 3-D average, even with no "
                "padding",
                "Turn it off, and pad with the zero point in a separate operator.",
            )
        yield from checks.at_least_one(layer, "kernel", "stride")
        for axis in layer.axes:
            if axis.kernel > 0:
                rule = "a 3-D window must not lie wholly in the padding"
                yield from checks.padding_at_most(axis, axis.kernel - 1, rule)
        yield from checks.outputs_at_least(layer, 1)

    def defects(self) -> Problems:
        layer = self.layer
        if layer.op == "rms" and not layer.is_float:
            yield defects.crash(self.runtime, "a quantized 3-D rms (L2)", "Run it in float32.")
            return
        yield from super().defects()
        if layer.dtype == "float16" and layer.op != "max":
            yield from drifting_sum(self.runtime, layer.kernel_cells)
        if layer.op == "rms" and layer.channels >= _FLOAT_LANES[layer.dtype.name]:
            message = f"{self.runtime.name}'s 3-D rms returns NaN for a window of zeros"
            yield defects.warning("nan-for-zeros", message, "Use a 2-D pool.", imitated=False)

    def formula(self) -> Formula:
        if self.layer.requantizes:
            return by_channel_blocks(self.layer)
        return Formula(lambda w: ties_even(f32(w.total) * reciprocal(w.divisor)))
