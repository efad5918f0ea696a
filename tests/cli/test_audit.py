import sys
from pathlib import Path

import numpy as np
import onnx.parser
from commands import qpool_error, qpool_json, qpool_run
from model_files import write_qdq_onnx, write_tflite

import qpool


def audited(line, status):
    (layer,) = qpool_json(f"audit {line}", status)["layers"]
    return layer, layer["targets"]


def test_a_portable_layer_is_no_finding():
    write_tflite("m.tflite", op="MAX_POOL_2D", kernel=(3, 3), padding="SAME")
    _, targets = audited("m.tflite --target acl onnxruntime -t torch", 0)
    assert {name: each["verdict"] for name, each in targets.items()} == dict.fromkeys(
        ("acl", "onnxruntime", "torch"), "equal"
    )
    assert targets["onnxruntime"]["translations"] == ["NHWC as NCHW"]
    assert "ceil_mode on" in targets["torch"]["translations"]


def test_the_runtimes_that_read_the_file_are_the_default_targets():
    write_tflite("m.tflite")
    _, targets = audited("m.tflite", 0)
    assert list(targets) == ["tflite", "tflite-arm", "tflite-xnnpack-arm", "tflite-micro"]
    _, targets = audited("m.tflite -t all", 1)
    assert set(qpool.runtimes.names()) - set(targets) == {"exact", "tflite-xnnpack"}
    assert (targets["tflite"]["verdict"], targets["acl"]["verdict"]) == ("equal", "different")
    assert (
        0.05 < targets["acl"]["differing"] < 0.2
    )  # a quarter are ties, and half of those negative
    assert targets["acl"]["max_steps"] == 1


def test_a_mean_becomes_an_average():
    write_tflite("m.tflite", op="MEAN", shape=(1, 7, 7, 8), out_quant=(0.02, -128))
    _, targets = audited("m.tflite -t onnxruntime tflite mxnet", 1)
    assert "mean as avg" in targets["onnxruntime"]["translations"]
    assert not targets["tflite"]["translations"]
    assert targets["mxnet"]["translations"][-1] == "a requantize step"
    assert (targets["mxnet"]["accepted"], targets["mxnet"]["verdict"]) == (True, "different")


def test_another_home():
    write_tflite("m.tflite")
    report = qpool_json("audit m.tflite --home acl -t acl tflite")
    (layer,) = report["layers"]
    assert report["home"] == layer["baseline"] == "acl"
    assert [each["verdict"] for each in layer["targets"].values()] == ["equal", "different"]


def test_the_home_runtimes_name_means_the_node_in_every_command():
    text = """<ir_version: 10, opset_import: ["" : 19]>
    net (float[1, 1, 4, 4] x) => (y) <float s = {0.0473}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        b = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        c = QuantizeLinear(b, s, z)  y = DequantizeLinear(c, s, z) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    np.save("x.npy", np.tile(np.int8([[111, -83], [60, -30]]), (1, 1, 2, 2)))
    node = "--model m.onnx -r onnxruntime"
    assert "rewriting int8 as uint8" in qpool_run(f"run x.npy -o y.npy {node}").stderr
    assert np.load("y.npy").ravel().tolist() == [14] * 4  # the kernel by itself gives 15
    traced = qpool_json(f"explain x.npy -i 0,0,0,0 {node}")
    assert traced["results"]["onnxruntime"]["value"] == 14
    assert qpool_json(f"identify x.npy y.npy {node}")["matches"] == ["onnxruntime"]
    qpool_run(f"vectors -o v.npz {node}")
    assert qpool_json(f"identify v.npz v.npz {node}")["matches"] == ["onnxruntime"]
    assert "the pool by itself" in qpool_error(f"vectors --write-model p.onnx {node}")


def test_a_model_in_memory():
    write_tflite("m.tflite")
    from_bytes = qpool.audit(Path("m.tflite").read_bytes(), "acl")
    assert from_bytes.model == "<tflite model>"
    assert from_bytes.to_dict()["layers"] == qpool.audit("m.tflite", "acl").to_dict()["layers"]


def test_reductions_that_are_not_pools_are_counted():
    text = """<ir_version: 10, opset_import: ["" : 13]>
    norm (float[1, 8, 4, 4] x) => (y) { y = ReduceMean<axes = [1]>(x) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    screen = qpool_run("audit m.onnx -t acl").stdout
    assert "no pooling layer" in screen
    assert "1 other reduction is not a pool" in screen
    assert qpool.audit(onnx.parser.parse_model(text)).to_dict()["other_reductions"] == 1


def test_a_pad_value_as_a_flag():
    layer = "--op max -k 2 -p 1 --pad-value -inf --shape 1x4x4x1 --dtype int8 --scale 0.5"
    qpool_run(f"validate {layer} -r tflite", 1)
    result = qpool_json(f"validate {layer} -r tflite --convert")
    assert result["layer"]["pad_value"] == "-inf"
    assert result["runtimes"]["tflite"]["translations"] == ["a pad step with the lowest value"]


def test_a_defect_at_home_is_a_finding():
    write_tflite("m.tflite", out_quant=(0.2, -128))
    layer, _ = audited("m.tflite -t tflite --fail-on any", 1)
    assert [problem["code"] for problem in layer["problems"]] == ["quant-ignored"]


def test_floats_agree_to_rounding():
    write_tflite("m.tflite", dtype="float32", quant=None)
    assert audited("m.tflite -t acl", 0)[1]["acl"]["verdict"] == "close"


def test_an_unread_node_is_a_finding():
    write_qdq_onnx("m.onnx", op="LpPool", kernel_shape=[2, 2], p=3)
    layer, _ = audited("m.onnx --html page.html", 1)
    assert layer["problem"] in " ".join(qpool_run("audit m.onnx", 1).stdout.split())


def test_a_missing_extra_is_one_line(monkeypatch):
    write_tflite("m.tflite")
    monkeypatch.delitem(sys.modules, "qpool._audit.presentation.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    (line,) = qpool_error("audit m.tflite --html page.html").splitlines()
    assert "pip install 'qpool-toolkit[report]'" in line
