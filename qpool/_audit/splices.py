"""A pool that is cut out of a running model, and the bytes that each runtime puts in its place."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qpool._analysis.deployment import Deployment
from qpool._analysis.differences import count_differences
from qpool._analysis.equivalence import decide
from qpool._audit.results import LayerAudit
from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool._core.errors import InputValueError
from qpool._core.layer import output_layout
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._execution.chain import Chain
from qpool.models._capture import as_source, stored_as
from qpool.models._network import Cutter, Key, Stage, Tensors
from qpool.models._samples import Batch
from qpool.runtimes import Runtime

_KEPT_SHAPES = 8  # so that memory stays flat when every sample has a size of its own


@dataclass
class _Kernel:
    """A layer, and the targets that are proved to give its bytes."""

    layer: Chain
    targets: list[str]


@dataclass
class _ForOneShape:
    """What depends on the shape of a pool's input."""

    home: Chain | None  # None where only the real library knows the bytes
    result_shape: tuple[int, ...]
    example: Array  # of the tensor that the model expects, for its shape and dtype
    kernels: list[_Kernel]


class Splice:
    """One pool, for the `targets` whose bytes may not be the reference runtime's.

    `real` runs the pool on the real library. `counts` has, for each target, how many outputs were
    at each difference from the reference's, and `installed` the same for the real library. `lost`
    says why a target has no bytes here, and `doubts` why they are only the likeliest ones.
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
        self.installed: Counter[int] = Counter()
        self.lost: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        self._spec, self._real = audited.node.spec, real
        self._home, self._targets = home, targets
        self._by_shape: dict[tuple[int, ...], _ForOneShape] = {}

    def outcomes(
        self, tensor: Array, batch: Batch, runtimes: set[str]
    ) -> list[tuple[set[str], Array]]:
        """The distinct outputs of some runtimes for one input, each with those that give it.

        With the reference runtime among them, the input is the real one, so every target is
        measured.
        """
        assert self.node.src
        spec, given = self._spec, {**batch.tensors, self.source: tensor}
        x = stored_as(as_source(tensor, self.node), spec.src.dtype, self.node.src.quant)
        sized = self._for_shape(x, given)
        measures = self._home.name in runtimes
        like_reference = runtimes.difference(self.lost, *(each.targets for each in sized.kernels))
        found = (
            [(like_reference, self._reference_output(sized, x, given))] if like_reference else []
        )
        if measures and sized.home:
            real = self._real_output(sized, given)
            self.installed.update(
                count_differences(*map(batch.without_filling, (real, found[0][1])))
            )
        for kernel in sized.kernels:
            names = runtimes.intersection(kernel.targets)
            if not (names or measures):
                continue
            y = kernel.layer.output(x)
            if measures and spec.is_integer:
                counts = count_differences(*map(batch.without_filling, (y, found[0][1])))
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
        own, wanted = output_layout(self._spec.src, self._spec.config), self.node.dst
        is_reordered = sorted(own) == sorted(wanted.layout)
        return [own.index(letter) for letter in (wanted.layout if is_reordered else own)]

    @cached_property
    def _result_quant(self) -> QuantParams | None:
        """The parameters of the layer's output, or of the tensor that it is quantized to."""
        assert self.node.dst
        spec = self._spec
        return (spec.out_quant or spec.src.quant) if spec.is_integer else self.node.dst.quant

    def _reference_output(self, sized: _ForOneShape, x: Array, given: Tensors) -> Array:
        # qpool's model comes first: alone, the pool may get another kernel than in its graph.
        return sized.home.output(x) if sized.home else self._real_output(sized, given)

    def _real_output(self, sized: _ForOneShape, given: Tensors) -> Array:
        axes = self._result_axes
        real = self._real.run(given)[self.result].reshape([sized.result_shape[at] for at in axes])
        real = real.transpose(np.argsort(axes))
        return stored_as(real, self._spec.result_dtype, self._result_quant)

    def _for_shape(self, x: Array, given: Tensors) -> _ForOneShape:
        if x.shape not in self._by_shape:
            if len(self._by_shape) == _KEPT_SHAPES:
                del self._by_shape[next(iter(self._by_shape))]
            self._by_shape[x.shape] = self._prepared(x, given)
        return self._by_shape[x.shape]

    def _prepared(self, x: Array, given: Tensors) -> _ForOneShape:
        spec = self._spec
        src = TensorInfo(x.shape, spec.src.dtype, spec.src.layout, spec.src.quant)
        sized = self.node.with_spec(replace(spec, src=src))
        home = Deployment(sized, self._home)
        if home.refusal:
            raise InputValueError(
                f"{home.name} cannot run {self.node.name!r} on shape {x.shape}: {home.refusal}"
            )
        example = self._real.run(given)[self.result]
        sizes = {"N": len(x), "C": home.layer.channels}
        counts = iter(home.counts)
        shape = tuple(sizes.get(letter) or next(counts) for letter in home.out_layout)
        if math.prod(shape) != example.size:
            raise InputValueError(
                f"the output of {self.node.name!r} has shape {example.shape} when the model runs, "
                f"and {shape} by qpool's model of {home.name}"
            )
        layers = [Deployment(sized, target) for target in self._targets]
        is_modelled = spec.is_integer and not (home.caveat or _why_no_bytes(home))
        return _ForOneShape(
            home if is_modelled else None, shape, example, self._kernels(layers, home, x)
        )

    def _kernels(self, layers: Sequence[Chain], reference: Chain, x: Array) -> list[_Kernel]:
        """A kernel for each set of equal targets. A proof is tried only where `x` allows one."""
        found: list[tuple[_Kernel, Array]] = []
        for layer in layers:
            why_not = _why_no_bytes(layer)
            if not why_not and layer.counts != reference.counts:
                why_not = "its output has another shape"
            if why_not:
                self.lost[layer.name] = why_not
                continue
            if layer.caveat:
                self.doubts[layer.name] = layer.caveat
            y = layer.output(x)
            for kernel, seen in found if layer.spec.is_integer else ():
                if np.array_equal(seen, y) and decide(kernel.layer, layer):
                    kernel.targets.append(layer.name)
                    break
            else:
                found.append((_Kernel(layer, [layer.name]), y))
        return [kernel for kernel, _ in found]


def _why_no_bytes(layer: Chain) -> str | None:
    if layer.refusal:
        return "it is refused"
    if layer.unknown:
        return "its bytes are not known"
    return None


class SplicedModel:
    """A model in stages: one up to each splice, and the last up to the outputs."""

    def __init__(self, cutter: Cutter, splices: Iterable[Splice], outputs: list[Key]) -> None:
        self._splices = sorted(splices, key=lambda splice: cutter.turn_of(splice.source))
        self._outputs = outputs
        goals = [*([splice.source] for splice in self._splices), outputs]
        self._stages = cutter.stages(goals, (splice.result for splice in self._splices))

    def outputs(self, batch: Batch, runtimes: set[str]) -> Iterator[tuple[set[str], list[Array]]]:
        """The outputs of each run, with the runtimes that shared it.

        Runtimes share a run up to the first pool at which their bytes differ, on this batch.
        """
        waiting = [(0, runtimes, batch.tensors)]
        while waiting:
            number, sharers, tensors = waiting.pop()
            tensors = self._stages[number].run(tensors)
            if number == len(self._splices):
                yield sharers, [tensors[key] for key in self._outputs]
                continue
            splice = self._splices[number]
            for names, result in splice.outcomes(tensors[splice.source], batch, sharers):
                waiting.append((number + 1, names, {**tensors, splice.result: result}))
