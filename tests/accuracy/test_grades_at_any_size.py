"""A grade depends neither on the tensor's size nor on a sample, and the gate passes no guess."""

import numpy as np
import pytest
from model_files import TfliteGraph, write_onnx, write_qdq_onnx, write_tflite

import qpool

UINT8 = {"dtype": "uint8", "quant": (0.1, 3)}


def finding(model, target, **options):
    return qpool.audit(model, target, **options).layers[0].findings[target]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("op", "target", "grade"),
    [
        ("MaxPool", "mnn", "wrong"),
        ("AveragePool", "mnn", "bias"),
        ("AveragePool", "mnn-arm", "wrong"),
        ("AveragePool", "acl", "rounding"),
        ("MaxPool", "acl", "same"),
    ],
)
@pytest.mark.parametrize("shape", [(1, 64, 56, 56), (1, 64, 1080, 1920), (None, 8, None, None)])
def test_the_grade_is_the_same_at_any_size(shape, op, target, grade):
    assert finding(write_qdq_onnx("m.onnx", op=op, shape=shape, **UINT8), target).grade == grade


def test_a_global_average_too_large_for_a_counterexample_is_still_graded():
    model = write_qdq_onnx("m.onnx", op="GlobalAveragePool", shape=(1, 4096, 200, 200), **UINT8)
    found = finding(model, "mnn")
    assert (found.verdict, found.grade) == ("different", "bias")


def test_a_float_max_of_open_sizes_is_the_same_as_at_one_size():
    def grades(shape):
        pool = "MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>"
        model = write_onnx("m.onnx", f"net (float[{shape}] x) => (y) {{ y = {pool}(x) }}")
        return qpool.audit(model, "all").to_dict()["grades"]

    assert grades("N, 8, H, W") == grades("1, 8, 20, 20")
    assert grades("N, 8, H, W")["acl"] == "same"


def test_a_global_average_of_open_sizes_needs_the_input_shape():
    shape = (None, 8, None, None)
    model = write_qdq_onnx("m.onnx", op="GlobalAveragePool", shape=shape, **UINT8)
    assert "--input-shape" in finding(model, "torch").reason
    assert not qpool.audit(model, "torch").passes()
    for name in ("x", ""):
        report = qpool.audit(model, "torch", input_shapes={name: (1, 8, 7, 7)})
        assert report.layers[0].spec.src.shape == (1, 8, 7, 7)
        assert report.passes()
    with pytest.raises(qpool.InputError, match="its inputs are 'x'"):
        qpool.audit(model, input_shapes={"images": (1, 8, 7, 7)})
    with pytest.raises(qpool.InputError, match="cannot be 1x9x7x7"):
        qpool.audit(model, input_shapes={"x": (1, 9, 7, 7)})


def test_the_input_shape_of_a_tflite_file_reaches_its_pools():
    graph = TfliteGraph()
    x, half, y = (graph.tensor(name, (1, 1, 1, 8), quant=(0.1, 3)) for name in ("x", "half", "y"))
    for tensor in graph.graph.tensors[:2]:
        tensor.shapeSignature = [1, -1, -1, 8]
    graph.pool("MAX_POOL_2D", x, half, (2, 2), (2, 2), "SAME")
    graph.reduce("MEAN", half, y, keep_dims=True)
    survey = qpool.models.survey(graph.to_bytes(), input_shapes={"x": (1, 14, 10, 8)})
    assert survey.nodes[1].src.shape == (1, 7, 5, 8)


def test_a_known_defect_is_wrong():
    model = write_onnx(
        "m.onnx", "net (float16[1, 8, 56, 56] x) => (y) { y = GlobalAveragePool(x) }"
    )
    assert finding(model, "onnxruntime-arm").grade == "wrong"
    assert not qpool.audit(model).passes("wrong")


def test_bounds_alone_show_rounding():
    model = write_qdq_onnx("m.onnx", op="ReduceMean", out_quant=(0.03, -128))
    found = finding(model, "onnxruntime-arm")
    assert (found.verdict, found.grade) == ("unknown", "rounding")
    assert qpool.audit(model).passes()


def test_max_steps_is_the_worst_case_or_is_marked():
    model = write_tflite("m.tflite", op="MEAN", shape=(1, 4, 4, 8), out_quant=(0.004, -128))
    found = finding(model, "cmsis-nn")
    assert found.max_steps_is_sampled
    found = finding(write_tflite("m.tflite", out_quant=(0.05, -128)), "exact")
    assert (found.max_steps, found.max_steps_is_sampled) == (128, False)


def test_a_baseline_accepts_a_model_that_has_moved_and_no_other(tmp_path):
    for folder in ("v1", "v2", "moved"):
        (tmp_path / folder).mkdir()
    baseline = qpool.audit(write_tflite("v1/m.tflite"), "mnn").to_dict()
    assert qpool.audit(write_tflite("moved/m.tflite"), "mnn").passes(baseline=baseline)
    (line,) = qpool.audit(write_tflite("v2/m.tflite", shape=(1, 6, 6, 8)), "mnn").failures(
        baseline=baseline
    )
    assert "another layer" in line
    assert not qpool.audit("v1/m.tflite", "mnn", home="tflite").passes(baseline=baseline)


def test_a_finding_through_a_converter_names_what_it_assumes():
    model = write_qdq_onnx("m.onnx", op="GlobalAveragePool")
    found = qpool.audit(model, ["tflite", "onnxruntime-arm"]).to_dict()["layers"][0]["targets"]
    assert (found["tflite"]["via_converter"], found["tflite"]["assumes"]) == (True, ["MEAN"])
    assert (found["onnxruntime-arm"]["via_converter"], found["onnxruntime-arm"]["assumes"]) == (
        False,
        [],
    )


@pytest.mark.parametrize(
    ("layer", "target", "translation"),
    [
        ({"op": "MaxPool", **UINT8}, "tflite-micro", "uint8 as int8"),
        ({"op": "MaxPool", "shape": (1, 8, 7, 7)}, "tosa", "a slice of unread elements"),
    ],
)
def test_what_converters_repair_is_not_refused(layer, target, translation):
    (node,) = qpool.models.read(write_qdq_onnx("m.onnx", **layer))
    found = finding("m.onnx", target)
    assert (found.grade, translation in found.translations) == ("same", True)
    x = np.random.default_rng(0).integers(0, 256, (2, *node.src.shape[1:])).astype(node.src.dtype)
    np.testing.assert_array_equal(
        qpool.Deployment(node, target).run(x), qpool.Deployment(node).run(x)
    )


def test_a_change_of_sign_is_an_operator_of_its_own():
    src = qpool.TensorInfo((1, 8, 7, 7), "uint8", "NCHW", qpool.QuantParams(0.05, 0))
    for kernel in ("global", 7):
        config = qpool.PoolConfig("avg", kernel)
        spec = qpool.LayerSpec(
            src, config, out_dtype="int8", out_quant=qpool.QuantParams(0.05, -128)
        )
        deployed = qpool.Deployment(spec, "tflite", convert=True)
        assert deployed.status
        assert deployed.translations[-1] == "a requantize step"


@pytest.mark.parametrize("target", ["tflite", "torch"])
def test_a_float_sum_runs(target):
    text = "net (float[1, 8, 4, 4] x) => (y) <int64[2] hw = {2, 3}> { y = ReduceSum(x, hw) }"
    assert finding(write_onnx("m.onnx", text), target).grade == "same"
