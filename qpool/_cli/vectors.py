"""`qpool vectors`."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from qpool._accuracy.vectors import Vectors
from qpool._cli.flags import runtime_option
from qpool._cli.layers import Described, convert_option, layer_options
from qpool._cli.terminal import Command, finish, json_option, output_option, say, show_json
from qpool._files.dumps import write_dump
from qpool._files.writing import replacing


@click.command(cls=Command)
@output_option(
    "--output", "-o", suffixes=(".npz", ".h"), required=True, help="A .npz file, or a .h header."
)
@runtime_option
@click.option("--count", type=click.IntRange(1, 4096), default=12, show_default=True, help="Cases.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--prefix", default="pool", show_default=True, help="Of the names in a header.")
@convert_option
@json_option
@layer_options
def vectors(
    described: Described,
    output: Path,
    runtime: str,
    count: int,
    seed: int,
    prefix: str,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Write golden inputs and outputs, aimed at ties, limits and borders.

    A layer that the runtime cannot run is a finding.

    \b
    Example:
      qpool vectors -o pool.h -r tflite --model model.tflite --node 9
    """
    port = described.port(described.job(), runtime, convert)
    status, aims = port.status, Counter[str]()
    if status:
        made = Vectors.make(port, count, seed)
        aims.update(made.aims)
        if output.suffix.lower() == ".npz":
            write_dump(output, made.as_arrays())
        else:
            with replacing(output) as file:
                file.write(made.as_header(prefix).encode())
    if as_json:
        problems = [asdict(problem) for problem in status.problems]
        written = {"output": str(output) if status else None, "aims": aims}
        show_json({**written, "translations": port.translations, "problems": problems})
    else:
        for problem in status.problems:
            say(problem)
        if status:
            target = runtime + port.translated
            say(f"Wrote {count} cases for {target} to {output}: {', '.join(aims)}.")
    finish(bool(status))
