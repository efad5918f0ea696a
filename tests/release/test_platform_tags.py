"""Whatever the platform calls itself, the vector loops are built, or the build says why not."""

import os
import runpy
import sysconfig
from pathlib import Path

import pytest
from setuptools.errors import PlatformError

SETUP = runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
X86, ARM = ["avx512", "avx2", "avx2_128"], ["neon"]


@pytest.fixture
def builds_for(monkeypatch):
    def builds(tag, **environment):
        monkeypatch.setattr(os, "environ", {"_PYTHON_HOST_PLATFORM": tag, **environment})
        monkeypatch.setattr("platform.machine", lambda: "arm64")
        SETUP["narrow_universal_build"]()
        return [build.name for build in SETUP["wanted_builds"]()]

    return builds


@pytest.mark.parametrize(
    ("tag", "names"),
    [("linux-x86_64", X86), ("win-amd64", X86), ("linux-aarch64", ARM), ("macosx-11.0-arm64", ARM)],
)
def test_each_name_of_a_processor(builds_for, tag, names):
    assert builds_for(tag) == names


@pytest.mark.parametrize(
    ("archflags", "processor", "names"), [("", "arm64", ARM), ("-arch x86_64", "x86_64", X86)]
)
def test_a_universal_python_builds_for_one_processor(builds_for, archflags, processor, names):
    assert builds_for("macosx-11.0-universal2", ARCHFLAGS=archflags) == names
    assert sysconfig.get_platform() == f"macosx-11.0-{processor}"
    assert os.environ["ARCHFLAGS"].split() == ["-arch", processor]


@pytest.mark.parametrize(
    ("tag", "archflags"),
    [
        ("macosx-10.9-intel", ""),
        ("win32", ""),
        ("macosx-11.0-universal2", "-arch arm64 -arch x86_64"),
    ],
)
def test_the_loops_are_left_out_only_on_request(builds_for, tag, archflags):
    with pytest.raises(PlatformError, match="QPOOL_VECTOR_LOOPS=0"):
        builds_for(tag, ARCHFLAGS=archflags)
    assert builds_for(tag, ARCHFLAGS=archflags, QPOOL_VECTOR_LOOPS="0") == []


@pytest.mark.parametrize("tag", ["linux-riscv64", "linux-ppc64le", "linux-armv7l"])
def test_a_processor_that_has_no_loops_builds_without_them(builds_for, tag):
    assert builds_for(tag, ARCHFLAGS="") == []
