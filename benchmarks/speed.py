"""Times qpool beside its peers, and prints the best peer's time over qpool's for every row."""

from __future__ import annotations

import argparse
import runpy
from statistics import geometric_mean, median
from typing import NamedTuple

import peers
import suite
from peers.case import make_case
from racing import ours, race


class Row(NamedTuple):
    name: str
    implementation: str
    seconds: float
    peer: str
    ratio: float  # the best peer's time over qpool's
    share: float  # the memory limit's time over qpool's


def measure(layer: suite.Layer, kind: str, args: argparse.Namespace) -> Row:
    case = make_case(layer, kind, args.threads)
    right, _ = peers.prepare(case)
    mine = ours(case, implementation=args.implementation)
    contenders = {**right, "qpool": mine, "limit": peers.memory_floor(case)}
    runs = [race(contenders) for _ in range(args.runs)]
    seconds = {name: median(run[name] for run in runs) for name in contenders}
    return Row(
        f"{layer.name} {kind}",
        mine.keep.implementation,
        seconds["qpool"],
        min(right, key=seconds.__getitem__),
        median(min(run[name] for name in right) / run["qpool"] for run in runs),
        median(run["limit"] / run["qpool"] for run in runs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", help="a Python file that defines LAYERS (default: the suite)")
    parser.add_argument("--only", default="", help="keep the rows whose name contains this")
    parser.add_argument("--implementation", help="force one, such as 'generic'")
    parser.add_argument("--threads", type=int, default=1, help="for qpool and the peers")
    parser.add_argument("--runs", type=int, default=5, help="a row is the median of this many")
    args = parser.parse_args()
    listed = runpy.run_path(args.layers)["LAYERS"] if args.layers else suite.LAYERS
    print("| layer | implementation | µs | best peer | speed-up | share of limit |")
    print("| --- | --- | ---: | --- | ---: | ---: |")
    rows = []
    for layer in map(suite.Layer._make, listed):
        for kind in (kind for kind in layer.kinds if args.only in f"{layer.name} {kind}"):
            rows.append(row := measure(layer, kind, args))
            print(
                f"| {row.name} | {row.implementation} | {row.seconds * 1e6:.2f} | {row.peer} "
                f"| {row.ratio:.2f} | {row.share:.0%} |",
                flush=True,
            )
    worst = min(rows, key=lambda row: row.ratio)
    print(
        f"\n{len(rows)} rows: geometric mean {geometric_mean(row.ratio for row in rows):.2f}, "
        f"{geometric_mean(row.share for row in rows):.0%} of the limit; "
        f"worst {worst.ratio:.2f} ({worst.name})"
    )


if __name__ == "__main__":
    main()
