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
from qpool._files.documents import to_json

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
        return path

    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option(*names, type=kind, callback=check, **settings)


class Mistake(click.ClickException):
    exit_code = 2


class Command(click.Command):
    """Turns refusals into a message and exit status 2, and warnings into single lines."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RuntimeWarning)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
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
