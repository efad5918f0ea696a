import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run
from model_files import write_onnx

import qpool
from qpool.calibration import calibrate, load_quant_params

X = np.random.default_rng(0).laplace(size=(4, 5000, 3)).astype(np.float16)


@pytest.mark.parametrize("axis", [None, -1])
def test_a_folder_gives_the_librarys_parameters_and_true_scores(axis):
    Path("my data/plus tôt").mkdir(parents=True)
    np.save("my data/a.npy", np.asfortranarray(X[0], ">f4"))
    np.savez_compressed("my data/plus tôt/b.npz", *X[1:])
    Path("my data/._a.npy").write_bytes(b"\0\5")
    printed = qpool_json(
        "calibrate 'my data' --dtype QASYMM8 -o q.json" + " --axis -1" * bool(axis)
    )
    assert printed == json.loads(Path("q.json").read_text())
    assert load_quant_params("q.json") == calibrate(X, "uint8", method="mse", axis=axis)
    real = X.astype(np.float64)
    for method, row in printed["methods"].items():
        quant = load_quant_params("q.json", method=method)
        assert quant == calibrate(X, "uint8", method=method, axis=axis)
        noise = qpool.dequantize(qpool.quantize(X, quant, "uint8"), quant, dtype="float64") - real
        assert row["sqnr_db"] == pytest.approx(
            10 * np.log10(np.sum(real**2) / np.sum(noise**2)), abs=0.15
        )
        assert row["clipped"] == pytest.approx(
            np.mean(np.abs(noise) > np.array(quant.scale) / 2), abs=1e-4
        )


def test_the_table_and_the_plot():
    np.save("x.npy", X)
    printed = qpool_run("calibrate x.npy --plot ranges.svg").stdout
    for method in ("minmax", "percentile", "entropy", "mse"):
        assert method in printed
        assert method in Path("ranges.svg").read_text()


def test_several_tensors_need_a_key():
    np.savez("x.npz", relu1=X[0], relu2=X[1], labels=np.arange(9))
    assert "'relu1', 'relu2', 'labels'" in qpool_error("calibrate x.npz")
    assert qpool_json("calibrate x.npz --key relu*")["count"] == X[:2].size


def test_bad_files_are_named_and_nothing_is_written():
    np.save("nan.npy", [1, np.nan])
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    np.save("cut.npy", X)
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:-9])
    Path("text.npy").write_text("1, 2")
    Path("nothing").mkdir()
    for name in ("nan.npy", "objects.npy", "cut.npy", "text.npy", "nothing", "absent.npy"):
        assert name in qpool_error(f"calibrate {name} -o q.json")
    assert not Path("q.json").exists()


def test_a_warning_is_one_line():
    np.save("x.npy", np.array([np.finfo(np.float32).min, 1, 6, 2]))
    (line,) = qpool_run("calibrate x.npy").stderr.splitlines()
    assert "padding" in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_calibration_file_survives_an_editor(encoding):
    np.save("x.npy", X)
    qpool_run("calibrate x.npy -o q.json")
    edited = Path("q.json").read_text().upper().replace("NULL", "null").replace("FALSE", "false")
    Path("edited.json").write_text(edited, encoding, newline="\r\n")
    assert load_quant_params("edited.json") == load_quant_params("q.json")
    Path("new.json").write_text(Path("q.json").read_text().replace('"version": 1', '"version": 9'))
    with pytest.raises(ValueError, match="newer qpool"):
        load_quant_params("new.json")


def test_powers_of_two():
    np.save("x.npy", [-1.2, 0.3, 2.9])
    printed = qpool_json("calibrate x.npy --symmetric --power-of-two --method minmax -o q.json")
    assert (printed["version"], printed["power_of_two"]) == (2, True)
    assert load_quant_params("q.json") == qpool.QuantParams(2**-5, 0)


def test_nan_can_be_left_out():
    np.save("x.npy", [0, 1.5, np.nan, 5.1])
    printed = qpool_json("calibrate x.npy --dtype uint8 --nan-policy omit -o q.json")
    assert printed["count"] == 3
    assert load_quant_params("q.json", method="minmax") == qpool.QuantParams(0.02, 0)


