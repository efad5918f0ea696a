"""Version 53.2, whose assembly path takes every quantized max and no counted padding."""

from __future__ import annotations

from typing import Any

from qpool.runtimes import Formula, KernelPath, Layer, Problems, Windows, defects
from qpool.runtimes.rounding import f32, fixed_point, shift_ties_up

from .v2502 import Acl526, Assembly

_OVERFLOWING_RATIO = 2**23
_ALL_BITS = 32


class Acl(Acl526):
    name = "acl"
    version = "Arm Compute Library 53.2.0"

    def assembly_takes_quantization(self, layer: Layer) -> bool:
        counts_padding = layer.config.count_include_pad and layer.is_padded
        return layer.op == "max" or not (counts_padding or layer.requantizes)

    def assembly_path(self, layer: Layer) -> KernelPath:
        return _RequantizingMax(self, layer) if layer.requantizes else super().assembly_path(layer)


class _RequantizingMax(Assembly):
    """Alike in every channel. With a ratio of scales below a half, it rounds twice."""

    has_special_kernels = False

    def quantized_defects(self) -> Problems:
        layer = self.layer
        if layer.scale / layer.out_scale >= _OVERFLOWING_RATIO:
            yield defects.not_modelled(self.runtime, "a max whose requantization overflows")

    def formula(self) -> Formula:
        layer = self.layer
        multiplier, exponent = fixed_point(float(f32(layer.scale) / f32(layer.out_scale)))

        def requantized(windows: Windows) -> Any:
            centred = (windows.total - layer.zero_point) << max(exponent, 0)
            high = shift_ties_up(centred * multiplier, 31)
            return shift_ties_up(high, min(max(-exponent, 0), _ALL_BITS)) + layer.out_zero_point

        return Formula(requantized)
