"""The command `learn`."""

from __future__ import annotations

from pathlib import Path

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.outputs import output_option, require_no_input
from qpool._cli.terminal import say
from qpool._core.errors import prefixed
from qpool._devices.probes.folder import MANIFEST
from qpool._devices.probes.outputs import dumps_in
from qpool.runtimes._registry import checked_name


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
    with prefixed("--name" if name else "the file's name names the device, unless you pass --name"):
        name = checked_name(name or output.stem)
    probe = qpool.Probe.load(folder)
    dumps = dumps_in(outputs, {case.name for case in probe.cases}) if outputs.is_dir() else {}
    read = [folder / MANIFEST, *(path for runs in dumps.values() for _, path in runs)]
    require_no_input([output], read)
    device = qpool.learn(probe, outputs, name)
    device.save(output)
    for line in str(device).splitlines():
        say(line)
    say(f"Wrote {output}.", "bold")
