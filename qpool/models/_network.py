"""A model on a real runtime, whichever format it has: whole, or in stages that end at its pools."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.graph import Graph, Shape, Tensor
from qpool._core.tensor import QuantParams

# A tensor's name in ONNX, and its number in TFLite, where names may repeat.
Key = str | int
# Takes the values of some operators' inputs, and gives those of their outputs.
Part = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True)
class ModelInput:
    """A tensor that the user's data fills. Its shape is None if the file has no rank for it."""

    name: str
    key: Key
    shape: Shape | None
    dtype: np.dtype[Any]
    quant: QuantParams | None = None

    def __str__(self) -> str:
        words = f"{self.name!r} as {self.dtype}"
        if self.shape is not None:
            sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
            words += f" of shape ({sizes})"
        if self.quant:
            words += f", with scale {self.quant.scale} and zero point {self.quant.zero_point}"
        return words


@dataclass(frozen=True)
class Operator:
    """An operator of the main graph, by the tensors that it reads and writes."""

    reads: tuple[Key, ...]
    writes: tuple[Key, ...]
    dequantizes: bool = False


class Network(ABC):
    """A model's main graph on a real runtime, which can run any part of it."""

    operators: list[Operator]

    library: str  # with its version

    def __init__(self, graph: Graph) -> None:
        if not (graph.inputs and graph.outputs):
            raise InputValueError("the model has no input or no output, so it cannot be run")
        if keeper := next(
            (node for node in graph.nodes if node.attributes.get("keeps_state")), None
        ):
            raise InputValueError(
                f"the model keeps state from one run to the next, in {keeper.operator}, and qpool "
                "cannot follow that: export it with its state as inputs and outputs"
            )
        self.graph = graph
        self.inputs = list(map(_model_input, graph.inputs))
        self.outputs = list(map(key_of, graph.outputs))

    def quant_of(self, output: Tensor) -> QuantParams | None:
        """An output's parameters, or those of the integers that it is dequantized from."""
        dequantize = self.graph.producer(output, "dequantize")
        return dequantize.quant if dequantize else output.quant

    @abstractmethod
    def whole(self) -> Part:
        """The model as it is in its file, from `inputs` to `outputs`."""

    @abstractmethod
    def part(self, positions: Sequence[int], reads: Sequence[Key], writes: Sequence[Key]) -> Part:
        """Some of the operators, as a model of their own."""


def key_of(tensor: Tensor) -> Key:
    return tensor.name if tensor.number is None else tensor.number


def _model_input(tensor: Tensor) -> ModelInput:
    if tensor.dtype is None:
        raise InputValueError(f"the model cannot be given data: {tensor.problem}")
    return ModelInput(tensor.name, key_of(tensor), tensor.shape, tensor.dtype, tensor.quant)


@contextmanager
def calling(library: str) -> Iterator[None]:
    """Reports a runtime's failure on the user's model or data. Wrap the runtime's calls alone."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no closer base
        cause = " ".join(str(error).split())
        raise InputValueError(f"{library} cannot run the model: {cause}") from error


Tensors = dict[Key, Array]


@dataclass
class Stage:
    """Operators that run together. `kept` names what is still needed after them."""

    positions: list[int]
    reads: list[Key]
    writes: list[Key] = field(default_factory=list)
    kept: set[Key] = field(default_factory=set)
    part: Part | None = None  # None if an earlier stage gives all that is wanted

    def run(self, tensors: Tensors) -> Tensors:
        """The tensors that are known and needed after this stage."""
        after = {key: value for key, value in tensors.items() if key in self.kept}
        if self.part:
            results = self.part([tensors[key] for key in self.reads])
            after.update(zip(self.writes, results, strict=True))
        return after


class Cutter:
    """Knows which operators a network's tensors depend on."""

    def __init__(self, network: Network) -> None:
        self._network, operators = network, network.operators
        self._writers = {key: at for at, each in enumerate(operators) for key in each.writes}
        earlier = {
            at: [self._writers[key] for key in each.reads if key in self._writers]
            for at, each in enumerate(operators)
        }
        self._turns = {at: n for n, at in enumerate(TopologicalSorter(earlier).static_order())}
        self._inputs = {each.key for each in network.inputs}
        self._varying = set(self._inputs)
        for position in self._turns:
            if self._varying.intersection(operators[position].reads):
                self._varying.update(operators[position].writes)

    def varies(self, key: Key) -> bool:
        """Whether a tensor depends on the model's inputs."""
        return key in self._varying

    def turn_of(self, key: Key) -> int:
        """A number that is greater for a tensor than for any that it depends on."""
        return self._turns[self._writers[key]] if key in self._writers else -1

    def stages(self, goals: Sequence[Sequence[Key]], replaced: Iterable[Key] = ()) -> list[Stage]:
        """A stage for each group of tensors. No group may depend on a later one.

        The caller gives the model's inputs, and each `replaced` tensor before it is read. No
        operator runs twice, unless it is constant or dequantizes: a runtime fuses those with
        their readers, so each stage has its own.
        """
        operators = self._network.operators
        known = self._inputs.union(replaced)
        made_by: dict[Key, Stage] = {}
        stages = []
        for goal in goals:
            stage = self._stage_towards(goal, known)
            stages.append(stage)
            for operator in (operators[position] for position in stage.positions):
                for key in operator.writes:
                    if key in goal or (self.varies(key) and not operator.dequantizes):
                        made_by[key] = stage
                        known.add(key)
        needed: set[Key] = set()
        for goal, stage in zip(reversed(goals), reversed(stages), strict=True):
            needed.update(goal)
            stage.kept = set(needed)
            stage.writes = sorted((key for key in needed if made_by.get(key) is stage), key=str)
            needed.update(stage.reads)
            if stage.positions:
                stage.part = self._network.part(stage.positions, stage.reads, stage.writes)
        return stages

    def part_between(self, source: Key, goal: Key) -> Stage:
        """The operators from one tensor to another. They may also need the model's inputs."""
        stage = self._stage_towards([goal], {source, *self._inputs})
        stage.writes = [goal]
        stage.part = self._network.part(stage.positions, stage.reads, stage.writes)
        return stage

    def _stage_towards(self, goal: Sequence[Key], known: set[Key]) -> Stage:
        positions: set[int] = set()
        reads: set[Key] = set()
        wanted = list(goal)
        while wanted:
            key = wanted.pop()
            if key in known:
                reads.add(key)
            elif key in self._writers and self._writers[key] not in positions:
                positions.add(self._writers[key])
                wanted += self._network.operators[self._writers[key]].reads
        return Stage(sorted(positions), sorted(reads, key=str))
