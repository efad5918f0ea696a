"""How values are typed on the command line."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import click

from qpool import runtimes


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic in newer clicks only
    def __init__(self, name: str, parse: Callable[[str], Any], example: str) -> None:
        self.name, self._parse, self._example = name, parse, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip().lower().replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            self.fail(f"{value!r} is not like {self._example}", param, ctx)


def _split(text: str) -> list[str]:
    return re.split(r"\s*[,x\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("()[], "))


def _one_or_more(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _or_name(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: text if text[:1].isalpha() else parse(text)


def _integers(text: str) -> Any:
    return _one_or_more([int(part) for part in _split(text)])


def _reals(text: str) -> Any:
    return _one_or_more([float(part) for part in _split(text)])


def _padding(text: str) -> Any:
    entries = [_one_or_more([int(side) for side in part.split(":")]) for part in _split(text)]
    return tuple(entries) if ":" in text else _one_or_more(entries)


def _shape(text: str) -> tuple[int | None, ...]:
    return tuple(None if part in ("?", "n", "none", "-1") else int(part) for part in _split(text))


INTEGERS = Parsed("integers", _integers, "3 or 3,2")
INDEX = Parsed("index", lambda text: tuple(map(int, _split(text))), "0,3,2,15")
KERNEL = Parsed("sizes", _or_name(_integers), "3, 3x2 or global")
PADDING = Parsed("padding", _or_name(_padding), "1, 1,2, 0:1,0:1 or same")
ACTIVATION = Parsed("activation", _or_name(_reals), "relu6 or 0,6")
SCALES = Parsed("scales", _reals, "0.05, or 0.05,0.1 per channel")
SHAPE = Parsed("shape", _shape, "1x56x56x64 or ?,7,7,512")
RUNTIME = click.Choice(runtimes.names(), case_sensitive=False)

runtime_option = click.option(
    "--runtime",
    "-r",
    type=RUNTIME,
    metavar="NAME",
    default="exact",
    show_default=True,
    help="One of those that qpool info lists.",
)
runtimes_option = click.option(
    "--runtime",
    "-r",
    "runtimes",
    type=RUNTIME,
    metavar="NAME",
    multiple=True,
    help="May be repeated.  [default: all]",
)
key_option = click.option("--key", help="Which array of a .npz input.")
