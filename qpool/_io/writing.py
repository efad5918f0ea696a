"""Output files that are whole or absent."""

from __future__ import annotations

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]

_STANDARD_OUTPUT = 1  # its file descriptor


def check_reachable(path: StrPath) -> None:
    """Raises the OSError of a path that leads nowhere, such as a loop of links. It may be new."""
    with suppress(FileNotFoundError):
        os.stat(path)


def is_standard_output(path: StrPath) -> bool:
    """Whether `path` is the pipe or the file that standard output goes to."""
    try:
        named, standard = os.stat(path), os.fstat(_STANDARD_OUTPUT)
    except OSError:
        return False
    return os.path.samestat(named, standard) and not stat.S_ISCHR(named.st_mode)


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    check_reachable(path)
    if is_standard_output(path):  # as the shell opened it, which may be to append
        with open(_STANDARD_OUTPUT, "wb", closefd=False) as file:
            yield file
        return
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe has no old content
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".qpool-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)
