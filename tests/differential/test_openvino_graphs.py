"""What qpool claims of a pool among other operators holds on OpenVINO, where that is installed."""

import os

import numpy as np
import onnx.parser
import pytest
from model_files import write_tflite

import qpool
from qpool._analysis.sweep import WindowFunction

os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # which the name stands for
openvino = pytest.importorskip("openvino")

POOLS = {
    "max": "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(d)",
    "average": "AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(d)",
    "padded": "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(d)",
    "global": "GlobalAveragePool(d)",
    "mean": "ReduceMean(d, plane)",
}
BRANCHES = {
    "a chain": "Conv(y, W)",
    "at the input": "Conv(d, W)",
    "at the output": "Add(f, y)",
    "into a Concat": "Concat<axis = 1>(f, y)",
}


def run(model, x):
    core = openvino.Core()
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return (
        core.compile_model(core.read_model(model), "CPU", options)
        .create_infer_request()
        .infer(x)[0]
    )


def assert_within_bounds(node, x, y):
    """`y` has its channels last."""
    deployed = qpool.Deployment(node, "openvino")
    y = y.reshape(*deployed.counts, -1)
    for *position, channel in np.ndindex(y.shape):
        function = WindowFunction(deployed, position, channel)
        window = function.window.view(x, node.src.layout)[0, ..., channel]
        low, high = function.of_windows(window.reshape(1, -1).astype(np.int64))
        assert low <= y[*position, channel] <= high


@pytest.mark.parametrize("branch", BRANCHES)
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("seed", range(3))
def test_a_pool_between_convolutions_that_change_nothing(seed, pool, branch):
    rng = np.random.default_rng(seed)
    s, z = np.float32(rng.uniform(0.01, 0.2)), int(rng.integers(-128, 127))
    t = s if pool == "max" else np.float32(s * rng.uniform(0.4, 1))
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 19]>
        net (float[1, 32, 6, 6] x) => (float[N, C, H, W] y, float[N, D, I, J] side)
        <float s = {{{s}}}, float t = {{{t}}}, int8 z = {{{z}}}, float one = {{1}},
         int8 zero = {{0}}, int64[2] plane = {{2, 3}}> {{
        W = DequantizeLinear(identity, one, zero)
        a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = Conv(b, W)
        q = QuantizeLinear(c, s, z)  d = DequantizeLinear(q, s, z)  p = {POOLS[pool]}
        e = QuantizeLinear(p, t, z)  f = DequantizeLinear(e, t, z)  g = Conv(f, W)
        h = QuantizeLinear(g, t, z)  y = DequantizeLinear(h, t, z)  i = {BRANCHES[branch]}
        j = QuantizeLinear(i, s, z)  side = DequantizeLinear(j, s, z) }}""")
    identity = np.eye(32, dtype=np.int8).reshape(32, 32, 1, 1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(identity, "identity"))
    x = rng.integers(-128, 127, (1, 32, 6, 6), np.int8)
    y = np.rint(run(model.SerializeToString(), (x - np.float32(z)) * s) / t) + z
    assert_within_bounds(qpool.models.read(model)[0], x, np.moveaxis(y, 1, -1))


@pytest.mark.parametrize("op", ["MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN"])
@pytest.mark.parametrize("seed", range(3))
def test_a_tflite_file(seed, op, tmp_path):
    rng, shape = np.random.default_rng(seed), (1, 6, 6, 32)
    quant = float(rng.uniform(0.01, 0.2)), int(rng.integers(-128, 127))
    path = write_tflite(tmp_path / "m.tflite", op=op, shape=shape, quant=quant)
    x = rng.integers(-128, 127, shape, np.int8)
    assert_within_bounds(qpool.models.read(path)[0], x, run(str(path), x))
