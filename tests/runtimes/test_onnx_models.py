"""ONNX Runtime's three names and OpenVINO. Each literal output is the real library's."""

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.runtimes import CellFormula, Cells, Formula, OrderedSum, Windows

Q, FINER = QuantParams(0.5), QuantParams(0.25)
AVG, MAX = PoolConfig("avg", 2), PoolConfig("max", 2)
GLOBAL = PoolConfig("avg", "global")


def row(values, dtype="uint8", channels=1):
    return np.tile(np.array(values, dtype), (1, channels, 1))


def prepared(x, config, runtime, quant=None, **options):
    src = TensorInfo(x.shape, x.dtype, "NCW", quant)
    return qpool.PoolingLayer(src, config, runtime=runtime, **options)


def deployed(x, config, runtime, quant=None, **options):
    spec = qpool.LayerSpec(TensorInfo(x.shape, x.dtype, "NCW", quant), config, **options)
    return qpool.Deployment(spec, runtime)


def warnings_of(layer):
    """Each code, and whether it is imitated."""
    return {problem.code: problem.imitated for problem in layer.status.problems}


@pytest.mark.parametrize("runtime", ["onnxruntime", "onnxruntime-arm", "onnxruntime-qdq"])
@pytest.mark.parametrize("counted", [False, True])
def test_a_float_average_does_not_read_what_same_crops(runtime, counted):
    x = row(range(9), "float32", channels=2)
    options = {"dilation": 2, "padding": "same_lower", "ceil_mode": True}
    config = PoolConfig("avg", 2, stride=3, count_include_pad=counted, **options)
    layer = prepared(x, config, runtime)
    assert layer(x).tolist() == [[[1, 4, 6]] * 2]
    assert warnings_of(layer) == {"same-differs": True}


@pytest.mark.parametrize(
    ("runtime", "out_scale", "want", "warned"),
    [
        ("onnxruntime", 1e-7, [-128, -128, 5, 127, 127, 127], {}),
        ("onnxruntime", 1e-9, [-128, -128, 5, 127, -128, -128], {"result-overflows": True}),
        ("onnxruntime", 1e-12, [-128, -128, 5, -128, -128, -128], {"result-overflows": True}),
        ("onnxruntime-arm", 1e-12, [-128, -128, 5, 127, 127, 127], {}),
        ("onnxruntime-qdq", 1e-12, [-128, -128, 5, 127, 127, 127], {}),
    ],
)
def test_only_x86_fails_to_saturate_beyond_int32(runtime, out_scale, want, warned):
    x = row([-100, -1, 0, 1, 100, 3], "int8")
    out_quant = QuantParams(out_scale, 5)
    layer = prepared(x, PoolConfig("avg", 1), runtime, QuantParams(1), out_quant=out_quant)
    assert layer(x).ravel().tolist() == want
    assert warnings_of(layer) == warned


@pytest.mark.parametrize("runtime", ["onnxruntime-arm", "onnxruntime-qdq", "openvino"])
def test_a_scale_that_overflows_float32_draws_a_warning(runtime):
    x = row(range(4), channels=32)
    assert warnings_of(deployed(x, AVG, runtime, QuantParams(3e38))) == {"scale-extreme": False}
    assert not warnings_of(deployed(x, AVG, runtime, QuantParams(1e30)))


def test_only_x86_crashes_on_an_empty_output():
    src = TensorInfo((1, 2, 4), "uint8", "NWC", Q)
    config = PoolConfig("avg", 3, stride=1)
    assert qpool.validate(src, config, runtime="onnxruntime").problems[0].code == "crash"
    assert qpool.output_info(src, config, runtime="onnxruntime-arm").shape == (1, 0, 4)


@pytest.mark.parametrize(
    ("config", "indices", "warned"),
    [
        (AVG, False, {"float16-sum": False}),
        (MAX, True, {"indices-missing": False}),
        (MAX, False, {}),
    ],
)
def test_float16_is_faulty_on_arm_alone(config, indices, warned):
    x = row(range(4), "float16")
    assert warnings_of(deployed(x, config, "onnxruntime-arm", return_indices=indices)) == warned
    assert not warnings_of(deployed(x, config, "onnxruntime", return_indices=indices))


