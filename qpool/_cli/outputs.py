"""Options that name a file to write, and the check that none replaces an input."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from qpool._io.arrays import SUFFIXES
from qpool._io.writing import check_reachable, is_standard_output

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


def output_option(
    *names: str, suffixes: tuple[str, ...] = (), **settings: Any
) -> Callable[[Any], Any]:
    """A file to write, checked before the work is done."""

    def check(ctx: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
        if path and suffixes and path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"the name must end in {' or '.join(suffixes)}")
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {str(path.parent)!r}")
        if path == Path("-"):
            raise click.BadParameter("name a file; /dev/stdout is one")
        return path

    return click.option(*names, type=_OUTPUT, callback=check, **settings)


def _named_files(ctx: click.Context) -> tuple[list[Path], list[Path]]:
    """The inputs and the outputs among a command's arguments."""
    inputs, outputs = list[Path](), list[Path]()
    for parameter in ctx.command.params:
        value = ctx.params.get(parameter.name or "")
        values = value if isinstance(value, tuple) else [value]
        paths = [each for each in values if isinstance(each, Path)]
        if parameter.type is _OUTPUT:
            outputs += paths
        else:
            inputs += paths
    return inputs, outputs


def writes_data_to_stdout(ctx: click.Context) -> bool:
    _, outputs = _named_files(ctx)
    return any(map(is_standard_output, outputs))


def clash_of_files(ctx: click.Context, other_inputs: Iterable[Path]) -> str | None:
    """Says so if an output would replace an input, or another output."""
    inputs, outputs = _named_files(ctx)
    inputs += other_inputs
    for path in (*inputs, *outputs):
        check_reachable(path)
    for number, output in enumerate(outputs):
        if output.resolve() in map(Path.resolve, outputs[:number]):
            return f"{output} is named as two outputs"
        if output.is_file() and any(_is_read_through(output, path) for path in inputs):
            return f"{output} is an input too, and would be lost: use another name"
    return None


def _is_read_through(file: Path, path: Path) -> bool:
    """Whether `path` is the file, or a folder whose arrays include it."""
    is_array = file.suffix.lower() in SUFFIXES
    return file.samefile(path) or (is_array and path.resolve() in file.resolve().parents)
