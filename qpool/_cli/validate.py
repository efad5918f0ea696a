"""`qpool validate` and `qpool equivalent`: the questions that need no data."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from qpool._accuracy.converting import port_for, ports_for
from qpool._accuracy.equivalence import decide
from qpool._accuracy.layer_file import layer_document, write_layer
from qpool._accuracy.port import Port
from qpool._cli.flags import RUNTIME
from qpool._cli.layers import Described, convert_option, layer_options
from qpool._cli.terminal import Command, finish, json_option, output_option, say, show_json
from qpool._files.dumps import write_dump


@click.command(cls=Command)
@click.option(
    "--runtime",
    "-r",
    "runtimes",
    type=click.Choice([*RUNTIME.choices, "all"], case_sensitive=False),
    metavar="NAME",
    multiple=True,
    default=["exact"],
    help="May be repeated, or all.  [default: exact]",
)
@convert_option
@click.option("--strict", is_flag=True, help="Count warnings as findings too.")
@output_option("--save", help="Write the layer to this layer file.")
@json_option
@layer_options
def validate(
    described: Described,
    runtimes: tuple[str, ...],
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
    job = described.job()
    ports = ports_for(job, None if "all" in runtimes else runtimes, described.converts(convert))
    if save:
        write_layer(save, job)
    if as_json:
        results = {name: _verdict(port) for name, port in ports.items()}
        show_json({"layer": layer_document(job), "runtimes": results})
    else:
        for port in ports.values():
            _show(port)
        if save and any(port.translations for port in ports.values()):
            say(f"{save} holds the layer untranslated: use it with --convert for these results.")
    finish(all(port.status and not (strict and port.warnings) for port in ports.values()))


def _verdict(port: Port) -> dict[str, object]:
    return {
        "valid": bool(port.status),
        "accepted": port.status.accepted,
        "out_shape": port.dst.shape if port.status else None,
        "translations": port.translations,
        "problems": [asdict(problem) for problem in port.status.problems],
    }


def _show(port: Port) -> None:
    if port.status:
        shape = "x".join("?" if size is None else str(size) for size in port.dst.shape)
        say(f"{port.name}: valid, output {shape}", "yellow" if port.warnings else "green")
    else:
        fate = "fails" if port.job.review("exact").status else "invalid"
        verdict = f"accepted, but {fate}" if port.status.accepted else "refused"
        say(f"{port.name}: {verdict}", "red")
    if port.translations:
        say(f"  translated: {', '.join(port.translations)}", "dim")
    for problem in port.status.problems:
        say(f"  {problem}")


@click.command(cls=Command)
@click.argument("a", type=RUNTIME, metavar="RUNTIME")
@click.argument("b", type=RUNTIME, metavar="OTHER")
@convert_option
@output_option("--output", "-o", help="Write the counterexample: .npy, .npz or raw bytes.")
@json_option
@layer_options
def equivalent(
    described: Described, a: str, b: str, convert: bool | None, output: Path | None, as_json: bool
) -> None:
    """Prove that two runtimes agree on all inputs of a layer. Anything less is a finding.

    \b
    Example:
      qpool equivalent tflite acl --model model.tflite -o counterexample.npy
    """
    job = described.job()
    result = decide(*(port_for(job, name, described.converts(convert)) for name in (a, b)))
    if output and result.counterexample is not None:
        write_dump(output, {"input": result.counterexample})
    if as_json:
        show_json({"verdict": result.verdict, "reason": result.reason, "index": result.index})
    else:
        say(f"{result}, at output {result.index}" if result.index else result)
    finish(bool(result))