def test_integers_are_refused_unless_asked_for():
    np.save("dump.npy", np.arange(-128, 128, dtype=np.int8))
    assert "dump.npy holds int8" in qpool_error("calibrate dump.npy -o q.json")
    assert not Path("q.json").exists()
    assert qpool_json("calibrate dump.npy --allow-integers")["methods"]["minmax"]["scale"] == 1


@pytest.mark.parametrize("labels", [np.arange(4), np.arange(4.0), np.eye(4, 10)])
def test_labels_are_not_calibrated(labels):
    np.savez("numbered.npz", X, labels)
    np.savez("named.npz", x=X, y=labels)
    Path("data").mkdir()
    np.save("data/x.npy", X)
    np.save("data/y.npy", labels)
    for source in ("numbered.npz", "numbered.npz --allow-integers", "named.npz --key *", "data"):
        assert "labels" in qpool_error(f"calibrate {source}")
    assert qpool_json("calibrate numbered.npz --key arr_0")["count"] == X.size


def test_the_pools_of_a_capture_do_not_share_a_scale():
    graph = """g (float[1, 2, 8, 8] x) => (y) <float k = {70}> {
        p = MaxPool <kernel_shape = [1, 1]> (x)
        m = Mul (p, k)
        y = MaxPool <kernel_shape = [2, 2]> (m)
    }"""
    write_onnx("m.onnx", graph)
    np.save("x.npy", np.ones((3, 2, 8, 8), np.float32))
    files = [pool["file"] for pool in qpool_json("capture m.onnx --inputs x.npy -o pools")["pools"]]
    for source in ("pools", shlex.join(files)):
        assert "different pools" in qpool_error(f"calibrate {source}")
    assert qpool_json(f"calibrate {shlex.quote(files[0])}")["count"] == 384
    assert qpool_json("calibrate pools --merge")["count"] == 768


def test_samples_may_differ_in_size_but_not_in_channels():
    np.savez("sizes.npz", np.ones((2, 8, 8, 3)), np.ones((1, 5, 6, 3)), np.ones((8, 8, 3)))
    qpool_run("calibrate sizes.npz")
    np.savez("layers.npz", np.ones((2, 8, 8, 3)), np.ones((2, 4, 4, 16)))
    assert "--merge" in qpool_error("calibrate layers.npz")


def test_hidden_folders_are_skipped_unless_named():
    Path("acts/.ipynb_checkpoints/deep").mkdir(parents=True)
    np.save("acts/new.npy", X)
    np.save("acts/.ipynb_checkpoints/deep/old.npy", X[0] * 100)
    assert qpool_json("calibrate acts")["count"] == X.size
    assert qpool_json("calibrate acts/.ipynb_checkpoints")["count"] == X[0].size


@pytest.mark.parametrize(
    ("flags", "version", "expected"),
    [
        ("--dtype uint16", 1, (2.54 / 65535, 0)),
        ("--dtype uint8 --quant-range 0,127", 3, (0.02, 0)),
        ("--dtype uint8 --quant-range 0,255", 1, (2.54 / 255, 0)),
        ("--quant-range -127,127", 3, (0.01, -127)),
    ],
)
def test_other_codes(flags, version, expected):
    np.save("x.npy", [0, 1, 2.54])
    assert qpool_json(f"calibrate x.npy {flags} --method minmax -o q.json")["version"] == version
    quant = load_quant_params("q.json")
    assert (quant.scale, quant.zero_point) == pytest.approx(expected)


def test_the_commands_start_without_matplotlib():
    code = "import sys, qpool._cli; assert not {'matplotlib', 'bincopy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(sys.platform == "win32", reason="making links needs a privilege")
def test_linked_folders_are_read_once_each():
    for folder in ("data", "elsewhere", "unrelated"):
        Path(folder).mkdir()
        np.save(f"{folder}/x.npy", X)
    for name, target in {"a": "../elsewhere", "b": "../elsewhere", "me": ".", "up": ".."}.items():
        Path("data", name).symlink_to(target)
    assert qpool_json("calibrate data")["count"] == 2 * X.size
