"""`qpool probe`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.flags import input_shapes_option
from qpool._cli.layers import FILE
from qpool._cli.terminal import json_option, say, show_json
from qpool._core.text import counted
from qpool._devices.probes.folder import ENDS, RUNNERS, require_unused


@click.command(cls=Command)
@click.argument("model", type=FILE, required=False)
@click.option(
    "--output",
    "-o",
    "folder",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    required=True,
    help="A new or an empty folder to write.",
)
@click.option(
    "--format",
    type=click.Choice(list(RUNNERS), case_sensitive=False),
    help="The format of the model files.  [default: the model's own, or else tflite]",
)
@click.option(
    "--ends",
    type=click.Choice(ENDS, case_sensitive=False),
    help="What lies round each pool: nothing, a quantize and a dequantize, or ONNX convolutions "
    "that change no value.  [default: as in the model, or else integer]",
)
@input_shapes_option
@json_option
def probe(
    model: Path | None,
    folder: Path,
    format: str | None,
    ends: str | None,
    input_shapes: Mapping[str, Sequence[int]],
    as_json: bool,
) -> None:
    """Write small models and their inputs, whose outputs show how a device pools.

    With a MODEL they are its own pools. Without one they are the general probe, from which qpool
    learns a rule for any model. Run them with your toolchain, as the folder's README.md says.

    \b
    Example:
      qpool probe model.tflite -o probe
    """
    require_unused(folder)
    made = qpool.probe(model, format, input_shapes=input_shapes, ends=ends)
    made.save(folder)
    files = len({case.file for case in made.cases})
    size = sum(case.inputs.size * case.port(0).dtype.itemsize for case in made.cases)
    if as_json:
        summary = {"folder": str(folder), "model": made.model, "model_format": made.format}
        counts = {"cases": len(made.cases), "files": files, "input_bytes": size}
        show_json({**summary, "ends": made.ends, **counts, "skipped": dict(made.skipped)})
        return
    for node, reason in made.skipped.items():
        say(f"Left out {node}: {reason.rstrip('.')}.", "yellow")
    pools, models = counted(len(made.cases), "pool"), counted(files, f".{made.format} file")
    say(f"Wrote {pools} in {models}, with {size / 1e6:.2f} MB of inputs, to {folder}.", "bold")
    say(f"Run them on the device, as {folder / 'README.md'} says. Then:")
    say(f"  qpool learn {shlex.quote(str(folder))} OUTPUTS -o device.json")
