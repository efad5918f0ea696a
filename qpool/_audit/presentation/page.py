"""An audit as one self-contained page."""

from __future__ import annotations

from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from qpool._audit.presentation import answers, wording
from qpool._audit.presentation.advice import advice, most_urgent
from qpool._audit.presentation.answers import outcome
from qpool._audit.results import AuditResults, FailOn, Finding, LayerAudit
from qpool._core import VERSION
from qpool._core.text import counted, percent, printable

# A grade's mark in the grid, where its name does not fit.
_MARKS = dict(zip(wording.WORST_FIRST, "XWB?r~=", strict=True))
_MOST_NAMED_COLUMNS = 10
_MOST_LISTED_DIFFERENCES = 5
_OPEN_PIECES_OF_ADVICE = 4


class _Row(NamedTuple):
    """A layer, as the grid and the details show it."""

    name: str
    layer: LayerAudit
    groups: list[list[Finding]]
    group_of: dict[str, int]  # by target


def render(audit: AuditResults, fail_on: FailOn, baseline: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pieces = advice(audit)
    first_advice = most_urgent(pieces, _OPEN_PIECES_OF_ADVICE)
    return environment.get_template("audit.html").render(
        audit=audit,
        gate=outcome(audit, fail_on, baseline),
        words=wording,
        counted=counted,
        answers=answers,
        first_advice=first_advice,
        later_advice=[piece for piece in pieces if piece not in first_advice],
        rows=list(map(_row, wording.layer_names(audit), audit.layers)),
        marks=_MARKS,
        definitions=wording.MEANINGS,
        is_wide=len(audit.targets) > _MOST_NAMED_COLUMNS,
        spread=_spread,
        version=VERSION,
    )


def _as_text(value: object) -> str:
    """What a macro gives is markup. All else is text, with its control characters shown."""
    return value if isinstance(value, Markup) else printable(value)


def _row(name: str, layer: LayerAudit) -> _Row:
    groups = wording.grouped(layer.findings.values())
    group_of = {each.target: number for number, group in enumerate(groups) for each in group}
    return _Row(name, layer, groups, group_of)


def _spread(finding: Finding) -> str:
    """The share of the sample at each difference. Empty if there are too many to read."""
    shares = sorted((steps, share) for steps, share in finding.differences.items() if steps)
    if not 1 < len(shares) <= _MOST_LISTED_DIFFERENCES:
        return ""
    return "by LSBs: " + ", ".join(f"{percent(share)} at {steps:+}" for steps, share in shares)
