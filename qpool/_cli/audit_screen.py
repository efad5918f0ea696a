"""Prints an audit."""

from __future__ import annotations

from typing import Any

import click
from rich.console import Console

import qpool
from qpool._cli.terminal import text
from qpool._report import screen
from qpool._report.gate import Level, outcome
from qpool._report.lines import PROCESSOR

_ROLE_STYLES = {"heading": "bold", "action": "cyan", "aside": "dim"}
_LABEL_STYLES = {
    "passed": "bold green",
    "same": "bold green",
    "rounding": "bold blue",
    "bias": "bold yellow",
    "wrong": "bold red",
    "refused": "bold red",
    "home": "bold red",
    "failed": "bold red",
}
_NARROWEST, _WIDEST = 40, 120  # in columns: text is hard to read beyond either

details_option = click.option(
    "--details", is_flag=True, help="Print all the advice, and each layer on each target."
)


def show_audit(report: qpool.AuditReport, fail_on: Level, baseline: Any, *, details: bool) -> None:
    console = Console()
    width = min(max(console.width, _NARROWEST), _WIDEST) if console.is_terminal else screen.WIDTH
    lay_out = screen.details if details else screen.first_screen
    for line in lay_out(report, outcome(report, fail_on, baseline), width):
        margin = text(line.margin, _LABEL_STYLES.get(line.label or "", "bold"))
        words = text(line.words, _ROLE_STYLES.get(line.role, ""))
        if line.role == "targets":
            words.highlight_regex(PROCESSOR.pattern, "dim")
        console.print(margin, words, sep="", soft_wrap=True)
