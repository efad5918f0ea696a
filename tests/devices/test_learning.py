"""Devices that are learned from the general probe, or measured by a model's."""

import functools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import qpool_error, qpool_json, qpool_run
from devices.black_boxes import BOXES, STRANGE, box, shift_up
from devices.held_out_boxes import HELD_OUT
from devices.unseen import outputs_for, runtime_as_box, score

import qpool

EVERY_BOX = BOXES | HELD_OUT
OUTSIDE_THE_GRAMMAR = ("mindspore_lite", "opencv4", "cmsis_nn_q7")
QUANT = qpool.QuantParams(0.05, -4)
MODEL = """<ir_version: 10, opset_import: ["" : 19]>
net (float[N, 43, 9, 9] x) => (float[N, 43, 1, 1] y) <float s = {0.1}, int8 z = {-5}> {
    q = QuantizeLinear (x, s, z)
    d = DequantizeLinear (q, s, z)
    a = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (d)
    aq = QuantizeLinear (a, s, z)
    ad = DequantizeLinear (aq, s, z)
    g = GlobalAveragePool (ad)
    gq = QuantizeLinear (g, s, z)
    y = DequantizeLinear (gq, s, z)
}"""


@box("int8", "cells")
def fifteen_bits(w):
    return shift_up(w.total * np.rint(2**15 / w.cells).astype(np.int64), 15)


@box("int8", "cells")
def lookup(w):
    """A function of the sum that no formula gives."""
    return w.total // w.cells + (w.total**2 % 7 == 2)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def general(format):
    return qpool.probe(format=format)


@functools.cache
def learned(function, format="tflite"):
    return qpool.learn(general(format), outputs_for(general(format), function), name="npu")


def measured(function):
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    probe = qpool.probe("model.onnx")
    qpool.learn(probe, outputs_for(probe, function), name="npu").save("npu.json")
    return [layer.findings["npu"] for layer in qpool.audit("model.onnx", "npu.json").layers]


def layer(shape=(1, 9, 9, 8), dtype="int8", layout="NHWC", quant=QUANT, kernel=3, **options):
    src = qpool.TensorInfo(shape, dtype, layout, quant)
    return qpool.LayerSpec(src, qpool.PoolConfig("avg", kernel, **options))


@pytest.mark.parametrize("name", EVERY_BOX)
def test_no_prediction_for_another_library_is_wrong(name):
    counts = score(learned(EVERY_BOX[name]), EVERY_BOX[name], "tflite", 40)
    assert counts["wrong"] == 0
    assert counts["right"] >= (1 if name in OUTSIDE_THE_GRAMMAR else 24)


@pytest.mark.parametrize("name", ["dithered", "carried_error", "rounded_rows", "moody"])
def test_a_device_outside_the_grammar_is_unknown(name):
    device = learned(STRANGE[name])
    assert "no rule fits" in qpool.Deployment(layer(kernel=2), device).unknown
    assert score(device, STRANGE[name], "tflite", 40)["wrong"] == 0


@pytest.mark.parametrize(("name", "format"), [("acl", "tflite"), ("torch-pt2e", "onnx")])
def test_a_known_runtime_is_recognized(name, format):
    device = learned(runtime_as_box(name), format)
    assert f"the bytes of {name}" in str(device)
    counts = score(device, runtime_as_box(name), format, 40)
    assert counts["wrong"] == 0
    assert counts["right"] >= 38


@pytest.mark.parametrize(
    ("name", "format"), [("mnn", "tflite"), ("executorch", "tflite"), ("executorch", "onnx")]
)
def test_a_runtime_that_minds_the_sign_or_the_padded_side_is_never_mispredicted(name, format):
    counts = score(learned(runtime_as_box(name), format), runtime_as_box(name), format, 100)
    assert counts["wrong"] == 0
    assert counts["right"] >= 75


def test_a_kernel_that_the_batch_size_picks_is_unknown():
    device = learned(runtime_as_box("openvino"), "onnx")
    src = qpool.TensorInfo((1, 1, 4, 5), "uint8", "NCHW", qpool.QuantParams(0.3))
    config = qpool.PoolConfig("avg", 3, stride=1)
    spec = qpool.LayerSpec(src, config, out_quant=qpool.QuantParams(0.2))
    assert "batch size" in qpool.Deployment(spec, device).unknown


@pytest.mark.parametrize(
    ("scale", "zero_point", "out_scale"), [(0.5, 0, 1.0), (0.29433027, -128, 0.19622019)]
)
def test_a_half_that_is_added_in_float32_is_not_taken_for_exact_rounding(
    scale, zero_point, out_scale
):
    """0.49999997 + 0.5 is 1 in float32, and the probe has no such value."""
    device = learned(runtime_as_box("mnn"), "onnx")
    src = qpool.TensorInfo((1, 8, 9, 27), "int8", "NCHW", qpool.QuantParams(scale, zero_point))
    config = qpool.PoolConfig("avg", 3, stride=1)
    spec = qpool.LayerSpec(src, config, out_quant=qpool.QuantParams(out_scale))
    assert "disagree" in qpool.Deployment(spec, device).unknown


@pytest.mark.parametrize("op", ["avg", "mean"])
def test_ties_that_depend_on_the_zero_point_are_not_put_down_to_the_scales(op):
    src = qpool.TensorInfo((1, 2, 2, 40), "uint8", "NHWC", qpool.QuantParams(0.12, 133))
    spec = qpool.LayerSpec(src, qpool.PoolConfig(op, "global"), out_quant=qpool.QuantParams(0.06))
    assert "no rule fits" in qpool.Deployment(spec, learned(STRANGE["moody"])).unknown


