"""`qpool audit`."""

from __future__ import annotations

from pathlib import Path

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.flags import (
    RUNTIME,
    RUNTIMES,
    Chosen,
)
from qpool._cli.layers import (
    FILE,
)
from qpool._cli.outputs import output_option
from qpool._cli.terminal import (
    finish,
    json_option,
    say,
    show_json,
    show_table,
    text,
)
from qpool._report import wording
from qpool.runtimes import Runtime

_STYLES = {"good": "green", "warn": "yellow", "bad": "red"}


@click.command(cls=Command)
@click.argument("model", type=FILE)
@click.argument("more_targets", nargs=-1, type=RUNTIMES, metavar="")
@click.option(
    "--target",
    "-t",
    "targets",
    type=RUNTIMES,
    metavar="RUNTIME ...",
    multiple=True,
    help="One or more runtimes that qpool info lists, groups (arm, x86, micro, all), or your "
    "own as FILE.py:CLASS.  [default: the group default, without exact and the file's own]",
)
@click.option(
    "--home",
    type=RUNTIME,
    metavar="NAME",
    help="The runtime to hold the targets against.  [default: tflite-xnnpack or onnxruntime]",
)
@output_option("--html", help="Also write the audit to this page.")
@json_option
def audit(
    model: Path,
    more_targets: Chosen,
    targets: Chosen,
    home: Runtime | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Check each pooling layer of a .tflite or .onnx model on other runtimes.

    A refusal, a warning, other bytes than the file's own runtime gives, or a node that cannot be
    read is a finding.

    \b
    Example:
      qpool audit model.tflite --target acl onnxruntime --html audit.html
    """
    report = qpool.audit(model, (*targets, *more_targets) or None, home=home)
    if html:
        report.save_html(html)
    if as_json:
        show_json(report.to_dict())
    else:
        _show(report)
    finish(report.passes())


def _show(report: qpool.AuditReport) -> None:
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
