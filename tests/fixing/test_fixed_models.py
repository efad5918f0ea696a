"""`models.rescale`, `fix_model` and `qpool fix`, held to ONNX Runtime itself."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from commands import qpool_error, qpool_json, qpool_run
from onnx import helper, numpy_helper
from onnxruntime import quantization

import qpool
from qpool import QuantParams

onnxruntime.disable_telemetry_events()
X = np.random.default_rng(0).normal(size=(64, 3, 7, 7)).astype(np.float32)
HEADS = {
    "gemm": "flat = Flatten(pool)  y = Gemm<transB = 1>(flat, w2, b2)",
    "conv": "y = Conv(pool, w4, b2)",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parsed(body, constants="", outputs="y", x="uint8[N, 16, 7, 7]", **arrays):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 19, "com.microsoft" : 1]> '
        f"net ({x} x) => ({outputs}) "
        f"{f'<{constants}>' if constants else ''} {{ {body} }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    return onnx.shape_inference.infer_shapes(model)


def quantized(head="gemm", form="QDQ", dtype="QInt8", per_channel=True):
    """A small classifier, as ONNX Runtime's quantizer writes it to model.onnx."""
    rng = np.random.default_rng(1)
    last = {"w2": (10, 16)} if head == "gemm" else {"w4": (10, 16, 1, 1)}
    shapes = {"w1": (16, 3, 1, 1), "b1": 16, "b2": 10, **last}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    body = f"c = Conv(x, w1, b1)  [head] pool = GlobalAveragePool(c)  {HEADS[head]}"
    onnx.save(parsed(body, x="float[N, 3, 7, 7]", **weights), "float.onnx")

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": X}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(
        "float.onnx",
        "model.onnx",
        Reader(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[dtype],
        per_channel=per_channel,
        reduce_range=True,
    )
    return onnx.load("model.onnx")


def run(model, x):
    """The outputs, and the operators that ONNX Runtime runs for them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimized.onnx"
    outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})
    return outputs, Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)


def pool_alone(model, node, x):
    """ONNX Runtime's bytes for a pool that is cut out of the model."""
    cut = onnx.ModelProto()
    cut.CopyFrom(model)
    del cut.graph.node[:], cut.graph.input[:], cut.graph.output[:], cut.graph.value_info[:]
    cut.graph.node.append(helper.make_node("Identity", ["x"], [node.input]))
    cut.graph.node.extend(model.graph.node[at] for at in node.location.positions)
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    cut.graph.input.append(helper.make_tensor_value_info("x", element, x.shape))
    cut.graph.output.append(helper.make_tensor_value_info(node.output, element, None))
    return run(cut, x)[0][0]


def share_unlike_acl(model):
    (node,) = qpool.models.read(model)
    limits, rng = np.iinfo(node.src.dtype), np.random.default_rng(2)
    levels = rng.integers(limits.min, limits.max - 30, (512, 16, 1, 1))
    x = (levels + rng.integers(0, 30, (512, 16, 7, 7))).astype(node.src.dtype)
    quants = {"quant": node.src.quant, "out_quant": node.dst.quant}
    on_acl = qpool.pool(x.transpose(0, 2, 3, 1), node.config, runtime="acl", **quants)
    return np.mean(on_acl.ravel() != pool_alone(model, node, x).ravel())


FORMS = [
    ("gemm", "QDQ", "QInt8", True),
    ("gemm", "QDQ", "QUInt8", False),
    ("conv", "QDQ", "QUInt8", True),
    ("gemm", "QOperator", "QUInt8", True),
    ("conv", "QOperator", "QUInt8", False),
    ("conv", "QOperator", "QInt8", True),
]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_fixed_model_fuses_as_before_and_gives_the_targets_bytes(form):
    model = quantized(*form)
    original = Path("model.onnx").read_bytes()
    printed = qpool_run("fix model.onnx --target acl --fail-on any -o fixed.onnx").stdout
    assert "Changed head" in printed
    assert "requantized" in printed
    assert Path("model.onnx").read_bytes() == original
    fixed = onnx.load("fixed.onnx")
    onnx.checker.check_model(fixed)
    assert run(fixed, X)[1] == run(model, X)[1]
    assert share_unlike_acl(model) > 0
    assert share_unlike_acl(fixed) == 0


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_rescaled_model_computes_what_it_did(form):
    model = quantized(*form)
    (node,) = qpool.models.read(model)
    original = model.SerializeToString()
    # So far from the old that a bias or a pair that was left behind would show.
    coarser = QuantParams(node.dst.quant.scale * 1.6, node.dst.quant.zero_point + 9)
    rescaled = qpool.models.rescale(model, {node.name: coarser})
    assert model.SerializeToString() == original
    assert qpool.models.read(rescaled)[0].dst.quant == coarser
    ((before,), operators), ((after,), new_operators) = run(model, X), run(rescaled, X)
    assert new_operators == operators
    assert np.abs(after - before).max() < 0.015 * np.ptp(before)


