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
from qpool.runtimes import OrderedSum


class Prepared(NamedTuple):
    peer: Peer
    is_ordered: bool  # whether it adds floats in order, which is much slower


def prepare(case: Case, runtime: str) -> Prepared | None:
    """The layer as the runtime computes it, or None if the runtime refuses it."""
    src, config, out_quant = describe(case)
    if "explicit padding" in qpool.runtimes.get(runtime).lacks:
        padding = "same" if any(case.layer.pads) else "valid"
        config = qpool.PoolConfig(config.op, config.kernel, stride=config.stride, padding=padding)
    reviewed = review(qpool.LayerSpec(src, config, out_quant=out_quant), runtime)
    if not (reviewed.status and reviewed.layer):
        return None
    is_ordered = isinstance(plan_for(reviewed.layer, reviewed.runtime).arithmetic, OrderedSum)
    layer = qpool.PoolingLayer(src, config, out_quant=out_quant, runtime=runtime, threads=1)
    run = partial(layer, case.x, case.out.reshape(layer.dst.shape))
    return Prepared(Peer(run, run), is_ordered)


def main() -> None:
    ratios: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for layer in suite.LAYERS:
        for kind in (kind for kind in layer.kinds if "8" in kind):
            case = make_case(layer, kind)
            prepared = {name: prepare(case, name) for name in qpool.runtimes.names()}
            exact = prepared.pop("exact")
            for name, other in prepared.items():
                if exact and other:
                    seconds = race({"exact": exact.peer, "other": other.peer}, seconds=0.03)
                    ratios[name, other.is_ordered].append(seconds["other"] / seconds["exact"])
    print("| runtime | rows | time over `exact`'s: geometric mean | worst row |")
    print("| --- | ---: | ---: | ---: |")
    for (name, is_ordered), rows in sorted(ratios.items()):
        label = f"`{name}`, adding floats in order" if is_ordered else f"`{name}`"
        print(f"| {label} | {len(rows)} | {geometric_mean(rows):.2f} | {max(rows):.2f} |")


if __name__ == "__main__":
    main()
