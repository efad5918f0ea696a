"""Times each runtime's model against `exact`, on the suite's 8-bit NHWC layers."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import suite
from peers.case import Case, Peer, make_case
from racing import describe, race

import qpool
from qpool._running.lowering import plan_for
from qpool._running.planning import review
from qpool.runtimes import CellFormula, OrderedSum

# These are much slower than a formula, so they get rows of their own.
KINDS = {OrderedSum: ", adding floats in order", CellFormula: ", cell by cell in NumPy"}


class Prepared(NamedTuple):
    peer: Peer
    kind: str  # of its arithmetic, as the table labels it


def prepare(case: Case, runtime: str) -> Prepared | None:
    """The layer as the runtime computes it, or None if it gives no bytes for it."""
    src, config, out_quant = describe(case)
    if "explicit padding" in qpool.runtimes.get(runtime).lacks:
        padding = "same" if any(case.layer.pads) else "valid"
        config = qpool.PoolConfig(config.op, config.kernel, stride=config.stride, padding=padding)
    reviewed = review(qpool.LayerSpec(src, config, out_quant=out_quant), runtime)
    if not (reviewed.status and reviewed.layer) or reviewed.runtime.verdicts_only:
        return None
    kind = KINDS.get(type(plan_for(reviewed.layer, reviewed.runtime).arithmetic), "")
    layer = qpool.PoolingLayer(src, config, out_quant=out_quant, runtime=runtime, threads=1)
    run = partial(layer, case.x, case.out.reshape(layer.dst.shape))
    return Prepared(Peer(run, run), kind)


def main() -> None:
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for layer in suite.LAYERS:
        for kind in (kind for kind in layer.kinds if "8" in kind):
            case = make_case(layer, kind)
            prepared = {name: prepare(case, name) for name in qpool.runtimes.names()}
            exact = prepared.pop("exact")
            for name, other in prepared.items():
                if exact and other:
                    seconds = race({"exact": exact.peer, "other": other.peer}, seconds=0.03)
                    ratios[name, other.kind].append(seconds["other"] / seconds["exact"])
    print("| runtime | rows | time over `exact`'s: geometric mean | worst row |")
    print("| --- | ---: | ---: | ---: |")
    for (name, kind), rows in sorted(ratios.items()):
        print(f"| `{name}`{kind} | {len(rows)} | {geometric_mean(rows):.2f} | {max(rows):.2f} |")


if __name__ == "__main__":
    main()
