import json
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run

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
    Path("new.json").write_text(Path("q.json").read_text().replace('"version": 1', '"version": 3'))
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


def test_a_dump_of_integers_is_warned_of():
    np.save("dump.npy", np.arange(-128, 128, dtype=np.int8))
    (line,) = qpool_run("calibrate dump.npy").stderr.splitlines()
    assert "dump.npy holds int8" in line


@pytest.mark.skipif(sys.platform == "win32", reason="making links needs a privilege")
def test_linked_folders_are_read_once_each():
    for folder in ("data", "elsewhere", "unrelated"):
        Path(folder).mkdir()
        np.save(f"{folder}/x.npy", X)
    for name, target in {"a": "../elsewhere", "b": "../elsewhere", "me": ".", "up": ".."}.items():
        Path("data", name).symlink_to(target)
    assert qpool_json("calibrate data")["count"] == 2 * X.size
