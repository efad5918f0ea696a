"""NumPy's own files. Nothing is unpickled."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.text import abridged
from qpool._io.memory import require_memory
from qpool._io.writing import StrPath

SUFFIXES = (".npy", ".npz")
_ZIP_MAGIC = b"PK"
_SHOWN_NAMES = 8


@contextmanager
def reading(path: StrPath, kind: str) -> Iterator[None]:
    """Reports whatever a third-party parser raises as damage to the file at `path`.

    On damaged data a parser can raise anything, so this cannot tell damage from a bug. Wrap the
    parser's call alone, and none of qpool's own code.
    """
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise InputValueError(f"{path} is damaged, or is not {kind}: {cause}") from error


def read_arrays(path: Path, key: str | None = None) -> Iterator[tuple[str, Array]]:
    """Each array with its label, one at a time. `key` is a name or a pattern, for a .npz file."""
    with path.open("rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    if not start.startswith((_ZIP_MAGIC, np.lib.format.MAGIC_PREFIX)):
        raise InputValueError(
            f"{path} does not start as a .npy or .npz file does. Save arrays with numpy.save()"
        )
    with reading(path, "a .npy or .npz file of numbers"):
        loaded = np.load(path, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        yield str(path), loaded
        return
    with loaded:
        sizes = {info.filename.removesuffix(".npy"): info.file_size for info in loaded.zip.filelist}
        for name in _chosen(path, loaded.files, key):
            require_memory(sizes[name], f"{path}[{name}]")
            with reading(path, "a .npz file of numbers"):
                array = np.asarray(loaded[name])
            yield f"{path}[{name}]", array


def _chosen(path: Path, names: list[str], key: str | None) -> list[str]:
    # np.savez(file, *batches) numbers its arrays. Others are likely to be different tensors.
    are_batches = all(re.fullmatch(r"arr_\d+", name) for name in names)
    if key is None and len(names) > 1 and not are_batches:
        raise InputValueError(
            f"{path} holds several arrays: choose among {_some(names)} with a key"
        )
    chosen = [key] if key in names else fnmatch.filter(names, key or "*")
    if not chosen:
        raise InputValueError(
            f"{path} has no array {key or ''!r}: it holds {_some(names) or 'none'}"
        )
    return chosen


def _some(names: list[str]) -> str:
    return abridged([repr(name) for name in names], _SHOWN_NAMES)


def array_files(path: Path) -> list[Path]:
    """The file itself, or the .npy and .npz files anywhere in a folder, in the order of names.

    Links are followed, to each folder once. Hidden files and folders are left out.
    """
    if not path.is_dir():
        return [path]
    found = []
    # A link to a folder above is a loop too, and would bring in all that lies beside `path`.
    visited = set(path.resolve().parents)
    for name, subfolders, files in os.walk(path, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited:
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        # Tools keep stale copies there: Jupyter in .ipynb_checkpoints, and macOS in "._name.npy".
        subfolders[:] = sorted(each for each in subfolders if not each.startswith("."))
        found += [folder / file for file in files if not file.startswith(".")]
    return sorted(file for file in found if file.suffix.lower() in SUFFIXES)
