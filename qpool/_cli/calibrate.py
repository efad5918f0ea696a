"""`qpool calibrate`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track

from qpool._cli.failures import Command, Mistake
from qpool._cli.flags import (
    dtype_named,
)
from qpool._cli.outputs import output_option
from qpool._cli.terminal import (
    json_option,
    say,
    show_json,
    show_table,
)
from qpool._core.errors import needing
from qpool._io.arrays import array_files, read_arrays
from qpool._io.writing import replacing
from qpool.calibration import METHODS, MethodScore, Observer, check_options, score_methods

_BINS = 200


def plot_ranges(path: Path, observer: Observer, results: Mapping[str, MethodScore]) -> None:
    low = min(result.low for result in results.values())
    high = max(result.high for result in results.values())
    edges = np.linspace(low, high, _BINS + 1)
    counts = observer.histogram(edges)

    figure = Figure(figsize=(8, 5), layout="constrained")
    histogram, ranges = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    histogram.stairs(counts, edges, fill=True, color="0.7")
    histogram.set(yscale="log", ylabel="values", ylim=(0.5, None))
    for row, (method, result) in enumerate(results.items()):
        label = f"{method}, {result.sqnr_db:.1f} dB"
        ranges.barh(label, result.high - result.low, 0.5, result.low, color=f"C{row}")
        for end in (result.low, result.high):
            histogram.axvline(end, color=f"C{row}", linewidth=1)
    ranges.invert_yaxis()
    ranges.use_sticky_edges = False
    is_per_channel = observer.axis is not None
    ranges.set_xlabel("real value (the widest channel's range)" if is_per_channel else "real value")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


@click.command(cls=Command)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--dtype",
    default="int8",
    show_default=True,
    help="The dtype to quantize to: uint8, int8 or int16.",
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
@output_option("--output", "-o", help="Write the parameters to this JSON file.")
@output_option("--plot", suffixes=(".png", ".svg", ".pdf"), help="Draw the histogram and ranges.")
@json_option
def calibrate(
    paths: tuple[Path, ...],
    dtype: str,
    method: str,
    symmetric: bool,
    percentile: float,
    power_of_two: bool,
    nan_policy: str,
    axis: int | None,
    key: str | None,
    output: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Choose a scale and a zero point from .npy and .npz files, or folders of them.

    \b
    Example:
      qpool calibrate activations/ --dtype uint8 -o scales.json --plot ranges.png
    """
    check_options(dtype, method=method, symmetric=symmetric, percentile=percentile)
    dtype, files = dtype_named(dtype).name, _files(paths)
    observer = Observer(axis=axis, power_of_two=power_of_two, nan_policy=nan_policy)
    if plot:
        with needing("report"):
            from qpool._cli.calibrate import plot_ranges
    _observe(observer, files, key)
    scored = score_methods(
        observer, dtype, method=method, symmetric=symmetric, percentile=percentile
    )
    results, quant = scored.scores, scored.scores[method].quant
    if output:
        scored.save(output)
    if plot:
        plot_ranges(plot, observer, results)
    if as_json:
        show_json(scored.to_dict())
        return
    channels = "" if axis is None else f" in each of {np.size(quant.scale):,} channels"
    at_most = "up to " if channels and nan_policy == "omit" else ""
    say(f"{at_most}{observer.count:,} values{channels}, as {dtype}", "bold")
    show_table(
        ["method", "scale", "zero point", "range", "SQNR", "clipped"],
        ([each, *_cells(result)] for each, result in results.items()),
    )
    if output:
        say(f"Wrote {output}, with {method} chosen.")


def _observe(observer: Observer, files: list[Path], key: str | None) -> None:
    console = Console(stderr=True)
    integer_arrays = []
    for path in track(
        files, "Reading", console=console, transient=True, disable=not console.is_terminal
    ):
        for name, array in read_arrays(path, key):
            observer.update(array, name=name)
            if array.dtype.kind in "iu":
                integer_arrays.append(f"{name} holds {array.dtype.name}")
    if integer_arrays:
        message = (
            f"{integer_arrays[0]}, which is taken for real values. If it is a dump of a quantized "
            "tensor, dequantize it first, or these parameters are wrong"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _files(paths: tuple[Path, ...]) -> list[Path]:
    files = []
    for path in paths:
        found = array_files(path)
        if not found:
            raise Mistake(f"{path} holds no .npy or .npz file")
        files += found
    return list({os.path.realpath(file): file for file in files}.values())


def _cells(result: MethodScore) -> list[str]:
    def spread(values: float | tuple[float, ...]) -> str:
        return " to ".join(f"{value:.6g}" for value in sorted({np.min(values), np.max(values)}))

    return [
        spread(result.quant.scale),
        spread(result.quant.zero_point),
        f"{result.low + 0:.4g} to {result.high:.4g}",  # adding 0 turns -0.0 into 0.0
        f"{result.sqnr_db:.2f} dB",
        f"{100 * result.clipped:.2g}%" if result.clipped < 0.1 else f"{result.clipped:.0%}",
    ]
