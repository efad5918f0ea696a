"""The real setup.py, on a tree of nearly empty sources that compiles in seconds."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "aarch64", "arm64"), reason="has no vector loops"
)
SOURCES = {
    "qpool/_kernels.pyx": "",
    "qpool/_native/addresses.pyx": "",
    "qpool/_native/counting.pyx": "",
    "qpool/_native/calls.pyx": "",
    "qpool/_native/floats.pyx": "",
    "qpool/_native/quantizing.pyx": "",
    "qpool/_native/settling.pyx": "",
    "qpool/_native/steps.pyx": "",
    "qpool/_native/threads.cpp": "",
    "qpool/_native/vector/catalogue.cpp": "",
    "qpool/_native/vector/first.cpp": '#include "first.h"\n',
    "qpool/_native/vector/first.h": "",
    "qpool/_native/vector/second.cpp": "",
}


@pytest.fixture
def tree(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "setup.py", tmp_path)
    for name, text in SOURCES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def build(tree, vector_loops="1"):
    command = [sys.executable, "setup.py", "build_ext"]
    environment = {**os.environ, "QPOOL_VECTOR_LOOPS": vector_loops}
    return subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)


def test_a_compile_error_stops_the_build_and_names_the_way_round_it(tree):
    (tree / "qpool/_native/vector/second.cpp").write_text("#error a broken loop\n")
    failed = build(tree)
    assert failed.returncode != 0
    assert "a broken loop" in failed.stderr
    assert "QPOOL_VECTOR_LOOPS=0" in failed.stderr
    assert not list(tree.rglob("calls*.so"))

    assert build(tree, vector_loops="0").returncode == 0
    assert list(tree.rglob("calls*.so"))


def test_a_change_rebuilds_only_the_family_that_it_reaches(tree):
    assert build(tree).returncode == 0
    built_at = {path: path.stat().st_mtime_ns for path in tree.rglob("*.*o")}
    (tree / "qpool/_native/vector/first.h").write_text("// changed\n")
    assert build(tree).returncode == 0
    rebuilt = [path for path, time in built_at.items() if path.stat().st_mtime_ns != time]
    assert {path.name.partition(".")[0] for path in rebuilt} == {"first", "calls"}
    assert [path.suffix for path in rebuilt if path.name.startswith("calls")] == [".so"]
