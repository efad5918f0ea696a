"""Times qpool beside its peers, and prints the best peer's time over qpool's for every row."""

from __future__ import annotations

import argparse
import math
import os
import runpy
from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import peers
import published
import suite
from matplotlib.figure import Figure
from peers.case import make_case
from racing import ours, race

# Each library reads its variable when it is first used, and OpenVINO reads oneDNN's. ONNX Runtime
# and LiteRT have none, so they keep all that the processor has.
AVX2_CAPS = {"QPOOL_MAX_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


class Row(NamedTuple):
    name: str
    implementation: str
    seconds: float
    peer: str
    ratio: float  # the best peer's time over qpool's
    share: float  # the memory limit's time over qpool's
    gain: float  # qpool's time on one thread over its time here


def measure(layer: suite.Layer, kind: str, args: argparse.Namespace) -> Row:
    """Race qpool, the peers that are right, and the memory limit on one layer."""
    case = make_case(layer, kind, args.threads)
    right, _ = peers.prepare(case)
    mine = ours(case, implementation=args.implementation)
    contenders = {**right, "qpool": mine, "limit": peers.memory_floor(case)}
    if args.threads > 1:
        contenders["alone"] = ours(replace(case, threads=1), implementation=args.implementation)
    runs = [race(contenders, threads=args.threads) for _ in range(args.runs)]
    seconds = {name: median(run[name] for run in runs) for name in contenders}
    return Row(
        f"{layer.name} {kind}",
        mine.keep.implementation,
        seconds["qpool"],
        min(right, key=seconds.__getitem__),
        median(min(run[name] for name in right) / run["qpool"] for run in runs),
        median(run["limit"] / run["qpool"] for run in runs),
        median(run.get("alone", run["qpool"]) / run["qpool"] for run in runs),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", help="a Python file that defines LAYERS (default: the suite)")
    parser.add_argument("--only", default="", help="keep the layers whose name has this in it")
    parser.add_argument("--implementation", help="force one, such as 'generic'")
    parser.add_argument("--threads", type=int, default=1, help="for qpool and the peers")
    parser.add_argument("--runs", type=int, default=5, help="a row is the median of this many")
    parser.add_argument("--second", action="store_true", help="take the suite's second list")
    parser.add_argument("--published", action="store_true", help="take the published layers")
    parser.add_argument(
        "--avx2", action="store_true", help="cap qpool at AVX2, and the peers that allow it"
    )
    parser.add_argument("--least", type=float, default=0, help="keep inputs of this many MB")
    parser.add_argument("--chart", help="also draw the rows to this file")
    return parser.parse_args()


def chosen_cases(args: argparse.Namespace) -> Iterator[tuple[suite.Layer, str]]:
    """Each layer and kind that the flags select."""
    if args.layers:
        listed = runpy.run_path(args.layers)["LAYERS"]
    elif args.published:
        listed = published.LAYERS
    else:
        listed = suite.SECOND_LAYERS if args.second else suite.LAYERS
    for layer in map(suite.Layer._make, listed):
        for kind in layer.kinds:
            input_bytes = math.prod(layer.shape) * np.dtype(kind.removesuffix("-rq")).itemsize
            if args.only in f"{layer.name} {kind}" and input_bytes >= args.least * 1e6:
                yield layer, kind


def main() -> None:
    args = parse_arguments()
    if args.avx2:
        os.environ.update(AVX2_CAPS)
    last = "over one thread" if args.threads > 1 else "share of limit"
    print(f"| layer | implementation | µs | best peer | speed-up | {last} |")
    print("| --- | --- | ---: | --- | ---: | ---: |")
    rows = []
    for layer, kind in chosen_cases(args):
        row = measure(layer, kind, args)
        rows.append(row)
        figure = f"{row.gain:.2f}" if args.threads > 1 else f"{row.share:.0%}"
        print(
            f"| {row.name} | {row.implementation} | {row.seconds * 1e6:.2f} | {row.peer} "
            f"| {row.ratio:.2f} | {figure} |",
            flush=True,
        )
    worst = min(rows, key=lambda row: row.ratio)
    figure = f"{geometric_mean(row.share for row in rows):.0%} of the limit"
    if args.threads > 1:
        figure = f"{geometric_mean(row.gain for row in rows):.2f} over one thread"
    print(
        f"\n{len(rows)} rows: geometric mean {geometric_mean(row.ratio for row in rows):.2f}, "
        f"{figure}; worst {worst.ratio:.2f} ({worst.name})."
    )
    if args.chart:
        draw(rows, args.chart)


def draw(rows: list[Row], path: str) -> None:
    """Chart the speed-ups, with a line for each layer and a colour for each kind."""
    names = list(dict.fromkeys(row.name.split()[0] for row in rows))
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(names)), layout="constrained")
    axes = figure.subplots()
    for kind in dict.fromkeys(row.name.split()[1] for row in rows):
        chosen = [row for row in rows if row.name.endswith(f" {kind}")]
        places = [names.index(row.name.split()[0]) for row in chosen]
        axes.scatter([row.ratio for row in chosen], places, label=kind, alpha=0.8)
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(
        xlabel="the best peer's time over qpool's", yticks=range(len(names)), yticklabels=names
    )
    axes.invert_yaxis()
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
