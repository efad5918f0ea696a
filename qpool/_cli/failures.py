"""How a command fails: with a message for the user's mistake, and a traceback for a bug."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

import qpool
from qpool._cli.flags import runtime_files
from qpool._cli.outputs import check_outputs, writes_data_to_stdout
from qpool._core.errors import MissingExtraError
from qpool._core.text import printable

# Python's and click's own status for both is 1, which would read as a finding.
_BUG = 70  # EX_SOFTWARE in sysexits.h
_INTERRUPTED = 130  # as a shell reports SIGINT


class Mistake(click.ClickException):
    """A wrong call, or input that cannot be used."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(_printable_lines(message))


class Command(click.Command):
    """A command that reports failures and warnings, from its arguments as from its work."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _reporting(ctx):  # a runtime's name may load plug-ins, or a file
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting(ctx):
            check_outputs(ctx, runtime_files(ctx))
            # What the command says must not end up in its data.
            with redirect_stdout(sys.stderr if writes_data_to_stdout(ctx) else sys.stdout):
                return super().invoke(ctx)


@contextmanager
def _reporting(ctx: click.Context) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        try:
            yield
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except qpool.NotModelledError as error:  # a finding, and no mistake of the user's
            raise click.ClickException(_printable_lines(str(error))) from error
        except (qpool.InputError, OSError, MissingExtraError, MemoryError) as error:
            raise Mistake(str(error) or type(error).__name__) from error
        except Exception:
            click.echo(_printable_lines(traceback.format_exc()), err=True)
            click.echo("This is a bug in qpool, or in a runtime of your own.", err=True)
            ctx.exit(_BUG)
        finally:
            for message in dict.fromkeys(printable(each.message) for each in caught):
                click.echo(f"Warning: {message}", err=True)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
