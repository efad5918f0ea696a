"""`qpool fix`."""

from __future__ import annotations

from pathlib import Path
from typing import get_args

import click

import qpool
from qpool._audit.presentation.wording import edit_text
from qpool._audit.results import FailOn
from qpool._cli.failures import Command
from qpool._cli.flags import RUNTIME
from qpool._cli.layers import FILE
from qpool._cli.outputs import output_option
from qpool._cli.terminal import finish, json_option, say, show_json
from qpool.runtimes import Runtime


def _only_target(
    _context: click.Context, _option: click.Parameter, targets: tuple[Runtime, ...]
) -> Runtime:
    if len(targets) > 1:
        raise click.BadParameter("the edits are for one target, so write a copy for each.")
    return targets[0]


@click.command(cls=Command)
@click.argument("model", type=FILE)
@click.option(
    "--target",
    "-t",
    type=RUNTIME,
    metavar="NAME",
    required=True,
    multiple=True,
    callback=_only_target,
    help="The runtime that the model is meant for.",
)
@click.option(
    "--home",
    type=RUNTIME,
    metavar="NAME",
    help="The runtime whose bytes it should give.  [default: onnxruntime]",
)
@output_option(
    "--output",
    "-o",
    holds="an ONNX model",
    suffixes=(".onnx",),
    required=True,
    help="The .onnx file to write.",
)
@click.option(
    "--fail-on",
    type=click.Choice(get_args(FailOn)),
    default="bias",
    show_default=True,
    help="The gate that the copy should pass. any asks for equal bytes.",
)
@click.option(
    "--rescale-outputs",
    is_flag=True,
    help="Let integers that are an output of the model get another scale.",
)
@json_option
def fix(
    model: Path,
    target: Runtime,
    home: Runtime | None,
    output: Path,
    fail_on: FailOn,
    rescale_outputs: bool,
    as_json: bool,
) -> None:
    """Copy an .onnx model, with its pools edited so that it passes the audit on a target.

    A pool may get other operators that mean the same, or an output scale without a bias. One that
    still fails is a finding. If there is one and nothing could be changed, nothing is written.

    \b
    Example:
      qpool fix model.onnx --target acl -o fixed.onnx
    """
    fixed = qpool.fix_model(
        model, target, home=home, fail_on=fail_on, rescale_outputs=rescale_outputs
    )
    is_fine = fixed.report.passes(fail_on)
    is_written = is_fine or bool(fixed.changes)
    if is_written:
        fixed.save(output)
    if as_json:
        written = str(output) if is_written else None
        show_json({"model": str(model), "output": written, "fine": is_fine, **fixed.to_dict()})
    else:
        _show(fixed)
        outcome = f"{'passes' if is_fine else 'still fails'} the audit on {target.name}"
        nothing = f"Nothing was written: the model fails the audit on {target.name}."
        say(f"Wrote {output}, which {outcome}." if is_written else nothing, "bold")
    finish(is_fine)


def _show(fixed: qpool.FixedModel) -> None:
    for change in fixed.changes:
        edits = edit_text(change.rewrite, change.old_scale, change.out_scale)
        say(f"Changed {change.name}: {edits}.", "green")
        for note in change.notes:
            say(f"  {note}")
    for name, reason in fixed.unfixed:
        say(f"Left {name}: {reason}.", "yellow")
    if not (fixed.changes or fixed.unfixed):
        say("No pool needs a change.")
