"""What the neighbours of an ONNX pool do to it, held against untouched sessions of the runtime."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from commands import qpool_json, qpool_run
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import qpool
from qpool import QuantParams

onnxruntime.disable_telemetry_events()

FATAL_ONLY = 4  # a level of ONNX Runtime's log
FAILURES = (errors.Fail, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException)
HALF_OF_A_TENTH = 11878  # the bits of 0.1 in float16
AVERAGE = "AveragePool <kernel_shape = [2, 2], strides = [2, 2]>"
OVERHANGING = AVERAGE.replace(">", ", ceil_mode = 1, count_include_pad = 1>")
PAIR_IN = "q = QuantizeLinear (x, s, z) d = DequantizeLinear (q, s, z)"
PAIR_OUT = "r = QuantizeLinear (p, s, z) y = DequantizeLinear (r, s, z)"


def model_of(body, x="float[1, 3, 8, 8]", dtype="uint8", quant=(0.1, 0), opset=19, outputs="y"):
    scale, zero_point = quant
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>
        net ({x} x) => ({outputs})
        <float s = {{{scale}}}, {dtype} z = {{{zero_point}}},
         float other = {{0.07}}, {dtype} other_z = {{90}}, float tiny = {{{scale / 256 / 64}}},
         float16 half = {{{HALF_OF_A_TENTH}}}, float[1] s1 = {{0.1}}, {dtype}[1] z1 = {{0}},
         float[3] s3 = {{0.1, 0.2, 0.3}}, {dtype}[3] z3 = {{0, 0, 0}},
         float low = {{0}}, float high = {{6}}, int64[2] flat = {{1, -1}}, int64[2] hw = {{2, 3}},
         int64[8] border = {{0, 0, 1, 1, 0, 0, 1, 1}}>
        {{ {body} }}""").SerializeToString()


