"""`qpool audit`."""

from __future__ import annotations

from pathlib import Path

import click

import qpool
from qpool._cli.audit_screen import show_audit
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
    show_json,
)
from qpool.runtimes import Runtime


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
        show_audit(report)
    finish(report.passes())
