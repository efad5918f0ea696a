"""The verdict on a layer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from qpool._core.errors import InputValueError
from qpool._core.results import Result, Table, Tabular

NOT_MODELLED = "not-modelled"


@dataclass(frozen=True)
class Problem(Result):
    """One fault in a layer: a stable code, the values seen, and a way out.

    Parameters
    ----------
    code : str
        Names the kind of fault. The codes of the built-in runtimes never change.
    message : str
        What is wrong, with the values, and with no full stop.
    hint : str
        What to change, as a sentence.
    severity : {"error", "warning"}, default "error"
        An error stops the layer from running. With a warning it runs, and gets something wrong.
    imitated : bool, optional
        For a warning: whether qpool's output has the fault too. If False, the runtime's bytes
        are not known for this layer. If not stated, they may be shown to differ from another
        runtime's, and are never proved equal.
    condition : str, optional
        For a warning about floats far beyond any network's, and well outside -100 to 100: when
        the fault cannot show, such as "if no value is below -2**24". Proofs then hold under that
        condition and state it, and the warning fails no audit.

    Examples
    --------
    >>> print(qpool.Problem("npu-kernel", "the kernel is 9x9", "Use at most 8x8."))
    error [npu-kernel]: the kernel is 9x9. Use at most 8x8.
    """

    code: str
    message: str
    hint: str
    severity: Literal["error", "warning"] = "error"
    imitated: bool | None = field(default=None, kw_only=True, compare=False, repr=False)
    condition: str | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.code == NOT_MODELLED:  # the code says as much by itself
            object.__setattr__(self, "imitated", False)

    def to_dict(self) -> dict[str, Any]:
        """Its fields, in JSON's types."""
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.severity} [{self.code}]: {self.message}. {self.hint}"


Problems = Iterable[Problem]


def not_modelled(name: str, what: str) -> Problem:
    """The warning for a layer whose bytes on a runtime are not known."""
    message = f"qpool does not model how {name} runs {what}"
    return Problem(NOT_MODELLED, message, "Run it on the real runtime to see its bytes.", "warning")


@dataclass(frozen=True, repr=False)
class Status(Tabular):
    """Every fault found in a layer. True when none is an error.

    Attributes
    ----------
    problems : tuple of Problem
        The errors, and then the warnings.
    accepted : bool
        The verdict of the runtime's own check, which may pass a layer that then crashes.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 1), "float32")
    >>> status = qpool.validate(src, qpool.PoolConfig("max", 2, stride=0), runtime="mnn")
    >>> status.accepted, bool(status), status.problems[0].code
    (True, False, 'crash')
    """

    problems: tuple[Problem, ...]
    accepted: bool

    def __bool__(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems)) or "valid"

    @property
    def _verdict(self) -> str:
        return "valid" if self else "accepted, but fails" if self.accepted else "refused"

    def _table(self) -> Table:
        rows = [[each.severity, each.code, each.message] for each in self.problems]
        hints = list(dict.fromkeys(each.hint for each in self.problems))
        return Table(self._verdict, ["severity", "code", "message"], rows, hints)

    def to_dict(self) -> dict[str, Any]:
        """The problems, and whether the layer is "accepted" and "valid", in JSON's types."""
        return {"valid": bool(self), **super().to_dict()}

    @property
    def _unknown(self) -> str | None:
        """Why no input's bytes are known, though the layer runs."""
        doubts = (each for each in self.problems if each.imitated is False and not each.condition)
        return next((each.message for each in doubts), None) if self else None

    def raise_if_invalid(self) -> None:
        """Raise `ValidationError` if any problem is an error."""
        if not self:
            raise ValidationError(self)


class ValidationError(InputValueError):
    """Raised for a layer that cannot run. It is a `ValueError`.

    Parameters
    ----------
    status : Status
        Lists why. It is kept as the attribute `status`.

    Examples
    --------
    >>> try:
    ...     qpool.max_pool(np.zeros((1, 4, 4, 1)), 2, stride=0)
    ... except qpool.ValidationError as error:
    ...     print(error.status.problems[0].code)
    stride-not-positive
    """

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status
