"""A runtime of the user's own: registered, in a file, or installed as a plug-in."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qpool
from qpool import runtimes

BUILT_IN = Path(runtimes.__file__).with_name("_builtin")
CONFORMANCE = Path(__file__).parents[1] / "conformance"
TIE = np.uint8([2, 3, 3, 3]).reshape(1, 2, 2, 1)

FLOORS = """
from qpool.runtimes import Formula, Runtime

class Floors(Runtime):
    name = "Floors-1.0"

    def arithmetic(self, layer):
        return Formula(lambda w: w.total // w.divisor)
"""


@pytest.fixture(autouse=True)
def forget_added_runtimes():
    before = runtimes.names()
    yield
    for name in set(runtimes.names()) - set(before):
        runtimes.unregister(name)


def install(site, **entry_points):
    """Leave in `site` the metadata that pip leaves for a package with these entry points."""
    metadata = site / "npu-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: npu\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[qpool.runtimes]", *lines]))


def python_with(site, *arguments):
    paths = [site, CONFORMANCE, Path(qpool.__file__).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=site, capture_output=True, text=True)


@pytest.mark.parametrize("path", sorted(BUILT_IN.rglob("*.py")), ids=lambda path: path.stem)
def test_a_built_in_runtime_uses_public_names_alone(path):
    public = {"qpool.runtimes": runtimes, "qpool.runtimes.rounding": runtimes.rounding}
    public |= {"qpool": qpool, "qpool.models": qpool.models}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("qpool") for alias in node.names)
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("qpool"):
            assert {alias.name for alias in node.names} <= set(public[node.module].__all__)
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert owner in ("self", "super()") or not re.fullmatch(r"_[a-z]\w*", node.attr)
            if owner in ("checks", "defects"):
                assert node.attr in getattr(runtimes, owner).__all__


def test_tflite_built_outside_the_package_holds_its_corpus(tmp_path):
    shutil.copytree(BUILT_IN / "litert", tmp_path / "my_litert")
    with (tmp_path / "my_litert/__init__.py").open("a") as file:
        file.write("\nclass Mine(LiteRt):\n    name = 'my-litert'\n")
    install(tmp_path, mine="my_litert:Mine")
    script = """if True:
        import checker, qpool
        print({base.__module__ for base in type(qpool.runtimes.get("my-litert")).__mro__[:2]}
              == {"my_litert", "my_litert.builtin"})
        print(checker.faults("tflite", runtime="my-litert"))"""
    result = python_with(tmp_path, "-c", script)
    assert result.stdout.splitlines() == ["True", "[]"], result.stderr


def test_a_broken_plug_in_gives_one_line_and_spares_the_others(tmp_path):
    (tmp_path / "floors.py").write_text(FLOORS)
    (tmp_path / "broken.py").write_text("raise OSError('no driver\\nwas found')")
    install(tmp_path, a="broken:Npu", b="floors:Floors", c="floors:Formula")
    result = python_with(tmp_path, "-m", "qpool", "info")
    assert result.returncode == 0
    assert "Floors-1.0" in result.stdout
    first, second = result.stderr.splitlines()
    assert "plug-in a (broken:Npu) did not load: OSError: no driver was found" in first
    assert "must subclass qpool.runtimes.Runtime" in second


def test_a_built_in_name_loads_no_plug_in(tmp_path):
    install(tmp_path, a="missing:Npu")
    result = python_with(tmp_path, "-W", "error", "-c", "import qpool; qpool.runtimes.get('acl')")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_file_gives_a_name_that_works_in_any_letter_case(tmp_path):
    (tmp_path / "floors.py").write_text(FLOORS)
    runtime = runtimes.load(f"{tmp_path / 'floors.py'}:Floors")
    assert runtimes.get("floors-1.0") is runtime
    assert qpool.avg_pool(TIE, 2, runtime="Floors-1.0").item() == 2
    assert runtimes.names()[-1] == "Floors-1.0"
    assert "Floors-1.0" in qpool.validate_all(
        qpool.TensorInfo(TIE.shape, TIE.dtype), qpool.PoolConfig("avg", 2)
    )


@pytest.mark.parametrize(
    ("source", "reference", "cause"),
    [
        (FLOORS, "npu.py", "not of the form FILE.py:CLASS"),
        (FLOORS, "other.py:Floors", "there is no file other.py"),
        (FLOORS, "npu.py:Ceils", "has no attribute 'Ceils'"),
        ("def (", "npu.py:Floors", "SyntaxError"),
        ("raise SystemExit(3)", "npu.py:Floors", "SystemExit"),
        (FLOORS.replace("Floors-1.0", "ACL"), "npu.py:Floors", "'ACL' is qpool's own"),
        (FLOORS.replace("Floors-1.0", "all"), "npu.py:Floors", "'all' is qpool's own"),
        (FLOORS.replace("Floors-1.0", "a b"), "npu.py:Floors", "name must be letters"),
    ],
)
def test_a_file_that_gives_no_runtime_says_why(source, reference, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("npu.py").write_text(source)
    with pytest.raises(qpool.InputError, match=cause):
        runtimes.load(reference)


def test_a_name_never_runs_a_file(tmp_path):
    (tmp_path / "floors.py").write_text(FLOORS)
    with pytest.raises(ValueError, match="unknown runtime"):
        runtimes.get(f"{tmp_path / 'floors.py'}:Floors")
