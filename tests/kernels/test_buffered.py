"""The loop "buffered", where its quick arithmetic is nearest to going wrong."""

from fractions import Fraction

import cases
import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.runtimes import Formula, Runtime, rounding

ROWS = [row for row in qpool.implementations() if row.startswith("buffered")]
each_row = pytest.mark.parametrize("row", ROWS)


def check(row, x, config, quant=None, **options):
    case = cases.Case(x, TensorInfo(x.shape, x.dtype, "NWC", quant), config, options)
    case.check(case.layer(implementation=row)(x))


def windows_with_totals(totals, cells):
    """An int16 input of one window, with a channel for each total."""
    return ((totals + np.arange(cells)[:, None]) // cells).astype(np.int16)[None]


@each_row
@pytest.mark.parametrize("side", [-1, 1])
def test_a_quotient_a_hair_from_a_half_goes_to_its_own_side(row, side):
    out_scales = 2**23 + 1 + 2 * np.arange(40)
    scale = 2**23 - 15
    # total * scale / out_scale is then 1 / (2 * out_scale) from a half.
    residues = [(each + side) // 2 * pow(scale, -1, each) % each for each in out_scales.tolist()]
    x = (np.array(residues) + 200 * out_scales).astype(np.int32).reshape(1, 1, -1)
    out_quant = QuantParams(tuple(out_scales.tolist()), (1,) * 40, axis=2)
    check(row, x, PoolConfig("sum", 1), QuantParams(scale), out_quant=out_quant)


@each_row
@pytest.mark.parametrize("cells", [6, 14, 98, 1030])
@pytest.mark.parametrize("out_dtype", ["int8", "int16", "int32"])
def test_a_tie_goes_to_even_whatever_the_reciprocal(row, cells, out_dtype):
    x = windows_with_totals(np.arange(-45, 45) * cells + cells // 2, cells)
    options = {"out_dtype": out_dtype, "out_quant": QuantParams(0.1, 1)}
    check(row, x, PoolConfig("avg", cells), QuantParams(0.1), **options)


@each_row
def test_a_root_that_is_a_tie_goes_to_even(row):
    x = np.zeros((1, 36, 85), np.uint8)
    x[0, 0] = 3 * np.arange(85)
    check(row, x, PoolConfig("rms", 36))


@each_row
@pytest.mark.parametrize(("dtype", "tiny"), [("float32", 1e-25), ("float64", 1e-170)])
@pytest.mark.parametrize("op", ["l2", "rms"])
def test_one_window_whose_squares_underflow_keeps_its_size(row, dtype, tiny, op):
    x = np.ones((1, 4, 37), dtype)
    x[0, :, 20] = tiny
    src = TensorInfo(x.shape, dtype, "NWC")
    y = qpool.PoolingLayer(src, PoolConfig(op, 4), implementation=row)(x)
    wanted = x[:, :1] * (2 if op == "l2" else 1)
    np.testing.assert_allclose(y, wanted, rtol=cases.FLOAT_BOUNDS[dtype])


@each_row
@pytest.mark.parametrize("cells", [6, 7, 13, 500])
def test_float64_keeps_its_bound_when_every_addition_rounds_down(row, cells):
    x = np.full((1, cells, 9), 0.99 * 2.0**-53)
    x[0, 0] = 1
    src = TensorInfo(x.shape, x.dtype, "NWC")
    y = qpool.PoolingLayer(src, PoolConfig("sum", cells), implementation=row)(x)
    assert abs(Fraction(y[0, 0, 8]) - sum(map(Fraction, x[0, :, 8]))) < 1e-15


class Averages(Runtime):
    def __init__(self, formula):
        self.formula = formula

    def arithmetic(self, layer):
        return self.formula


def ties_away(windows):
    return rounding.divide_ties_away(windows.total, windows.divisor)


FUNCTIONS = {
    "away": ties_away,
    "up": lambda w: (2 * w.total + w.divisor) // (2 * w.divisor),
    "down": lambda w: -((w.divisor - 2 * w.total) // (2 * w.divisor)),
    "even": lambda w: np.rint(w.total / w.divisor),
    "floor": lambda w: w.total // w.divisor,
    "truncated": lambda w: np.trunc(w.total / w.divisor),
    # One step, far from the ends and from 0, comes a total late.
    "late": lambda w: ties_away(w) - (w.total == 12345 * w.divisor - w.divisor // 2),
}


def assert_follows(row, formula, cells):
    totals = np.arange(-32768 * cells, 32767 * cells + 1)
    x = windows_with_totals(totals, cells).transpose(2, 1, 0).reshape(1, -1, 1)
    src, runtime = TensorInfo(x.shape, x.dtype, "NWC"), Averages(formula)
    layer = qpool.PoolingLayer(src, PoolConfig("avg", cells), runtime=runtime, implementation=row)
    wanted = formula.function(qpool.runtimes.Windows(totals, cells, cells, 0))
    np.testing.assert_array_equal(layer(x).ravel(), wanted)


@each_row
@pytest.mark.parametrize("never_falls", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_int16_formula_is_followed_on_every_total(row, name, never_falls):
    assert_follows(row, Formula(FUNCTIONS[name], never_falls=never_falls), cells=6)


@each_row
@pytest.mark.parametrize("cells", [6, 20])
def test_a_formula_may_differ_between_its_steps(row, cells):
    assert_follows(row, Formula(lambda w: ties_away(w) - 9 * (w.total == 12345 * cells)), cells)


@pytest.mark.parametrize("runtime", ["tflite", "tflite-micro", "cmsis-nn", "tosa"])
@pytest.mark.parametrize(("width", "can_wrap"), [(3, False), (257, True)])
def test_a_built_in_formula_says_rightly_whether_it_falls(monkeypatch, runtime, width, can_wrap):
    formulas, model = [], qpool.runtimes.get(runtime)
    arithmetic = type(model).arithmetic

    def record(self, layer):
        formulas.append(arithmetic(self, layer))
        return formulas[-1]

    monkeypatch.setattr(type(model), "arithmetic", record)
    src = TensorInfo((1, width, width, 1), "int16", quant=QuantParams(0.1))
    assert qpool.Deployment(qpool.LayerSpec(src, PoolConfig("avg", "global")), model).plan
    cells = width * width
    totals = np.linspace(-32768 * cells, 32767 * cells, 600_000).astype(np.int64)
    outputs = formulas[-1].function(qpool.runtimes.Windows(totals, cells, cells, 0))
    assert formulas[-1].never_falls == (np.diff(outputs) >= 0).all() == (not can_wrap)


@pytest.mark.parametrize("config", [PoolConfig("avg", 3, padding=1), PoolConfig("max", 2)])
@pytest.mark.parametrize("out_quant", [None, QuantParams(0.031)])
def test_int16_planes_keep_a_runtimes_bytes(config, out_quant):
    x = np.random.default_rng(0).integers(-32768, 32768, (2, 37, 12, 11), np.int16)
    src = TensorInfo(x.shape, x.dtype, "NCHW", QuantParams(0.05))
    options = {"runtime": "onnxruntime-qdq", "out_quant": out_quant}
    layer = qpool.PoolingLayer(src, config, **options)
    assert layer.implementation != "generic" or not ROWS
    generic = qpool.PoolingLayer(src, config, **options, implementation="generic")
    np.testing.assert_array_equal(layer(x), generic(x), strict=True)
