"""Outputs that are not plain files, and layers that a file cannot hold."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error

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
