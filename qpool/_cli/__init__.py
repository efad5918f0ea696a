"""Layer 6: the command line."""

from __future__ import annotations

import click

import qpool
from qpool._cli.calibrate import calibrate
from qpool._cli.demo import demo
from qpool._cli.info import info


@click.group(
    commands=[calibrate, demo, info], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(qpool.__version__, prog_name="qpool")
def main() -> None:
    """Exact quantized pooling, and what other runtimes make of it.

    \b
    Exit status: 0 fine, 1 a finding, 2 a wrong call or unreadable input.
    Example:
      qpool demo
    """