def run_untouched(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    return onnxruntime.InferenceSession(model, options).run(["y"], {"x": x})[0]


def layer_in(model):
    (node,) = qpool.models.read(model)
    return node


def pooled_by(runtime, layer, x):
    return qpool.Deployment(layer, runtime).run(x)


def assert_home_has_the_real_bytes(model, integers):
    """For a model with floats at both ends. Returns the bytes."""
    layer = layer_in(model)
    src, out = layer.spec.src.quant, layer.spec.out_quant
    x = (integers.astype(np.float32) - src.zero_point) * np.float32(src.scale)
    real = np.rint(run_untouched(model, x) / np.float32(out.scale)) + out.zero_point
    ours = pooled_by("onnxruntime", layer, integers)
    np.testing.assert_array_equal(ours.ravel(), real.ravel())
    return ours


def random_bytes(shape=(1, 3, 8, 8)):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def errors_at_home(model):
    (layer,) = qpool.audit(model, ["exact"]).layers
    assert layer.node.problem is None
    return [problem for problem in layer.problems if problem.severity == "error"]


def test_int8_runs_as_uint8_on_x86_alone():
    model = model_of(
        f"{PAIR_IN} p = {AVERAGE} (d) {PAIR_OUT}", "float[1,1,4,4]", "int8", (0.0473, 0)
    )
    x = np.tile(np.int8([[111, -83], [60, -30]]), (1, 1, 2, 2))
    assert assert_home_has_the_real_bytes(model, x).ravel().tolist() == [14] * 4
    layer = layer_in(model)
    assert "rewriting int8 as uint8" in qpool.Deployment(layer, "onnxruntime").notes[0]
    assert pooled_by("onnxruntime-arm", layer, x).ravel().tolist() == [15] * 4


@pytest.mark.parametrize(
    ("reader", "expected"),
    [("x", [100, 50, 50, 25]), ("d", [100] * 4), ("p", [100] * 4)],
)
def test_a_second_reader_stops_the_fusion(reader, expected):
    body = f"{PAIR_IN} p = {OVERHANGING} (d) {PAIR_OUT} w = Neg ({reader})"
    model = model_of(body, "float[1, 1, 3, 3]", "int8", outputs="y, w")
    x = np.full((1, 1, 3, 3), 100, np.int8)
    assert assert_home_has_the_real_bytes(model, x).ravel().tolist() == expected
    codes = [problem.code for problem in qpool.audit(model, ["exact"]).layers[0].problems]
    assert ("overhang-counted" in codes) == (reader == "x")


def test_float16_scales_are_not_called_equal():
    body = f"d = DequantizeLinear (x, half, z) p = {AVERAGE} (d) y = QuantizeLinear (p, half, z)"
    model, x = model_of(body, "uint8[1, 3, 8, 8]"), random_bytes()
    layer = layer_in(model)
    kernel_alone = qpool.avg_pool(
        x, 2, layout="NCHW", quant=layer.spec.src.quant, runtime="onnxruntime"
    )
    assert np.any(run_untouched(model, x) != kernel_alone)
    findings = qpool.audit(model, ["exact", "onnxruntime-arm"]).layers[0].findings
    assert "equal" not in [finding.verdict for finding in findings.values()]


@pytest.mark.parametrize("zero_point", [0, 128])
@pytest.mark.parametrize(
    ("steps", "shape"),
    [
        (f"a = {AVERAGE} (d) p = Relu (a)", (1, 3, 8, 8)),
        (f"a = {AVERAGE} (d) p = Clip (a, low, high)", (1, 3, 8, 8)),
        (f"a = {AVERAGE} (d) p = Reshape (a, flat)", (1, 3, 8, 8)),
        (f"a = {AVERAGE} (d) p = Flatten (a)", (1, 3, 8, 8)),
        (f"a = Pad (d, border) p = {AVERAGE} (a)", (1, 3, 8, 8)),
        (f"a = Transpose <perm = [0, 3, 1, 2]> (d) p = {AVERAGE} (a)", (1, 8, 8, 1)),
    ],
)
def test_a_neighbour_does_not_hide_the_integers(steps, shape, zero_point):
    model = model_of(
        f"{PAIR_IN} {steps} {PAIR_OUT}", f"float{list(shape)}", quant=(0.1, zero_point)
    )
    (node,) = qpool.models.read(model)
    assert (node.input, node.output, node.src.shape) == ("q", "r", shape)
    assert node.src.quant == node.dst.quant == QuantParams(0.1, zero_point)
    assert_home_has_the_real_bytes(model, random_bytes(shape))
    assert qpool.audit(model, ["acl"]).layers[0].findings["acl"].verdict != "close"


def test_a_doubled_pair_has_the_scale_of_the_common_range():
    first = "f = QuantizeLinear (x, other, other_z) g = DequantizeLinear (f, other, other_z)"
    body = f"{first} {PAIR_IN.replace('(x', '(g')} p = {AVERAGE} (d) {PAIR_OUT}"
    model = model_of(body, quant=(0.1, 3))
    quant = layer_in(model).spec.src.quant
    assert (round(quant.scale, 6), quant.zero_point) == (0.046471, 6)
    assert_home_has_the_real_bytes(model, random_bytes())


@pytest.mark.parametrize("opset", [13, 19])
@pytest.mark.parametrize("channels", [3, 16])
def test_a_float_average_adds_in_the_order_of_its_opset_and_layout(opset, channels):
    shape = (1, channels, 40, 40)
    body = f"{PAIR_IN} p = {AVERAGE} (d) {PAIR_OUT}"
    model = model_of(body, f"float{list(shape)}", quant=(0.1, 3), opset=opset, outputs="y, p")
    assert_home_has_the_real_bytes(model, random_bytes(shape))


PLAIN = f"{PAIR_IN} p = {AVERAGE} (d) {PAIR_OUT}"
GLOBAL = PLAIN.replace(AVERAGE, "GlobalAveragePool")
STATED = PLAIN.replace("= QuantizeLinear", "= QuantizeLinear <output_dtype = 3>")


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        (PLAIN.replace("2]>", "2], dilations = [1, 1]>"), {}, "dilations"),
        (PLAIN.replace("s, z", "s3, z3"), {}, "scalar"),
        (PLAIN.replace("s, z", "s1, z1"), {}, "scalar"),
        (GLOBAL.replace("s, z", "s3, z3"), {}, "per-channel"),
        (STATED.replace(", z", ""), {"opset": 21}, "different types"),
        (STATED, {"opset": 21, "dtype": "int8"}, "output_dtype"),
        (
            f"{PAIR_IN} y = MaxPool <kernel_shape = [2, 2]> (d)",
            {"opset": 21, "dtype": "int8"},
            "output_dtype",
        ),
        (
            "q = QuantizeLinear (x, s, z) "
            "y = com.microsoft.QLinearReduceMean <axes = [2, 3], keepdims = 1> (q, s, z, s, z)",
            {},
            "QLinearReduceMean",
        ),
        ("y = GlobalLpPool (x)", {"opset": 22}, "GlobalLpPool"),
        (GLOBAL.replace("(p, s", "(p, tiny").replace("(r, s", "(r, tiny"), {}, "256"),
    ],
)
def test_a_file_that_fails_at_home_has_an_error(body, options, words):
    model = model_of(body, **options)
    with pytest.raises(FAILURES, match=r"ONNXRuntimeError|Type Error"):
        run_untouched(model, np.zeros((1, 3, 8, 8), np.float32))
    assert words in errors_at_home(model)[0].message


