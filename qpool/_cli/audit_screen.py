"""Prints an audit."""

from __future__ import annotations

import qpool
from qpool._cli.terminal import say, show_table, text
from qpool._report import wording

_STYLES = {"good": "green", "warn": "yellow", "bad": "red"}


def show_audit(report: qpool.AuditReport) -> None:
    say(wording.headline(report), "bold")
    for answer in wording.answers(report):
        verdicts = text("; ").join(text(each.words, _STYLES[each.tone]) for each in answer.verdicts)
        say(text(f"  {answer.targets}: ") + verdicts)
    if report.other_reductions:
        say(f"  {wording.other_reductions(report)}", "dim")
    if report.omitted:
        say(f"  {wording.omissions(report)}", "dim")
    if advice := wording.advice(report):
        say()
        say("What to change", "bold")
    for each in advice:
        say(f"  {each.where}: {each.fault}.")
        say(f"    {each.change}", "cyan")
    if report.layers:
        say()
        for line in wording.processors(report):
            say(line, "dim")
    for layer in report.layers:
        say()
        say(wording.title(layer), "bold")
        for line in wording.description(layer):
            say(line, "dim")
        if layer.findings:
            headers = ["target", f"against {layer.baseline}", "problems", "translated"]
            show_table(
                headers,
                ([names, *_cells(f)] for names, f in wording.grouped(layer.findings.values())),
            )


def _cells(finding: qpool.Finding) -> list[object]:
    words, tone = wording.verdict(finding)
    if detail := wording.detail(finding):
        words = f"{words.partition(', by')[0]}: {detail}"
    codes = ", ".join(dict.fromkeys(problem.code for problem in finding.problems))
    return [text(words, _STYLES[tone]), codes, ", ".join(finding.translations)]
