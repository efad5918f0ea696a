"""Builds the extensions, with the vector loops compiled once per instruction set.

QPOOL_VECTOR_LOOPS=0 leaves the vector loops out. QPOOL_BOUNDS_CHECKS=1 checks memoryview indices.
"""

import copy
import os
import shlex
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError
from setuptools.modified import newer_group

NATIVE = Path("qpool/_native")
CHECKS_BOUNDS = os.environ.get("QPOOL_BOUNDS_CHECKS") == "1"
# Results must not depend on the compiler, so nothing is fused or reordered.
FLAGS = ["-std=c++17", "-g0", "-ffp-contract=off", "-fno-fast-math"]
KERNEL_FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-pthread"]
VECTOR_FLAGS = ["-O2", "-ftree-vectorize", "-ftrapping-math", "-fno-strict-aliasing", "-Wno-psabi"]
VECTOR_FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 faults its own headers
if CHECKS_BOUNDS:  # instrumented code takes far too long to optimize further
    KERNEL_FLAGS.append("-O1")
    VECTOR_FLAGS.append("-O1")


class Build(NamedTuple):
    """One compilation of all the vector loops."""

    name: str
    isa: str  # builds.h has a function runs_<isa>() that asks the processor for it
    vector_bytes: int
    flags: list[str]


AVX2 = ["-mavx2", "-mf16c", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# For each processor, widest first: the table of implementations tries them in this order.
BUILDS = {
    "x86_64": [
        Build("avx512", "avx512", 64, AVX512),
        Build("avx2", "avx2", 32, AVX2),
        Build("avx2_128", "avx2", 16, AVX2),
    ],
    "aarch64": [Build("neon", "neon", 16, [])],
}


class Unit(NamedTuple):
    """A source file and how to compile it. `build` is None for all but the vector loops."""

    source: str
    flags: list[str]
    build: Build | None = None


def wanted_builds() -> list[Build]:
    if os.environ.get("QPOOL_VECTOR_LOOPS") == "0":
        return []
    processor = sysconfig.get_platform().rpartition("-")[2].replace("arm64", "aarch64")
    return BUILDS.get(processor, [])


def vector_units(build: Build) -> list[Unit]:
    macros = [f"-DQPOOL_BUILD={build.name}", f"-DQPOOL_BYTES={build.vector_bytes}"]
    flags = [*FLAGS, *VECTOR_FLAGS, *build.flags, *macros]
    return [Unit(str(source), flags, build) for source in sorted(NATIVE.glob("vector/*.cpp"))]


def units_of(ext: Extension) -> list[Unit]:
    builds = wanted_builds() if ext.name == "qpool._kernels" else []
    listed = " ".join(f"X({build.name}, {build.isa})" for build in builds)
    flags = [
        *FLAGS,
        *KERNEL_FLAGS,
        f"-I{numpy.get_include()}",
        f"-I{NATIVE}",
        "-DNPY_NO_DEPRECATED_API=NPY_1_22_API_VERSION",
        f"-DQPOOL_FOR_EACH_BUILD(X)={listed}",
    ]
    own = [Unit(source, flags) for source in ext.sources]
    return own + [unit for build in builds for unit in vector_units(build)]


def prerequisites(makefile: Path) -> list[str]:
    """The source and the headers in the rule that the compiler's -MMD wrote."""
    _target, *files = shlex.split(makefile.read_text().replace("\\\n", " "))
    return files


class BuildInParallel(build_ext):
    """Compiles on every core, and only the files that a change has reached."""

    def build_extension(self, ext: Extension) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(self.compile_unit, units_of(ext)))
        link_only = copy.copy(ext)
        link_only.sources, link_only.extra_objects, link_only.depends = [], objects, objects
        super().build_extension(link_only)

    def compile_unit(self, unit: Unit) -> str:
        """The path of the unit's object file, which is compiled if it is out of date."""
        # pip gives an editable install a new temporary folder each time.
        root = "build/editable" if self.editable_mode else self.build_temp
        folder = os.path.join(root, unit.build.name if unit.build else "baseline")
        (target,) = self.compiler.object_filenames([unit.source], output_dir=folder)
        makefile, record = Path(target).with_suffix(".d"), Path(target).with_suffix(".command")
        command = shlex.join([*self.compiler.compiler_so, *self.compiler.include_dirs, *unit.flags])
        is_current = (
            record.exists()
            and record.read_text() == command
            and not newer_group(prerequisites(makefile), target, missing="newer")
        )
        if is_current and not self.force:
            return target
        record.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        try:
            self.compiler.compile([unit.source], folder, extra_postargs=[*unit.flags, "-MMD"])
        except CompileError as error:
            if unit.build is None:
                raise
            raise CompileError(
                f"{unit.source} did not compile for {unit.build.name}: {error}\n"
                "Set QPOOL_VECTOR_LOOPS=0 to build without the vector loops. "
                "qpool is then many times slower."
            ) from error
        record.write_text(command)
        return target


def extension(name: str, *sources: str) -> Extension:
    return Extension(
        f"qpool.{name}",
        [f"qpool/{name}.pyx", *sources],
        extra_link_args=["-pthread"],
        language="c++",
    )


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=cythonize(
        [
            extension("_kernels", str(NATIVE / "threads.cpp")),
            extension("_addresses"),
            extension("_counting"),
            extension("_floats"),
        ],
        build_dir="build/cython-checked" if CHECKS_BOUNDS else "build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKS_BOUNDS,
            "wraparound": False,
            "initializedcheck": False,
            "cdivision": True,
            "auto_pickle": False,
            "show_performance_hints": not CHECKS_BOUNDS,
        },
    ),
)
