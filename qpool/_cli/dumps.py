"""`qpool run`, `compare`, `explain` and `identify`: the commands that take dumps."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import qpool
from qpool._cli.failures import Command
from qpool._cli.flags import (
    INDEX,
    Chosen,
    key_option,
    reinterpret_option,
    runtime_option,
    runtimes_option,
)
from qpool._cli.layers import (
    FILE,
    GivenLayer,
    array_keywords,
    as_int16,
    convert_option,
    key_in_vectors,
    layer_options,
)
from qpool._cli.outputs import dump_option
from qpool._cli.terminal import (
    finish,
    json_option,
    problem_entries,
    say,
    show_json,
    show_problems,
    show_result,
    translated,
    verdict_entries,
)
from qpool._core.tensor import flip_sign
from qpool._io.dump_writing import write_dump
from qpool._io.dumps import SELF_DESCRIBING, read_dump
from qpool._io.vectors import holds_cases
from qpool.runtimes import Runtime

input_argument = click.argument("path", metavar="INPUT", type=FILE)


@click.command(cls=Command)
@input_argument
@dump_option("The file to write", required=True)
@runtime_option
@key_option
@reinterpret_option
@convert_option
@json_option
@layer_options
def run(
    given: GivenLayer,
    path: Path,
    output: Path,
    runtime: Runtime,
    key: str | None,
    reinterpret: bool,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Pool a dump as a runtime does. It is a finding if it cannot, or its bytes are not known.

    \b
    Example:
      qpool run x.npy -o y.npy -r tflite --op avg -k 2 --scale 0.1 --zero-point -128
    """
    given = given.completed_by(path)
    spec, x = given.with_input(path, key, reinterpret)
    deployed = given.deployed(spec, runtime, convert)
    has_bytes = bool(deployed.status) and not deployed.unknown
    written: dict[str, object] = {}
    try:
        result = deployed.run(x) if has_bytes else None
    except qpool.NotModelledError as error:  # for this input alone
        if not as_json:
            raise
        show_json(written | verdict_entries(deployed) | {"unknown": str(error)})
        return finish(False)
    if result is not None:
        if isinstance(result, tuple):
            arrays = {"output": result[0], "indices": result[1]}
        else:
            arrays = {"output": result}
        if given.writes_uint16(spec):
            arrays["output"] = flip_sign(arrays["output"])
        write_dump(output, arrays)
        y = arrays["output"]
        written = {"output": str(output), "shape": y.shape, "dtype": y.dtype.name}
    if as_json:
        show_json(written | verdict_entries(deployed))
    else:
        show_problems(deployed)
        if has_bytes:
            say(
                f"Wrote {output}: {y.dtype} {y.shape}, "
                f"as {runtime.name} gives it{translated(deployed)}."
            )
    finish(has_bytes)


