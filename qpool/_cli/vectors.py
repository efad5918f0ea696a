"""`qpool vectors`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.flags import (
    runtime_option,
)
from qpool._cli.layers import (
    GivenLayer,
    convert_option,
    layer_options,
    output_keywords,
)
from qpool._cli.outputs import output_option
from qpool._cli.terminal import (
    finish,
    json_option,
    say,
    show_json,
    show_problems,
    translated,
    verdict_entries,
)
from qpool.runtimes import Runtime


@click.command(cls=Command)
@output_option(
    "--output",
    "-o",
    suffixes=(".npz", ".h"),
    required=True,
    help="The file to write: a .npz file, or a .h header.",
)
@runtime_option
@click.option(
    "--count",
    type=click.IntRange(1, 4096),
    default=12,
    show_default=True,
    help="The number of cases.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="Chooses the random parts of the cases.",
)
@click.option(
    "--prefix", default="pool", show_default=True, help="What the names in a header start with."
)
@convert_option
@json_option
@layer_options
def vectors(
    given: GivenLayer,
    output: Path,
    runtime: Runtime,
    count: int,
    seed: int,
    prefix: str,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Write golden inputs and outputs, aimed at ties, limits and borders.

    It is a finding if the runtime cannot run the layer, or its bytes are not known.

    \b
    Example:
      qpool vectors -o pool.h -r tflite --model model.tflite --node 9
    """
    spec = given.spec()
    deployed = given.deployed(spec, runtime, convert)
    has_bytes = bool(deployed.status) and not deployed.unknown
    aims = Counter[str]()
    if has_bytes:
        made = qpool.golden_vectors(
            spec.src,
            spec.config,
            **output_keywords(spec),
            runtime=runtime,
            convert=bool(deployed.translations),
            count=count,
            seed=seed,
        )
        made.save(output, prefix=prefix)
        aims.update(made.aims)
    if as_json:
        written = {"output": str(output) if has_bytes else None, "aims": aims}
        show_json(written | verdict_entries(deployed))
    else:
        show_problems(deployed)
        if has_bytes:
            target = runtime.name + translated(deployed)
            say(f"Wrote {count} cases for {target} to {output}: {', '.join(aims)}.")
    finish(has_bytes)