POOL = "a = DequantizeLinear(x, s, z)  pool = GlobalAveragePool(a)  q = QuantizeLinear(pool, t, z) "
SCALES = "float s = {0.083}, float t = {0.029}, uint8 z = {128}"
CODES = np.random.default_rng(3).integers(100, 156, (8, 16, 7, 7), np.uint8)


def test_a_shared_constant_node_keeps_its_value_for_the_input():
    body = f"""s = Constant<value = float {{0.083}}>()  t = Identity(s)
        {POOL} y = DequantizeLinear(q, t, z)"""
    model = parsed(body, "uint8 z = {128}")
    rescaled = qpool.models.rescale(model, {"pool": QuantParams(0.01, 120)})
    onnx.checker.check_model(rescaled)
    assert "Identity" not in [node.op_type for node in rescaled.graph.node]
    real = ((CODES - 128.0) * 0.083).mean(axis=(2, 3), keepdims=True)
    assert np.abs(run(rescaled, CODES)[0][0] - real).max() < 0.0051


def test_a_bias_that_another_layer_shares_is_split():
    body = f"""{POOL} d = DequantizeLinear(q, t, z)  w = DequantizeLinear(weights, one)
        b = DequantizeLinear(bias, t)  c = Conv(d, w, b)  cq = QuantizeLinear(c, s, z)
        y = DequantizeLinear(cq, s, z)  other = Neg(b)"""
    arrays = {
        "weights": np.eye(16, dtype=np.int8)[..., None, None],
        "bias": np.full(16, 99, np.int32),
    }
    model = parsed(body, f"{SCALES}, float one = {{1}}", "y, other", **arrays)
    rescaled = qpool.models.rescale(model, {"pool": QuantParams(0.01, 128)})
    onnx.checker.check_model(rescaled)
    (before, _), (after, operators) = run(model, CODES), run(rescaled, CODES)
    assert operators["QLinearConv"] == 1
    assert np.abs(after[0] - before[0]).max() < 0.084
    np.testing.assert_array_equal(after[1], before[1])


@pytest.mark.parametrize(
    ("reader", "why"),
    [
        ("y = Cast<to = 1>(q)", "with no scale"),
        ("y = DequantizeLinear(q, s, z)", "other parameters"),
        (
            "c = Constant<value = bool {1}>()  y = If(c) <then_branch = g () => (u) "
            "{ u = Identity(q) }, else_branch = h () => (v) { v = Identity(q) }>",
            "a subgraph",
        ),
    ],
)
def test_nothing_is_written_if_a_reader_cannot_be_followed(reader, why):
    onnx.save(parsed(POOL + reader, SCALES), "model.onnx")
    with pytest.raises(qpool.InputError, match=why):
        qpool.models.rescale("model.onnx", {"pool": QuantParams(0.03, 128)})
    document = qpool_json("fix model.onnx -t acl -o fixed.onnx", 1)
    assert (document["output"], document["changes"]) == (None, [])
    assert why in document["unfixed"][0]["reason"]
    assert not Path("fixed.onnx").exists()


@pytest.mark.parametrize(
    ("out_quants", "why"),
    [
        ({"head": QuantParams(0.1)}, "0 pooling nodes are named 'head'"),
        ({"pool": 0.1}, "QuantParams"),
        ({"pool": QuantParams(0.1, -1)}, "outside uint8"),
        ({"pool": QuantParams([0.1] * 16, axis=1)}, "only one scale"),
        ([QuantParams(0.1)], "must map node names"),
    ],
)
def test_bad_parameters_are_refused(out_quants, why):
    with pytest.raises(qpool.InputError, match=why):
        qpool.models.rescale(parsed(POOL, SCALES, "q"), out_quants)


