"""Times each runtime's model against `exact`, and against the runtime itself where that runs here.

The rows are the suite's integer layers. They are NHWC, but for a runtime that takes channels first
only: there all get NCHW. A ratio is the model's time over the other's, so lower is better.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from contextlib import suppress
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import suite
from peers import BUILDERS
from peers.case import Case, Peer, Unsupported, make_case
from peers.ort import onnxruntime_qdq
from peers.pytorch import pytorch_pt2e
from racing import describe, race

import qpool
from qpool._execution.planning import plan_for
from qpool._execution.reviewing import review
from qpool.runtimes import CellFormula, OrderedSum

LAYOUTS = ("NHWC", "NCHW")
# These are much slower than a formula, so they get rows of their own.
KINDS = {OrderedSum: ", adding floats in order", CellFormula: ", element by element in NumPy"}
REAL = {
    "onnxruntime": BUILDERS["ort"],
    "onnxruntime-qdq": onnxruntime_qdq,
    "tflite": BUILDERS["litert"],
    "tflite-xnnpack": BUILDERS["xnnpack"],
    "torch": BUILDERS["torch"],
    "torch-avx2": BUILDERS["torch"],  # the processor decides whose bytes PyTorch gives
    "torch-qnnpack": BUILDERS["qnnpack"],
    "torch-pt2e": pytorch_pt2e,
}


class Row(NamedTuple):
    over_exact: float
    over_real: float | None
    is_same: bool  # whether the real runtime gave the same bytes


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
    try:
        layer = qpool.PoolingLayer(src, config, out_quant=out_quant, runtime=runtime, threads=1)
    except qpool.NotModelledError:
        return None
    run = partial(layer, x, case.out.reshape(layer.dst.shape))
    return Prepared(Peer(run, lambda: np.moveaxis(run(), layout.index("C"), -1).copy()), kind)


def measure(case: Case, runtime: str) -> tuple[str, Row] | None:
    """The kind of arithmetic and the ratios, in the first layout that the runtime takes."""
    for layout in LAYOUTS:
        if (model := prepare(case, runtime, layout)) and (exact := prepare(case, "exact", layout)):
            contenders, is_same = {"exact": exact.peer, "qpool": model.peer}, False
            with suppress(Unsupported):
                if runtime in REAL:
                    contenders["real"] = real = REAL[runtime](case)
                    is_same = np.array_equal(model.peer.result(), real.result())
            seconds = race(contenders, seconds=0.03)
            over_real = seconds["qpool"] / seconds["real"] if "real" in seconds else None
            kind = model.kind if case.quant else f", {case.kind}{model.kind}"
            return kind, Row(seconds["qpool"] / seconds["exact"], over_real, is_same)
    return None


def mean_and_worst(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f} | {max(ratios):.2f}" if ratios else " | "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtimes", nargs="*", default=set(qpool.runtimes.names()) - {"exact"})
    names = parser.parse_args().runtimes
    table: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for layer in suite.LAYERS:
        for case in (make_case(layer, kind) for kind in layer.kinds if "int" in kind):
            for name in names:
                if measured := measure(case, name):
                    table[name, measured[0]].append(measured[1])
    print(
        "| runtime | rows | over `exact`: geometric mean | worst "
        "| over the real runtime: geometric mean | worst | rows with its bytes |"
    )
    print("| --- |" + " ---: |" * 6)
    for (name, kind), rows in sorted(table.items()):
        over_real = [row.over_real for row in rows if row.over_real]
        same = f"{sum(row.is_same for row in rows)} of {len(over_real)}" if over_real else ""
        ratios = map(mean_and_worst, ([row.over_exact for row in rows], over_real))
        print(f"| `{name}`{kind}", len(rows), *ratios, f"{same} |", sep=" | ")


if __name__ == "__main__":
    main()
