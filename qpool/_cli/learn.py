"""The command `learn`."""

from __future__ import annotations

from pathlib import Path

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.outputs import output_option
from qpool._cli.terminal import say


@click.command(cls=Command)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("outputs", type=click.Path(exists=True, path_type=Path))
@output_option(
    "--output",
    "-o",
    holds="a device",
    suffixes=(".json",),
    required=True,
    help="The .json file to write.",
)
@click.option("--name", help="What reports call the device.  [default: the file's name]")
def learn(folder: Path, outputs: Path, output: Path, name: str | None) -> None:
    """Make a device file of the OUTPUTS that a device gave for the probe in FOLDER.

    OUTPUTS is a folder of dumps, each named for its case, or an .npz file. The device file then
    serves wherever a runtime's name does.

    \b
    Example:
      qpool learn probe outputs -o npu.json
    """
    device = qpool.learn(folder, outputs, name or output.stem)
    device.save(output)
    for line in str(device).splitlines():
        say(line)
    say(f"Wrote {output}.", "bold")
