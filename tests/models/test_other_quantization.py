"""Quantization in other forms is read, or listed as not read. It is never taken for float."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from tflite_chains import RESOLVERS, Chain

import qpool

onnxruntime.disable_telemetry_events()
POOL = "AveragePool<kernel_shape = [2, 2], strides = [2, 2]>"


def model_of(body, x="float[1, 1, 2, 2]"):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 19, "qonnx.custom_op.general" : 1, "amd" : 1]>
        net ({x} x) => (y)
        <float s = {{0.125}}, float zero = {{0}}, float eight = {{8}}, float four = {{4}},
         int8 z = {{0}}, float gain = {{1.0048828125}}, float[1, 2] steps = {{0, 1}},
         int64[2] plane = {{2, 3}}> {{ {body} }}""")


def between(quantizer):
    return model_of(f"a = {quantizer.format('x')} b = {POOL}(a) y = {quantizer.format('b')}")


@pytest.mark.parametrize("name", ["Quant", "IntQuant"])
def test_qonnx_is_read_as_integers(name):
    model = between(f"qonnx.custom_op.general.{name}<signed = 1, narrow = 0>({{}}, s, zero, eight)")
    (node,) = qpool.models.read(model)
    assert (node.src.dtype, node.src.quant) == ("int8", qpool.QuantParams(0.125, 0))
    x = np.int8([1, 2, 2, 2]).reshape(1, 1, 2, 2)
    assert [qpool.Deployment(node, name).run(x).item() for name in ("onnxruntime", "mnn")] == [2, 1]
    assert qpool.audit(model, "mnn").grade_of("mnn") == "bias"


@pytest.mark.parametrize(
    "quantizer",
    [
        "qonnx.custom_op.general.Quant<signed = 1, narrow = 0>({}, s, zero, four)",
        "qonnx.custom_op.general.Quant<signed = 1, narrow = 1>({}, s, zero, eight)",
        "qonnx.custom_op.general.MultiThreshold({}, steps)",
        "qonnx.custom_op.general.BipolarQuant({}, s)",
        "amd.FixNeuron({})",
        "Round({})",
    ],
)
def test_what_cannot_be_expressed_is_not_read(quantizer):
    (node,) = qpool.models.read(between(quantizer))
    assert "cannot express" in node.problem or "is not in the file" in node.problem


def test_quantization_by_hand_is_not_read():
    model = model_of(
        f"a = Cast<to = 1>(x) b = Mul(a, s) c = {POOL}(b) d = Div(c, s) e = Round(d) y = Mul(e, s)",
        "int8[1, 1, 2, 2]",
    )
    assert "between Cast and Round" in qpool.models.read(model)[0].problem


@pytest.mark.parametrize("factor", ["Mul(b, gain)", "Mul(gain, b)", "Div(b, gain)"])
def test_a_factor_after_an_average_is_a_gain(factor):
    model = model_of(
        f"a = DequantizeLinear(x, s, z) b = GlobalAveragePool(a) c = {factor} "
        "y = QuantizeLinear(c, s, z)",
        "int8[1, 256, 7, 7]",
    )
    (node,) = qpool.models.read(model)
    levels = np.arange(-128, 128).reshape(1, 256, 1, 1)
    x = np.clip(
        levels + np.random.default_rng(0).integers(-1, 2, (1, 256, 7, 7)), -128, 127
    ).astype(np.int8)
    (real,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(qpool.Deployment(node, "onnxruntime").run(x), real)
    assert qpool.Deployment(node).run(np.full_like(x, 120))[0, 0].item() == (
        121 if "Mul" in factor else 119
    )


def test_an_offset_after_an_average_is_not_read():
    body = (
        f"a = DequantizeLinear(x, s, z) b = {POOL}(a) c = Add(b, gain) y = QuantizeLinear(c, s, z)"
    )
    assert qpool.models.read(model_of(body, "int8[1, 1, 2, 2]"))[0].problem


def test_a_distance_is_no_pool():
    model = model_of("a = Sub(x, gain) b = Abs(a) y = ReduceSum(b, plane)")
    assert (qpool.models.survey(model).nodes, qpool.models.survey(model).other_reductions) == (
        (),
        1,
    )


def with_version(chain, version):
    chain.graph.model.operatorCodes[-1].version = version
    return chain


def with_wide_axes():
    chain, options = Chain((1, 4, 4, 8)), schema.ReducerOptionsT()
    x, y = chain._advance((1, 8))
    chain.graph.operator("MEAN", [x, chain.graph.constant("axes", (1, 2), "int64")], y, options)
    return chain


def pooled(chain):
    return chain.pool("AVERAGE_POOL_2D", (2, 2), (2, 2))


@pytest.mark.parametrize("runtime", RESOLVERS)
@pytest.mark.parametrize(
    ("chain", "runs"),
    [
        (with_wide_axes(), False),
        (with_version(pooled(Chain((1, 4, 4, 8))), 9), False),
        (with_version(pooled(Chain((1, 4, 4, 8))), 3), True),
        (
            pooled(Chain((1, 4, 4, 8), "int16", (0.01, 9)).dequantize()).quantize(
                (0.01, 0), "int16"
            ),
            False,
        ),
        (
            pooled(Chain((1, 4, 4, 8), "int16", (0.01, 0)).dequantize()).quantize(
                (0.01, 9), "int16"
            ),
            True,
        ),
    ],
)
def test_litert_refuses_what_qpool_says_it_does(chain, runs, runtime):
    (node,) = qpool.models.read(chain.graph.to_bytes())
    try:
        really_runs = chain.run(np.zeros(chain.input_shape), runtime) is not None
    except ValueError:
        really_runs = False
    assert bool(qpool.Deployment(node, runtime).status) == really_runs == runs


def test_a_stale_output_shape_is_wrong_on_a_microcontroller():
    chain = pooled(Chain((1, 8, 8, 8)))
    assert qpool.audit(chain.graph.to_bytes()).passes("any")
    chain.graph.graph.tensors[chain.last].shape = [1, 2, 2, 8]
    report = qpool.audit(chain.graph.to_bytes())
    assert (report.grade_of("tflite"), report.grade_of("tflite-micro")) == ("same", "wrong")


def test_a_written_model_has_the_operator_that_was_judged(tmp_path):
    src = qpool.TensorInfo((1, 4, 4, 8), "int16", quant=qpool.QuantParams(0.1))
    vectors = qpool.golden_vectors(src, qpool.PoolConfig("max", "global"), runtime="tflite-micro")
    vectors.save_model(tmp_path / "m.tflite")
    assert qpool.models.read(tmp_path / "m.tflite")[0].operator == "MAX_POOL_2D"


def test_a_compiled_file_is_named(tmp_path):
    (tmp_path / "m.xmodel").write_bytes(b"\xff" * 64)
    with pytest.raises(qpool.InputError, match="built for an NPU"):
        qpool.models.read(tmp_path / "m.xmodel")


def test_a_model_in_a_hubs_cache_is_read_run_and_fixed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    model = model_of(
        f"a = DequantizeLinear(x, s, z) b = {POOL}(a) y = QuantizeLinear(b, s, z)",
        "int8[1, 1, 2, 2]",
    )
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(
        model, snapshot / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    report = qpool.audit(snapshot / "m.onnx", "mnn", inputs=np.ones((2, 1, 2, 2), np.int8))
    assert (report.grade_of("mnn"), report.samples) == ("bias", 2)
    qpool.fix_model(snapshot / "m.onnx", "acl")
