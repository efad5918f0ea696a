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
    holds="vectors",
    suffixes=(".npz", ".h"),
    suffix_chooses=True,
    help="The file to write: a .npz file, or a .h header.",
)
@output_option(
    "--write-model",
    holds="a model",
    suffixes=(".tflite", ".onnx"),
    suffix_chooses=True,
    help="Also write the layer as a one-operator model: a .tflite or a .onnx file.",
)
@runtime_option
@click.option(
    "--count",
    type=click.IntRange(1, 4096),
    help="The exact number of cases. The default is 12, and any counterexamples.",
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
    output: Path | None,
    write_model: Path | None,
    runtime: Runtime,
    count: int | None,
    seed: int,
    prefix: str,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Write golden inputs and outputs, aimed at ties, limits and borders.

    The cases tell apart the runtimes that differ on the layer, so `qpool identify` can name a
    device by its outputs for them.

    It is a finding if the runtime cannot run the layer, or its bytes are not known.

    \b
    Example:
      qpool vectors -o pool.h -r tflite --model model.tflite --node 9
      qpool vectors -o vectors.npz --write-model pool.tflite --layer layer.json
    """
    if output is None and write_model is None:
        raise click.UsageError("name a file to write, with --output, --write-model or both")
    spec = given.spec()
    deployed = given.deployed(spec, runtime, convert)
    made = None
    if deployed.status and not deployed.unknown:
        made = qpool.golden_vectors(
            spec.src,
            spec.config,
            **output_keywords(spec),
            runtime=deployed,
            count=count,
            seed=seed,
        )
        if write_model:  # first, so that a layer which it refuses leaves no file
            made.save_model(write_model)
        if output:
            made.save(output, prefix=prefix)
    if as_json:
        show_json(_json_entries(made, output, write_model) | verdict_entries(deployed))
    else:
        show_problems(deployed)
        if made and output:
            _show_cases(made, runtime.name + translated(deployed), output)
        if made and write_model:
            say(f"Wrote the layer to {write_model}, which takes one case at a time.")
    finish(made is not None)


def _json_entries(
    made: qpool.GoldenVectors | None, output: Path | None, model: Path | None
) -> dict[str, object]:
    if made is None:
        return {"output": None, "model": None, "aims": {}, "alike": [], "is_complete": None}
    return {
        "output": str(output) if output else None,
        "model": str(model) if model else None,
        "aims": Counter(made.aims),
        "alike": made.alike,
        "is_complete": made.is_complete,
    }


def _show_cases(made: qpool.GoldenVectors, target: str, output: Path) -> None:
    aims = ", ".join(dict.fromkeys(made.aims))
    say(f"Wrote {len(made.aims)} cases for {target} to {output}: {aims}.")
    if made.alike:
        say(f"The same outputs come from: {', '.join(made.alike)}.")
    if not made.is_complete:
        say("So few cases cannot tell apart all the runtimes that differ on this layer.")