@click.command(cls=Command)
@input_argument
@runtimes_option("all")
@key_option
@reinterpret_option
@convert_option
@json_option
@layer_options
def compare(
    given: GivenLayer,
    path: Path,
    runtimes: Chosen,
    key: str | None,
    reinterpret: bool,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Run a dump on several runtimes, against exact pooling and the float reference.

    It is a finding if their bytes differ, or if one that you named refuses the layer or has bytes
    that qpool cannot vouch for.

    \b
    Example:
      qpool compare x.npy --op avg -k 2 --scale 0.1 --zero-point -128
    """
    given = given.completed_by(path)
    spec, x = given.with_input(path, key, reinterpret)
    result = qpool.compare(
        x,
        spec.config,
        **array_keywords(spec),
        runtimes=given.deployments(spec, runtimes or "all", convert),
        convert=given.converts(convert),
    )
    if as_json:
        figures = (
            "differing",
            "max_steps",
            "bias",
            "sqnr_db",
            "refusal",
            "processor",
            "translations",
            "unknown",
            "caveat",
        )
        results = {
            name: {figure: getattr(each, figure) for figure in figures}
            | {"problems": problem_entries(each.status)}
            for name, each in result.items()
        }
        show_json({"groups": result.groups, "runtimes": results})
    else:
        show_result(result)
    is_single_and_inexact = len(result) == 1 and any(each.differing for each in result.values())
    named = [result[each.name] for each in runtimes if isinstance(each, Runtime)]
    finish(len(result.groups) == 1 and not is_single_and_inexact and all(map(_is_known, named)))


def _is_known(result: qpool.Accuracy) -> bool:
    """Whether the runtime ran, and qpool reproduces all that it is warned to do."""
    return result.output is not None and all(each.imitated for each in result.status.problems)


@click.command(cls=Command)
@input_argument
@click.option("--index", "-i", type=INDEX, required=True, help="The output element: 0,3,2,15.")
@runtimes_option("all")
@key_option
@reinterpret_option
@convert_option
@json_option
@layer_options
def explain(
    given: GivenLayer,
    path: Path,
    index: tuple[int, ...],
    runtimes: Chosen,
    key: str | None,
    reinterpret: bool,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Trace one output element, and say at which step each runtime first differs from exact.

    \b
    Example:
      qpool explain x.npy --index 0,3,2,15 --layer layer.json
    """
    given = given.completed_by(path)
    spec, x = given.with_input(path, key, reinterpret)
    result = qpool.explain(
        x,
        spec.config,
        index,
        **array_keywords(spec),
        runtimes=given.deployments(spec, runtimes or "all", convert),
        convert=given.converts(convert),
    )
    if as_json:
        show_json(result)
    else:
        show_result(result)


@click.command(cls=Command)
@input_argument
@click.argument("output", type=FILE)
@runtimes_option("all")
@key_option
@reinterpret_option
@click.option("--out-key", help="Which array to read, if OUTPUT holds several.")
@convert_option
@json_option
@layer_options
def identify(
    given: GivenLayer,
    path: Path,
    output: Path,
    runtimes: Chosen,
    key: str | None,
    reinterpret: bool,
    out_key: str | None,
    convert: bool | None,
    as_json: bool,
) -> None:
    """Name the runtimes that turn a device's input dump into its output.

    INPUT may be the .npz file of `qpool vectors`, which holds its layer. It is a finding if no
    runtime gives the output. A match holds for that layer only: for a whole device, use
    `qpool probe`.

    \b
    Examples:
      qpool identify vectors.npz device.txt
      qpool identify in.bin out.bin --model model.tflite --node 9
    """
    given = given.completed_by(path)
    spec, x = given.with_input(path, key, reinterpret)
    y = _device_output(given, spec, output, out_key, reinterpret)
    keywords = array_keywords(spec)
    # The function weighs a wrong sign for itself. A file of any other dtype is a mistake.
    if {y.dtype.name, spec.result_dtype.name} != {"int8", "uint8"}:
        keywords["out_dtype"] = spec.result_dtype
    result = qpool.identify(
        x,
        y,
        spec.config,
        **keywords,
        runtimes=given.deployments(spec, runtimes or "all", convert),
        convert=given.converts(convert),
        one_at_a_time=holds_cases(path),
    )
    if as_json:
        show_json(result)
    else:
        show_result(result)
    finish(bool(result.matches))


def _device_output(
    given: GivenLayer, spec: qpool.LayerSpec, path: Path, key: str | None, reinterpret: bool
) -> NDArray[Any]:
    """Read an output of any size, since a device may have another shape rule than the standard."""
    exact, is_uint16 = qpool.Deployment(spec, "exact"), given.writes_uint16(spec)
    shape = exact.dst.shape if exact.status and exact.dst else (None,)
    dtype = np.dtype(np.uint16) if is_uint16 else spec.result_dtype
    is_described = path.suffix.lower() in SELF_DESCRIBING
    y = read_dump(
        path,
        key or key_in_vectors(path, "output"),
        shape,
        None if is_described and not reinterpret else dtype,
        reinterpret=reinterpret,
        any_size=True,
    )
    if not is_described and y.ndim < len(shape) and y.size != math.prod(filter(None, shape)):
        y = y.ravel()  # a row for each case, say
    return as_int16(y) if is_uint16 else y
