"""How every command prints."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import qpool
from qpool._core.text import printable
from qpool._io.documents import to_json

_PIPED_WIDTH = 160  # so that a table in a log or a pipe is seldom folded
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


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
    (console if console.is_terminal else Console(width=_PIPED_WIDTH)).print(table)


def show_result(result: object) -> None:
    """Prints a result of the library just as `print` does."""
    for line in str(result).splitlines():
        Console().print(text(line), soft_wrap=True)


def problem_entries(status: qpool.Status) -> list[dict[str, Any]]:
    """The problems as they stand in JSON."""
    return [asdict(problem) for problem in status.problems]


def verdict_entries(deployed: qpool.Deployment) -> dict[str, Any]:
    """What every command's JSON says of a layer on a runtime."""
    return {
        "translations": deployed.translations,
        "problems": problem_entries(deployed.status),
        "unknown": deployed.unknown,
        "caveat": deployed.caveat,
        "processor": deployed.runtime.processor,
    }


def show_problems(deployed: qpool.Deployment) -> None:
    for problem in deployed.status.problems:
        say(problem)
    if deployed.unknown:
        say(f"Nothing was written: {deployed.unknown}.")


def translated(deployed: qpool.Deployment) -> str:
    """The translations in brackets, to end a sentence. Empty if there are none."""
    return f" ({', '.join(deployed.translations)})" if deployed.translations else ""


def show_json(document: object) -> None:
    click.echo(to_json(document))
