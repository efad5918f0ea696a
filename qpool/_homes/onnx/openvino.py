"""A node as OpenVINO runs it. Its graph rewrites are not modelled, so neighbours mean unknown."""

from __future__ import annotations

from qpool._core.layer import LayerSpec
from qpool._homes.onnx.kernels import unmodelled
from qpool._homes.result import HomeRun
from qpool.models._onnx.surroundings import Surroundings
from qpool.runtimes import Layer, Problems, Runtime, checks

_POOLS = ("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")


class _AsWritten(Runtime):
    """The operators' own meaning under a runtime's name, with a warning if more is not known."""

    def __init__(self, real: Runtime, unknown: str | None) -> None:
        self.name, self.version, self.processor = real.name, real.version, real.processor
        self.takes_pad_value, self.checks_quantization = True, False
        self._unknown = unknown

    def refusals(self, layer: Layer) -> Problems:
        return checks.standard_refusals(layer)

    def defects(self, layer: Layer) -> Problems:
        return [unmodelled(self, self._unknown)] if self._unknown else []


def run_by_openvino(runtime: Runtime, around: Surroundings, spec: LayerSpec) -> HomeRun:
    is_one_pool = len(around.operators) == 1 and around.operators[0] in _POOLS
    unknown = _unknown_part(around, spec, is_one_pool)
    if is_one_pool and not unknown:
        return HomeRun(runtime)
    return HomeRun(_AsWritten(runtime, unknown))


def _unknown_part(around: Surroundings, spec: LayerSpec, is_one_pool: bool) -> str | None:
    if not is_one_pool:
        is_plain = spec.src.dtype == "float32" and around.operators[0].startswith("Reduce")
        return None if is_plain else f"{' and '.join(around.operators)} of {spec.src.dtype}"
    if around.has_pad:
        return "a Pad before a pool, which it may fold"
    if not spec.is_integer:
        return None
    if around.before is None:
        return "a pool of integers with no DequantizeLinear before it"
    ends = [end for end in (around.before, around.after) if end]
    has_steps = any(end.steps for end in ends)
    if has_steps or around.is_in_a_graph or around.is_result_shared is not False:
        return "a quantized pool among other operators"
    if around.after is None or around.has_half_scales:
        return "a quantized pool without float32 scales at both ends"
    return around.unmodelled
