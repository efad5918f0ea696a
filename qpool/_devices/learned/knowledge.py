"""What a probe showed of a device, as plain data."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from qpool._core.layer import Layer, LayerSpec
from qpool._core.tensor import scales_of, zero_points_of
from qpool._devices.learned.predicting import Behaviour
from qpool._devices.learned.tables import Tables
from qpool._devices.probes.general import traits_of
from qpool._execution.converting import as_defined


class Coverage(NamedTuple):
    """What the layers of one class varied. A rule predicts nothing outside it."""

    traits: frozenset[str]
    most_cells: int
    ratios: tuple[float, float]  # the least and the greatest of the input's scale over the output's

    @classmethod
    def of(cls, layers: Sequence[Layer]) -> Coverage:
        ratios = [each.scale / each.out_scale for each in layers]
        traits = frozenset().union(*map(traits_of, layers))
        return cls(traits, max(each.kernel_cells for each in layers), (min(ratios), max(ratios)))

    def lack_for(self, layer: Layer) -> str | None:
        """What the layer has, and the probe had not."""
        if missing := traits_of(layer) - self.traits:
            return min(missing)
        if layer.kernel_cells > self.most_cells:
            return f"over {self.most_cells} elements in a window"
        if not self.ratios[0] <= layer.scale / layer.out_scale <= self.ratios[1]:
            return "such a ratio of scales"
        return None


class LearnedClass(NamedTuple):
    coverage: Coverage
    behaviour: Behaviour


class Seen(NamedTuple):
    """How some outputs compare with the exact ones."""

    steps: int  # the largest difference, in LSBs
    is_biased: bool


class MeasuredPool(NamedTuple):
    """One pool of a model. It has tables or else, if any fits, a behaviour."""

    spec: LayerSpec
    operators: tuple[str, ...]
    seen: Seen
    tables: Tables
    behaviour: Behaviour = Behaviour()

    @property
    def layer(self) -> Layer:
        return pooled_layer(self.spec)


def pooled_layer(spec: LayerSpec) -> Layer:
    """The pool itself, after the pad op if there is one."""
    return as_defined(spec).pools[0].layer


def identity_of(layer: Layer) -> Hashable:
    """Equal for two spellings of one layer, in any batch."""
    ends = [
        (end.dtype, end.shape[1:], scales_of(end.quant), zero_points_of(end.quant))
        for end in (layer.src, layer.dst)
    ]
    config, axes = layer.config, [(a.kernel, a.stride, a.dilation, a.before) for a in layer.axes]
    divisors = [tuple(layer.standard_divisors(axis).tolist()) for axis in layer.axes]
    return *ends, *axes, *divisors, layer.src.layout, config.op, layer.is_global, config.activation
