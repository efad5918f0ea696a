"""How many threads a layer may use."""

from __future__ import annotations

import os
from functools import cache

from qpool._descriptions.arguments import as_int
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.limits import MAX_THREADS
from qpool._running.quota import cores_in_quota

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
