"""Cores with SVE2, which differ from a Neoverse N1 in the assembly average alone."""

from __future__ import annotations

from typing import Any

from qpool.runtimes import KernelPath, Layer, Problems, defects
from qpool.runtimes.rounding import shift_ties_up

from .v2502 import Acl526, Assembly
from .v5302 import Acl

# With these, rounding twice adds over a quarter of an LSB on average. With others, it adds less.
_BIASED_DIVISORS = {3, 4}


class Acl526Sve2(Acl526):
    name = "acl-52.6-sve2"
    processor = "Arm with SVE2"
    measured_on = "qemu emulating a core with SVE2 and no SME"

    def assembly_path(self, layer: Layer) -> KernelPath:
        return _Sve2Assembly(self, layer)


class AclSve2(Acl, Acl526Sve2):
    name = "acl-sve2"


class _Sve2Assembly(Assembly):
    """Its multiplication rounds too, so an average is rounded twice."""

    def high_half(self, products: Any) -> Any:
        return shift_ties_up(products, 31)

    def quantized_defects(self) -> Problems:
        layer = self.layer
        yield from super().quantized_defects()
        heights, widths = (set(layer.standard_divisors(axis).tolist()) for axis in layer.axes)
        divisors = {height * width for height in heights for width in widths}
        if layer.op == "avg" and divisors & _BIASED_DIVISORS:
            how = (
                "rounds 8-bit averages of 3 or 4 elements up, by about a third of an LSB on average"
            )
            yield defects.biased_mean(self.runtime, how, "Run the layer in float16 or float32.")
