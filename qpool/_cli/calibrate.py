"""`qpool calibrate`."""

from __future__ import annotations

import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.progress import track

from qpool._cli.failures import Command, Mistake
from qpool._cli.flags import INTEGERS
from qpool._cli.outputs import output_option
from qpool._cli.terminal import (
    json_option,
    say,
    show_json,
    show_result,
)
from qpool._core.errors import needing
from qpool._core.text import abridged
from qpool._io.arrays import array_files, read_arrays
from qpool.calibration import METHODS, Observer, check_options, score_methods

# What `qpool capture` names a pool's file: the node's number, and its name.
_CAPTURED = re.compile(r"(0|[1-9]\d*)-\w+\.npy")
_MERGE_ADVICE = "calibrate each by itself, or pass --merge if they are samples of one tensor"


@click.command(cls=Command)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--dtype",
    default="int8",
    show_default=True,
    help="The dtype to quantize to: uint8, int8, uint16 or int16.",
)
@click.option(
    "--quant-range",
    type=INTEGERS,
    metavar="LOW,HIGH",
    help="The codes to use, such as 0,127.  [default: all of the dtype]",
)
@click.option(
    "--method",
    type=click.Choice(METHODS, case_sensitive=False),
    default="mse",
    show_default=True,
    help="The method that the file names as chosen. It holds all four.",
)
@click.option("--symmetric", is_flag=True, help="Put real zero in the middle of the codes.")
@click.option(
    "--percentile",
    default=99.99,
    show_default=True,
    help="For the method percentile: the share of values, in percent, that each end keeps.",
)
@click.option("--power-of-two", is_flag=True, help="Make each scale a power of two.")
@click.option(
    "--nan-policy",
    type=click.Choice(["raise", "omit"], case_sensitive=False),
    default="raise",
    show_default=True,
    help="Whether NaN is an error, or is left out.",
)
@click.option("--axis", type=int, help="Calibrate each channel along this axis.")
@click.option("--key", help="Which arrays of a .npz file: a name, or a pattern such as 'relu*'.")
@click.option("--allow-integers", is_flag=True, help="Take arrays of integers as real values.")
@click.option(
    "--merge", is_flag=True, help="Take all arrays as one tensor, though they look apart."
)
@output_option(
    "--output",
    "-o",
    holds="parameters",
    suffixes=(".json",),
    help="Write the parameters to this JSON file.",
)
@output_option(
    "--plot",
    holds="a plot",
    suffixes=(".png", ".svg", ".pdf"),
    suffix_chooses=True,
    help="Draw the histogram and ranges.",
)
@json_option
def calibrate(
    paths: tuple[Path, ...],
    dtype: str,
    quant_range: Any,
    method: str,
    symmetric: bool,
    percentile: float,
    power_of_two: bool,
    nan_policy: str,
    axis: int | None,
    key: str | None,
    allow_integers: bool,
    merge: bool,
    output: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Choose a scale and a zero point from .npy and .npz files, or folders of them.

    \b
    Example:
      qpool calibrate activations/ --dtype uint8 -o scales.json --plot ranges.png
    """
    options: dict[str, Any] = {
        "method": method,
        "symmetric": symmetric,
        "percentile": percentile,
        "quant_range": quant_range,
    }
    check_options(dtype, **options)
    files = _files(paths)
    observer = Observer(axis=axis, power_of_two=power_of_two, nan_policy=nan_policy)
    if plot:
        with needing("report"):  # told before the files are read
            import_module("qpool._io.plots")
    _observe(observer, files, key, allow_integers, merge)
    scored = score_methods(observer, dtype, **options)
    if output:
        scored.save(output)
    if plot:
        scored.plot(plot)
    if as_json:
        show_json(scored.to_dict())
        return
    show_result(scored)
    if output:
        say(f"Wrote {output}, with {method} chosen.")


def _observe(
    observer: Observer, files: list[Path], key: str | None, allow_integers: bool, merge: bool
) -> None:
    pools = sorted({path.name for path in files if _CAPTURED.fullmatch(path.name)})
    if len(pools) > 1 and not merge:
        raise Mistake(f"{abridged(pools, 4)} are named as different pools' inputs: {_MERGE_ADVICE}")
    console = Console(stderr=True)
    first = None
    for path in track(
        files, "Reading", console=console, transient=True, disable=not console.is_terminal
    ):
        for name, array in read_arrays(path, key):
            if array.dtype.kind in "iu" and not allow_integers:
                raise Mistake(
                    f"{name} holds {array.dtype.name}, as labels or a quantized tensor do: give "
                    "real values (see --key, and qpool capture --dequantize), or --allow-integers"
                )
            if array.size:
                first = first or (name, array.shape)
                if not merge and not _may_be_one_tensor(first[1], array.shape):
                    shapes = f"{first[0]} has shape {first[1]}, and {name} {array.shape}"
                    raise Mistake(f"{shapes}, as two tensors or labels do: {_MERGE_ADVICE}")
            observer.update(
                array.astype(np.float32) if array.dtype.kind in "iu" else array, name=name
            )


def _may_be_one_tensor(first: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether two shapes can have the same channels. The batch and the image's size may vary."""
    shorter, longer = sorted((first, other), key=len)
    if len(shorter) != len(longer):  # a sample beside a batch
        return shorter == longer[1:]
    channel_axes = {0: (), 1: (), 2: (-1,), 3: (0, 1, -1)}.get(len(first), (1, -1))
    return not channel_axes or any(first[axis] == other[axis] for axis in channel_axes)


def _files(paths: tuple[Path, ...]) -> list[Path]:
    files = []
    for path in paths:
        found = array_files(path)
        if not found:
            raise Mistake(f"{path} holds no .npy or .npz file")
        files += found
    return list({os.path.realpath(file): file for file in files}.values())