def test_a_max_that_may_overwrite_its_input_is_unknown():
    """This device refuses the probe's layers that would show it."""
    src = qpool.TensorInfo((1, 7, 7, 16), "int8", "NHWC", qpool.QuantParams(1 / 32))
    spec = qpool.LayerSpec(src, qpool.PoolConfig("max", 3, stride=1, padding=1))
    assert "in place" in qpool.Deployment(spec, learned(HELD_OUT["cmsis_nn_q7"])).unknown


def test_the_rule_is_printed_as_a_formula():
    assert "y = up(total * (up(1 / n * 2**15) / 2**15))" in str(learned(fifteen_bits))
    assert "the accumulator is uint16" in str(learned(BOXES["mace"]))
    assert "total * 21 / 2**10" in str(learned(HELD_OUT["vitis_dpu"]))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (layer(dilation=2), "dilation"),
        (layer(divisor_override=8), "a divisor_override"),
        (layer(activation="relu"), "an activation"),
        (layer(layout="NCHW"), "the layout NCHW"),
        (layer(dtype="uint8", quant=qpool.QuantParams(1)), "no output of the class uint8_window"),
        (layer(shape=(1, 99, 99, 2), kernel="global"), "over 3136 elements"),
        (layer(padding=1, count_include_pad=True), "counted padding"),
        (layer(dtype="float32", quant=None), "only integer pools"),
    ],
)
def test_what_the_probe_did_not_vary_is_unknown(spec, reason):
    deployed = qpool.Deployment(spec, learned(fifteen_bits))
    with pytest.raises(qpool.NotModelledError, match=reason):
        deployed.run(np.zeros(spec.src.shape, spec.src.dtype))


def test_agreement_with_a_device_is_never_a_proof():
    spec = layer()
    found = qpool.equivalent(spec.src, spec.config, learned(BOXES["esp_nn"]), "tflite")
    assert (found.verdict, bool(found)) == ("unknown", False)
    assert found.reason == "they agree on every input, as predicted from a probe"


@pytest.mark.parametrize("function", [fifteen_bits, BOXES["esp_nn_s3"], HELD_OUT["vitis_dpu"]])
def test_a_saved_device_predicts_the_same(function):
    learned(function).save("npu.json")
    opened = qpool.runtimes.get("npu.json")
    assert str(opened) == str(learned(function))
    assert score(opened, function, "tflite", 20) == score(learned(function), function, "tflite", 20)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"up(total', '"__import__(total', "no formula that qpool knows"),
        ('"version": 1', '"version": 2', "from a newer qpool"),
        ('"classes"', '"kinds"', "lacks the field 'classes'"),
        ('"input-cells"', '"none"', "borders"),
        ('"name": "npu"', '"name": "\\u001b[2J"', "name must be letters"),
        ('"pools": []', '"pools": [3]', "damaged"),
    ],
)
def test_a_damaged_device_file_is_refused(old, new, message):
    learned(fifteen_bits).save("npu.json")
    Path("npu.json").write_text(Path("npu.json").read_text().replace(old, new))
    with pytest.raises(qpool.InputError, match=message):
        qpool.runtimes.get("npu.json")


def test_a_model_probe_needs_no_rule():
    findings = measured(lookup)
    assert [each.verdict for each in findings] == ["different", "different"]
    assert {each.condition for each in findings} == {"as measured by a probe"}
    rng = np.random.default_rng(0)
    for node in qpool.models.read("model.onnx"):
        x = rng.integers(-128, 128, (50, *node.src.shape[1:]), np.int8)
        spec = qpool._devices.probes.cases.case_spec(node.spec)
        assert np.array_equal(qpool.Deployment(node, "npu.json").run(x), lookup(x, spec))
    assert "was not probed" in qpool.Deployment(layer(), "npu.json").unknown


def test_a_measured_device_has_an_effect_on_data():
    pytest.importorskip("onnxruntime")
    measured(lookup)
    x = np.random.default_rng(0).normal(0, 3, (8, 43, 9, 9)).astype(np.float32)
    effect = qpool.audit("model.onnx", "npu.json", inputs=x).effects["npu"]
    assert (effect.max_steps, effect.is_estimate) == (1, False)


def test_a_pool_that_is_no_function_of_its_sum_is_graded_from_what_was_seen():
    findings = measured(STRANGE["dithered"])
    assert [(each.verdict, each.grade) for each in findings] == [("unknown", "rounding")] * 2
    assert all("no table of the window's sum" in each.condition for each in findings)


def test_the_device_file_replaces_nothing_that_was_read():
    probe = qpool.probe(onnx.parser.parse_model(MODEL))
    probe.save("probe")
    Path("outputs").mkdir()
    for name, y in outputs_for(probe, fifteen_bits).items():
        dump = Path(f"outputs/{name}.json")
        dump.write_text(json.dumps(y.tolist()))
    for path in (Path("probe/probe.json"), dump):
        before = path.read_bytes()
        assert "is an input too" in qpool_error(f"learn probe outputs -o {path}")
        assert path.read_bytes() == before
    for _ in range(2):
        qpool_run("learn probe outputs -o outputs/npu.json")
    assert "unless you pass --name" in qpool_error("learn probe outputs -o tflite.json")


def test_the_commands_learn_and_audit():
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    probe = general("onnx")
    probe.save("probe")
    outputs = outputs_for(probe, fifteen_bits)
    np.savez("outputs.npz", **{name: y for name, y in outputs.items() if y is not None})
    assert "2**15" in qpool_run("learn probe outputs.npz -o npu.json").stdout
    assert json.loads(Path("npu.json").read_text())["name"] == "npu"
    report = qpool_json("audit model.onnx --target npu.json")
    conditions = {each["targets"]["npu"]["condition"] for each in report["layers"]}
    assert conditions == {"as predicted from a probe"}
    assert "no device file" in qpool_error("audit model.onnx --target absent.json")