def test_an_integer_output_keeps_its_scale_unless_asked():
    model = parsed(POOL, SCALES, "q")
    left = qpool.fix_model(model, "acl")
    assert left.model == model
    assert "--rescale-outputs" in dict(left.unfixed)["pool"]
    (change,) = qpool.fix_model(model, "acl", rescale_outputs=True).changes
    assert f"dequantize it with scale {np.float32(change.out_scale)!s}" in change.notes[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [("-t mnn -t acl -o fixed.onnx", "one target"), ("-t acl -o fixed.tflite", "an ONNX model")],
)
def test_a_copy_is_for_one_target_and_in_the_same_format(flags, words):
    onnx.save(quantized(), "model.onnx")
    assert words in qpool_error(f"fix model.onnx {flags}")
    assert not list(Path().glob("fixed.*"))


def test_neither_the_input_nor_its_external_data_can_be_the_output():
    onnx.save(
        quantized(), "model.onnx", save_as_external_data=True, location="data", size_threshold=99
    )
    files = {name: Path(name).read_bytes() for name in ("model.onnx", "data")}
    for name in files:
        assert "would be lost" in qpool_error(f"fix model.onnx -t acl -o {name}")
    Path("elsewhere").mkdir()
    qpool_run("fix model.onnx -t acl -o elsewhere/fixed.onnx")
    onnxruntime.InferenceSession("elsewhere/fixed.onnx")
    fixed = qpool.fix_model("model.onnx", "acl")
    for name in files:
        Path(f"soft_{name}").symlink_to(name)
        Path(f"hard_{name}").hardlink_to(name)
        for link in (f"soft_{name}", f"hard_{name}"):
            with pytest.raises(qpool.InputError, match="would be lost"):
                fixed.save(link)
    assert files == {name: Path(name).read_bytes() for name in files}


def test_no_copy_is_written_without_its_external_data():
    onnx.save(
        quantized(), "model.onnx", save_as_external_data=True, location="data", size_threshold=99
    )
    fixed = qpool.fix_model(Path("model.onnx").read_bytes(), "acl")
    with pytest.raises(qpool.InputError, match="would lack the data in 'data'"):
        fixed.save("fixed.onnx")
    Path("data").unlink()
    assert "its external data, 'data', is missing" in qpool_error(
        "fix model.onnx -t acl -o fixed.onnx"
    )
    assert not Path("fixed.onnx").exists()


def test_a_pool_in_a_subgraph_is_left():
    body = f"""c = Constant<value = bool {{1}}>()  y = If(c) <
        then_branch = g () => (u) {{ {POOL} u = DequantizeLinear(q, t, z) }},
        else_branch = h () => (v) {{ v = DequantizeLinear(x, s, z) }}>"""
    model = parsed(body, SCALES)
    fixed = qpool.fix_model(model, "acl")
    assert fixed.model == model
    assert "it is in a subgraph" in dict(fixed.unfixed)["pool"]


def test_a_later_pair_of_another_dtype_gets_no_zero_point_of_the_pools():
    body = f"""{POOL} d = DequantizeLinear(q, t, z)  r = Relu(d)
        unsigned = QuantizeLinear(r, t)  y = DequantizeLinear(unsigned, t)"""
    model = parsed(body, "float s = {0.083}, float t = {0.029}, int8 z = {0}", x="int8[N, 4, 7, 7]")
    with pytest.raises(qpool.InputError, match="shares the parameters, in uint8"):
        qpool.models.rescale(model, {"pool": QuantParams(0.02, -7)})


def test_a_residual_is_not_taken_for_a_bias():
    body = f"""{POOL} d = DequantizeLinear(q, t, z)  m = MatMul(d, w)
        residual = DequantizeLinear(x, s)  y = Add(m, residual)"""
    model = parsed(body, SCALES, w=np.ones((1, 1), np.float32))
    fixed = qpool.fix_model(model, "acl")
    assert fixed.report.passes()
    assert np.abs(run(fixed.model, CODES)[0][0] - run(model, CODES)[0][0]).max() < 0.03


