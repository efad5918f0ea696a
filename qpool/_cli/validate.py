"""`qpool validate` and `qpool equivalent`: the questions that need no data."""

from __future__ import annotations

from pathlib import Path

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.flags import (
    RUNTIME,
    Chosen,
    runtimes_option,
)
from qpool._cli.layers import (
    GivenLayer,
    convert_option,
    layer_options,
)
from qpool._cli.outputs import dump_option, output_option
from qpool._cli.terminal import (
    finish,
    json_option,
    say,
    show_json,
    verdict_entries,
)
from qpool._core.tensor import flip_sign
from qpool._core.text import processor_lines, shape_text
from qpool._io.dump_writing import write_dump
from qpool._io.layers import layer_document
from qpool.runtimes import Runtime


@click.command(cls=Command)
@runtimes_option("exact")
@convert_option
@click.option("--strict", is_flag=True, help="Count warnings as findings too.")
@output_option(
    "--save", holds="a layer", suffixes=(".json",), help="Write the layer to this layer file."
)
@json_option
@layer_options
def validate(
    given: GivenLayer,
    runtimes: Chosen,
    convert: bool | None,
    strict: bool,
    save: Path | None,
    as_json: bool,
) -> None:
    """List every fault of a layer. An error is a finding.

    \b
    Example:
      qpool validate -r acl --op avg -k 3 -p 1 --count-include-pad \\
          --shape 1x56x56x64 --dtype qasymm8 --scale 0.1 --zero-point 128
    """
    spec = given.spec()
    deployments = given.deployments(spec, runtimes or "exact", convert)
    if save:
        qpool.save_layer(save, spec)
    if as_json:
        results = {each.runtime.name: _entry(each) for each in deployments}
        show_json({"layer": layer_document(spec), "runtimes": results})
    else:
        for each in deployments:
            _show(each)
        _show_processors(*(each.runtime for each in deployments))
        if save and any(each.translations for each in deployments):
            say(f"{save} holds the layer untranslated: use it with --convert for these results.")
    statuses = [each.status for each in deployments]
    has_problems = any(status.problems for status in statuses)
    finish(not has_problems if strict else all(statuses))


def _show_processors(*runtimes: Runtime) -> None:
    for line in processor_lines({runtime.name: runtime.processor for runtime in runtimes}):
        say(line, "dim")


def _entry(deployed: qpool.Deployment) -> dict[str, object]:
    return {
        "valid": bool(deployed.status),
        "accepted": deployed.status.accepted,
        "out_shape": deployed.dst.shape if deployed.dst else None,
        **verdict_entries(deployed),
    }


def _show(deployed: qpool.Deployment) -> None:
    name, status = deployed.runtime.name, deployed.status
    if deployed.dst:
        style = "yellow" if status.problems else "green"
        say(f"{name}: valid, output {shape_text(deployed.dst.shape)}", style)
    elif not status.accepted:
        say(f"{name}: refused", "red")
    elif qpool.Deployment(deployed.spec, "exact").status:
        say(f"{name}: accepted, but fails", "red")
    else:
        say(f"{name}: accepted, but invalid", "red")
    if deployed.translations:
        say(f"  translated: {', '.join(deployed.translations)}", "dim")
    for problem in status.problems:
        say(f"  {problem}")


@click.command(cls=Command)
@click.argument("a", type=RUNTIME, metavar="RUNTIME")
@click.argument("b", type=RUNTIME, metavar="OTHER")
@convert_option
@dump_option("Write the counterexample")
@json_option
@layer_options
def equivalent(
    given: GivenLayer,
    a: Runtime,
    b: Runtime,
    convert: bool | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Prove that two runtimes agree on all inputs of a layer. Anything less is a finding.

    Each is a runtime that qpool info lists, or your own as FILE.py:CLASS.

    \b
    Example:
      qpool equivalent tflite acl --model model.tflite -o counterexample.npy
    """
    spec = given.spec()
    ours = given.deployments(spec, (a,), convert)[0]
    result = ours.equivalent(ours if a is b else given.deployments(spec, (b,), convert)[0])
    if output and result.counterexample is not None:
        x = result.counterexample
        write_dump(output, {"input": flip_sign(x) if given.reads_uint16(spec) else x})
    if as_json:
        show_json({"verdict": result.verdict, "reason": result.reason, "index": result.index})
    else:
        say(f"{result}, at output {result.index}" if result.index else result)
        _show_processors(a, b)
    finish(bool(result))
