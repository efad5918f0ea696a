"""Outputs that are not plain files, and layers that a file cannot hold."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import qpool_error, qpool_run
from model_files import write_onnx

import qpool

LAYER = "--op max --kernel 2 --shape 1x4x4x1 --dtype int8"
RUN = f"run x.npy {LAYER}"
MAXIMA = bytes([5, 7, 13, 15])
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdout, or links")


@pytest.fixture(autouse=True)
def an_input(in_an_empty_folder):
    np.save("x.npy", np.arange(16, dtype=np.int8).reshape(1, 4, 4, 1))


def in_a_process(line, stdout=subprocess.PIPE):
    command = [sys.executable, "-m", "qpool", *line.split()]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, check=True)


@posix_only
def test_a_pipe_gets_the_data_alone():
    done = in_a_process(f"{RUN} -o /dev/stdout")
    assert done.stdout == MAXIMA
    assert b"Wrote" in done.stderr
    done = in_a_process(f"validate {LAYER} --save /dev/stdout --json")
    assert json.loads(done.stdout)["format"] == "qpool-layer"
    assert "runtimes" in json.loads(done.stderr)


@posix_only
def test_appending_standard_output_keeps_what_was_there():
    Path("all.bin").write_bytes(b"earlier")
    with open("all.bin", "ab") as file:
        in_a_process(f"{RUN} -o /dev/stdout", file)
    assert Path("all.bin").read_bytes() == b"earlier" + MAXIMA


@posix_only
def test_a_loop_of_links_is_a_mistake():
    Path("loop").symlink_to("loop")
    Path("m.tflite").touch()
    for line in (
        f"{RUN} -o loop",
        f"validate {LAYER} --save loop",
        "capture m.tflite --inputs x.npy -o loop",
    ):
        assert "symbolic links" in qpool_error(line)
    spec = qpool.LayerSpec(qpool.TensorInfo((1, 4, 4, 1), "int8"), qpool.PoolConfig("max", 2))
    with pytest.raises(OSError, match="symbolic links"):
        qpool.save_layer("loop", spec)
    assert Path("loop").is_symlink()


@pytest.mark.parametrize(
    "flag",
    ["--scale nan", "--scale inf", "--out-scale nan", "--activation 0,nan", "--activation 0,-inf"],
)
def test_a_number_that_would_read_back_as_another_is_not_saved(flag):
    assert "a layer file cannot hold" in qpool_error(f"validate {LAYER} {flag} --save layer.json")
    assert not Path("layer.json").exists()


WRITERS = [
    "audit b.onnx --html",
    "calibrate x.npy -o",
    "calibrate x.npy --plot",
    f"validate {LAYER} --save",
    "fix b.onnx -t acl -o",
    f"{RUN} -o",
    f"equivalent exact acl {LAYER} -o",
    f"vectors {LAYER} -o",
    f"vectors {LAYER} --write-model",
]


@pytest.mark.parametrize(
    ("line", "name"),
    [(line, name) for line in WRITERS for name in ("notes.md", "Makefile", "a.py")]
    + [(line, "a.onnx") for line in WRITERS if not line.startswith(("fix", "vectors"))]
    + [(line, "a.npy") for line in WRITERS[:5]],
)
def test_a_file_of_another_kind_is_not_replaced(line, name):
    Path("b.onnx").touch()
    Path(name).write_text("precious")
    assert "suffix must be" in qpool_error(f"{line} {name}")
    assert Path(name).read_text() == "precious"


@posix_only
def test_a_link_does_not_hide_a_file_of_another_kind():
    Path("a.onnx").write_text("precious")
    Path("layer.json").symlink_to("a.onnx")
    assert "a.onnx would hold a layer" in qpool_error(f"validate {LAYER} --save layer.json")


def test_raw_bytes_replace_only_a_raw_file():
    for name in ("y.bin", "y.bin", "y.out"):
        qpool_run(f"{RUN} -o {name}")
        assert Path(name).read_bytes() == MAXIMA
    assert ".bin" in qpool_error(f"{RUN} -o y.out")
    assert ".bin" in qpool_error(f"{RUN} -o new.onnx")


def test_a_models_external_data_is_an_input():
    write_onnx("m.onnx", "g (float[1, 1, 4, 4] x) => (y) { y = GlobalMaxPool (x) }")
    model = onnx.load("m.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(999, np.float32), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin")
    np.save("x.npy", np.ones((1, 1, 4, 4), np.float32))
    assert "an input too" in qpool_error("run x.npy --model m.onnx -o w.bin")


@posix_only
def test_capture_replaces_no_input_behind_a_link():
    write_onnx("m.onnx", "g (float[1, 1, 4, 4] x) => (y) { y = GlobalMaxPool (x) }")
    np.save("x.npy", np.ones((1, 1, 4, 4), np.float32))
    qpool_run("capture m.onnx --inputs x.npy -o pools")
    Path("data").mkdir()
    Path("data/more").symlink_to("../pools")
    assert "an input too" in qpool_error("capture m.onnx --inputs data -o pools")
