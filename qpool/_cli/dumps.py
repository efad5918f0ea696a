"""`qpool run`, `compare`, `explain` and `identify`: the commands that take dumps."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click
import numpy as np

from qpool._accuracy.comparison import compare_job
from qpool._accuracy.explanation import explain_job
from qpool._accuracy.identification import identify_job
from qpool._cli.flags import INDEX, key_option, runtime_option, runtimes_option
from qpool._cli.layers import FILE, Described, convert_option, layer_options
from qpool._cli.terminal import (
    Command,
    finish,
    json_option,
    output_option,
    say,
    show_json,
    show_result,
)
from qpool._descriptions.errors import InputValueError
from qpool._files.dumps import read_dump, write_dump

input_argument = click.argument("path", metavar="INPUT", type=FILE)


@click.command(cls=Command)
@input_argument
@output_option("--output", "-o", required=True, help=".npy, .npz, or any other name for raw bytes.")
@runtime_option
@key_option
@convert_option
@json_option
@layer_options
def run(
    described: Described,
    path: Path,
    output: Path,
    runtime: str,
    key: str | None,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Pool a dump as a runtime does. A layer that it cannot run is a finding.

    \b
    Example:
      qpool run x.npy -o y.npy -r tflite --op avg -k 2 --scale 0.1 --zero-point -128
    """
    job, x = described.with_input(path, key)
    port = described.port(job, runtime, convert)
    arrays = {}
    if port.status:
        write_dump(output, arrays := port.outputs(x))
    y = arrays.get("output")
    if as_json:
        written = (
            {} if y is None else {"output": str(output), "shape": y.shape, "dtype": y.dtype.name}
        )
        problems = [asdict(problem) for problem in port.status.problems]
        show_json({**written, "translations": port.translations, "problems": problems})
    else:
        for problem in port.status.problems:
            say(problem)
        if y is not None:
            say(f"Wrote {output}: {y.dtype} {y.shape}, as {runtime} gives it{port.translated}.")
    finish(bool(port.status))


@click.command(cls=Command)
@input_argument
@runtimes_option
@key_option
@convert_option
@json_option
@layer_options
def compare(
    described: Described,
    path: Path,
    runtimes: tuple[str, ...],
    key: str | None,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Run a dump on every runtime, against exact pooling and the float reference.

    It is a finding if their bytes differ, or if one that you named refuses.

    \b
    Example:
      qpool compare x.npy --op avg -k 2 --scale 0.1 --zero-point -128
    """
    job, x = described.with_input(path, key)
    result = compare_job(job, x, runtimes or None, described.converts(convert))
    if as_json:
        figures = ("differing", "max_steps", "bias", "sqnr_db", "refusal", "translations")
        results = {
            name: {figure: getattr(each, figure) for figure in figures}
            | {"problems": [asdict(problem) for problem in each.status.problems]}
            for name, each in result.items()
        }
        show_json({"groups": result.groups, "runtimes": results})
    else:
        show_result(result)
    is_single_and_inexact = len(result) == 1 and any(each.differing for each in result.values())
    is_refused = any(result[name].refusal for name in runtimes)
    finish(len(result.groups) == 1 and not is_refused and not is_single_and_inexact)


@click.command(cls=Command)
@input_argument
@click.option("--index", "-i", type=INDEX, required=True, help="The output element: 0,3,2,15.")
@runtimes_option
@key_option
@convert_option
@json_option
@layer_options
def explain(
    described: Described,
    path: Path,
    index: tuple[int, ...],
    runtimes: tuple[str, ...],
    key: str | None,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Trace one output element, and say at which step each runtime parts from exact.

    \b
    Example:
      qpool explain x.npy --index 0,3,2,15 --layer layer.json
    """
    job, x = described.with_input(path, key)
    result = explain_job(job, x, index, runtimes or None, described.converts(convert))
    if as_json:
        show_json(asdict(result) | {"exact_value": float(result.exact_value)})
    else:
        show_result(result)


@click.command(cls=Command)
@input_argument
@click.argument("output", type=FILE)
@runtimes_option
@key_option
@click.option("--out-key", help="Which array of a .npz output.")
@convert_option
@json_option
@layer_options
def identify(
    described: Described,
    path: Path,
    output: Path,
    runtimes: tuple[str, ...],
    key: str | None,
    out_key: str | None,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Name the runtimes that turn a device's input dump into its output. None is a finding.

    \b
    Example:
      qpool identify in.bin out.bin --model model.tflite --node 9
    """
    job, x = described.with_input(path, key)
    dtype = x.dtype if job.out_dtype is None else np.dtype(job.out_dtype)
    y = read_dump(output, out_key, (None,), dtype)
    if y.dtype.name != dtype.name:
        raise InputValueError(
            f"{output} holds {y.dtype.name}, and the layer gives {dtype.name}: see --out-dtype"
        )
    result = identify_job(job, x, y, runtimes or None, described.converts(convert))
    if as_json:
        show_json(asdict(result))
    else:
        show_result(result)
    finish(bool(result.matches))
