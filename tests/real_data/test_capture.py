"""`models.capture`, the forms that inputs may take, and the commands."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from branching_networks import POOLS, SCALE, Cut, OnnxNetwork, TfliteNetwork
from commands import qpool_error, qpool_json, qpool_run
from model_files import write_onnx

import qpool

NETWORK = OnnxNetwork()
MODEL, SAMPLES = NETWORK.build(), NETWORK.samples(5)
TWO_INPUTS = """net (float[N, 2, 4, 4] a, float[N, 2, 4, 4] b) => (float[N, 2, 1, 1] y) {
    s = Sub (a, b)  y = GlobalMaxPool (s) }"""
both_formats = pytest.mark.parametrize(
    ("network", "file"), [(NETWORK, "m.onnx"), (TfliteNetwork(), "m.tflite")], ids=["onnx", "lite"]
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def captured(model, inputs, name="last", **options):
    return np.concatenate([batch[name] for batch in qpool.models.capture(model, inputs, **options)])


def saved(save, path, *arrays, **named):
    Path(path).parent.mkdir(exist_ok=True)
    save(path, *arrays, **named)
    return Path(path).parts[0]


def in_a_folder():
    for number, sample in enumerate(SAMPLES):
        saved(np.save, f"samples/{number}.npy", sample)
    return "samples"


def in_one_buffer():
    buffer = np.empty_like(SAMPLES[0])
    for sample in SAMPLES:
        buffer[...] = sample
        yield buffer


@both_formats
def test_it_yields_what_the_pools_really_read(network, file):
    samples = network.samples(5)
    for name, x in Cut(network).spliced(samples, network.home)[1].items():
        np.testing.assert_array_equal(captured(network.build(), samples, name), x, strict=True)
        real = captured(network.build(), samples, name, dequantize=True)
        np.testing.assert_array_equal(real, (x.astype("f4") - network.zero_point) * SCALE)


FORMS = {
    "list": lambda: list(SAMPLES),
    "generator": lambda: (sample for sample in SAMPLES),
    "one buffer": in_one_buffer,
    "batches": lambda: iter([SAMPLES[:2], SAMPLES[2:]]),
    "batches of one": lambda: SAMPLES[:, None],
    "mapping": lambda: {"x": iter(SAMPLES)},
    "mappings": lambda: ({"x": sample} for sample in SAMPLES),
    "npy": lambda: saved(np.save, "x.npy", SAMPLES),
    "big-endian": lambda: saved(np.save, "x.npy", SAMPLES.astype(">f4")),
    "fortran": lambda: saved(np.save, "x.npy", np.asfortranarray(SAMPLES)),
    "numbered npz": lambda: saved(np.savez_compressed, "x.npz", *SAMPLES),
    "npz with labels": lambda: saved(np.savez, "x.npz", x=SAMPLES, labels=np.arange(5)),
    "folder": in_a_folder,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_inputs_gives_the_same(form):
    model = OnnxNetwork(batch=1).build()
    np.testing.assert_array_equal(captured(model, FORMS[form]()), captured(MODEL, SAMPLES))


def test_inputs_are_read_as_they_are_needed_and_progress_is_told():
    source, calls = iter(SAMPLES), []
    next(qpool.models.capture(MODEL, source))
    assert len(list(source)) == 4
    qpool.audit(MODEL, "mnn", inputs=SAMPLES[:2], progress=lambda *call: calls.append(call))
    qpool.audit(MODEL, "mnn", inputs=in_one_buffer(), progress=lambda *call: calls.append(call))
    assert calls == [(1, 2), (2, 2), *((done, None) for done in range(1, 6))]


def test_several_inputs_go_by_name():
    model = write_onnx("two.onnx", TWO_INPUTS)
    a, b = np.random.default_rng(0).normal(size=(2, 3, 2, 4, 4)).astype("f4")
    np.testing.assert_array_equal(captured(model, {"b": iter(b), "a": a}, "y"), a - b)
    for inputs, words in [
        (a, "names no input"),
        ({"a": a, "b": b[:2]}, "different numbers of samples"),
        ({"a": a, "b": iter(b[:2])}, "different numbers of samples"),
    ]:
        with pytest.raises(qpool.InputError, match=f"{words}.*'a' as float32.*'b' as float32"):
            captured(model, inputs, "y")


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (SAMPLES.astype("f8"), "holds float64"),
        (SAMPLES[..., :7], "has shape (5, 8, 8, 7): check its sizes and its axes' order"),
        (SAMPLES[0], "its first axis must count samples"),
        ([SAMPLES[0], SAMPLES[1, :4]], "item 1 has shape (4, 8, 8)"),
        ({"image": SAMPLES}, "holds 'image'"),
        (SAMPLES[:0], "no sample"),
        ([], "no sample"),
        (5, "not int"),
    ],
)
def test_wrong_data_is_told_what_the_model_takes(inputs, words):
    expected = re.escape(words) + r".*The model takes 'x' as float32 of shape \(any, 8, 8, 8\)"
    with pytest.raises(qpool.InputError, match=expected):
        qpool.audit(MODEL, "torch", inputs=inputs)


def test_a_sample_with_nan_is_refused():
    samples = SAMPLES.copy()
    samples[3, 1, 2, 2] = np.nan
    with pytest.raises(qpool.InputError, match="sample 3 of the array holds NaN"):
        qpool.audit(MODEL, "torch", inputs=samples)


def test_a_folder_of_pictures_is_told_which_files_are_read(tmp_path):
    (tmp_path / "cat.jpg").touch()
    with pytest.raises(qpool.InputError, match=r"has no \.npy or \.npz file"):
        qpool.audit(MODEL, "torch", inputs=tmp_path)


@both_formats
def test_captured_files_feed_the_other_commands(network, file):
    Path(file).write_bytes(network.build())
    np.save("x.npy", network.samples(20))
    pools = qpool_json(f"capture {file} --inputs x.npy -o pools")["pools"]
    assert [pool["name"] for pool in pools] == list(POOLS)
    assert sorted(map(str, Path("pools").iterdir())) == sorted(pool["file"] for pool in pools)
    for pool in pools:
        np.testing.assert_array_equal(np.load(pool["file"]), captured(file, "x.npy", pool["name"]))
    layer = f"--model {file} --node {pools[0]['index']}"
    x = pools[0]["file"]
    assert "mnn" in qpool_run(f"compare {x} {layer}", 1).stdout
    qpool_run(f"run {x} -o y.npy -r acl-20.08 {layer}")
    assert "acl-20.08" in qpool_run(f"identify {x} y.npy {layer}").stdout
    assert "--dequantize" in qpool_run(f"calibrate {x}", 2).stderr
    qpool_run(f"capture {file} --inputs x.npy -o pools --dequantize")
    qpool_run(f"calibrate {x} --method minmax -o quant.json")
    assert qpool.calibration.load_calibration("quant.json").quant.scale <= SCALE * 1.001


def test_a_pool_that_runs_in_floats_is_saved_as_floats():
    text = """net (int8[N, 2, 4, 4] x) => (float[N, 2, 1, 1] y) <float s = {0.5}, int8 z = {1}> {
        r = DequantizeLinear (x, s, z)  y = GlobalAveragePool (r) }"""
    write_onnx("m.onnx", text)
    np.save("x.npy", np.full((3, 2, 4, 4), 5, np.int8))
    qpool_run("capture m.onnx --inputs x.npy -o pools")
    np.testing.assert_array_equal(np.load("pools/1-y.npy"), np.full((3, 2, 4, 4), 2, "f4"))
    qpool_run("compare pools/1-y.npy --model m.onnx -r torch")


def test_a_capture_that_fails_loses_nothing():
    Path("m.onnx").write_bytes(MODEL)
    saved(np.save, "data/x.npy", SAMPLES)
    qpool_run("capture m.onnx --inputs data -o pools")
    before = {path: path.read_bytes() for path in Path("pools").iterdir()}
    Path("cut.npy").write_bytes(Path("data/x.npy").read_bytes()[:-9])
    assert "cut.npy is damaged" in qpool_error("capture m.onnx --inputs cut.npy -o pools")
    assert "an input too" in qpool_error(f"capture m.onnx --inputs {min(before)} -o pools")
    assert "another folder" in qpool_error("capture m.onnx --inputs data -o data/pools")
    assert {path: path.read_bytes() for path in Path("pools").iterdir()} == before


def test_the_audit_command_shows_progress_apart_from_its_json():
    Path("m.onnx").write_bytes(MODEL)
    np.save("x.npy", SAMPLES)
    result = qpool_run("audit m.onnx -t mnn --inputs x.npy", 1)
    assert result.stderr == "Ran 5 of 5 samples.\n"
    effects = qpool.audit(MODEL, "mnn", inputs=SAMPLES).to_dict()["effects"]
    assert qpool_json("audit m.onnx -t mnn --inputs x.npy", 1)["effects"] == effects
    assert "one model" in qpool_error("audit m.onnx m.onnx --inputs x.npy")


@pytest.mark.parametrize(
    ("network", "kind", "package", "extra"),
    [
        (NETWORK, "onnx", "onnxruntime", "onnxruntime"),
        (TfliteNetwork(), "tflite", "ai_edge_litert.interpreter", "litert"),
    ],
)
def test_a_missing_runtime_gives_one_line(monkeypatch, network, kind, package, extra):
    Path(f"m.{kind}").write_bytes(network.build())
    np.save("x.npy", network.samples(1))
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"qpool.models._{kind}.running", raising=False)
    for command in ("audit", "capture -o pools"):
        (line,) = qpool_error(f"{command} m.{kind} --inputs x.npy").splitlines()
        assert line.endswith(f"pip install 'qpool-toolkit[{extra}]'")
