from fractions import Fraction

import numpy as np
import pytest
from cases import cases
from hypothesis import given, settings
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig, QuantParams, compare, explain, identify
from qpool.runtimes import Runtime

QUANT, AVERAGE = QuantParams(0.1, -128), PoolConfig("avg", 2)
X = np.random.default_rng(0).integers(-128, 128, (2, 12, 12, 8), np.int8)


def test_compare_measures_what_pool_gives():
    result = compare(X, AVERAGE, quant=QUANT)
    exact, litert = (
        qpool.pool(X, AVERAGE, quant=QUANT, runtime=r).astype(int) for r in ("exact", "tflite")
    )
    real = (X + 128.0).reshape(2, 6, 2, 6, 2, 8).mean(axis=(2, 4))
    assert list(result) == list(qpool.runtimes.names())
    assert result["tflite"].differing == np.mean(litert != exact) > 0
    assert (result["tflite"].max_steps, result["tflite"].bias) == (1, np.mean(litert - exact))
    assert result["tflite"].sqnr_db == pytest.approx(
        10 * np.log10(np.sum(real**2) / np.sum((litert + 128 - real) ** 2))
    )
    assert ["tflite", "tflite-xnnpack"] in (group[:2] for group in result.groups)
    assert result["mxnet"].differing is None
    assert f"mxnet refuses: {result['mxnet'].refusal}" in str(result)


def test_names_stay_text():
    class Odd(Runtime):
        name = "<script>\x1b[2J"

    result = compare(X, AVERAGE, runtimes=[Odd()])
    assert "&lt;script&gt;" in result._repr_html_()
    assert "\\x1b[2J" in str(result)


def test_compare_takes_other_shapes_nan_and_no_data():
    config = PoolConfig("max", 2, padding=1, ceil_mode=True)
    result = compare(np.full((1, 7, 7, 1), np.nan, np.float32), config)
    assert result["torch"].differing == 0
    assert result["mxnet"].output is None
    assert "NaN" in result["mxnet"].unknown
    result = compare(np.ones((1, 7, 7, 1), np.int8), config, quant=QUANT)
    assert (result["acl"].differing, result["acl"].output.shape) == (1, (1, 5, 5, 1))
    assert "shape (1, 5, 5, 1)" in str(result)
    assert compare(X[:0], AVERAGE)["exact"].differing == 0


@pytest.mark.parametrize("layouts", [("NHWC", "NDHWC"), ("NCHW", "NCDHW")])
@pytest.mark.parametrize(
    "lacks",
    [("explicit padding", "ceil_mode"), ("same padding", "asymmetric padding", "activation")],
)
def test_a_converted_layer_means_the_same(layouts, lacks):
    narrow = type("Narrow", (Runtime,), {"layouts": layouts, "lacks": lacks})()
    translated = []

    @settings(max_examples=60)
    @given(cases(dtypes=["uint8", "int16"], channels=[1, 3]))
    def check(case):
        options = {"layout": case.src.layout, "quant": case.src.quant, "convert": True}
        result = compare(case.x, case.config, runtimes=[narrow], **options)["custom"]
        if not result.refusal:
            assert result.differing == 0
            translated.extend(result.translations)

    check()
    assert len(translated) > 10


def test_explain_traces_a_tie():
    x = np.array([2, 3, 2, 3], np.int8).reshape(1, 2, 2, 1)
    traced = explain(x, AVERAGE, (0, 0, 0, -1), quant=QuantParams(0.5, 0))
    assert (traced.window.tolist(), traced.total, traced.divisor) == ([[2, 3], [2, 3]], 10, 4)
    assert traced.exact_value == Fraction(5, 2)
    assert (traced.results["exact"].value, traced.results["exact"].step) == (2, None)
    assert (traced.results["tflite"].value, traced.results["tflite"].step) == (3, "rounding")
    assert "tie up" in str(traced)


