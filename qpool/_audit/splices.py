"""A pool that is cut out of a running model, and the bytes that each runtime puts in its place."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qpool._audit.nodes import layer_of
from qpool._audit.results import LayerAudit
from qpool._converting.converter import on_runtime
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.layer import output_layout
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._proof.equivalence import decide
from qpool.models._inference.ends import as_source, stored_as
from qpool.models._inference.network import Key
from qpool.models._inference.samples import Batch
from qpool.models._inference.stages import Stage, Tensors
from qpool.runtimes import Runtime

_KEPT_SHAPES = 8  # so that memory stays flat when every sample has a size of its own
_FEW_STEPS = 8  # up to this many, a pass for each is quicker than one that sorts


@dataclass
class _Kernel:
    """A layer, and the targets that are proved to give its bytes."""

    layer: RuntimeLayer
    targets: list[str]


@dataclass
class _ForOneShape:
    """What depends on the shape of a pool's input."""

    home: RuntimeLayer | None  # None where only the real library knows the bytes
    result_shape: tuple[int, ...]
    example: Array  # of the tensor that the model expects, for its shape and dtype
    kernels: list[_Kernel]


class Splice:
    """One pool, for the `targets` whose bytes may not be the home runtime's.

    `real` runs the pool on the real library. `counts` has, for each target, how many outputs were
    at each difference from the home's. `lost` says why a target has no bytes here, and `doubts`
    why they are only the likeliest ones.
    """

    def __init__(
        self,
        audited: LayerAudit,
        ends: tuple[Key, Key],
        real: Stage,
        home: Runtime,
        targets: list[Runtime],
    ) -> None:
        self.node, (self.source, self.result) = audited.node, ends
        self.counts: dict[str, Counter[int]] = defaultdict(Counter)
        self.lost: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        self._layer, self._real = layer_of(audited.node), real
        self._home, self._targets = home, targets
        self._by_shape: dict[tuple[int, ...], _ForOneShape] = {}

    def outcomes(
        self, tensor: Array, batch: Batch, runtimes: set[str]
    ) -> list[tuple[set[str], Array]]:
        """The distinct outputs of some runtimes for one input, each with those that give it.

        With the home runtime among them, the input is the real one, so every target is measured.
        """
        assert self.node.src
        spec, given = self._layer.spec, {**batch.tensors, self.source: tensor}
        x = stored_as(as_source(tensor, self.node), spec.src.dtype, self.node.src.quant)
        sized = self._for_shape(x, given)
        measures = self._home.name in runtimes
        like_home = runtimes.difference(self.lost, *(each.targets for each in sized.kernels))
        found = [(like_home, self._home_output(sized, x, given))] if like_home else []
        for kernel in sized.kernels:
            names = runtimes.intersection(kernel.targets)
            if not (names or measures):
                continue
            y = kernel.layer.run(x)
            if measures and spec.is_integer:
                counts = _counts_of_steps(*map(batch.without_filling, (y, found[0][1])))
                for name in kernel.targets:
                    self.counts[name].update(counts)
            sharers = next((others for others, seen in found if np.array_equal(seen, y)), None)
            if sharers is not None:
                sharers.update(names)
            elif names:
                found.append((names, y))
        return [(names, self._as_tensor(y, sized.example)) for names, y in found]

    def _as_tensor(self, y: Array, example: Array) -> Array:
        """The layer's output as the model holds it, beyond any Transpose, reshape or quantize."""
        stored = stored_as(y, example.dtype, self._result_quant)
        return np.ascontiguousarray(stored.transpose(self._result_axes)).reshape(example.shape)

    @cached_property
    def _result_axes(self) -> list[int]:
        """For each axis of the node's `dst`, its place in the layer's output."""
        assert self.node.dst
        own, wanted = output_layout(self._layer.spec.src, self._layer.spec.config), self.node.dst
        is_reordered = sorted(own) == sorted(wanted.layout)
        return [own.index(letter) for letter in (wanted.layout if is_reordered else own)]

    @cached_property
    def _result_quant(self) -> QuantParams | None:
        """The parameters of the layer's output, or of the tensor that it is quantized to."""
        assert self.node.dst
        spec = self._layer.spec
        return (spec.out_quant or spec.src.quant) if spec.is_integer else self.node.dst.quant

    def _home_output(self, sized: _ForOneShape, x: Array, given: Tensors) -> Array:
        # qpool's model comes first: alone, the pool may get another kernel than in its graph.
        if sized.home:
            return sized.home.run(x)
        axes = self._result_axes
        real = self._real.run(given)[self.result].reshape([sized.result_shape[at] for at in axes])
        real = real.transpose(np.argsort(axes))
        return stored_as(real, self._layer.spec.result_dtype, self._result_quant)

    def _for_shape(self, x: Array, given: Tensors) -> _ForOneShape:
        if x.shape not in self._by_shape:
            if len(self._by_shape) == _KEPT_SHAPES:
                del self._by_shape[next(iter(self._by_shape))]
            self._by_shape[x.shape] = self._prepared(x, given)
        return self._by_shape[x.shape]

    def _prepared(self, x: Array, given: Tensors) -> _ForOneShape:
        spec = self._layer.spec
        src = TensorInfo(x.shape, spec.src.dtype, spec.src.layout, spec.src.quant)
        sized = replace(self._layer, spec=replace(spec, src=src))
        home = on_runtime(sized.spec, sized.runtime_for(self._home), convert=True)
        if home.refusal:
            raise InputValueError(
                f"{home.name} cannot run {self.node.name!r} on shape {x.shape}: {home.refusal}"
            )
        example = self._real.run(given)[self.result]
        shape = home.run(x).shape
        if math.prod(shape) != example.size:
            raise InputValueError(
                f"the output of {self.node.name!r} has shape {example.shape} when the model runs, "
                f"and {shape} by qpool's model of {home.name}"
            )
        layers = [
            on_runtime(sized.spec, sized.runtime_for(target), convert=True)
            for target in self._targets
        ]
        is_modelled = spec.is_integer and not (home.caveat or _why_no_bytes(home))
        return _ForOneShape(
            home if is_modelled else None, shape, example, self._kernels(layers, home, x)
        )

    def _kernels(self, layers: list[RuntimeLayer], home: RuntimeLayer, x: Array) -> list[_Kernel]:
        """A kernel for each set of equal targets. A proof is tried only where `x` allows one."""
        found: list[tuple[_Kernel, Array]] = []
        for layer in layers:
            why_not = _why_no_bytes(layer)
            if not why_not and layer.counts != home.counts:
                why_not = "its output has another shape"
            if why_not:
                self.lost[layer.name] = why_not
                continue
            if layer.caveat:
                self.doubts[layer.name] = layer.caveat
            y = layer.run(x)
            for kernel, seen in found if layer.spec.is_integer else ():
                if np.array_equal(seen, y) and decide(kernel.layer, layer):
                    kernel.targets.append(layer.name)
                    break
            else:
                found.append((_Kernel(layer, [layer.name]), y))
        return [kernel for kernel, _ in found]


def _why_no_bytes(layer: RuntimeLayer) -> str | None:
    if layer.refusal:
        return "it is refused"
    if layer.unknown or any(problem.imitated is False for problem in layer.warnings):
        return "its bytes are not known"
    return None


def _counts_of_steps(y: Array, home: Array) -> dict[int, int]:
    """How many of some integers are at each difference from the home's."""
    steps = np.subtract(y, home, dtype=np.int16 if y.itemsize == 1 else np.int64)
    seen = range(int(steps.min(initial=0)), int(steps.max(initial=0)) + 1)
    if len(seen) <= _FEW_STEPS:
        return {step: int(np.count_nonzero(steps == step)) for step in seen}
    values, counts = np.unique(steps, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))
