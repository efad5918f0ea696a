"""Times `equivalent` over pairs of runtimes, on the suite's 8-bit layers and on hard ones."""

from __future__ import annotations

import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator
from statistics import median

import suite
from peers.case import make_case
from racing import describe

import qpool
from qpool import LayerSpec, PoolConfig, QuantParams, TensorInfo

PAIRS_PER_LAYER = 25
QUANT, OTHER_QUANT = QuantParams(0.0473, -3), QuantParams(0.0311, 5)


def ordinary_layers() -> Iterator[LayerSpec]:
    for layer in suite.LAYERS:
        for kind in (kind for kind in layer.kinds if "8" in kind):
            src, config, out_quant = describe(make_case(layer, kind))
            yield LayerSpec(src, config, out_quant=out_quant)


def hard_layers() -> Iterator[LayerSpec]:
    """Huge windows, thousands of window sizes, wide integers and very many channels."""
    for shape, dtype, config in [
        ((1, 512, 512, 3), "int8", PoolConfig("avg", 101, stride=1)),
        ((1, 512, 512, 3), "int8", PoolConfig("avg", 101, stride=1, padding="same")),
        ((1, 4000, 4000, 4), "int8", PoolConfig("avg", "global")),
        ((1, 4000, 4000, 4), "int8", PoolConfig("max", 3, stride=2, ceil_mode=True)),
        ((1, 4100, 4100, 1), "int8", PoolConfig("avg", 4001, stride=1, padding=2000)),
        ((1, 45, 45, 8), "int16", PoolConfig("mean", "global")),
        ((1, 64, 64, 8), "int16", PoolConfig("avg", 21, stride=1, padding="same")),
        ((1, 64, 64, 8), "int32", PoolConfig("avg", 21, stride=1, padding=10)),
        ((1, 2, 2, 2**20), "int8", PoolConfig("avg", 2)),
    ]:
        is_8_bit = dtype == "int8"
        src = TensorInfo(shape, dtype, quant=QUANT if is_8_bit else QuantParams(QUANT.scale))
        yield LayerSpec(src, config)
        yield LayerSpec(src, config, out_quant=OTHER_QUANT if is_8_bit else QuantParams(0.0311))


def timed_verdicts(spec: LayerSpec, rng: random.Random) -> Iterator[tuple[str, float]]:
    """The verdict and the seconds for some pairs of the runtimes that run the layer."""
    running = [
        runtime
        for runtime in qpool.runtimes.select(sorted(qpool.runtimes.names()))
        if not runtime.verdicts_only and qpool.Deployment(spec, runtime, convert=True).status
    ]
    pairs = list(itertools.combinations(running, 2))
    for a, b in rng.sample(pairs, min(len(pairs), PAIRS_PER_LAYER)):
        start = time.process_time()
        found = qpool.equivalent(
            spec.src, spec.config, a, b, out_quant=spec.out_quant, convert=True
        )
        yield found.verdict, time.process_time() - start


def main() -> None:
    rng = random.Random(0)
    print("| layers | equal | different | unknown | median, ms | longest, s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, layers in (("the suite's", ordinary_layers()), ("hard ones", hard_layers())):
        results = [result for spec in layers for result in timed_verdicts(spec, rng)]
        verdicts, seconds = zip(*results, strict=True)
        counts = " | ".join(str(Counter(verdicts)[v]) for v in ("equal", "different", "unknown"))
        print(f"| {name} | {counts} | {1e3 * median(seconds):.0f} | {max(seconds):.2f} |")


if __name__ == "__main__":
    main()
