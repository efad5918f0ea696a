"""Times each runtime's model against `exact`, on the suite's 8-bit layers.

They are NHWC, but for a runtime that takes channels first only: there both get NCHW.
"""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import suite
from peers.case import Case, Peer, make_case
from racing import describe, race

import qpool
from qpool._execution.planning import plan_for
from qpool._execution.reviewing import review
from qpool.runtimes import CellFormula, OrderedSum

LAYOUTS = ("NHWC", "NCHW")
# These are much slower than a formula, so they get rows of their own.
KINDS = {OrderedSum: ", adding floats in order", CellFormula: ", cell by cell in NumPy"}


class Prepared(NamedTuple):
    peer: Peer
    kind: str  # of its arithmetic, as the table labels it


def prepare(case: Case, runtime: str, layout: str) -> Prepared | None:
    """The layer as the runtime computes it, or None if it gives no bytes for it."""
    src, config, out_quant = describe(case)
    x = np.ascontiguousarray(np.moveaxis(case.x, -1, layout.index("C")))
    src = qpool.TensorInfo(x.shape, x.dtype, layout, src.quant)
    if "explicit padding" in qpool.runtimes.get(runtime).lacks:
        padding = "same" if any(case.layer.pads) else "valid"
        config = qpool.PoolConfig(config.op, config.kernel, stride=config.stride, padding=padding)
    reviewed = review(qpool.LayerSpec(src, config, out_quant=out_quant), runtime)
    if not (reviewed.status and reviewed.layer) or reviewed.runtime.verdicts_only:
        return None
    kind = KINDS.get(type(plan_for(reviewed.layer, reviewed.runtime).arithmetic), "")
    layer = qpool.PoolingLayer(src, config, out_quant=out_quant, runtime=runtime, threads=1)
    run = partial(layer, x, case.out.reshape(layer.dst.shape))
    return Prepared(Peer(run, run), kind)


def time_over_exact(case: Case, runtime: str) -> tuple[str, float] | None:
    """The kind of arithmetic and the ratio, in the first layout that the runtime takes."""
    for layout in LAYOUTS:
        if (other := prepare(case, runtime, layout)) and (exact := prepare(case, "exact", layout)):
            seconds = race({"exact": exact.peer, "other": other.peer}, seconds=0.03)
            return other.kind, seconds["other"] / seconds["exact"]
    return None


def main() -> None:
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for layer in suite.LAYERS:
        for case in (make_case(layer, kind) for kind in layer.kinds if "8" in kind):
            for name in qpool.runtimes.names():
                if name != "exact" and (timed := time_over_exact(case, name)):
                    kind, ratio = timed
                    ratios[name, kind].append(ratio)
    print("| runtime | rows | time over `exact`'s: geometric mean | worst row |")
    print("| --- | ---: | ---: | ---: |")
    for (name, kind), rows in sorted(ratios.items()):
        print(f"| `{name}`{kind} | {len(rows)} | {geometric_mean(rows):.2f} | {max(rows):.2f} |")


if __name__ == "__main__":
    main()
