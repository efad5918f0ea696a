"""What is public is kept for good, so it changes only on purpose."""

import hashlib
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import surface

import qpool

HERE = Path(__file__).parent
RELEASED = (HERE / "surface.txt").read_text().splitlines()


def test_the_released_surface_is_never_edited():
    digest = hashlib.sha256("\n".join(RELEASED).encode()).hexdigest()
    assert digest == "af30ef2445cbe800d1615be92b7afd3a6fc482069f1b543db58d51cb8456d899"


def test_a_program_written_for_the_release_still_works():
    assert list(surface.breaks(RELEASED, surface.lines())) == []


def test_the_released_runtimes_come_first_and_in_their_order():
    released = [line.split()[1] for line in RELEASED if line.startswith("runtime ")]
    assert list(qpool.runtimes.names()[: len(released)]) == released


def test_the_current_surface_is_the_one_pinned():
    assert list(surface.lines()) == (HERE / "current_surface.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("released", "current", "found"),
    [
        ("f(a, b=1, *, c=2)", "f(a, b=1, d=0, *, e=3, c=2)", []),
        ("f(a, **options)", "f(a, *, b=1)", []),
        ("f(a)", "f(a=1, b=<factory>)", []),
        ("f(a)", "g(a)", ["f is gone"]),
        ("f(a)", "f", ["f cannot be called"]),
        ("f(a, b=1)", "f(a)", ["f: b is gone"]),
        ("f(a, b)", "f(b, a)", ["f: a has moved", "f: b has moved"]),
        ("f(a=1)", "f(a=True)", ["f: a has another default"]),
        ("f(a=1)", "f(a)", ["f: a has another default"]),
        ("f(a=1)", "f(*, a=1)", ["f: a was positional or keyword, and is keyword-only"]),
        ("f(a)", "f(a, *, b)", ["f: b is new, and has no default"]),
        ("qpool run --output", "qpool run --output -o", []),
        ("qpool run --output -o", "qpool run --output", ["qpool run -o is gone"]),
        ("qpool run path", "qpool walk path", ["qpool run is gone"]),
    ],
)
def test_what_counts_as_a_break(released, current, found):
    assert list(surface.breaks([released], [current])) == found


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
