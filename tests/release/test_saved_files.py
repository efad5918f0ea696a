"""A file of each version of each format. None is ever rewritten: a new version adds one."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_json, qpool_run
from model_files import write_tflite

from qpool import (
    Deployment,
    LayerSpec,
    PoolConfig,
    Probe,
    QuantParams,
    TensorInfo,
    load_layer,
    pool,
    runtimes,
)
from qpool._audit import baselines
from qpool._devices.learned import device_file
from qpool._devices.probes import folder as probe_folder
from qpool._io import layers, vectors
from qpool.calibration import Observer, _observer_file, _scores, load_quant_params

SAVED = Path(__file__).parent / "saved"
OBSERVED = (np.arange(-60, 180).reshape(40, 2, 3) * [1, 2, 5] / 16).astype(np.float32)


NEWEST = {
    writer._FORMAT: writer._VERSION for writer in (_observer_file, _scores, layers, device_file)
}
NEWEST[vectors.FORMAT] = vectors.VERSION
NEWEST[probe_folder.FORMAT] = probe_folder.VERSION
NEWEST[baselines.FORMAT] = baselines.VERSION


@pytest.mark.parametrize("name", NEWEST)
def test_every_version_has_a_file(name):
    for version in range(1, NEWEST[name] + 1):
        assert list(SAVED.glob(f"{name}-{version}.*"))


@pytest.mark.parametrize(("name", "axis"), [("1", None), ("1-channels", -1)])
@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "mse"])
def test_an_observer(name, axis, method):
    saved, fresh = Observer.load(SAVED / f"qpool-observer-{name}.npz"), Observer(axis=axis)
    fresh.update(OBSERVED)
    assert (saved.axis, saved.count) == (axis, fresh.count)
    for observer in (saved, fresh):
        observer.update(OBSERVED[:9] * 0.7)
    assert saved.quant_params(method=method) == fresh.quant_params(method=method)


def test_an_observer_that_omits_nan_and_takes_powers_of_two():
    holed = np.where(OBSERVED > 20, np.nan, OBSERVED)
    saved = Observer.load(SAVED / "qpool-observer-2.npz")
    fresh = Observer(axis=-1, power_of_two=True, nan_policy="omit").update(holed)
    for observer in (saved, fresh):
        observer.update(holed * 0.7)
    options = {"method": "percentile", "percentile": 80}
    assert saved.count == fresh.count
    assert saved.quant_params(**options) == fresh.quant_params(**options)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_calibration(version):
    path = SAVED / f"qpool-calibration-{version}.json"
    methods = json.loads(path.read_text())["methods"]
    assert len(methods) == 4
    for method, stored in [*methods.items(), (None, methods["mse"])]:
        expected = QuantParams(stored["scale"], stored["zero_point"], axis=-1)
        assert load_quant_params(path, method=method) == expected


def test_a_layer():
    window = {"stride": (2, 1), "padding": ((1, 0), (0, 1)), "dilation": (1, 2), "ceil_mode": True}
    assert load_layer(SAVED / "qpool-layer-1.json") == LayerSpec(
        TensorInfo((None, 2, 6, 6), "uint8", "NCHW", QuantParams((0.5, 0.25), (3, 7), axis=1)),
        PoolConfig("max", (3, 2), **window, count_include_pad=True, activation=(-1, np.inf)),
        out_quant=QuantParams(0.125, -4),
        out_dtype="int8",
        return_indices=True,
    )


def test_a_layer_with_a_divisor_override():
    assert load_layer(SAVED / "qpool-layer-4.json") == LayerSpec(
        TensorInfo((1, 6, 6, 2), "int8"), PoolConfig("avg", 3, divisor_override=8)
    )


def test_a_layer_with_a_pad_value():
    assert load_layer(SAVED / "qpool-layer-2.json") == LayerSpec(
        TensorInfo((1, 6, 6, 2), "int8"), PoolConfig("max", 2, padding=1, pad_value=-np.inf)
    )


def test_an_adaptive_layer():
    assert load_layer(SAVED / "qpool-layer-3.json") == LayerSpec(
        TensorInfo((1, 10, 6, 2), "int8"), PoolConfig("avg", "adaptive", output_size=(7, None))
    )


def test_vectors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = SAVED / "qpool-vectors-1.npz"
    with np.load(path) as saved:
        Path("layer.json").write_text(saved["layer"].item())
        qpool_run(f"run '{path}' --key input --layer layer.json -r {saved['runtime']} -o y.npy")
        np.testing.assert_array_equal(np.load("y.npy"), saved["output"], strict=True)


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    if not isinstance(value, dict):
        return set()
    paths = {f"{path}/{key}": item for key, item in value.items()}
    return set(paths).union(*(key_paths(item, at) for at, item in paths.items()))


def test_an_audit_is_a_baseline_and_keeps_its_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = SAVED / "qpool-audit-1.json"
    write_tflite(
        "m.tflite", op="MEAN", shape=(1, 7, 7, 8), quant=(0.1, -128), out_quant=(0.09, -128)
    )
    line = "audit m.tflite --target acl tflite"
    gone = {"/omitted", "/layers/targets/acl/fix/out_scale"}  # a .tflite file has no fix
    assert key_paths(json.loads(path.read_text())) - gone <= key_paths(
        qpool_json(f"{line} --fail-on any", 1)
    )
    qpool_run(f"audit m.tflite --target tflite --fail-on any --baseline '{path}'")
    # The saved audit took this MEAN for a pool on acl, whose own kernel is worse.
    assert "(the baseline has" in " ".join(
        qpool_run(f"{line} --baseline '{path}'", 1).stdout.split()
    )


def test_a_learned_device():
    x = np.int8([-3, -2, -2, -2]).reshape(1, 2, 2, 1)
    device, quant = SAVED / "qpool-device-1.json", QuantParams(0.1, 3)
    y = pool(x, PoolConfig("avg", "global"), quant=quant, runtime=runtimes.get(device))
    assert y.item() == -3  # it rounds down


def test_a_measured_device():
    x = np.full((1, 1, 2, 64), 7, np.int8)
    spec = Probe.load(SAVED / "qpool-probe-1.folder").cases[0].spec
    device = runtimes.get(SAVED / "qpool-device-1-measured.json")
    assert (Deployment(spec, device).run(x) == 6).all()  # it clears the lowest bit


def test_a_probe():
    saved = Probe.load(SAVED / "qpool-probe-1.folder")
    (case,) = saved.cases
    assert (saved.format, saved.model, saved.ends) == ("tflite", "tiny.tflite", "integer")
    assert (case.name, case.operators, case.nodes) == ("max_0", ("MAX_POOL_2D",), ("pool",))
    assert case.spec.src == TensorInfo((1, 1, 2, 64), "int8", "NHWC", QuantParams(0.5, -3))
    maxima = case.inputs.max(axis=2, keepdims=True)
    assert np.unique(maxima).size == 256
    assert np.array_equal(saved.outputs_in({"max_0": maxima.ravel()})["max_0"], maxima)
