"""What running a model needs of it, whichever format it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.tensor import QuantParams
from qpool.models._node import PoolingNode
from qpool.models._shapes import Shape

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

    inputs: list[ModelInput]
    operators: list[Operator]
    output: Key  # the first one

    @abstractmethod
    def output_quant(self) -> QuantParams | None:
        """The first output's parameters, or those of the integers that it is dequantized from."""

    @abstractmethod
    def ends_of(self, node: PoolingNode) -> tuple[Key, Key] | None:
        """The tensors that a node reads and writes, or None if it is not in the main graph."""

    @abstractmethod
    def whole(self) -> Part:
        """The model as it is in its file, from `inputs` to `output`."""

    @abstractmethod
    def part(self, positions: Sequence[int], reads: Sequence[Key], writes: Sequence[Key]) -> Part:
        """Some of the operators, as a model of their own."""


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
