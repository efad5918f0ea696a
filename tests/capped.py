"""Runs a function in a child process, under caps on memory and processor time."""

import faulthandler
import multiprocessing
import resource
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

STATM = Path("/proc/self/statm")
on_linux = pytest.mark.skipif(not STATM.exists(), reason="reads its memory use from /proc")
SPARE_BYTES, SECONDS = 2 * 2**30, 90


def _cap():
    size = int(STATM.read_text().split()[0]) * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    faulthandler.register(signal.SIGXCPU, file=2, chain=True)


def capped(function, *arguments):
    """The function's result, from a capped child. A crash or a hang raises BrokenProcessPool."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _cap) as child:
        return child.submit(function, *arguments).result()
