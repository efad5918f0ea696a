"""Builds the extension, with the vector loops compiled once per instruction set.

QPOOL_VECTOR_LOOPS=0 leaves the vector loops out. QPOOL_BOUNDS_CHECKS=1 checks memoryview indices.
"""

import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
AVX2 = ["-mavx2", "-mf16c", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
CHECKED_FLAGS = ["-O1"] * CHECKS_BOUNDS  # instrumented code takes far too long to optimize further
# Per processor and build: the vector width in bytes, and the flags.
BUILDS = {
    "x86_64": {"avx512": (64, AVX512), "avx2": (32, AVX2), "avx2_128": (16, AVX2)},
    "aarch64": {"neon": (16, [])},
}


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in NATIVE.glob(pattern))


class BuildWithVectorLoops(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext.name == "qpool._kernels" and os.environ.get("QPOOL_VECTOR_LOOPS") != "0":
            processor = sysconfig.get_platform().rpartition("-")[2].replace("arm64", "aarch64")
            builds = BUILDS.get(processor, {})
            with ThreadPoolExecutor() as pool:
                objects = pool.map(lambda name: self.compile_loops(name, *builds[name]), builds)
            for name, built in zip(builds, objects, strict=True):
                ext.extra_objects += built
                ext.define_macros += [(f"QPOOL_HAS_{name}", "1") for _ in built]
        super().build_extension(ext)

    def compile_loops(self, name: str, width: int, flags: list[str]) -> list[str]:
        sources, folder = files("vector/loops.cpp"), os.path.join(self.build_temp, name)
        objects = self.compiler.object_filenames(sources, output_dir=folder)
        if not self.force and not newer_group(files("*.h", "vector/*"), objects[0]):
            return objects
        try:
            return self.compiler.compile(
                sources,
                output_dir=folder,
                macros=[("QPOOL_BYTES", str(width)), ("QPOOL_FINDER", f"find_{name}")],
                extra_postargs=[*FLAGS, *VECTOR_FLAGS, *flags, *CHECKED_FLAGS],
            )
        except CompileError:
            print(f"warning: building without the {name} vector loops", file=sys.stderr)
            return []


def extension(name: str, *sources: str) -> Extension:
    return Extension(
        f"qpool.{name}",
        [f"qpool/{name}.pyx", *sources],
        depends=files("*.h", "vector/*"),
        include_dirs=[numpy.get_include(), str(NATIVE)],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_22_API_VERSION")],
        extra_compile_args=[*FLAGS, *KERNEL_FLAGS, *CHECKED_FLAGS],
        extra_link_args=["-pthread"],
        language="c++",
    )


setup(
    cmdclass={"build_ext": BuildWithVectorLoops},
    ext_modules=cythonize(
        [extension("_kernels", *files("threads.cpp")), extension("_counting")],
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
