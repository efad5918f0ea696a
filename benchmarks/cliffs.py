"""Looks for cliffs: a small change to a layer that makes it far slower.

Two layers are compared by their time for each byte read and written, on one thread, so a wider
dtype is no cliff. Conversions and planning are compared with a peer. Each seed draws a small, a
middling and a large plane, and the table has each kind's worst. It exits with 1 past any limit.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from racing import time_ratio

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

Shape = tuple[int, ...]  # NHWC
Call = Callable[[], Any]

# The channels of a plane, and the least and the greatest side that is drawn for it.
PLANES = {512: (7, 9), 192: (14, 29), 64: (48, 64)}
WINDOW_SIDES = range(4, 26)
SCALE = 0.05
QUANT, OTHER_QUANT = QuantParams(SCALE), QuantParams(0.031, 3)
AVG_2X2 = PoolConfig("avg", 2)
AVG_3X3 = PoolConfig("avg", 3, stride=1, padding="same")
MAX_3X3 = PoolConfig("max", 3, stride=2, padding=1)
PEER_LIMIT = 1.5


class Finding(NamedTuple):
    kind: str
    ratio: float
    limit: float
    shape: Shape


@dataclass(frozen=True)
class Layer:
    """A layer to time. `memory` is the layout that its input really has."""

    shape: Shape
    dtype: str
    config: PoolConfig
    layout: str = "NHWC"
    memory: str = "NHWC"
    quant: QuantParams | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def with_options(self, **options: Any) -> Layer:
        return replace(self, options=options)

    def prepared(self) -> tuple[Call, int]:
        """A call of it, and the bytes that the call reads and writes."""
        sizes = [self.shape["NHWC".index(letter)] for letter in self.memory]
        stored = (100 * np.random.default_rng(0).random(sizes)).astype(self.dtype)
        x = stored.transpose([self.memory.index(letter) for letter in self.layout])
        src = TensorInfo(x.shape, x.dtype, self.layout, self.quant)
        call = partial(qpool.PoolingLayer(src, self.config, threads=1, **self.options), x)
        return call, x.nbytes + call().nbytes


def cost_ratio(changed: Layer, plain: Layer) -> float:
    (call, size), (baseline, baseline_size) = changed.prepared(), plain.prepared()
    return time_ratio(call, baseline) * baseline_size / size


def changes(shape: Shape) -> Iterator[tuple[str, float, Layer, Layer]]:
    """Each kind of change with its limit, the layer after it, and the layer before."""
    for op, dtype in (("avg", "uint8"), ("avg", "float32"), ("max", "int8")):
        configs = (PoolConfig(op, side, stride=1, padding="same") for side in WINDOW_SIDES)
        for narrower, wider in itertools.pairwise(Layer(shape, dtype, each) for each in configs):
            yield f"a stride-1 window one element wider, {dtype} {op}", 3, wider, narrower

    pools = {"avg 3x3": AVG_3X3, "max 3x3 stride 2": MAX_3X3, "avg 2x2": AVG_2X2}
    for dtype, name in itertools.product(("uint8", "float32"), pools):
        plain = Layer(shape, dtype, pools[name])
        yield f"NCHW, {dtype} {name}", 8, replace(plain, layout="NCHW", memory="NCHW"), plain
    plain = Layer(shape, "float32", MAX_3X3)
    yield "an NCHW view of channels-last memory", 2, replace(plain, layout="NCHW"), plain

    plain = Layer(shape, "int8", AVG_2X2, quant=QUANT).with_options(out_quant=OTHER_QUANT)
    summed = Layer(shape, "int8", PoolConfig("sum", 2)).with_options(out_dtype="int32")
    per_channel = QuantParams(np.linspace(0.02, 0.09, shape[-1]), axis=3)
    yield "int8 to float32", 3, plain.with_options(out_dtype="float32"), plain
    yield "an int8 sum to int32", 3, summed, plain
    yield "per-channel scales", 4, replace(plain, quant=per_channel), plain

    plain = Layer(shape, "int16", AVG_2X2, quant=QUANT)
    yield "int16 as LiteRT rounds it", 5, plain.with_options(runtime="tflite"), plain
    yield "int16 to another scale", 5, plain.with_options(out_quant=OTHER_QUANT), plain

    plain = Layer(shape, "float32", AVG_2X2)
    yield "float32 `l2`", 4, replace(plain, config=PoolConfig("l2", 2)), plain
    yield "float64", 4, replace(plain, dtype="float64"), plain


def conversions(shape: Shape) -> Iterator[tuple[str, Call, Call]]:
    """Each kind with qpool's call and the peer's."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    ours = partial(qpool.quantize, x, QUANT, "int8")
    theirs = partial(torch.quantize_per_tensor, torch.from_numpy(x), SCALE, 0, torch.qint8)
    yield "`quantize`, over PyTorch's", ours, theirs
    back = partial(qpool.dequantize, ours(), QUANT)
    yield "`dequantize`, over PyTorch's", back, theirs().dequantize