@pytest.mark.parametrize("runtime", ["onnxruntime-qdq", "openvino"])
def test_a_quantized_l2_is_not_modelled(runtime):
    with pytest.raises(qpool.NotModelledError, match="a quantized l2"):
        prepared(row(range(4)), PoolConfig("l2", 2), runtime, Q)
    layer = deployed(row(range(4)), PoolConfig("l2", 2), runtime, Q)
    assert warnings_of(layer) == {"not-modelled": False}


def test_openvino_counts_padding_as_a_stored_zero_except_in_ceil_mode():
    x = row([-100] * 4, "int8", channels=32)
    for ceil_mode, edge, warned in [(False, -50, {"padding-raw-zero": True}), (True, -114, {})]:
        config = PoolConfig("avg", 2, padding=1, count_include_pad=True, ceil_mode=ceil_mode)
        layer = prepared(x, config, "openvino", QuantParams(0.5, -128))
        assert layer(x)[0, 0].tolist() == [edge, -100, edge]
        assert warnings_of(layer) == warned


@pytest.mark.parametrize(("dilation", "last"), [(1, -64), (2, -128)])
def test_openvino_keeps_a_max_window_past_the_input(dilation, last):
    x = row([10, 20, 30, 40], "int8")
    config = PoolConfig("max", 2, stride=4, dilation=dilation, ceil_mode=True)
    layer = prepared(x, config, "openvino", Q, out_quant=QuantParams(1))
    assert layer(x)[0, 0, -1] == last
    assert warnings_of(layer) == {"window-empty": True}


@pytest.mark.parametrize(
    ("dtype", "size", "config", "warned"),
    [
        ("float32", 5, PoolConfig("l2", 2, ceil_mode=True), {"l2-inflated": False}),
        ("float32", 4, PoolConfig("l2", 2, ceil_mode=True), {}),
        ("float64", 4, AVG, {"float32-precision": False}),
        ("float32", 4, PoolConfig("max", 2, stride=4, ceil_mode=True), {"window-empty": False}),
    ],
)
def test_openvinos_float_defects_are_not_imitated(dtype, size, config, warned):
    assert warnings_of(deployed(row(range(size), dtype), config, "openvino")) == warned


def test_openvino_clips_a_global_max_that_changes_dtype():
    x, options = row([3, 250]), {"out_quant": QuantParams(0.5, -128), "out_dtype": "int8"}
    layer = prepared(x, PoolConfig("max", "global"), "openvino", Q, **options)
    assert layer(x).item() == -1
    assert warnings_of(layer) == {"max-saturated": True}


def test_openvino_requantizes_twice_with_padding_as_wide_as_the_kernel():
    x = row([20] * 4, channels=32)
    config = PoolConfig("avg", 2, padding=2, count_include_pad=True)
    layer = prepared(x, config, "openvino", Q, out_quant=FINER)
    assert layer(x)[0, 0].tolist() == [0, 80, 80, 0]
    assert warnings_of(layer) == {"requantized-twice": True}


@pytest.mark.parametrize(
    ("shape", "config", "out_dtype", "code"),
    [
        ((1, 32, 6), PoolConfig("max", 7, stride=2), "uint8", "kernel-too-large"),
        ((1, 32, 6), PoolConfig("avg", 2, padding=2), "uint8", "padding-too-large"),
        ((0, 32, 6), AVG, "uint8", "input-empty"),
        ((1, 1, 6), AVG, "int8", "not-expressible"),
    ],
)
def test_what_openvino_refuses(shape, config, out_dtype, code):
    src, dst = TensorInfo(shape, "uint8", "NCW", Q), TensorInfo((None,) * 3, out_dtype, "NCW", Q)
    status = qpool.validate(src, config, dst=dst, runtime="openvino")
    assert (status.accepted, status.problems[0].code) == (False, code)


