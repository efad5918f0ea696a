"""Which output stage the fitter picks.

A table gives the right bytes for any layer, so only this notices if a fast stage stops fitting.
"""

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool._dispatch import stages, steps, vectors
from qpool._execution.layer import UnfittedLayer

pytestmark = pytest.mark.skipif(
    qpool.build_info().enabled_isas == ("baseline",), reason="only vector loops have stages"
)
QUANT = QuantParams(0.1, 4)
RESCALED = {"out_quant": QuantParams(0.13, 1)}
# No line follows two roundings.
ROUNDS_TWICE = {"runtime": "tflite", **RESCALED}
MEAN = PoolConfig("mean", "global")
SMALL, GLOBAL = PoolConfig("avg", 2), PoolConfig("avg", "global")


# A global window of 18x18 is too large for 16-bit lanes, so its totals are doubles.
@pytest.mark.parametrize(
    ("wanted", "dtype", "size", "config", "options"),
    [
        (stages.IdentityStage, "uint8", 6, PoolConfig("max", 2), {}),
        (stages.DivideStage, "int16", 6, SMALL, {}),
        (stages.DivideStage, "int32", 6, GLOBAL, {}),
        (stages.MultiplyHighStage, "uint8", 6, PoolConfig("avg", 3), {}),
        (stages.MultiplyHighStage, "uint8", 6, SMALL, {"runtime": "tflite"}),
        (stages.MultiplyHighEvenStage, "uint8", 6, SMALL, {}),
        (stages.MultiplyHighEvenStage, "int8", 6, SMALL, {}),
        (stages.FloatLineStage, "uint8", 6, SMALL, RESCALED),
        (stages.FloatLineStage, "int8", 6, PoolConfig("max", 2), RESCALED),
        (stages.FloatLineStage, "int8", 6, SMALL, {"runtime": "tflite"}),
        (stages.LookupStage, "int8", 6, MEAN, ROUNDS_TWICE),
        (stages.DoubleLineStage, "uint8", 18, GLOBAL, {}),
        (stages.DoubleLineStage, "int8", 18, GLOBAL, RESCALED),
        (stages.ThresholdStage, "int8", 18, MEAN, ROUNDS_TWICE),
        (stages.OrderedStage, "uint8", 6, SMALL, {"runtime": "onnxruntime"}),
    ],
)
def test_the_fitter_picks_the_fastest_stage_that_is_right(
    monkeypatch, wanted, dtype, size, config, options
):
    picked, stages_for = [], vectors.stages_for

    def record(*arguments):
        picked[:] = stages_for(*arguments)
        return picked

    monkeypatch.setattr(vectors, "stages_for", record)
    src = TensorInfo((1, size, size, 70), dtype, quant=QUANT)
    layer = qpool.PoolingLayer(src, config, **options)
    assert [type(stage) for stage in picked] == [wanted]

    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, src.shape, dtype, endpoint=True)
    want = UnfittedLayer(src, config, **options)(x)
    np.testing.assert_array_equal(layer(x), want, strict=True)
    generic = qpool.PoolingLayer(src, config, **options, implementation="generic")
    np.testing.assert_array_equal(generic(x), want, strict=True)


@pytest.mark.parametrize("dip", [40, steps._SUMS_AT_ONCE])
def test_a_formula_that_falls_at_one_total_is_not_fitted(dip):
    class Dips(qpool.runtimes.Runtime):
        def arithmetic(self, layer):
            return qpool.runtimes.Formula(lambda w: (w.total + 200) // 200 - 2 * (w.total == dip))

    x = np.zeros((1, 100, 70), np.uint8)
    x[0, : dip // 200], x[0, -1] = 200, dip % 200
    x[0, -1, 1] += 1
    y = qpool.PoolingLayer(TensorInfo(x.shape, x.dtype, "NWC"), GLOBAL, runtime=Dips())(x)
    assert y[0, 0, :2].tolist() == [max(dip // 200 - 1, 0), dip // 200 + 1]
