"""MediaPipe's MaxPoolingWithArgmax2D, a custom operator."""

from __future__ import annotations

from qpool._homes.tflite.named import StandIn, has_xnnpack, not_modelled
from qpool.models._tflite.steps import ARGMAX_POOL
from qpool.runtimes import Layer, Problem, Problems, checks

_REGISTER = "Register MediaPipe's kernel with the interpreter, or use MAX_POOL_2D."


class ArgmaxPool(StandIn):
    """No stock interpreter has its kernel, but the XNNPACK delegate takes the usual case."""

    def refusals(self, layer: Layer) -> Problems:
        if self.verdicts_only:
            message = f"{self.name} leaves it on the CPU: {ARGMAX_POOL} is a custom operator"
            yield Problem("cpu-fallback", message, "Use MAX_POOL_2D, without indices.")
        elif not has_xnnpack(self.real):
            yield checks.cannot_express(self, f"the custom operator {ARGMAX_POOL}", _REGISTER)
        elif not _is_delegated(layer):
            what = f"{ARGMAX_POOL}, but in float32 with its kernel as its stride and no activation"
            yield checks.cannot_express(self, what, _REGISTER)
        else:
            yield from super().refusals(layer)

    def defects(self, layer: Layer) -> Problems:
        if layer.indices:
            yield not_modelled(self, f"how {ARGMAX_POOL} numbers its indices")


def _is_delegated(layer: Layer) -> bool:
    tiles = all(axis.kernel == axis.stride for axis in layer.axes)
    return tiles and layer.dtype == "float32" and layer.config.activation is None
