"""Where ONNX Runtime's order of addition is not known, a window of two terms has known bytes."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import qpool

onnxruntime.disable_telemetry_events()

SHAPE = (1, 40, 6, 10)
POOLS = {
    "mean": "pooled = ReduceMean<axes = [2, 3]>(real)",
    "rows": "pooled = ReduceMean<axes = [2]>(real)",
    "columns": "pooled = ReduceMean<axes = [3]>(real)",
    "two steps": "part = ReduceMean<axes = [3]>(real) pooled = ReduceMean<axes = [2]>(part)",
    "rows first": "part = ReduceMean<axes = [2]>(real) pooled = ReduceMean<axes = [3]>(part)",
    "sum and Div": "part = ReduceSum(real, plane) pooled = Div(part, cells)",
    "sum and Mul": "part = ReduceSum(real, plane) pooled = Mul(part, share)",
}
HALF_POOLS = {
    "global": "pooled = GlobalAveragePool(real)",
    "windowed": "pooled = AveragePool<kernel_shape = [6, 10]>(real)",
    "mean": "pooled = ReduceMean(real, plane)",
}
CASES = [
    *(pytest.param(pool, "float32", 17, id=name) for name, pool in POOLS.items()),
    *(pytest.param(pool, "float16", 19, id=f"half {name}") for name, pool in HALF_POOLS.items()),
]
ZERO_POINT = 7


def model_of(pool, scale, opset):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : {opset}]>
        net (int8{list(SHAPE)} x) => (y) <int8 z = {{{ZERO_POINT}}}, int64[2] plane = {{2, 3}}>
        {{ real = DequantizeLinear(x, s, z) {pool} y = QuantizeLinear(pooled, s, z) }}""")
    for name, value in {"s": scale, "cells": 60, "share": 1 / 60}.items():
        if name == "s" or name in pool:
            constant = onnx.numpy_helper.from_array(np.array(value, scale.dtype), name)
            model.graph.initializer.append(constant)
    return model.SerializeToString()


def two_cell_input(rng):
    """In each channel, two cells whose sum is a tie for the plane, and for a row or column too."""
    planes = np.zeros((SHAPE[1], SHAPE[2] * SHAPE[3]), int)
    planes[:, 0] = rng.integers(-30, 30, len(planes))
    planes[:, 1] = rng.choice([-90, -30, -15, 15, 30, 90], len(planes)) - planes[:, 0]
    return (rng.permuted(planes, axis=1) + ZERO_POINT).astype(np.int8).reshape(SHAPE)


@pytest.mark.parametrize(("pool", "floats", "opset"), CASES)
def test_two_terms_give_the_real_bytes_and_a_real_difference(pool, floats, opset):
    rng, differences = np.random.default_rng(0), 0
    for scale in rng.uniform(0.01, 0.3, 4).astype(floats):
        content = model_of(pool, scale, opset)
        session = onnxruntime.InferenceSession(content)
        ours = qpool.Deployment(qpool.models.read(content)[0], "onnxruntime")
        spec = ours.spec
        for _ in range(10):
            x = two_cell_input(rng)
            np.testing.assert_array_equal(ours.run(x), session.run(None, {"x": x})[0])

        found = qpool.equivalent(spec.src, spec.config, ours, "exact", convert=True)
        if found.verdict == "different":
            (real,) = session.run(None, {"x": found.counterexample})
            exact = qpool.Deployment(spec, "exact").run(found.counterexample)
            assert real[found.index] != exact[found.index]
            differences += 1
    assert differences