@pytest.mark.parametrize("planned", [None, 1, 8, 16])
def test_openvino_gives_the_bytes_of_the_batch_that_it_is_given(planned):
    src = TensorInfo((planned, 1, 4), "uint8", "NCW", Q)
    layer = qpool.PoolingLayer(src, AVG, out_quant=FINER, runtime="openvino")
    for batch, want in [(1, 80), (8, 40), (7, 80), (16, 40), (0, 0)]:
        x = np.full((batch, 1, 4), 20, np.uint8)
        out = np.empty((batch, 1, 2), np.uint8)
        assert layer(x, out) is out
        np.testing.assert_array_equal(out, np.full_like(out, want))


@pytest.mark.parametrize(
    ("shape", "out_quant", "verdict"),
    [
        ((1, 1, 4), FINER, "different"),
        ((None, 1, 4), FINER, "different"),
        ((16, 1, 4), FINER, "equal"),
        ((2, 1, 4), FINER, "different"),
        ((1, 1, 4), Q, "equal"),
        ((None, 1, 4), Q, "unknown"),
        ((None, 32, 4), FINER, "equal"),
    ],
)
def test_equivalent_claims_nothing_of_a_batch_that_it_has_not_tried(shape, out_quant, verdict):
    src, config = TensorInfo(shape, "uint8", "NCW", Q), PoolConfig("avg", 3, stride=1)
    found = qpool.equivalent(src, config, "openvino", "exact", out_quant=out_quant)
    assert found.verdict == verdict
    if verdict == "different":
        x, options = found.counterexample, {"layout": "NCW", "quant": Q, "out_quant": out_quant}
        assert len(x) == (shape[0] or 1)
        a, b = (qpool.pool(x, config, runtime=name, **options) for name in ("openvino", "exact"))
        assert a[found.index] != b[found.index]


def arithmetic_of(runtime, config, dtype, size, quant, out_quant):
    src = TensorInfo((1, 32, size), dtype, "NCW", quant)
    return qpool.Deployment(
        qpool.LayerSpec(src, config, out_quant=out_quant), runtime
    ).plan.arithmetic


@pytest.mark.parametrize(
    ("config", "size", "quant", "kind"),
    [
        (GLOBAL, 49, QuantParams(0.1, 3), Formula),  # an odd divisor has no ties
        (AVG, 8, QuantParams(0.5, 3), Formula),  # every partial sum is a float32
        (AVG, 8, QuantParams(0.1), OrderedSum),
        (AVG, 8, QuantParams(0.1, 3), CellFormula),
    ],
)
def test_a_float_average_is_compiled_wherever_that_gives_its_bytes(config, size, quant, kind):
    assert isinstance(arithmetic_of("onnxruntime-qdq", config, "uint8", size, quant, quant), kind)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("cells", [2, 4, 6, 30])
@pytest.mark.parametrize(
    ("runtime", "is_global", "out_scale"),
    [
        ("onnxruntime-qdq", False, 0.1),
        ("onnxruntime-qdq", True, 0.1),
        ("openvino", False, 0.1),
        ("onnxruntime", False, 0.1 * 16 / 2**31),  # a mean of 16 steps just overflows
    ],
)
def test_bounds_hold_the_function(runtime, is_global, out_scale, cells, dtype):
    config = GLOBAL if is_global else PoolConfig("avg", cells, ceil_mode=True)
    size = cells if is_global else 2 * cells
    quants = QuantParams(0.1, 101), QuantParams(out_scale, 101)
    formula = arithmetic_of(runtime, config, dtype, size, *quants)
    limits, rng = np.iinfo(dtype), np.random.default_rng(cells)
    anywhere = rng.integers(limits.min, limits.max, (4000, cells), endpoint=True)
    values = np.concatenate([anywhere, np.sort(anywhere), rng.integers(110, 125, (4000, cells))])
    low, high = formula.bounds(Windows(values.sum(axis=1), cells, cells, 0))
    outputs = formula.function(Cells(values, (cells,), cells, 0, is_whole=True))
    assert np.all(((low <= outputs) & (outputs <= high)) | np.isnan(low))  # NaN allows any
    assert (low == high).any()
