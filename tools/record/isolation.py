"""Calls a library in a child process, so that a crash is a result like any other."""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import tempfile
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

SECONDS_ALLOWED = 20
STDOUT, STDERR = 1, 2
M_PERTURB = -6  # from glibc's malloc.h


class Rejected(Exception):
    """The library itself refused the configuration."""


class Outcome(NamedTuple):
    state: Literal["ok", "rejected", "crashed"]
    #: What the call returned, the library's reason, or the name of the signal.
    value: Any
    #: What the library printed.
    log: str


def fill_fresh_memory(byte: int) -> None:
    """Makes malloc fill its blocks. An output that follows the fill was never written."""
    ctypes.CDLL(None).mallopt(M_PERTURB, byte)


def printed_so_far() -> str:
    """Within `in_child`: the log, for a library that prints its reason and does not return it."""
    ctypes.CDLL(None).fflush(None)
    return os.pread(STDERR, os.fstat(STDERR).st_size, 0).decode(errors="replace")


def in_child(call: Callable[[], Any], seconds: int = SECONDS_ALLOWED) -> Outcome:
    """Runs `call`. Any exception but `Rejected` is the recorder's fault, and is raised here."""
    with tempfile.TemporaryFile() as log_file, tempfile.TemporaryFile() as answer_file:
        pid = os.fork()
        if pid == 0:
            os.dup2(log_file.fileno(), STDOUT)
            os.dup2(log_file.fileno(), STDERR)
            signal.alarm(seconds)
            pickle.dump(_attempt(call), answer_file)
            answer_file.flush()
            ctypes.CDLL(None).fflush(None)  # `_exit` would drop what the library printed
            os._exit(0)
        _, status = os.waitpid(pid, 0)
        log_file.seek(0)
        log = log_file.read().decode(errors="replace")
        if os.WIFSIGNALED(status):
            return Outcome("crashed", signal.Signals(os.WTERMSIG(status)).name, log)
        if status != 0:
            return Outcome("crashed", "exit", log)
        answer_file.seek(0)
        state, value = pickle.load(answer_file)
    if state == "fault":
        raise RuntimeError(f"{value}\n{log}")
    return Outcome(state, value, log)


def _attempt(call: Callable[[], Any]) -> tuple[str, Any]:
    try:
        return "ok", call()
    except Rejected as refusal:
        return "rejected", str(refusal)
    except Exception:
        return "fault", traceback.format_exc()
