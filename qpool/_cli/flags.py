"""How values are typed on the command line."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import qpool
from qpool._core.text import printable
from qpool.runtimes import Runtime
from qpool.runtimes._registry import is_device_file, is_group

_LOADED_RUNTIMES = "qpool.loaded_runtimes"  # a key of click's `Context.meta`


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic in newer clicks only
    """A value that a function parses, with an example to show when that fails."""

    def __init__(self, name: str, parse: Callable[[str], Any], example: str) -> None:
        self.name, self._parse, self._example = name, parse, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip().lower().replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            self.fail(f"{value!r} is not like {self._example}", param, ctx)


class RuntimeName(click.ParamType):  # type: ignore[type-arg]
    """A runtime's name or its file, as a `Runtime`. A group, where allowed, stays a string."""

    name = "runtime"

    def __init__(self, *, takes_groups: bool) -> None:
        self._takes_groups = takes_groups

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Runtime | str:
        if isinstance(value, Runtime):
            return value
        try:
            if is_device_file(value):
                device = qpool.runtimes.get(value)
                (ctx.meta if ctx else {}).setdefault(_LOADED_RUNTIMES, {})[f"{value}:"] = device
                return device
            if ":" in value or value.endswith(".py"):
                # Once only, so that two mentions of a class are one runtime.
                loaded = {} if ctx is None else ctx.meta.setdefault(_LOADED_RUNTIMES, {})
                if value not in loaded:
                    loaded[value] = qpool.runtimes.load(value)
                return qpool.runtimes.get(loaded[value])
            if self._takes_groups and is_group(value):
                qpool.runtimes.names(value)  # so that a broken plug-in is reported first
                return str(value)
            return qpool.runtimes.get(value)
        except qpool.InputError as error:
            self.fail(printable(error), param, ctx)


def runtime_files(ctx: click.Context) -> list[Path]:
    """The files that were named as FILE.py:CLASS, or as a device."""
    references = ctx.meta.get(_LOADED_RUNTIMES, ())
    return [Path(reference.rpartition(":")[0]).expanduser() for reference in references]


def dtype_named(name: Any) -> np.dtype[Any]:
    """The dtype that the library takes `name` for, such as uint8 for "qasymm8"."""
    return qpool.TensorInfo((), name).dtype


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


def _output_size(text: str) -> Any:
    sizes = tuple(None if part in ("?", "none") else int(part) for part in _split(text))
    return sizes if None in sizes else _one_or_more(list(sizes))


INTEGERS = Parsed("integers", _integers, "3 or 3,2")
INDEX = Parsed("index", lambda text: tuple(map(int, _split(text))), "0,3,2,15")
KERNEL = Parsed("sizes", _or_name(_integers), "3, 3x2, global or adaptive")
OUTPUT_SIZE = Parsed("sizes", _output_size, "7, 7x5 or 7,none")
PADDING = Parsed("padding", _or_name(_padding), "1, 1,2, 0:1,0:1 or same")
ACTIVATION = Parsed("activation", _or_name(_reals), "relu6 or 0,6")
REAL = Parsed("number", float, "0, 1.5 or -inf")
SCALES = Parsed("scales", _reals, "0.05, or 0.05,0.1 per channel")
SHAPE = Parsed("shape", _shape, "1x56x56x64 or ?,7,7,512")
RUNTIME = RuntimeName(takes_groups=False)
RUNTIMES = RuntimeName(takes_groups=True)
Chosen = tuple[Runtime | str, ...]  # what a repeated RUNTIMES gives

runtime_option = click.option(
    "--runtime",
    "-r",
    type=RUNTIME,
    metavar="NAME",
    default="exact",
    show_default=True,
    help="A runtime that qpool info lists, or your own as FILE.py:CLASS.",
)
key_option = click.option("--key", help="Which array to read, if INPUT holds several.")
reinterpret_option = click.option(
    "--reinterpret",
    is_flag=True,
    help="Take a dump's integers of the other sign as their bytes: 130 as the int8 -126.",
)


def runtimes_option(default: str) -> Callable[[Any], Any]:
    """`--runtime`, repeatable. It gives no values unless used; `default` is for the help."""
    return click.option(
        "--runtime",
        "-r",
        "runtimes",
        type=RUNTIMES,
        metavar="NAME",
        multiple=True,
        help="A runtime that qpool info lists, a group (arm, x86, micro, all), or your own as "
        f"FILE.py:CLASS. May be repeated.  [default: {default}]",
    )


def _shapes_by_name(ctx: click.Context, param: click.Parameter, given: Sequence[str]) -> Any:
    pairs = (each.rpartition("=") for each in given)
    return {name: SHAPE.convert(shape, param, ctx) for name, _, shape in pairs}


input_shapes_option = click.option(
    "--input-shape",
    "input_shapes",
    metavar="NAME=SHAPE",
    multiple=True,
    callback=_shapes_by_name,
    help="The shape of an input whose sizes are open, as in images=1x3x224x224.",
)
