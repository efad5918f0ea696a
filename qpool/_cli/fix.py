"""`qpool fix`."""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np

import qpool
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
        raise click.BadParameter("a scale is proved for one target, so write a copy for each.")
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
@json_option
def fix(model: Path, target: Runtime, home: Runtime | None, output: Path, as_json: bool) -> None:
    """Copy an .onnx model, with output scales at which a target gives the reference's bytes.

    Each scale is proved, and within 2% of the old. A pool that still fails the audit is a finding.
    If there is one and nothing could be changed, nothing is written.

    \b
    Example:
      qpool fix model.onnx --target acl -o fixed.onnx
    """
    fixed = qpool.fix_model(model, target, home=home)
    is_fine = fixed.report.passes()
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
        old, new = np.float32(change.old_scale), np.float32(change.out_scale)
        adjustment = change.out_scale / change.old_scale - 1
        say(f"Changed {change.name}: output scale {old!s} to {new!s} ({adjustment:+.3%}).", "green")
        for note in change.notes:
            say(f"  {note}")
    for name, reason in fixed.unfixed:
        say(f"Left {name}: {reason}.", "yellow")
    if not (fixed.changes or fixed.unfixed):
        say("No pool needs a change.")
