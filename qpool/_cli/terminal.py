"""How every command prints, and how it fails."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qpool._accuracy.tables import Tabular, printable
from qpool._descriptions.errors import InputValueError
from qpool._files.arrays import SUFFIXES
from qpool._files.documents import to_json

_OUTPUT = click.Path(dir_okay=False, path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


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


def _spare_the_inputs(ctx: click.Context) -> None:
    """Refuses an output that would replace an input, or another output."""
    inputs, outputs = list[Path](), list[Path]()
    for parameter in ctx.command.params:
        value = ctx.params.get(parameter.name or "")
        paths = value if isinstance(value, tuple) else [value]
        found = [path for path in paths if isinstance(path, Path)]
        (outputs if parameter.type is _OUTPUT else inputs).extend(found)
    for number, output in enumerate(outputs):
        if output.resolve() in map(Path.resolve, outputs[:number]):
            raise InputValueError(f"{output} is named as two outputs")
        is_array = output.suffix.lower() in SUFFIXES
        for path in inputs if output.is_file() else ():
            is_inside = is_array and path.resolve() in output.resolve().parents
            if is_inside or output.samefile(path):
                raise InputValueError(
                    f"{output} is an input too, and would be lost: use another name"
                )


class Mistake(click.ClickException):
    exit_code = 2


class Command(click.Command):
    """Turns refusals into a message and exit status 2, and warnings into single lines."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RuntimeWarning)
                _spare_the_inputs(ctx)
                return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)  # click's own status for it, 1, would read as a finding
        except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
            lines = (str(error) or type(error).__name__).split("\n")
            raise Mistake("\n".join(map(printable, lines))) from error
        finally:
            for message in dict.fromkeys(printable(each.message) for each in caught):
                click.echo(f"Warning: {message}", err=True)


def finish(is_fine: bool) -> None:
    """A finding is exit status 1."""
    click.get_current_context().exit(0 if is_fine else 1)


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(value), style)


def say(value: object = "", style: str = "") -> None:
    console = Console()
    console.print(text(value, style), soft_wrap=not console.is_terminal)


def show_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(text(header), overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    console = Console()
    (console if console.is_terminal else Console(width=160)).print(table)


def show_result(result: Tabular) -> None:
    title, headers, rows, notes = result._table()
    for line in title.splitlines():
        say(line)
    if rows:
        show_table(headers, rows)
    for note in notes:
        say(note, "dim")


def show_json(document: object) -> None:
    click.echo(to_json(document))
