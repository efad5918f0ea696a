"""A pooling node while it is being read: a row of operators, which may grow at both ends."""

from __future__ import annotations

from dataclasses import dataclass, field

from qpool._core.config import PoolConfig
from qpool.models._problems import FirstProblem
from qpool.models._shapes import Shape
from qpool.models._tflite.graph import Operator
from qpool.models._tflite.steps import Step


@dataclass
class Span:
    """`shape` and `layout` are those of the first operator's input, as the node describes it."""

    operators: list[Operator]
    shape: Shape | None
    layout: str | None = None
    config: PoolConfig | None = None
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: FirstProblem = field(default_factory=FirstProblem)

    @property
    def first(self) -> Operator:
        return self.operators[0]

    @property
    def last(self) -> Operator:
        return self.operators[-1]

    def extend(self, before: list[Operator], after: list[Operator]) -> None:
        """Take in neighbours whose names and outputs say all that there is to them."""
        self.steps = [*map(plain_step, before), *self.steps, *map(plain_step, after)]
        self.operators = [*before, *self.operators, *after]


def plain_step(operator: Operator) -> Step:
    return Step(operator.kind, operator.y.dtype.name, operator.y.quant)
