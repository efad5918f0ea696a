"""How many threads a layer may use."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from qpool._core.arguments import as_int
from qpool._core.checks import MAX_THREADS
from qpool._core.errors import InputValueError

_VERSION_1, _VERSION_2 = "cgroup", "cgroup2"  # the types of their file systems


def cores_in_quota(process: Path = Path("/proc/self")) -> int | None:
    """The tightest quota of the process's group and those above it, rounded up to whole cores.

    None if there is no quota, or none that can be read.
    """
    quotas = []
    with suppress(OSError, ValueError):
        for version, folder in _group_folders(process):
            with suppress(OSError, ValueError):  # a group need not control the processor
                quotas.append(_cores_of(version, folder))
    return min((cores for cores in quotas if cores is not None), default=None)


def _cores_of(version: str, folder: Path) -> int | None:
    if version == _VERSION_2:
        quota, period = (folder / "cpu.max").read_text().split()
    else:
        quota = (folder / "cpu.cfs_quota_us").read_text()
        period = (folder / "cpu.cfs_period_us").read_text()
    if quota == "max" or int(quota) <= 0 or int(period) <= 0:  # version 1 writes -1 for no limit
        return None
    return (int(quota) + int(period) - 1) // int(period)


def _group_folders(process: Path) -> Iterator[tuple[str, Path]]:
    """The folder of each group that holds the process, as far up as is mounted."""
    groups = _own_groups(process)
    for line in _lines(process / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        version, *_, options = file_system.split(" ")
        if version not in groups or (version == _VERSION_1 and "cpu" not in options.split(",")):
            continue
        # A container may see only its own part of the tree, which starts at `top`.
        top, mount_point = map(_unescaped, mount.split(" ")[3:5])
        if groups[version].is_relative_to(top) and ".." not in groups[version].parts:
            below = groups[version].relative_to(top)
            for group in (below, *below.parents):
                yield version, Path(mount_point, group)


def _own_groups(process: Path) -> dict[str, PurePosixPath]:
    """For each version in use, the group that accounts for the process's processor time."""
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups[_VERSION_2] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            groups[_VERSION_1] = PurePosixPath(path)
    return groups


def _lines(file: Path) -> list[str]:
    return [os.fsdecode(line) for line in file.read_bytes().splitlines()]


def _unescaped(path: str) -> str:
    """mountinfo writes a space or a backslash in a path as a backslash and three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


_quota = cache(cores_in_quota)  # read once, and not for each new layer


def thread_count(threads: int | None) -> int:
    """`threads`, else QPOOL_NUM_THREADS, else the cores that this process may use."""
    if threads is not None:
        threads = as_int(threads, "threads")
        if threads < 1:
            raise InputValueError(
                f"threads must be 1 or more, or None for every core, not {threads}"
            )
    elif setting := os.environ.get("QPOOL_NUM_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) == 0:
            raise InputValueError(f"QPOOL_NUM_THREADS must be 1 or more, not {setting!r}")
        threads = int(setting)
    else:
        threads = min(_allowed_cores(), _quota() or MAX_THREADS)
    return min(threads, MAX_THREADS)


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
