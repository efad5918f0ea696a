"""The compiled kernels for a `FloatPool` give the bytes of its NumPy definition."""

import numpy as np
import pytest

import qpool
from qpool.runtimes import FloatPool, Runtime
from qpool.runtimes.rounding import sum_in_order

POOLS = {
    "row-major": FloatPool(),
    "reciprocal": FloatPool(quantize="reciprocal"),
    "reciprocals": FloatPool(divide="reciprocal", quantize="reciprocal"),
    "fused": FloatPool(divide="weigh-fused", quantize="reciprocal-away"),
    "lanes": FloatPool("four-lanes", quantize="reciprocal-fused"),
    "trees": FloatPool("trees-of-nine", divide="reciprocal", dequantize="scale-first"),
    "tail": FloatPool("by-column", tail=(5, FloatPool(divide="by-axis", quantize="ties-away"))),
    "backwards": FloatPool(lambda terms: sum_in_order(terms[:, ::-1])),
    # On objects, which is how an order is traced, NumPy's `sum` takes another order.
    "pairwise": FloatPool(lambda terms: np.ascontiguousarray(terms).sum(axis=1)),
    "in-float64": FloatPool(lambda terms: np.float32(terms.astype(np.float64).sum(axis=1))),
}
WINDOWS = [
    qpool.PoolConfig("avg", 2),
    qpool.PoolConfig("avg", (3, 4), stride=(1, 2), padding=1),
    qpool.PoolConfig("avg", 3, stride=2, padding=1, count_include_pad=True, activation="relu"),
    qpool.PoolConfig("avg", "global"),
]


def layer_for(pool, src, config, out_quant, implementation=None):
    runtime = type("Floats", (Runtime,), {"arithmetic": lambda self, layer: pool})()
    options = {"out_quant": out_quant, "runtime": runtime, "implementation": implementation}
    options["threads"] = 1 if implementation == "generic" else 3
    return qpool.PoolingLayer(src, config, **options)


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize(("dtype", "layout"), [("int8", "NHWC"), ("uint8", "NCHW")])
def test_every_row_gives_the_definitions_bytes(name, dtype, layout):
    rng, limits, rows = np.random.default_rng(0), np.iinfo(dtype), set()
    for config, ratio in zip(WINDOWS * 2, (1, 1.5, 4.5, 12, 2, 3, 9, 0.8), strict=True):
        scale, zero_points = rng.uniform(0.01, 0.3), rng.integers(-20, 20, 2) + limits.min + 128
        quant = qpool.QuantParams(scale, int(zero_points[0]))
        out_quant = qpool.QuantParams(scale / ratio, int(zero_points[1]))
        shape = (5, 6, 8, 37) if layout == "NHWC" else (5, 37, 6, 8)
        x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        parts = POOLS[name], qpool.TensorInfo(shape, dtype, layout, quant), config, out_quant
        expected = layer_for(*parts, "generic")(x)
        for row in qpool.implementations():
            try:
                layer = layer_for(*parts, row)
            except qpool.InputError:
                continue
            rows.add(row)
            assert np.array_equal(layer(x), expected), (row, config)
    assert ("settled" in rows) == (name != "fused")
