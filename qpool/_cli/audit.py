"""`qpool audit`."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import click

import qpool
from qpool._cli.audit_screen import details_option, show_audit
from qpool._cli.failures import Command, Mistake
from qpool._cli.flags import RUNTIME, RUNTIMES, Chosen
from qpool._cli.layers import FILE
from qpool._cli.outputs import output_option
from qpool._cli.samples import inputs_option, showing_progress
from qpool._cli.several_models import ModelOrTarget, split_models
from qpool._cli.terminal import finish, json_option, say, show_json
from qpool._io.documents import read_fields
from qpool.runtimes import Runtime


@click.command(cls=Command)
@click.argument("model", type=FILE, metavar="MODEL...")
# An option takes one word, so those after `--target`'s first arrive here, with the other models.
@click.argument("more_targets", nargs=-1, type=ModelOrTarget(), metavar="")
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
@inputs_option("to measure the findings on, and each target's effect on one model's output")
@click.option(
    "--fail-on",
    type=click.Choice(["any", "bias", "wrong", "refused"], case_sensitive=False),
    default="any",
    show_default=True,
    help="Exit with 1 for this grade or a worse one. any is all but same, and warnings too.",
)
@click.option(
    "--baseline",
    type=FILE,
    help="An earlier --json output. Its findings do not fail, unless their grade has worsened.",
)
@details_option
@output_option("--html", help="Also write the audit of one model to this page.")
@json_option
def audit(
    model: Path,
    more_targets: tuple[Path | Runtime | str, ...],
    targets: Chosen,
    home: Runtime | None,
    inputs: Path | None,
    fail_on: Literal["any", "bias", "wrong", "refused"],
    baseline: Path | None,
    details: bool,
    html: Path | None,
    as_json: bool,
) -> None:
    """Check each pooling layer of .tflite or .onnx models on other runtimes.

    Each layer is held against the file's own runtime, and gets a grade on each target. From best
    to worst, they are same, unknown, rounding, bias, wrong and refused.

    \b
    Examples:
      qpool audit model.tflite --target acl onnxruntime --html audit.html
      qpool audit model.onnx --inputs images.npy
      qpool audit a.onnx b.onnx --target arm --fail-on bias
    """
    models, chosen = split_models([model, *targets, *more_targets])
    if (html or inputs) and len(models) > 1:
        raise Mistake(f"{'--html' if html else '--inputs'} takes one model, not {len(models)}")
    accepted = read_fields(baseline, "qpool-audit") if baseline else None  # once: it may be a pipe
    with showing_progress() as progress:
        reports = [
            qpool.audit(each, chosen or None, home=home, inputs=inputs, progress=progress)
            for each in models
        ]
    passes = [report.passes(fail_on, accepted) for report in reports]
    if html:
        reports[0].save_html(html, fail_on=fail_on, baseline=accepted)
    if as_json:
        documents = [report.to_dict() for report in reports]
        show_json(documents if len(models) > 1 else documents[0])
    else:
        for number, report in enumerate(reports):
            if number > 0:
                say()
            show_audit(report, fail_on, accepted, details=details)
    finish(all(passes))
