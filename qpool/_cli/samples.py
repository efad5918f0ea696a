"""The option `--inputs`, and the progress of a run on them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 10  # in a log, where no bar can be redrawn
OnProgress = Callable[[int, int | None], None]


def inputs_option(purpose: str, *, required: bool = False) -> Callable[[Any], Any]:
    return click.option(
        "--inputs",
        type=click.Path(exists=True, path_type=Path),
        metavar="DATA",
        required=required,
        help=f"A .npy or .npz file of samples, or a folder of them, {purpose}.",
    )


@contextmanager
def showing_progress() -> Iterator[OnProgress]:
    """A function that shows on stderr how many samples are done. Until called, it shows nothing."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _in_lines()
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("Samples", total=None)

    def advance(done: int, total: int | None) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield advance
    finally:
        bar.stop()


def _in_lines() -> OnProgress:
    last_line_at = time.monotonic()

    def advance(done: int, total: int | None) -> None:
        nonlocal last_line_at
        if done == total or time.monotonic() - last_line_at > _SECONDS_BETWEEN_LINES:
            click.echo(f"Ran {done} of {total} samples.", err=True)
            last_line_at = time.monotonic()

    return advance