@pytest.mark.parametrize(
    ("config", "out_quant", "runtime", "step"),
    [
        (
            PoolConfig("avg", 3, stride=2, padding=1, ceil_mode=True, count_include_pad=True),
            None,
            "onnxruntime",
            "divisor",
        ),
        (
            PoolConfig("avg", 3, stride=1, padding=1, count_include_pad=True),
            None,
            "onednn",
            "padding",
        ),
        (AVERAGE, QuantParams(0.2, -128), "tflite", "scaling"),
        (AVERAGE, None, "onnxruntime", "sum"),
        (PoolConfig("max", 2), None, "mnn", "maximum"),
        (PoolConfig("max", 3, stride=1, dilation=2, padding=1), None, "torch-qnnpack", "window"),
    ],
)
def test_explain_names_the_step(config, out_quant, runtime, step):
    x, quant = (X.view(np.uint8), QuantParams(0.1, 0)) if "qnnpack" in runtime else (X, QUANT)
    options = {"quant": quant, "out_quant": out_quant}
    theirs, exact = (
        qpool.pool(x, config, runtime=name, **options).astype(int) for name in (runtime, "exact")
    )
    index = np.unravel_index(np.abs(theirs - exact).argmax(), exact.shape)
    outcome = explain(x, config, index, runtimes=runtime, **options).results[runtime]
    assert (outcome.value, outcome.step) == (theirs[index], step)


@settings(max_examples=60)
@given(cases(ops=["max", "avg", "sum"], dtypes=["int8", "int32"], channels=[1, 3]), st.data())
def test_the_exact_value_rounds_to_exacts_result(case, data):
    options = {"layout": case.src.layout, "quant": case.src.quant}
    config = PoolConfig(**{**vars(case.config), "activation": None})
    y = qpool.pool(case.x, config, **options)
    index = tuple(data.draw(st.integers(0, size - 1)) for size in y.shape)
    value, limits = explain(case.x, config, index, **options).exact_value, np.iinfo(y.dtype)
    assert abs(min(max(value, limits.min), limits.max) - int(y[index])) <= Fraction(1, 2)


@pytest.mark.parametrize("index", [(0, 0, 0), (0, 6, 0, 0), 3])
def test_a_bad_index_names_the_outputs_shape(index):
    with pytest.raises(ValueError, match=r"\(2, 6, 6, 8\)"):
        explain(X, AVERAGE, index)


@pytest.mark.parametrize("runtime", ["exact", "acl", "mnn", "tflite", "onnxruntime"])
def test_identify_lists_all_that_give_the_bytes(runtime):
    y = qpool.pool(X, AVERAGE, quant=QUANT, runtime=runtime)
    (group,) = [g for g in compare(X, AVERAGE, quant=QUANT, runtimes="all").groups if runtime in g]
    assert identify(X, y, AVERAGE, quant=QUANT).matches == group
    assert identify(X, y.ravel(), AVERAGE, quant=QUANT).matches == group


def test_identify_finds_the_pattern():
    def pattern(y, config):
        result = identify(X, y, config, quant=QUANT)
        assert not result.matches
        return result.pattern

    sums = X.astype(int).reshape(2, 6, 2, 6, 2, 8).sum(axis=(2, 4))
    to_odd = np.where(sums % 4 == 2, sums // 4 | 1, (sums + 2) // 4).astype(np.int8)
    assert pattern(to_odd, AVERAGE) == "ties only; always -1"  # against the runtimes that round up
    config = PoolConfig("avg", 3, stride=1, padding=1)
    right = qpool.pool(X, config, quant=QUANT)
    borders, channels = right.copy(), right.copy()
    borders[:, 0] ^= 4
    channels[..., 6:] ^= 4
    assert pattern(borders, config) == "borders only"
    assert pattern(channels, config) == "some channels only (6, 7)"
    assert pattern(right + 3, config) == "always +3"
    assert "layout" in pattern(right.transpose(0, 3, 1, 2).ravel(), config)
    assert "shape" in pattern(right[:, 1:], config)


def test_identify_allows_floats_their_rounding():
    x = np.random.default_rng(1).normal(size=(1, 9, 9, 4)).astype(np.float32)
    y = x.reshape(1, 3, 3, 3, 3, 4).mean(axis=(2, 4))
    assert "tflite" in identify(x, y, PoolConfig("avg", 3)).matches
    assert not identify(x, y * np.float32(1.001), PoolConfig("avg", 3)).matches


def test_identify_sees_bytes_read_with_the_wrong_sign():
    y = qpool.pool(X, AVERAGE, quant=QUANT).view(np.uint8)
    found = identify(X, y, AVERAGE, quant=QUANT)
    assert (found.matches, found.pattern) == ([], "int8 bytes read as uint8")
    assert "exact" in found.nearest
