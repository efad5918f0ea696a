"""What is read from a model must be enough to give the bytes of the runtime that runs it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from model_files import TfliteGraph, write_onnx, write_qdq_onnx
from onnxruntime import quantization

import qpool
from qpool.models import read

onnxruntime.disable_telemetry_events()

# With ceil_mode, the second MaxPool drops a last window that ONNX's inference counts.
NETWORK = """g (float[N, 3, 28, 28] x, float[8, 3, 3, 3] v, float[8, 8, 3, 3] w)
=> (float[N, 16, 1, 1] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, v)
    b = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (a)
    c = Conv <pads = [1, 1, 1, 1]> (b, w)
    d = Add (b, c)
    e = AveragePool <kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_UPPER"> (d)
    f = Concat <axis = 1> (e, e)
    h = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (f)
    y = GlobalAveragePool (h)
}"""


def assert_reproduced(node, tensors, runtime):
    x, y = tensors[node.input], tensors[node.output]
    assert node.problem is None
    assert x.dtype.kind in "iu"
    assert (node.src.shape, node.dst.shape) == ((None, *x.shape[1:]), (None, *y.shape[1:]))
    quants = {"quant": node.src.quant, "out_quant": node.dst.quant}
    result = qpool.pool(x, node.config, layout=node.src.layout, runtime=runtime, **quants)
    np.testing.assert_array_equal(result, y, strict=True)


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_model_from_onnx_runtimes_quantizer(tmp_path, form):
    rng, path = np.random.default_rng(0), tmp_path / "quantized.onnx"
    model = onnx.load(write_onnx(tmp_path / "float.onnx", NETWORK, opset=17))
    for name, shape in {"v": (8, 3, 3, 3), "w": (8, 8, 3, 3)}.items():
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    del model.graph.input[1:]
    x = rng.standard_normal((2, 3, 28, 28), np.float32)
    quantization.quantize_static(
        model,
        path,
        OneBatch(x),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
    )

    nodes = read(path)
    assert [node.config.op for node in nodes] == ["max", "avg", "max", "avg"]
    assert {node.is_qdq for node in nodes} == {form == "QDQ"}
    names = sorted({name for node in nodes for name in (node.input, node.output)})
    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(names, {"x": x})
    for node in nodes:
        assert_reproduced(node, dict(zip(names, outputs, strict=True)), "onnxruntime")


def test_a_negative_scale_runs_and_is_not_said_to_fail(tmp_path):
    path = write_qdq_onnx(tmp_path / "model.onnx", quant=(-0.1, 0), out_quant=(-0.1, 0))
    x = np.full((1, 16, 8, 8), 7, np.int8)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert (y == 7).all()
    (layer,) = qpool.audit(path).layers
    assert "negative" in layer.node.problem
    assert not layer.findings


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("runtime", "resolver"),
    [
        ("tflite", OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES),
        ("tflite-xnnpack", OpResolverType.AUTO),
    ],
)
def test_a_model_in_litert(tmp_path, dtype, runtime, resolver):
    graph = TfliteGraph()
    shapes = {"x": (None, 15, 14, 8), "a": (None, 8, 14, 8), "b": (None, 4, 6, 8)}
    x, a, b = (graph.tensor(name, shape, dtype, (0.05, 9)) for name, shape in shapes.items())
    y = graph.tensor("y", (None, 8), dtype, (0.04, 2))
    graph.pool("MAX_POOL_2D", x, a, (3, 2), (2, 1), "SAME")
    graph.pool("AVERAGE_POOL_2D", a, b, (2, 3), (2, 2), "VALID", "RELU6")
    graph.reduce("MEAN", b, y)
    graph.graph.outputs = [a, b, y]
    path = graph.write(tmp_path / "model.tflite")

    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    interpreter.set_tensor(
        x, np.random.default_rng(0).integers(0, 256, (1, 15, 14, 8)).astype(dtype)
    )
    interpreter.invoke()
    tensors = {name: interpreter.get_tensor(index) for index, name in enumerate("xaby")}
    nodes = read(path)
    assert [node.name for node in nodes] == ["a", "b", "y"]
    for node in nodes:
        assert_reproduced(node, tensors, runtime)
