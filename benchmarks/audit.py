"""Times the audit, without data, of networks of 20 pools in which no two layers are alike."""

from __future__ import annotations

import itertools
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx.parser

import qpool

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from model_files import TfliteGraph

GRADES = ("same", "unknown", "rounding", "bias", "wrong", "refused")
STAGES = ((56, 64), (28, 128), (14, 256), (7, 512))  # the side of the plane, and the channels
# As in a ResNet-D with Inception branches and squeeze-excite blocks. A kernel of 0 is global.
POOLS_OF_A_STAGE = (("max", 3, 2), ("avg", 2, 2), ("avg", 3, 1), ("avg", 0, 1), ("avg", 0, 1))


class Pool(NamedTuple):
    op: str
    kernel: int
    stride: int
    side: int
    channels: int
    quant: tuple[float, int]
    own_quant: tuple[float, int]  # the output's, where a quantizer gives it parameters of its own


def pools(count: int = 20, seed: int = 0) -> Iterator[Pool]:
    rng = np.random.default_rng(seed)
    places = itertools.cycle(itertools.product(STAGES, enumerate(POOLS_OF_A_STAGE)))
    for (side, channels), (number, (op, kernel, stride)) in itertools.islice(places, count):
        scale = rng.uniform(0.01, 0.2)
        zero_point = int(rng.integers(-100, 20)) if number % 2 else -128
        narrower = scale * rng.uniform(0.2, 0.9), zero_point
        yield Pool(op, kernel, stride, side, channels, (scale, zero_point), narrower)


def onnx_network(count: int = 20, seed: int = 0) -> bytes:
    """QDQ pairs round each pool. An average has an output scale of its own."""
    inputs, outputs, constants, nodes = [], [], [], []
    for n, pool in enumerate(pools(count, seed)):
        out_scale, _ = pool.quant if pool.op == "max" else pool.own_quant
        operator = "GlobalAveragePool"
        if k := pool.kernel:
            window = f"kernel_shape = {[k] * 2}, strides = {[pool.stride] * 2}"
            name = "MaxPool" if pool.op == "max" else "AveragePool"
            operator = f"{name}<{window}, pads = {[k % 2] * 4}>"
        inputs.append(f"float[1, {pool.channels}, {pool.side}, {pool.side}] x{n}")
        outputs.append(f"y{n}")
        constants.append(
            f"float s{n} = {{{pool.quant[0]}}}, float t{n} = {{{out_scale}}}, "
            f"int8 z{n} = {{{pool.quant[1]}}}"
        )
        nodes.append(f"""
            a{n} = QuantizeLinear(x{n}, s{n}, z{n})
            b{n} = DequantizeLinear(a{n}, s{n}, z{n})
            [pool{n}] c{n} = {operator}(b{n})
            d{n} = QuantizeLinear(c{n}, t{n}, z{n})
            y{n} = DequantizeLinear(d{n}, t{n}, z{n})""")
    text = f"""<ir_version: 10, opset_import: ["" : 19]>
        net ({", ".join(inputs)}) => ({", ".join(outputs)})
        <{", ".join(constants)}> {{ {"".join(nodes)} }}"""
    return onnx.parser.parse_model(text).SerializeToString()


def tflite_network() -> bytes:
    """A global average is a MEAN, which alone has an output scale of its own."""
    graph = TfliteGraph()
    for n, pool in enumerate(pools()):
        x = graph.tensor(f"x{n}", (1, pool.side, pool.side, pool.channels), quant=pool.quant)
        if pool.kernel:
            side = -(-pool.side // pool.stride)
            y = graph.tensor(f"pool{n}", (1, side, side, pool.channels), quant=pool.quant)
            operator = "MAX_POOL_2D" if pool.op == "max" else "AVERAGE_POOL_2D"
            graph.pool(operator, x, y, (pool.kernel,) * 2, (pool.stride,) * 2, "SAME")
        else:
            y = graph.tensor(f"pool{n}", (1, pool.channels), quant=pool.own_quant)
            graph.reduce("MEAN", x, y)
    return graph.to_bytes()


def main() -> None:
    print(f"| network | targets | {' | '.join(GRADES)} | fixes | processor time, s |")
    print("| --- |" + " ---: |" * (len(GRADES) + 3))
    for name, model in (("ONNX", onnx_network()), ("TFLite", tflite_network())):
        start = time.process_time()
        report = qpool.audit(model, "all")
        seconds = time.process_time() - start
        findings = [finding for layer in report.layers for finding in layer.findings.values()]
        grades = Counter(finding.grade for finding in findings)
        fixes = sum(finding.fix is not None for finding in findings)
        counts = [len(report.targets), *(grades[grade] for grade in GRADES), fixes]
        print(f"| {name}, {len(report.layers)} pools |", *(f"{n} |" for n in counts), end=" ")
        print(f"{seconds:.1f} |")


if __name__ == "__main__":
    main()
