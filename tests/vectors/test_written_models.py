"""Real LiteRT and ONNX Runtime run the written models, and give the vectors' outputs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from commands import qpool_json, qpool_run

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

onnxruntime.disable_telemetry_events()

LAYERS = 40  # for each real runtime
RESOLVERS = {
    "tflite": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "tflite-xnnpack": OpResolverType.AUTO,
}
INT8 = TensorInfo((1, 6, 6, 4), "int8", quant=QuantParams(0.05, -3))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_litert(inputs, runtime):
    model = Interpreter("pool.tflite", experimental_op_resolver_type=RESOLVERS[runtime])
    model.allocate_tensors()
    outputs = []
    for case in inputs:
        model.set_tensor(model.get_input_details()[0]["index"], case[None])
        model.invoke()
        outputs.append(model.get_tensor(model.get_output_details()[0]["index"]))
    return np.concatenate(outputs)


def on_onnxruntime(inputs, output="output"):
    onnx.checker.check_model("pool.onnx", full_check=True)
    session = onnxruntime.InferenceSession("pool.onnx")
    return np.concatenate([session.run([output], {"input": case[None]})[0] for case in inputs])


def draw_layer(rng, for_onnx):
    def pick(*options):
        return options[rng.integers(len(options))]

    def draw_quant():
        zero_point = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        return QuantParams(rng.uniform(0.02, 0.2), 0 if dtype == "int16" else zero_point)

    layout = pick("NHWC", "NCHW", "NCHW", "NCW", "NDHWC") if for_onnx else "NHWC"
    dtype = pick("int8", "int8", "uint8", "float32", "uint8" if for_onnx else "int16")
    shape = [pick(1, 3, 19) if letter == "C" else rng.integers(3, 9) for letter in layout]
    op = pick("avg", "avg", "avg", "max", "max", "mean", "l2" if for_onnx else "rms")
    quant = None if dtype == "float32" else draw_quant()
    rescales = quant and (op == "mean" or (for_onnx and op == "avg")) and pick(True, False)
    if op == "mean" or rng.random() < 0.2:
        keep_dims = pick(True, False) if for_onnx or op in ("mean", "max") else True
        config = PoolConfig(op, "global", keep_dims=keep_dims)
    else:
        kernel, stride = rng.integers(1, 4, (2, len(layout) - 2))
        options = {"padding": pick("valid", "same"), "activation": pick(None, "relu", "relu6")}
        if for_onnx:
            options = {
                "padding": pick(0, "same", "same_lower", rng.integers(0, [kernel, kernel]).T),
                "dilation": pick(1, 1, 2),
                "ceil_mode": pick(False, False, True),
                "count_include_pad": op == "avg" and pick(True, False),
            }
        config = PoolConfig(op, kernel, stride=stride, **options)
    src = TensorInfo(shape, dtype, layout, quant)
    return qpool.LayerSpec(src, config, out_quant=draw_quant() if rescales else None)


def drawn_vectors(runtime, seed=0):
    """Vectors of layers that `runtime` runs without a warning, and that have a meaning."""
    rng, made = np.random.default_rng(seed), 0
    while made < LAYERS:
        spec = draw_layer(rng, for_onnx=runtime == "onnxruntime")
        sides = [qpool.Deployment(spec, name, convert=True) for name in (runtime, "exact")]
        if not any(side.status.problems for side in sides):
            made += 1
            options = {"out_quant": spec.out_quant, "runtime": runtime, "convert": True}
            yield spec, qpool.golden_vectors(spec.src, spec.config, **options)


def assert_same_outputs(actual, wanted, spec):
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(actual, wanted, atol=1e-3, strict=True, err_msg=str(spec))
    else:
        np.testing.assert_array_equal(actual, wanted, strict=True, err_msg=str(spec))


def assert_reads_back(path, spec, x):
    """The node has the layer's tensors, and means the same. ONNX's has the channels first."""
    (node,) = qpool.models.read(path)
    assert node.problem is None
    assert (node.src.quant, node.dst.quant) == (spec.src.quant, spec.out_quant or spec.src.quant)

    def as_in_node(array):
        if array.ndim == 2:
            return array
        return np.moveaxis(array, spec.src.layout.index("C"), node.src.layout.index("C"))

    assert (node.src.shape, node.src.dtype) == (as_in_node(x[:1]).shape, x.dtype)
    options = {"quant": spec.src.quant, "out_quant": spec.out_quant}
    wanted = as_in_node(qpool.pool(x, spec.config, layout=spec.src.layout, **options))
    read = qpool.pool(as_in_node(x), node.config, layout=node.src.layout, **options)
    assert_same_outputs(read.squeeze(), wanted.squeeze(), spec)


@pytest.mark.parametrize("runtime", RESOLVERS)
def test_litert_gives_the_outputs(runtime):
    for spec, vectors in drawn_vectors(runtime):
        vectors.save_model("pool.tflite")
        assert_same_outputs(on_litert(vectors.input, runtime), vectors.output, spec)
        assert_reads_back("pool.tflite", spec, vectors.input)


def test_onnxruntime_gives_the_outputs_with_its_default_options():
    for spec, vectors in drawn_vectors("onnxruntime"):
        vectors.save_model("pool.onnx")
        assert_same_outputs(on_onnxruntime(vectors.input), vectors.output, spec)
        # A reduction over the last of three axes is not taken for a pool.
        if spec.src.layout != "NCW" or spec.config.kernel != "global":
            assert_reads_back("pool.onnx", spec, vectors.input)


def test_onnxruntime_gives_the_indices():
    src = TensorInfo((1, 3, 5, 5), "uint8", "NCHW")
    config = PoolConfig("max", 2)
    vectors = qpool.golden_vectors(src, config, return_indices=True, runtime="onnxruntime")
    vectors.save_model("pool.onnx")
    np.testing.assert_array_equal(on_onnxruntime(vectors.input, "indices"), vectors.indices)


@pytest.mark.parametrize(
    ("dtype", "quant"),
    [("int16", QuantParams(0.5, 7)), ("int8", QuantParams([0.5, 0.25, 2], [1, 2, 3], axis=-1))],
)
def test_onnx_holds_16_bits_and_scales_for_each_channel(dtype, quant):
    src = TensorInfo((1, 4, 4, 3), dtype, quant=quant)
    vectors = qpool.golden_vectors(src, PoolConfig("max", 2), out_quant=QuantParams(1, 0))
    vectors.save_model("pool.onnx")
    np.testing.assert_array_equal(on_onnxruntime(vectors.input), vectors.output, strict=True)


@pytest.mark.parametrize(
    "config", [PoolConfig("avg", 3, stride=1, padding=1), PoolConfig("max", 4, stride=4)]
)
def test_padding_is_spelled_as_tflite_does(config):
    vectors = qpool.golden_vectors(INT8, config, runtime="tflite", convert=True)
    vectors.save_model("pool.tflite")
    np.testing.assert_array_equal(on_litert(vectors.input, "tflite"), vectors.output, strict=True)


@pytest.mark.parametrize(("dtype", "version"), [("uint8", 1), ("int8", 2), ("int16", 3)])
@pytest.mark.parametrize(("op", "operator"), [("mean", "MEAN"), ("max", "REDUCE_MAX")])
def test_a_tflite_file_has_one_operator_of_the_right_version(dtype, version, op, operator):
    src = TensorInfo((None, 3, 3, 2), dtype, quant=QuantParams(0.5))
    qpool.golden_vectors(src, PoolConfig(op, "global", keep_dims=False)).save_model("pool.tflite")
    model = schema.ModelT.InitFromPackedBuf(Path("pool.tflite").read_bytes(), 0)
    (code,), (graph,) = model.operatorCodes, model.subgraphs
    assert (code.builtinCode, code.version) == (getattr(schema.BuiltinOperator, operator), version)
    assert [tensor.name for tensor in graph.tensors] == [b"input", b"output", b"axes"]
    assert len(graph.operators) == 1
    assert model.buffers[0].data is None


@pytest.mark.parametrize(
    ("suffix", "flags", "reason"),
    [
        ("tflite", "--op avg -k 2 --layout NCHW", "channels last"),
        ("tflite", "--op avg -k 3 -s 2 -p 1", "'valid' or 'same'"),
        ("tflite", "--op avg -k 3 -s 1 -p 1 --count-include-pad", "'valid' or 'same'"),
        ("tflite", "--op max -k 2 --dilation 2", "'valid' or 'same'"),
        ("tflite", "--op max -k 2 --indices", "no indices"),
        ("tflite", "--op sum -k 2", "no sum pool"),
        ("tflite", "--op avg -k 2 --out-dtype uint8 --out-scale 1", "cannot turn int8 into uint8"),
        ("tflite", "--op mean -k global --activation relu", "no fused activation"),
        ("onnx", "--op avg -k 2 --activation relu", "no fused activation"),
        ("onnx", "--op rms -k 2", "no rms pool"),
        ("onnx", "--op max -k 2 --indices", "channels first"),
        ("onnx", "--op avg -k 2 --dtype int32", "8 or 16 bits"),
    ],
)
def test_a_refusal_gives_the_reason_and_writes_nothing(suffix, flags, reason):
    layer = f"--shape 1x6x6x4 --dtype int8 --scale 0.5 {flags}"
    result = qpool_run(f"vectors {layer} -o v.npz --write-model pool.{suffix}", 2)
    assert reason in " ".join(result.stderr.split())
    assert not list(Path().iterdir())


def test_windows_that_the_format_would_place_elsewhere_are_refused():
    config = PoolConfig("max", 2, stride=1, dilation=2, padding="same")
    vectors = qpool.golden_vectors(INT8, config, runtime="onnxruntime")
    with pytest.raises(qpool.InputError, match="places its windows otherwise"):
        vectors.save_model("pool.onnx")
    with pytest.raises(qpool.InputError, match=r"must end in \.tflite or \.onnx"):
        vectors.save_model("pool.pt")


def test_the_command_needs_one_file_to_write():
    command = "vectors --op max -k 2 --shape 1x4x4x2 --dtype float32"
    assert "--write-model" in qpool_run(command, 2).stderr
    printed = qpool_json(f"{command} --write-model pool.onnx")
    assert (printed["output"], printed["model"]) == (None, "pool.onnx")
    assert [path.name for path in Path().iterdir()] == ["pool.onnx"]