@pytest.mark.parametrize("output", ["y", "q"])
@pytest.mark.parametrize("is_qdq", [True, False])
def test_a_range_that_stood_for_a_relu6_still_clamps(output, is_qdq):
    fused = "[pool] q = com.microsoft.QLinearGlobalAveragePool(x, s, z, t, z) "
    constants = "float s = {0.05}, float t = {0.0235}, uint8 z = {0}"
    model = parsed((POOL if is_qdq else fused) + "y = DequantizeLinear(q, t, z)", constants, output)
    tens = np.full((1, 16, 7, 7), 200, np.uint8)
    for keep_range, expected in ((True, 6), (False, 10)):
        rescaled = qpool.models.rescale(model, {"pool": QuantParams(0.05)}, keep_range=keep_range)
        ((y,), _), (node,) = run(rescaled, tens), qpool.models.read(rescaled)
        assert (node.name, node.dst.quant) == ("pool", QuantParams(0.05))
        assert y.max() * (0.05 if output == "q" else 1) == pytest.approx(expected)


def test_a_zero_point_that_stood_for_a_relu_still_clamps():
    body = """a = DequantizeLinear(x, s, z)  pool = GlobalAveragePool(a)
        q = QuantizeLinear(pool, t)  y = DequantizeLinear(q, t)"""
    model = parsed(body, SCALES)
    rescaled = qpool.models.rescale(model, {"pool": QuantParams(0.029, 128)})
    np.testing.assert_array_equal(run(rescaled, CODES)[0][0], run(model, CODES)[0][0])
    assert run(model, CODES)[0][0].min() == 0


def test_a_tflite_file_is_refused_with_the_reason():
    qpool_run(
        "vectors --op avg -k 2 --shape 1x4x4x3 --dtype int8 --scale 0.05 "
        "-o v.npz --write-model m.tflite"
    )
    assert "does not pay" in qpool_error("fix m.tflite -t acl -o fixed.onnx")
    assert not Path("fixed.onnx").exists()


def test_a_bias_that_is_added_after_a_matmul_follows():
    body = f"""{POOL} d = DequantizeLinear(q, t, z)  flat = Flatten(d)
        fq = QuantizeLinear(flat, t, z)  f = DequantizeLinear(fq, t, z)
        w = DequantizeLinear(weights, one, none)  m = MatMul(f, w)
        b = DequantizeLinear(bias, t)  c = Add(m, b)
        cq = QuantizeLinear(c, s, z)  y = DequantizeLinear(cq, s, z)"""
    arrays = {"weights": np.eye(16, dtype=np.int8), "bias": np.full(16, 99, np.int32)}
    model = parsed(body, f"{SCALES}, float one = {{1}}, int8 none = {{0}}", **arrays)
    rescaled = qpool.models.rescale(model, {"pool": QuantParams(0.01, 128)})
    (before, operators), (after, new_operators) = run(model, CODES), run(rescaled, CODES)
    assert new_operators == operators
    assert operators["QGemm"] == 1
    assert np.abs(after[0] - before[0]).max() < 0.084


def two_pools(second, parameters):
    body = f"""a = DequantizeLinear(x, s, z)  pool = AveragePool<kernel_shape = [5, 5]>(a)
        q = QuantizeLinear(pool, t, z)  d = DequantizeLinear(q, t, z)  next = {second}(d)
        n = QuantizeLinear(next, {parameters})  y = DequantizeLinear(n, {parameters})"""
    return parsed(body, f"{SCALES}, float half = {{0.0145}}")


def test_a_later_pool_that_shared_the_parameters_still_does():
    fixed = qpool.fix_model(two_pools("MaxPool<kernel_shape = [2, 2]>", "t, z"), "acl")
    first, second = qpool.models.read(fixed.model)
    assert [change.name for change in fixed.changes] == ["pool"]
    assert first.dst.quant == second.src.quant == second.dst.quant
    assert fixed.report.passes()


def test_a_later_pool_is_repaired_for_its_new_input():
    fixed = qpool.fix_model(two_pools("GlobalAveragePool", "half, z"), "acl")
    assert [change.name for change in fixed.changes] == ["pool", "next"]
    assert fixed.report.passes()


def test_a_scale_that_would_make_a_later_pool_worse_is_not_written():
    model = two_pools("GlobalAveragePool", "half, z")
    model.graph.output.append(helper.make_tensor_value_info("n", onnx.TensorProto.UINT8, None))
    fixed = qpool.fix_model(model, "acl")
    assert fixed.model == model
    assert dict(fixed.unfixed) == {"pool": "its edit would make 'next' worse"}
