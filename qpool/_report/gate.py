"""Whether an audit passes its gate, in words."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from qpool import AuditReport
from qpool._report.wording import counted

Level = Literal["any", "bias", "wrong", "refused"]


class Gate(NamedTuple):
    label: Literal["passed", "failed"]
    words: str
    new_failures: tuple[str, ...] = ()  # what fails in spite of a baseline


def outcome(audit: AuditReport, fail_on: Level, baseline: Any) -> Gate:
    """The arguments are those of `AuditReport.passes`."""
    failures = audit.failures(fail_on, baseline)
    level = f"--fail-on {fail_on}"
    if not failures:
        if accepted := audit.failures(fail_on):
            findings = counted(len(accepted), "finding")
            return Gate("passed", f"Nothing new at {level}: the baseline accepts {findings}.")
        return Gate("passed", f"No finding at {level}.")
    findings = counted(len(failures), "finding")
    if baseline is not None:
        return Gate("failed", f"{findings} at {level}, beyond the baseline:", tuple(failures))
    words = f"{findings} at {level}."
    if audit.passes("bias"):
        words += " It would pass at --fail-on bias."
    return Gate("failed", words)
