"""Builds the extensions, with the vector loops compiled once per instruction set.

QPOOL_VECTOR_LOOPS=0 leaves the vector loops out, and QPOOL_SKIP_BUILDS=avx512,avx2_128 the builds
that it names. QPOOL_BOUNDS_CHECKS=1 checks memoryview indices.
"""

import copy
import os
import platform
import re
import shlex
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from distutils.ccompiler import CCompiler, new_compiler  # setuptools provides it
from pathlib import Path
from typing import NamedTuple

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError
from setuptools.modified import newer_group

NATIVE = Path("qpool/_native")
ON_WINDOWS = sys.platform == "win32"
WITHOUT_LOOPS = (
    "Set QPOOL_VECTOR_LOOPS=0 to build without the vector loops. "
    "Common layers then run a third as fast, and others far slower."
)
CHECKS_BOUNDS = os.environ.get("QPOOL_BOUNDS_CHECKS") == "1"
# Cython's own support code, such as the memoryview class, which each module would otherwise repeat.
SHARED_MODULE = "qpool._native.cython_support"
WITHOUT_DATA_LOOPS = (SHARED_MODULE, "qpool._native.addresses", "qpool._native.floats")
# Results must not depend on the compiler, so nothing is fused or reordered.
FLAGS = ["-std=c++17", "-g0", "-ffp-contract=off", "-fno-fast-math"]
KERNEL_FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-pthread"]
VECTOR_FLAGS = ["-O2", "-ftree-vectorize", "-ftrapping-math", "-fno-strict-aliasing", "-Wno-psabi"]
VECTOR_FLAGS += ["-fno-exceptions"]  # nothing in them throws, and they compile faster
VECTOR_FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 faults its own headers
# Short loops of 16-byte vectors gain by it. The limits keep GCC quick, and clang ignores them.
UNROLL_TWICE = ["-funroll-loops", "--param=max-unroll-times=2", "--param=max-unrolled-insns=60"]
UNROLL_TWICE += ["--param=max-completely-peel-times=0", "-fno-web", "-fno-rename-registers"]
if CHECKS_BOUNDS:  # instrumented code takes far too long to optimize further
    KERNEL_FLAGS.append("-O1")
    VECTOR_FLAGS.append("-O1")


class Build(NamedTuple):
    """One compilation of the vector loops."""

    name: str
    isa: str  # builds.h has a function runs_<isa>() that asks the processor for it
    vector_bytes: int
    flags: list[str]
    only_families: tuple[str, ...] = ()  # a partial build has no others, and fewer dtypes


