"""A user's runtime reaches every command, and a bug is not blamed on the user."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import qpool_error, qpool_json, qpool_run
from model_files import write_tflite

import qpool

X = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 16), np.int8)
LAYER = "--model m.tflite"
SOURCE = """
from qpool.runtimes import Formula, Runtime

class Npu(Runtime):
    name = "npu"
    def arithmetic(self, layer):
        return Formula(lambda windows: windows.total // windows.divisor)

class Namesake(Runtime):
    name = "npu"

class Sealed(Runtime):
    name = "npu"
    verdicts_only = True

class Buggy(Runtime):
    name = "npu"
    def refusals(self, layer):
        return [int("many")]
"""


@pytest.fixture(autouse=True)
def files(in_an_empty_folder):
    Path("npu.py").write_text(SOURCE)
    np.save("x.npy", X)
    write_tflite("m.tflite")
    yield
    if "npu" in qpool.runtimes.names():
        qpool.runtimes.unregister("npu")


def test_a_runtime_in_a_file_reaches_every_command():
    floored = X.astype(int).reshape(1, 4, 2, 4, 2, 16).sum(axis=(2, 4)) // 4
    npu = f"{LAYER} -r npu.py:Npu"
    qpool_run(f"run x.npy -o y.npy {npu}")
    np.testing.assert_array_equal(np.load("y.npy"), floored)
    assert qpool_json(f"identify x.npy y.npy {npu}")["matches"] == ["npu"]
    assert qpool_json(f"compare x.npy {npu}", 1)["runtimes"]["npu"]["bias"] < -0.25
    traced = qpool_json(f"explain x.npy -i 0,1,2,3 {npu}")
    assert traced["results"]["npu"]["value"] == floored[0, 1, 2, 3]
    assert qpool_json(f"validate {npu}")["runtimes"]["npu"]["valid"]
    assert "12 cases for npu" in qpool_run(f"vectors -o v.h {npu}").stdout
    (layer,) = qpool_json("audit m.tflite -t acl npu.py:Npu", 1)["layers"]
    assert layer["targets"]["npu"]["verdict"] == "different"


def test_two_runtimes_of_one_name_are_not_taken_for_each_other():
    found = qpool_json(f"equivalent npu.py:Npu npu.py:Namesake {LAYER}", 1)
    assert found["verdict"] == "different"


def test_a_registered_runtime_is_in_all_and_is_no_default_target():
    qpool.runtimes.load("npu.py:Npu")
    assert "npu" in qpool_json(f"validate {LAYER} -r all --no-convert", 1)["runtimes"]
    assert "npu" in qpool_json(f"compare x.npy {LAYER}", 1)["runtimes"]
    default, everything = (qpool.audit("m.tflite", group).targets for group in (None, "all"))
    assert "npu" in everything
    assert "npu" not in default


@pytest.mark.parametrize("command", ["run x.npy -o y.npz", "vectors -o y.npz", "compare x.npy"])
def test_unknown_bytes_are_a_finding(command):
    assert "bytes are not known" in qpool_run(f"{command} {LAYER} -r npu.py:Sealed", 1).stdout
    assert not Path("y.npz").exists()


def test_a_bug_shows_its_traceback_and_is_no_finding():
    assert 'int("many")' in qpool_run(f"validate {LAYER} -r npu.py:Buggy", 70).stderr


def test_a_faulty_reference_is_a_mistake():
    assert "Absent" in qpool_error(f"validate {LAYER} -r npu.py:Absent")
    assert "an input too" in qpool_error(f"validate {LAYER} -r npu.py:Npu --save npu.py")


def test_a_broken_plug_in_is_one_line():
    folder = Path("broken-1.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[qpool.runtimes]\nbroken = absent_module:Npu\n")
    line = [sys.executable, "-m", "qpool", "validate", *LAYER.split(), "-r", "all"]
    folders = os.pathsep.join([".", str(Path(qpool.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": folders}
    result = subprocess.run(line, capture_output=True, text=True, env=environment)
    warning, *notes = result.stderr.splitlines()
    assert notes == ["openvino may pool the integers, or floats."]
    assert warning.startswith("Warning: the plug-in broken")
    assert "exact: valid" in result.stdout


def test_commands_give_what_their_functions_give():
    assert qpool_json("audit m.tflite") == qpool.audit("m.tflite").to_dict()
    spec = qpool.models.read("m.tflite")[0].spec
    qpool.golden_vectors(spec.src, spec.config, runtime="tflite").save("function.h")
    qpool_run(f"vectors {LAYER} -r tflite -o command.h")
    assert Path("command.h").read_text() == Path("function.h").read_text()
    np.save("y.npy", qpool.Deployment(spec, "tflite").run(X).view(np.uint8))
    assert qpool_json(f"identify x.npy y.npy {LAYER}", 1)["pattern"] == "int8 bytes read as uint8"
