"""Layer 6: the command line."""

from __future__ import annotations

import click

import qpool
from qpool._cli import (
    audit,
    calibrate,
    capture,
    demo,
    dumps,
    fix,
    info,
    learn,
    probe,
    validate,
    vectors,
)


@click.group(
    commands=[
        *(audit.audit, calibrate.calibrate, demo.demo, info.info, vectors.vectors),
        *(dumps.run, dumps.compare, dumps.explain, dumps.identify),
        *(
            validate.validate,
            validate.equivalent,
            fix.fix,
            capture.capture,
            probe.probe,
            learn.learn,
        ),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(qpool.__version__, prog_name="qpool")
def main() -> None:
    """Exact quantized pooling, and what other runtimes make of it.

    \b
    Exit status: 0 fine, 1 a finding, 2 a wrong call or unreadable input, 70 a bug.
    Example:
      qpool audit model.tflite --target acl
    """
