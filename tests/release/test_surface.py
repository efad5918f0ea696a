"""What is public changes only on purpose."""

import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import surface

import qpool

HERE = Path(__file__).parent


def test_the_current_surface_is_the_one_pinned():
    assert list(surface.lines()) == (HERE / "current_surface.txt").read_text().splitlines()


@pytest.mark.parametrize("module", [qpool, qpool.calibration, qpool.models, qpool.runtimes])
def test_all_else_is_private(module):
    names = {*vars(module), *(found.name for found in pkgutil.iter_modules(module.__path__))}
    unlisted = {"annotations", "torch"}  # the latter is there once someone imports qpool.torch
    assert {name for name in names if name[0] != "_"} - unlisted == set(module.__all__)


def test_importing_loads_numpy_and_nothing_heavier():
    script = """if True:
        import sys, numpy
        before = set(sys.modules)
        import qpool
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    others = {name for name in loaded if "cython" not in name} - sys.stdlib_module_names
    assert others - {"numpy"} == {"qpool"}


def test_an_uncompiled_clone_says_so(tmp_path):
    source = Path(qpool.__file__).parent
    shutil.copytree(source, tmp_path / "qpool", ignore=shutil.ignore_patterns("*.so"))
    command = [sys.executable, "-E", "-S", "-c", "import qpool"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "is not compiled: run make demo" in result.stderr
