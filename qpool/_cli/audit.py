"""`qpool audit`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from qpool._accuracy import audit as auditing
from qpool._accuracy.audit import Audit, Finding, LayerAudit
from qpool._accuracy.layer_file import layer_document
from qpool._cli.flags import RUNTIME
from qpool._cli.layers import FILE
from qpool._cli.terminal import (
    Command,
    finish,
    json_option,
    output_option,
    say,
    show_json,
    show_table,
    text,
)
from qpool._extras import needing
from qpool._files.writing import replacing
from qpool._report import wording

_STYLES = {"good": "green", "warn": "yellow", "bad": "red"}


@click.command(cls=Command)
@click.argument("model", type=FILE)
@click.argument("more_targets", nargs=-1, type=RUNTIME, metavar="")
@click.option(
    "--target",
    "-t",
    "targets",
    type=RUNTIME,
    metavar="RUNTIME ...",
    multiple=True,
    help="One or more.  [default: every runtime but the file's own]",
)
@output_option("--html", help="Also write the audit to this page.")
@json_option
def audit(
    model: Path,
    more_targets: tuple[str, ...],
    targets: tuple[str, ...],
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
    result = auditing.audit(model, targets + more_targets)
    if html:
        with needing("report"):
            from qpool._report.page import render
        with replacing(html) as file:
            file.write(render(result).encode())
    if as_json:
        layers = [_layer_document(layer) for layer in result.layers]
        show_json(
            {"model": result.model, "home": result.home, "fine": result.is_fine, "layers": layers}
        )
    else:
        _show(result)
    finish(result.is_fine)


def _show(result: Audit) -> None:
    say(wording.headline(result), "bold")
    for answer in wording.answers(result):
        verdicts = text("; ").join(text(each.words, _STYLES[each.tone]) for each in answer.verdicts)
        say(text(f"  {answer.targets}: ") + verdicts)
    if advice := wording.advice(result):
        say()
        say("What to change", "bold")
    for each in advice:
        say(f"  {each.where}: {each.fault}.")
        say(f"    {each.change}", "cyan")
    for layer in result.layers:
        say()
        say(wording.title(layer), "bold")
        for line in wording.description(layer):
            say(line, "dim")
        if layer.findings:
            headers = ["target", f"against {layer.baseline}", "problems", "translated"]
            show_table(
                headers, ([names, *_cells(f)] for names, f in wording.grouped(layer.findings))
            )


def _cells(finding: Finding) -> list[object]:
    words, tone = wording.verdict(finding)
    if detail := wording.detail(finding):
        words = f"{words.partition(', by')[0]}: {detail}"
    codes = ", ".join(dict.fromkeys(problem.code for problem in finding.problems))
    return [text(words, _STYLES[tone]), codes, ", ".join(finding.translations)]


def _layer_document(layer: LayerAudit) -> dict[str, object]:
    node = layer.node
    figures = ("accepted", "verdict", "reason", "differing", "max_steps", "translations")
    return {
        **{name: getattr(node, name) for name in ("index", "name", "operator", "problem")},
        "layer": None if node.problem else layer_document(auditing.job_of(node)[0]),
        "baseline": layer.baseline or None,
        "notes": layer.notes,
        "problems": [asdict(problem) for problem in layer.home_problems],
        "targets": {
            finding.target: {figure: getattr(finding, figure) for figure in figures}
            | {"problems": [asdict(problem) for problem in finding.problems]}
            for finding in layer.findings
        },
    }
