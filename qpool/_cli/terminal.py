"""How every command prints, and how it fails."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

import click
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


class Mistake(click.ClickException):
    exit_code = 2


class Command(click.Command):
    """Turns the library's refusals into a message and exit status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
            lines = (str(error) or type(error).__name__).split("\n")
            raise Mistake("\n".join(map(printable, lines))) from error


def printable(value: object) -> str:
    """Shows control characters as escapes, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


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


def show_json(document: object) -> None:
    click.echo(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
