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
from qpool._devices.header import suite_header
from qpool._devices.suite import suite
from qpool._io.writing import replacing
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
@click.option(
    "--suite",
    "is_suite",
    is_flag=True,
    help="Write many hard layers as one .h header, to test a kernel on a board. --dtype and --op "
    "then take lists, such as int8,int16.  [default: the runtime's 8-bit dtypes; max,avg]",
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
    is_suite: bool,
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
      qpool vectors --suite -o suite.h -r cmsis-nn --dtype int8 --op avg
    """
    if is_suite:
        has_layer = given.fields.keys() - {"dtype", "op"}
        if has_layer or write_model or count or convert is not None:
            raise click.UsageError(
                "--suite has its own layers: choose among them with --runtime, --dtype and --op, "
                "and leave out the layer's other flags, --count, --convert and --write-model"
            )
        _write_suite(given, output, runtime, seed, prefix, as_json)
        return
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


def _write_suite(
    given: GivenLayer, output: Path | None, runtime: Runtime, seed: int, prefix: str, as_json: bool
) -> None:
    if output is None or output.suffix.lower() != ".h":
        raise click.UsageError("--suite writes a C header: name it with --output, such as suite.h")
    dtypes, ops = (
        [name.strip() for name in given.fields[key].split(",")] if key in given.fields else None
        for key in ("dtype", "op")
    )
    trials, left_out = suite(runtime, dtypes, ops, seed)
    with replacing(output) as file:
        file.write(suite_header(trials, prefix).encode())
    layers = Counter(f"{trial.recipe.dtype} {trial.recipe.op}" for trial in trials)
    sizes = [x.nbytes + y.nbytes for trial in trials for _, x, y in trial.cases]
    if as_json:
        counts = {"cases": len(sizes), "data_bytes": sum(sizes), "left_out": left_out}
        show_json({"output": str(output), "layers": layers, **counts})
        return
    say(f"Wrote {len(sizes)} cases of {len(trials)} layers for {runtime.name} to {output}.")
    say(f"They hold {sum(sizes) / 1024:.0f} KiB of data, for {', '.join(layers)}.")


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
