"""The verdict on a layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from qpool._descriptions.errors import InputValueError


@dataclass(frozen=True)
class Problem:
    """One fault: a stable code, the values seen, and a way out."""

    code: str
    message: str
    hint: str
    severity: Literal["error", "warning"] = "error"
    imitated: bool | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.severity} [{self.code}]: {self.message}. {self.hint}"


@dataclass(frozen=True)
class Status:
    """Every fault found in a layer. True when none is an error.

    `accepted` is the verdict of the runtime's own check, which may pass a layer that then crashes.
    """

    problems: tuple[Problem, ...]
    accepted: bool

    def __bool__(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems)) or "valid"

    def raise_if_invalid(self) -> None:
        """Raise `ValidationError` if any problem is an error."""
        if not self:
            raise ValidationError(self)


class ValidationError(InputValueError):
    """A layer that cannot run. `status` lists why."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status


def warning(code: str, message: str, hint: str) -> Problem:
    imitated = code not in ("not-modelled", "max-floor", "float16-sum")
    return Problem(code, message, hint, "warning", imitated=imitated)
