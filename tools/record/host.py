"""The processor that a recorder runs on, as Linux describes it."""

import os
import platform
from pathlib import Path


def is_arm() -> bool:
    return platform.machine() == "aarch64"


def x86_flags() -> set[str]:
    """The processor's x86 features. There are none on Arm, and none are known outside Linux."""
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        return set()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next(line for line in lines if line.startswith("flags"))
    return set(flags.partition(":")[2].split())


def has_avx2() -> bool:
    return {"avx2", "fma"} <= x86_flags()


def has_avx512() -> bool:
    return {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= x86_flags()


def architecture() -> str:
    """For a corpus's header. A guest cannot see its emulator, so CORPUS_EMULATOR names it."""
    name = "aarch64" if is_arm() else "x86-64"
    emulator = os.environ.get("CORPUS_EMULATOR")
    return f"{name} under {emulator}" if emulator else name


def processor() -> str:
    """The architecture and its widest vectors, for a corpus's header."""
    if has_avx512():
        return "x86-64 AVX-512"
    if has_avx2():
        return "x86-64 AVX2"
    return architecture()


def corpus_name(x86_name: str) -> str:
    """A name stands for one processor, so an Arm build's cases never go under the x86 name."""
    return f"{x86_name}-arm" if is_arm() else x86_name
