"""`audit` with inputs, against the real runtimes."""

import json
import math
import platform

import numpy as np
import pytest
from branching_networks import OUT_SCALE, POOLS, Cut, OnnxNetwork, TfliteNetwork
from model_files import write_onnx, write_qdq_onnx, write_tflite

import qpool
from qpool._audit.splices import SplicedModel

TARGETS = ["acl", "acl-20.08", "mnn", "onednn", "torch", "tflite", "exact"]
both_formats = pytest.mark.parametrize(
    "network", [OnnxNetwork(), TfliteNetwork()], ids=["onnx", "tflite"]
)


@both_formats
def test_effects_and_findings_are_those_of_a_plain_cut_and_splice(network):
    samples, cut = network.samples(60), Cut(network)
    report = qpool.audit(network.build(), TARGETS, inputs=samples)
    home, sources = cut.spliced(samples, network.home)
    uncut = network.runner(is_cut=False)
    whole = np.concatenate([uncut(sample[None])[0] for sample in samples])
    np.testing.assert_array_equal(home, network.dequantized(whole))
    assert (report.samples, report.notes) == (60, ())
    for target in TARGETS:
        y, effect = cut.spliced(samples, target)[0], report.effects[target]
        noise = np.sum((y - home) ** 2)
        sqnr_db = 10 * math.log10(np.sum(home**2) / noise) if noise else math.inf
        assert effect.sqnr_db == pytest.approx(sqnr_db, rel=1e-12)
        assert effect.max_steps == round(np.abs(y - home).max() / OUT_SCALE)
        assert effect.max_difference == pytest.approx(np.abs(y - home).max(), rel=1e-12)
        answers = [each.reshape(60, -1).argmax(axis=1) for each in (y, home)]
        assert effect.top1_changed == np.mean(answers[0] != answers[1])
        for layer, (name, x) in zip(report.layers, sources.items(), strict=True):
            steps = cut.pooled(name, x, target).astype(int) - cut.pooled(name, x, network.home)
            finding = layer.findings[target]
            assert finding.on_data
            assert finding.differing == pytest.approx(np.mean(steps != 0))
            assert finding.bias == pytest.approx(steps.mean())
            assert finding.max_steps == np.abs(steps).max()
    assert report.effects["mnn"].top1_changed > 0
    assert len({effect.sqnr_db for effect in report.effects.values()}) >= 3


@both_formats
def test_inputs_change_no_verdict_and_no_grade(network):
    reports = [
        qpool.audit(network.build(), ["mnn", "acl"], inputs=x) for x in (None, network.samples(2))
    ]
    without, with_inputs = (
        [(f.verdict, f.grade, f.fix) for layer in report.layers for f in layer.findings.values()]
        for report in reports
    )
    assert without == with_inputs
    assert not reports[0].effects
    assert json.loads(json.dumps(reports[1].to_dict(), allow_nan=False))["samples"] == 2


def test_targets_with_the_same_bytes_share_a_run(monkeypatch):
    runs, outputs = [], SplicedModel.outputs

    def recorded(*arguments):
        for names, output in outputs(*arguments):
            runs.append(sorted(names))
            yield names, output

    monkeypatch.setattr(SplicedModel, "outputs", recorded)
    network = TfliteNetwork()
    qpool.audit(network.build(), ["torch", "onednn", "tflite", "mnn"], inputs=network.samples(1))
    assert sorted(runs) == [["mnn"], ["onednn", "torch"], ["tflite", "tflite-xnnpack"]]


@pytest.mark.parametrize("home", ["onnxruntime", "onnxruntime-qdq"])
def test_a_cut_keeps_what_is_fused_in_an_int8_model(home):
    network = OnnxNetwork("int8")
    report = qpool.audit(network.build(), "mnn", home=home, inputs=network.samples(100))
    assert report.notes == ()
    assert report.effects["mnn"].max_steps > 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the Arm build must be another one")
def test_it_says_so_where_the_homes_bytes_do_not_give_the_uncut_output():
    network = OnnxNetwork("int8")
    model, x = network.build(), network.samples(20)
    assert qpool.audit(model, "mnn", inputs=x).notes == ()
    (note,) = qpool.audit(model, "mnn", home="onnxruntime-arm", inputs=x).notes
    assert "does not give the uncut model's output" in note


QUANTIZED_HEAD = """net (float[N, 4, 6, 6] x) => (float[] y)
    <float s = {0.1}, float t = {0.07}, uint8 z = {120}> {
    q = QuantizeLinear (x, s, z)  r = DequantizeLinear (q, s, z)
    p = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (r)"""


