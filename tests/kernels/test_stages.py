"""Which output stage the fitter picks.

A table gives the right bytes for any layer, so only this notices if a fast stage stops fitting.
"""

from fractions import Fraction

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
        (stages.DivideStage, "int32", 6, SMALL, {"runtime": "onednn"}),
        (stages.MultiplyHighStage, "uint8", 6, PoolConfig("avg", 3), {}),
        (stages.MultiplyHighStage, "uint8", 6, SMALL, {"runtime": "tflite"}),
        (stages.MultiplyHighEvenStage, "uint8", 6, SMALL, {}),
        (stages.MultiplyHighEvenStage, "int8", 6, SMALL, {}),
        (stages.FixedLineStage, "uint8", 6, SMALL, RESCALED),
        (stages.FixedLineStage, "int8", 6, PoolConfig("avg", 3), {"runtime": "mnn-arm"}),
        (stages.FloatLineStage, "uint8", 6, SMALL, {"out_quant": QuantParams(0.2, 1)}),
        (stages.FixedLineStage, "int8", 6, PoolConfig("max", 2), RESCALED),
        (stages.FixedLineStage, "int8", 6, SMALL, {"runtime": "tflite"}),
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

    def record(*arguments, **named):
        picked[:] = stages_for(*arguments, **named)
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


@pytest.mark.parametrize("seed", range(40))
def test_a_fixed_line_is_right_on_every_sum(seed):
    rng = np.random.default_rng(seed)
    taps, (zero, out_zero) = int(rng.choice([2, 4, 9, 25, 49])), rng.integers(0, 256, 2).tolist()
    scale, out_scale = rng.uniform(0.05, 0.1, 2).astype(np.float32).tolist()
    sums = np.resize(np.arange(255 * taps + 1), (4 * taps + 1, 1, 64))
    x = (sums - 255 * np.arange(taps)[:, None]).clip(0, 255).astype(np.uint8)
    src = TensorInfo(x.shape, x.dtype, "NWC", QuantParams(scale, zero))
    y = qpool.PoolingLayer(src, GLOBAL, out_quant=QuantParams(out_scale, out_zero))(x)
    slope = Fraction(scale) / Fraction(out_scale) / taps
    want = [round((total - taps * zero) * slope) + out_zero for total in sums.ravel().tolist()]
    np.testing.assert_array_equal(y.ravel(), np.clip(want, 0, 255))


@pytest.mark.parametrize("channels", [1, 3, 19])
@pytest.mark.parametrize(
    ("kernel", "stride"), [(1, 2), (2, 2), (3, 1), (3, 2), (7, 1), (7, 7), (17, 2), (21, 21)]
)
def test_every_row_wraps_and_rounds_a_mean_in_float32(kernel, stride, channels):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 21, 21, channels), np.int32)
    x[1], x[2] = x[1] >> 12, 2**31 - 1  # which rounds up to what no int32 holds
    src, config = TensorInfo(x.shape, x.dtype), PoolConfig("avg", kernel, stride=stride)
    want = UnfittedLayer(src, config, runtime="onednn")(x)
    assert qpool.PoolingLayer(src, config, runtime="onednn").implementation != "generic"
    for row in qpool.implementations():
        try:
            layer = qpool.PoolingLayer(src, config, runtime="onednn", implementation=row)
        except ValueError as error:
            assert "does not support" in str(error)  # noqa: PT017
        else:
            np.testing.assert_array_equal(layer(x), want, strict=True, err_msg=row)