# A short loop that straddles two cache lines can take half as long again.
AVX2 = ["-mavx2", "-mf16c", "-mfma", "-falign-loops=32"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# For each processor, widest first: the table of implementations tries them in this order.
BUILDS = {
    "x86_64": [
        Build("avx512", "avx512", 64, AVX512),
        Build("avx2", "avx2", 32, AVX2),
        # For pixels of 16 to 31 bytes. The other families take them in wider vectors.
        Build(
            "avx2_128",
            "avx2",
            16,
            AVX2,
            ("clamp", "direct", "rowwise", "running", "separable", "sliding"),
        ),
    ],
    "aarch64": [Build("neon", "neon", 16, [])],
}
# No vector loop is written for these, so they lose nothing by getting the memoryview kernels alone.
OTHER_PROCESSORS = re.compile(r"armv\d+l|i\d86|loongarch64|mips.*|ppc.*|riscv\d+|s390x")


class Unit(NamedTuple):
    """A source file and how to compile it. `build` is None for all but the vector loops."""

    source: str
    flags: list[str]
    build: Build | None = None


def narrow_universal_build() -> None:
    """A Mac's Python may ask for two processors at once. Build for one, and tag the wheel so."""
    system, _, processor = sysconfig.get_platform().rpartition("-")
    if processor == "universal2" and len(named_in_archflags()) <= 1:
        if not named_in_archflags():
            os.environ["ARCHFLAGS"] = f"-arch {platform.machine()}"
        os.environ["_PYTHON_HOST_PLATFORM"] = f"{system}-{named_in_archflags()[0]}"


def named_in_archflags() -> list[str]:
    return sorted(set(re.findall(r"-arch\s+(\S+)", os.environ.get("ARCHFLAGS", ""))))


def target_processor() -> str:
    name = " and ".join(named_in_archflags()) or sysconfig.get_platform().rpartition("-")[2]
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def wanted_builds() -> list[Build]:
    if os.environ.get("QPOOL_VECTOR_LOOPS") == "0":
        return []
    if OTHER_PROCESSORS.fullmatch(target_processor()):
        return []
    if target_processor() not in BUILDS:  # an error, because pip hides warnings
        raise PlatformError(
            f"The vector loops are built for one of {' or '.join(BUILDS)} at a time, "
            f"and this build is for {target_processor()}.\n{WITHOUT_LOOPS}"
        )
    skipped = os.environ.get("QPOOL_SKIP_BUILDS", "").split(",")
    return [build for build in BUILDS[target_processor()] if build.name not in skipped]


def zig_compiler(default: CCompiler) -> CCompiler:
    """The clang in PyPI's ziglang, with the default's paths. MSVC lacks the vector extensions."""
    # Without a target, zig would use every instruction that this machine has.
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", f"{target_processor()}-windows-gnu"]
    # Python's headers define MS_WIN64 for MSVC alone.
    compile_command = [*zig, "-DMS_WIN64", "-DNDEBUG", "-fwrapv"]
    link_command = [*zig, "-shared", "-O2", "-s", "-Wl,--out-implib,build/unused.lib"]
    compiler = new_compiler(plat="posix", compiler="unix")
    compiler.set_executables(
        compiler_so=compile_command,
        compiler_so_cxx=compile_command,
        linker_so=link_command,
        linker_so_cxx=link_command,
        # setuptools puts these two in the place of a link command's first words.
        compiler_cxx=zig,
        linker_exe=zig,
        linker_exe_cxx=zig,
    )
    compiler.set_include_dirs(default.include_dirs)
    compiler.set_library_dirs(list(filter(os.path.isdir, default.library_dirs)))
    return compiler


def vector_units(build: Build) -> list[Unit]:
    macros = [f"-DQPOOL_BUILD={build.name}", f"-DQPOOL_BYTES={build.vector_bytes}"]
    flags = [*FLAGS, *VECTOR_FLAGS, *build.flags, *macros]
    catalogue = NATIVE / "vector/catalogue.cpp"
    families = sorted(set(NATIVE.glob("vector/*.cpp")) - {catalogue})
    if build.only_families:
        families = [source for source in families if source.stem in build.only_families]
        flags.append("-DQPOOL_PARTIAL")
    listed = " ".join(f"X({source.stem})" for source in families)
    return [
        *(Unit(str(source), flags, build) for source in families),
        Unit(str(catalogue), [*flags, f"-DQPOOL_FOR_EACH_FAMILY(X)={listed}"], build),
    ]


def units_of(ext: Extension) -> list[Unit]:
    builds = wanted_builds() if ext.name == "qpool._native.calls" else []
    listed = " ".join(f"X({build.name}, {build.isa})" for build in builds)
    flags = [
        *FLAGS,
        *KERNEL_FLAGS,
        f"-I{numpy.get_include()}",
        f"-I{NATIVE}",
        "-DNPY_NO_DEPRECATED_API=NPY_1_22_API_VERSION",
        f"-DQPOOL_FOR_EACH_BUILD(X)={listed}",
    ]
    if ext.name in WITHOUT_DATA_LOOPS:
        flags.append("-O1")
    elif not CHECKS_BOUNDS:  # -O3 takes longer, for no gain
        flags += ["-O2", "-ftree-vectorize"]
        flags += UNROLL_TWICE if ext.name == "qpool._kernels" else []
    own = [Unit(source, flags) for source in ext.sources]
    return own + [unit for build in builds for unit in vector_units(build)]


def prerequisites(makefile: Path) -> list[str]:
    """The source and the headers in the rule that the compiler's -MMD wrote."""
    rule = os.fsdecode(makefile.read_bytes())
    _target, *words = re.findall(r"(?:\\ |\S)+", rule)
    return [word.replace("\\ ", " ") for word in words if word != "\\"]


class BuildInParallel(build_ext):
    """Compiles on every core, and only the files that a change has reached."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if self.inplace:  # pip gives an editable install a new temporary folder each time
            self.build_temp = "build/inplace"

    def build_extensions(self) -> None:
        if ON_WINDOWS:
            self.compiler = zig_compiler(self.compiler)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.objects = {
                ext.name: pool.map(self.compile_unit, units_of(ext)) for ext in self.extensions
            }
            super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        objects = list(self.objects[ext.name])  # waits for them, while the others compile
        link_only = copy.copy(ext)
        link_only.sources, link_only.extra_objects, link_only.depends = [], objects, objects
        super().build_extension(link_only)

    def compile_unit(self, unit: Unit) -> str:
        """The path of the unit's object file, which is compiled if it is out of date."""
        folder = os.path.join(self.build_temp, unit.build.name if unit.build else "baseline")
        (target,) = self.compiler.object_filenames([unit.source], output_dir=folder)
        makefile, record = Path(target).with_suffix(".d"), Path(target).with_suffix(".command")
        command = shlex.join([*self.compiler.compiler_so, *self.compiler.include_dirs, *unit.flags])
        is_current = (
            record.exists()
            and record.read_text("utf-8") == command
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
                f"{unit.source} did not compile for {unit.build.name}: {error}\n{WITHOUT_LOOPS}"
            ) from error
        record.write_text(command, "utf-8")
        return target


def extension(name: str, *sources: str) -> Extension:
    return Extension(
        f"qpool.{name}",
        [f"qpool/{name.replace('.', '/')}.pyx", *sources],
        extra_link_args=["-pthread"],
        language="c++",
    )


if __name__ == "__main__":
    narrow_universal_build()
    setup(
        cmdclass={"build_ext": BuildInParallel},
        ext_modules=cythonize(
            [
                extension("_native.calls", str(NATIVE / "threads.cpp")),
                extension("_kernels"),
                extension("_native.addresses"),
                extension("_native.counting"),
                extension("_native.floats"),
                extension("_native.quantizing"),
                extension("_native.settling"),
                extension("_native.steps"),
                Extension(SHARED_MODULE, [str(NATIVE / "cython_support.cpp")]),
            ],
            shared_utility_qualified_name=SHARED_MODULE,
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
