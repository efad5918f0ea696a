"""A probe's files, as a user runs them, and the outputs that come back."""

import functools
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import qpool_error, qpool_json, qpool_run
from model_files import write_onnx, write_qdq_onnx, write_tflite

import qpool
from qpool._devices.probes import aiming
from qpool._devices.probes.probe import case_spec
from qpool._devices.rules.windows import kinds_of

RUNTIMES = {"tflite": "ai_edge_litert", "onnx": "onnxruntime"}
NETWORK = """net (float[N, 8, 6, 6] x) => (float[N, 8] y, float[N, 8, 1, 1] side)
<float s = {0.1}, float t = {0.04}, int8 z = {-5}, int8 u = {3}, int64[2] flat = {-1, 8}> {
    side = GlobalMaxPool (x)
    q = QuantizeLinear (x, s, z)
    d = DequantizeLinear (q, s, z)
    a = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (d)
    aq = QuantizeLinear (a, t, u)
    ad = DequantizeLinear (aq, t, u)
    g = GlobalAveragePool (ad)
    r = Reshape (g, flat)
    rq = QuantizeLinear (r, s, z)
    y = DequantizeLinear (rq, s, z)
}"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def general(format="tflite", ends=None):
    return qpool.probe(format=format, ends=ends)


@functools.cache
def exact_outputs(format="tflite"):
    return {c.name: qpool.Deployment(c.spec, "exact").run(c.inputs) for c in general(format).cases}


def run_the_runner(folder, format, *arguments):
    pytest.importorskip(RUNTIMES[format])
    (runner,) = Path(folder).glob("run_*.py")
    command = [sys.executable, runner, "outputs", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def measured(probe):
    probe.save("probe")
    assert "Skipped" not in run_the_runner("probe", probe.format).stdout
    return qpool.Probe.load("probe").outputs_in("outputs")


@pytest.mark.parametrize(
    ("format", "ends"),
    [("tflite", "integer"), ("tflite", "float")]
    + [("onnx", ends) for ends in ("integer", "float", "convolution")],
)
def test_the_runner_runs_the_general_probe_and_skips_a_refused_file(format, ends):
    qpool_run(f"probe -o probe --format {format} --ends {ends}")
    probe = qpool.Probe.load("probe")
    refused = probe.cases[0].file
    Path("probe/models", refused).write_bytes(b"no model")
    result = run_the_runner("probe", format)
    assert result.returncode == 0
    assert f"Skipped {refused}" in result.stdout
    outputs = probe.outputs_in("outputs")
    kept = [case for case in probe.cases if case.file != refused and not case.layer.requantizes]
    assert probe.cases[0].name not in outputs
    for case in kept:
        y, exact = outputs[case.name], exact_outputs(format)[case.name]
        assert (y.shape, y.dtype) == (exact.shape, exact.dtype)
        assert case.layer.op != "max" or np.array_equal(y, exact)
    assert "is not empty" in run_the_runner("probe", format).stderr


@pytest.mark.parametrize("format", RUNTIMES)
def test_the_general_files_hold_their_cases_and_are_small(format):
    probe = general(format)
    probe.save("probe")
    assert sum(path.stat().st_size for path in Path("probe/inputs").iterdir()) < 8e6
    for file in {case.file for case in probe.cases}:
        cases = [case for case in probe.cases if case.file == file]
        nodes = qpool.models.read(f"probe/models/{file}")
        assert [node.output for node in nodes] == [case.name for case in cases]
        assert [node.src for node in nodes] == [case.spec.src for case in cases]
        assert sum(math.prod(n.src.shape) + math.prod(n.dst.shape) for n in nodes) < 48 * 1024
    for case, loaded in zip(probe.cases, qpool.Probe.load("probe").cases, strict=True):
        assert loaded.spec == case.spec == case_spec(case.spec)
        assert np.array_equal(loaded.inputs, case.inputs)


@pytest.mark.parametrize("ends", [None, "float"])
@pytest.mark.parametrize(
    "options",
    [
        {"shape": (4, 7, 7, 24), "op": "MEAN", "out_quant": (0.03, 5)},
        {"shape": (None, 9, 9, 16), "kernel": (3, 3), "padding": "SAME", "activation": "RELU6"},
    ],
)
def test_a_tflite_pool_runs_as_in_its_model(options, ends):
    (node,) = qpool.models.read(write_tflite("m.tflite", **options))
    probe = qpool.probe("m.tflite", ends=ends)
    (case,) = probe.cases
    assert (probe.model, case.spec) == ("m.tflite", case_spec(node.spec))
    assert case.operators == (node.operator,)
    one = node.with_spec(replace(node.spec, src=case.spec.src))
    expected = qpool.Deployment(one, "tflite-xnnpack").run(case.inputs)
    assert np.array_equal(measured(probe)[case.name], expected)


def test_an_onnx_pool_is_copied_as_written_and_runs_as_in_its_model():
    model = onnx.load(write_onnx("m.onnx", NETWORK, opset=13))
    model.producer_name = "pytorch"
    probe = qpool.probe(model)
    assert (probe.ends, probe.skipped) == ("convolution", {"side": "it reads or writes floats"})
    outputs, nodes = measured(probe), qpool.models.survey(model).nodes_by_name
    assert len(probe.cases) == 2
    for case in probe.cases:
        copy = onnx.load(f"probe/models/{case.file}")
        onnx.checker.check_model(copy, full_check=True)
        assert (copy.producer_name, copy.opset_import[0].version) == ("pytorch", 13)
        assert " ".join(case.operators) in " ".join(node.op_type for node in copy.graph.node)
        expected = qpool.Deployment(nodes[case.nodes[0]], "onnxruntime").run(case.inputs)
        assert np.array_equal(outputs[case.name], expected)


@pytest.mark.parametrize("ends", [None, "float"])
def test_a_uint16_pool_is_fed_and_read_as_its_file_has_it(ends):
    write_qdq_onnx("m.onnx", op="MaxPool", shape=(1, 64, 32, 32), dtype="uint16", quant=(0.1, 900))
    probe = qpool.probe("m.onnx", ends=ends)
    (case,) = probe.cases
    expected = qpool.Deployment(case.spec, "exact").run(case.inputs)
    assert np.array_equal(measured(probe)[case.name], expected)


@pytest.mark.parametrize(("size", "kernel", "stride"), [(9, 3, 1), (6, 5, 1), (8, 3, 2), (3, 5, 1)])
def test_every_sum_of_every_kind_of_window_is_reached(size, kernel, stride):
    window = {"kernel": (kernel, kernel), "stride": (stride, stride), "padding": "SAME"}
    (case,) = qpool.probe(write_tflite("m.tflite", shape=(1, size, size, 96), **window)).cases
    for kind in kinds_of(case.layer):
        sums = np.unique(kind.elements(case.inputs).sum(axis=1))
        assert sums.tolist() == list(aiming.every_total(kind))


def test_a_large_window_is_sampled_round_its_thresholds():
    (case,) = qpool.probe(write_tflite("m.tflite", op="MEAN", shape=(1, 28, 28, 240))).cases
    assert 15e6 < case.inputs.nbytes <= 16e6
    ties = np.arange(-128, 127) * 784 + 392
    assert np.isin([ties - 1, ties, ties + 1], case.inputs.sum(axis=(1, 2))).all()


def test_the_command_says_what_it_left_out_and_takes_input_shapes():
    write_onnx("m.onnx", NETWORK)
    assert "Left out side: it reads or writes floats." in qpool_run("probe m.onnx -o a").stdout
    write_qdq_onnx("open.onnx", shape=(None, 16, None, None))
    assert "--input-shape" in qpool_error("probe open.onnx -o b")
    assert qpool_json("probe open.onnx -o b --input-shape x=1x16x8x8")["cases"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("floats.tflite", "has no pool to probe. pool: it reads or writes floats"),
        ("floats.tflite --format onnx", "has the model's format"),
        ("--ends convolution", "only an ONNX probe"),
        ("--input-shape x=1x3", "need a model"),
    ],
)
def test_a_wrong_call_writes_nothing(arguments, message):
    write_tflite("floats.tflite", dtype="float32")
    assert message in qpool_error(f"probe {arguments} -o probe")
    assert not Path("probe").exists()


@pytest.mark.parametrize("folder", [".", "README.md"])
def test_no_file_is_replaced(folder):
    Path("README.md").write_text("mine")
    assert "is in use" in qpool_error(f"probe -o {folder}")
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=2), "from a newer qpool"),
        (lambda manifest: manifest.update(cases=[3]), "cases"),
        (lambda manifest: manifest["cases"][0].update(name="../x"), "not a plain name"),
        (lambda manifest: manifest["cases"][0].update(runs=1), "missing or has changed"),
        (lambda manifest: manifest["cases"][0]["input"].update(crc32=0), "missing or has changed"),
        (lambda manifest: manifest["cases"][0]["output"].update(shape=[1, 3]), "do not fit"),
    ],
)
def test_a_damaged_folder_is_refused(change, message):
    qpool.probe(write_tflite("m.tflite")).save("probe")
    path = Path("probe/probe.json")
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(qpool.InputError, match=message):
        qpool.Probe.load("probe")


def test_outputs_are_read_from_any_dump():
    expected = dict(list(exact_outputs().items())[:4])
    (a, b, c, d), folder = expected, Path("outputs")
    folder.mkdir()
    np.save(folder / f"{a}.npy", expected[a][:, None])
    expected[b].tofile(folder / f"{b}.bin")
    np.savetxt(folder / f"{c}.txt", expected[c].ravel(), "%d")
    for run, y in enumerate(expected[d]):
        y.tofile(folder / f"{d}_{run}.bin")
    (folder / "notes.txt").write_text("run on the second board")
    np.savez("outputs.npz", **expected)
    lists = {name: y.tolist() for name, y in expected.items()} | {general().cases[9].name: None}
    for outputs in (folder, "outputs.npz", lists):
        np.testing.assert_equal(general().outputs_in(outputs), expected)
    (folder / f"{d}_15.bin").unlink()
    with pytest.raises(qpool.InputError, match="cut short"):
        general().outputs_in(folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda case, y: y[:-1], "cut short"),
        (lambda case, y: y[[1, 0, *range(2, 16)]], "runs of .* are swapped"),
        (lambda case, y: y[::-1], "runs of .* are swapped"),
        (lambda case, y: y.transpose(0, 3, 1, 2), "transposed: it is in the order NCHW"),
        (lambda case, y: y.transpose(0, 3, 1, 2).ravel(), "transposed"),
        (lambda case, y: y.transpose(0, 2, 1, 3).ravel(), "transposed"),
        (lambda case, y: case.inputs, "is its input"),
        (lambda case, y: y / 7, "stands for no int8 value"),
    ],
)
def test_one_spoiled_output_is_named(spoil, message):
    case, outputs = general().cases[0], exact_outputs()
    with pytest.raises(qpool.InputError, match=message):
        general().outputs_in(outputs | {case.name: spoil(case, outputs[case.name])})


@pytest.mark.parametrize("have_one_size", [True, False])
def test_swapped_cases_are_named(have_one_size):
    outputs = exact_outputs()
    a, *others = (name for name in outputs if name.startswith("int8") and "mean" in name)
    b = next(name for name in others if (outputs[name].size == outputs[a].size) == have_one_size)
    with pytest.raises(qpool.InputError, match=f"swapped: {a} has that of {b}"):
        general().outputs_in(outputs | {a: outputs[b], b: outputs[a]})


def test_outputs_of_another_probe_or_none_are_refused():
    rng = np.random.default_rng(0)
    noise = {name: rng.permutation(y.ravel()) for name, y in exact_outputs().items()}
    for outputs in (noise, {"avg_0": np.zeros(3)}):
        with pytest.raises(qpool.InputError, match="from another probe"):
            general().outputs_in(outputs)
    for outputs in ({}, "."):
        with pytest.raises(qpool.InputError, match="no outputs"):
            general().outputs_in(outputs)


def ignores_the_output_scale(case):
    return qpool.Deployment(replace(case.spec, out_quant=None), "exact").run(case.inputs)


def wraps(case):
    wide = replace(case.spec, out_dtype="int16")
    return qpool.Deployment(wide, "exact").run(case.inputs).astype(case.inputs.dtype)


def sums_in_a_byte(case):
    src = replace(case.spec.src, quant=None)
    adding = qpool.LayerSpec(src, replace(case.spec.config, op="sum"), out_dtype="int32")
    sums = qpool.Deployment(adding, "exact").run(case.inputs).astype(case.inputs.dtype)
    return (sums.astype(int) // case.layer.kernel_cells).astype(sums.dtype)


@pytest.mark.parametrize("device", [ignores_the_output_scale, wraps, sums_in_a_byte])
def test_a_grossly_wrong_device_gets_through(device):
    outputs = {case.name: device(case) for case in general().cases if case.layer.op == "avg"}
    np.testing.assert_equal(general().outputs_in(outputs), outputs)


def test_outputs_for_the_model_before_it_was_calibrated_again_are_refused():
    old, new = (qpool.probe(write_tflite("m.tflite", quant=(scale, 0))) for scale in (0.1, 0.11))
    outputs = {c.name: qpool.Deployment(c.spec, "exact").run(c.inputs) for c in old.cases}
    with pytest.raises(qpool.InputError, match="from another probe"):
        new.outputs_in(outputs)


def test_a_device_with_its_own_ceil_mode_loses_only_those_cases():
    probe, outputs = general("onnx"), exact_outputs("onnx")
    name = next(case.name for case in probe.cases if case.spec.config.ceil_mode)
    wider = np.pad(outputs[name], [(0, 0), (0, 0), (0, 0), (0, 1)])
    with pytest.warns(RuntimeWarning, match=f"ceil mode differently in {name}"):
        assert probe.outputs_in(outputs | {name: wider}).keys() == outputs.keys() - {name}