@pytest.mark.parametrize(
    ("operator", "dtype"),
    [("ReduceMax", "uint8"), ("ReduceMean", "int32"), ("ReduceMean", "double")],
)
def test_a_reduction_runs_on_the_dtypes_of_its_own_operator(operator, dtype):
    model = model_of(f"y = {operator} (x, hw)", f"{dtype}[1, 3, 8, 8]")
    x = (random_bytes().astype(int) - 128).astype(dtype)
    assert not errors_at_home(model)
    ours = pooled_by("onnxruntime", layer_in(model), x)
    np.testing.assert_array_equal(ours, run_untouched(model, x), strict=True)


def test_a_sum_runs_at_home():
    assert not errors_at_home(model_of("y = ReduceSum (x, hw)"))
    model = model_of(f"{PAIR_IN} p = ReduceSum (d, hw) {PAIR_OUT}", quant=(0.125, 128))
    assert len(np.unique(assert_home_has_the_real_bytes(model, random_bytes() // 16 + 121))) > 1


def test_uint16_runs_and_is_judged_as_int16():
    body = f"d = DequantizeLinear (x, s, z) p = {AVERAGE} (d) y = QuantizeLinear (p, s, z)"
    model = model_of(body, "uint16[1, 3, 8, 8]", "uint16", (0.1, 300), opset=21)
    x = np.random.default_rng(0).integers(0, 2**16, (1, 3, 8, 8))
    assert not errors_at_home(model)
    ours = pooled_by("onnxruntime", layer_in(model), (x - 2**15).astype(np.int16))
    np.testing.assert_array_equal(
        ours.astype(int) + 2**15, run_untouched(model, x.astype("uint16"))
    )


@pytest.mark.parametrize("dump", ["x.npy", "x.bin", "x.txt"])
def test_the_dumps_of_a_uint16_model_are_uint16(dump, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body = f"d = DequantizeLinear (x, s, z) p = {AVERAGE} (d) y = QuantizeLinear (p, s, z)"
    model = model_of(body, "uint16[1, 3, 8, 8]", "uint16", (0.1, 300), opset=21)
    (tmp_path / "m.onnx").write_bytes(model)
    x = np.random.default_rng(0).integers(0, 2**16, (1, 3, 8, 8), np.uint16)
    np.save("x.npy", x)
    x.tofile("x.bin")
    x.tofile("x.txt", sep=" ")
    y = run_untouched(model, x)
    y.tofile("y.bin")
    qpool_run(f"run {dump} --model m.onnx -r onnxruntime -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), y, strict=True)
    found = qpool_json(f"identify {dump} y.bin --model m.onnx -r onnxruntime")
    assert found["matches"] == ["onnxruntime"]


@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceMax", "ReduceSum"])
def test_an_int64_reduction_runs_and_draws_no_error(operator):
    model = model_of(f"y = {operator} (x, hw)", "int64[1, 3, 8, 8]")
    assert run_untouched(model, np.ones((1, 3, 8, 8), np.int64)).shape == (1, 3, 1, 1)
    report = qpool.audit(model, "acl")
    assert "int64" in report.layers[0].node.problem
    assert not report.layers[0].problems


def test_openvino_is_unknown_among_neighbours():
    model = model_of(f"{PAIR_IN} a = {AVERAGE} (d) p = Relu (a) {PAIR_OUT}")
    assert qpool.audit(model, ["openvino"]).layers[0].findings["openvino"].verdict == "unknown"
