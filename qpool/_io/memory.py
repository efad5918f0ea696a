"""The check that a file will fit in memory, made before it is loaded."""

from __future__ import annotations

import mmap
import re
from contextlib import suppress
from pathlib import Path

from qpool._core.errors import InputValueError

_ALWAYS_FITS = 2**24
# Linux lends more memory than it has, so it is asked: a file, its figure, and the figure's unit.
_LINUX_LIMITS = (
    ("/proc/meminfo", r"MemAvailable: *(\d+)", 1024),
    ("/sys/fs/cgroup/memory.max", r"\d+", 1),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"\d+", 1),
)


def require_memory(size: int, what: object) -> None:
    """Refuse to load `what`, such as a path, if `size` more bytes of memory cannot be had."""
    if size <= _ALWAYS_FITS:
        return
    limits = []
    for name, figure, unit in _LINUX_LIMITS:
        with suppress(OSError):
            limits += [int(found) * unit for found in re.findall(figure, Path(name).read_text())]
    if size <= min(limits, default=size):
        with suppress(OSError, OverflowError), mmap.mmap(-1, size):  # reserved, and never touched
            return
    raise InputValueError(f"{what} needs {size >> 20:,} MB of memory, which is more than is free")