@pytest.mark.parametrize("move", ["Transpose <perm = [0, 2, 3, 1]>", "Flatten"])
def test_a_pool_that_is_read_with_the_step_after_it_is_put_back_in_that_order(tmp_path, move):
    tail = f"m = {move} (p)  u = QuantizeLinear (m, s, z)  y = DequantizeLinear (u, s, z) }}"
    model = write_onnx(tmp_path / "m.onnx", f"{QUANTIZED_HEAD} {tail}")
    x = np.random.default_rng(0).normal(size=(4, 4, 6, 6)).astype("f4")
    report = qpool.audit(model, "mnn", inputs=x)
    assert (report.notes, report.effects["mnn"].max_steps) == ((), 1)


def test_a_pool_whose_pairs_are_merged_is_not_reached(tmp_path):
    tail = """u = QuantizeLinear (p, s, z)  v = DequantizeLinear (u, s, z)
        w = QuantizeLinear (v, t, z)  y = DequantizeLinear (w, t, z) }"""
    model = write_onnx(tmp_path / "m.onnx", f"{QUANTIZED_HEAD} {tail}")
    report = qpool.audit(model, "mnn", inputs=np.ones((1, 4, 6, 6), "f4"))
    assert report.effects["mnn"].sqnr_db is None
    assert "merges its QDQ pairs" in report.notes[0]


def test_a_fixed_batch_is_filled_up_and_the_filling_is_not_counted():
    samples = OnnxNetwork().samples(7)
    single, batched = (
        qpool.audit(OnnxNetwork(batch=batch).build(), "mnn", inputs=samples) for batch in (1, 4)
    )
    assert vars(batched.effects["mnn"]) == pytest.approx(vars(single.effects["mnn"]))
    assert batched.samples == 7
    for one, other in zip(single.layers, batched.layers, strict=True):
        assert one.findings["mnn"].differences == other.findings["mnn"].differences


def test_samples_may_have_sizes_of_their_own():
    network = OnnxNetwork(size="S")
    samples = [network.samples(1, size)[0] for size in (8, 16, 8, 24)]
    report = qpool.audit(network.build(), "mnn", inputs=samples)
    assert (report.samples, report.notes) == (4, ())
    assert math.isfinite(report.effects["mnn"].sqnr_db)
    assert [layer.findings["mnn"].on_data for layer in report.layers] == [True] * len(POOLS)


def test_a_target_without_bytes_has_no_figures(tmp_path):
    model = write_tflite(tmp_path / "m.tflite", dtype="int16", quant=(0.1, 0))
    x = np.ones((2, 8, 8, 16), np.int16)
    report = qpool.audit(model, ["acl", "ethos-u55", "tflite"], inputs=x)
    assert report.effects["acl"] == qpool.Effect(
        note="There are no figures, since at 'pool' it is refused."
    )
    assert report.effects["ethos-u55"].sqnr_db is None
    assert "not known" in report.effects["ethos-u55"].note
    assert report.effects["tflite"].sqnr_db == math.inf


def test_a_pool_that_is_not_reached_gives_no_perfect_score(tmp_path):
    text = """net (uint8[1, 8, 4, 4] x) => (uint8[1, 8, 2, 2] y, int64[1, 8, 2, 2] i) {
        y, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }"""
    model = write_onnx(tmp_path / "m.onnx", text)
    report = qpool.audit(model, "mnn", inputs=np.ones((1, 8, 4, 4), np.uint8))
    assert report.effects["mnn"].sqnr_db is None
    assert report.notes == ("Not reached by the inputs, since its indices are used: 'y'.",)


def test_a_model_that_fails_at_home_is_not_run(tmp_path):
    model = write_qdq_onnx(tmp_path / "m.onnx", kernel_shape=[2, 2], dilations=[2, 2])
    report = qpool.audit(model, "torch", inputs=np.ones((1, 16, 8, 8), np.int8))
    assert not report.effects
    assert "onnxruntime fails on 'pool'" in report.notes[0]


def test_a_float_model_has_no_steps_and_nan_on_both_sides_is_no_difference(tmp_path):
    model = write_tflite(tmp_path / "m.tflite", dtype="float32")
    x = np.ones((2, 8, 8, 16), np.float32)
    x[0, 0, 0, 0] = np.nan
    effect = qpool.audit(model, "torch", inputs=x).effects["torch"]
    assert (effect.sqnr_db, effect.max_steps, effect.max_difference) == (math.inf, None, 0)


def test_a_home_that_cannot_be_called_is_refused():
    network = OnnxNetwork()
    with pytest.raises(qpool.InputError, match="must be one of onnxruntime"):
        qpool.audit(network.build(), home="acl", inputs=network.samples(1))