def session_set_up() -> Call:
    """Starts an ONNX Runtime session for a quantized 3x3 average."""
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "scale", "zero"], ["real"]),
        helper.make_node("AveragePool", ["real"], ["pooled"], kernel_shape=(3, 3), pads=(1,) * 4),
        helper.make_node("QuantizeLinear", ["pooled", "scale", "zero"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(end, TensorProto.UINT8, (1, 64, 28, 28)) for end in "xy")
    constants = [
        numpy_helper.from_array(np.array(SCALE, np.float32), "scale"),
        numpy_helper.from_array(np.array(0, np.uint8), "zero"),
    ]
    graph = helper.make_graph(nodes, "average", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return partial(onnxruntime.InferenceSession, model.SerializeToString(), options)


def plans(shape: Shape) -> Iterator[tuple[str, Call, Call]]:
    """The same for planning. No scale comes twice, so that no cache can answer."""
    scales = itertools.count(SCALE, 1e-4)

    def plan(config: PoolConfig, out_quant: QuantParams | None = None) -> object:
        src = TensorInfo(shape, "uint8", quant=QuantParams(next(scales)))
        return qpool.PoolingLayer(src, config, out_quant=out_quant)

    for name, call in {
        "avg 3x3": partial(plan, AVG_3X3),
        "a global average to another scale": partial(
            plan, PoolConfig("avg", "global"), OTHER_QUANT
        ),
    }.items():
        yield f"planning {name}, over a session's set-up", call, session_set_up()


def findings(seed: int) -> Iterator[Finding]:
    rng = np.random.default_rng(seed)
    for channels, (least, greatest) in PLANES.items():
        side = int(rng.integers(least, greatest, endpoint=True))
        shape = (1, side, side, channels)
        for kind, limit, changed, plain in changes(shape):
            yield Finding(kind, cost_ratio(changed, plain), limit, shape)
    for kind, ours, theirs in (*conversions(shape), *plans(shape)):  # on the large plane
        yield Finding(kind, time_ratio(ours, theirs), PEER_LIMIT, shape)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3), help="default: 0 1 2")
    seeds = parser.parse_args().seeds
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*deprecated")  # PyTorch's quantized tensors

    worst: dict[str, Finding] = {}
    for finding in itertools.chain.from_iterable(map(findings, seeds)):
        if finding.kind not in worst or finding.ratio > worst[finding.kind].ratio:
            worst[finding.kind] = finding
    print("| change | worst cost | limit | on |\n| --- | ---: | ---: | --- |")
    for kind, ratio, limit, shape in worst.values():
        print(f"| {kind} | {ratio:.2f} | {limit} | {'x'.join(map(str, shape[1:]))} |")
    over = [finding.kind for finding in worst.values() if finding.ratio > finding.limit]
    print(f"\n{len(over)} of {len(worst)} kinds are over their limit", *over, sep="; ")
    return 1 if over else 0


if __name__ == "__main__":
    sys.exit(main())
