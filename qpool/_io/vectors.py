"""The .npz file of golden vectors."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qpool._core.arguments import Array, as_int
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._io.arrays import read_arrays, reading
from qpool._io.documents import to_json
from qpool._io.dump_writing import write_dump
from qpool._io.layers import check_layer_version, layer_document, spec_from
from qpool._io.writing import StrPath

FORMAT, VERSION = "qpool-vectors", 1
FORMAT_AND_VERSION = f"{FORMAT} {VERSION}"


def write_vectors(
    path: Path,
    arrays: dict[str, Array],
    *,
    aims: Sequence[str],
    spec: LayerSpec,
    runtime: str,
    translations: Sequence[str],
) -> None:
    about = {
        "aims": aims,
        "layer": to_json(layer_document(spec)),
        "runtime": runtime,
        "translations": ", ".join(translations),
        "format": FORMAT,
        "version": VERSION,
    }
    write_dump(path, arrays | {name: np.array(value) for name, value in about.items()})


_REQUIRED = ("input", "output", "aims", "layer", "runtime", "translations", "version")


@dataclass(frozen=True, eq=False)
class SavedVectors:
    """What a file of golden vectors holds, as `load_vectors` reads it.

    Attributes
    ----------
    input, output : ndarray
        The inputs, one case a batch entry, and what `runtime` gives for them.
    indices : ndarray or None
        The positions of the maxima, if they were asked for.
    aims : tuple of str
        What each case aims at, such as "ties".
    spec : LayerSpec
        The layer.
    runtime : str
        The name of the runtime whose outputs these are.
    convert : bool
        Whether that runtime got the layer as a model converter would write it.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "int8")
    >>> qpool.golden_vectors(src, qpool.PoolConfig("avg", 2)).save("vectors.npz")
    >>> saved = qpool.load_vectors("vectors.npz")
    >>> saved.runtime, saved.spec.src == src
    ('exact', True)
    """

    input: Array = field(repr=False)
    output: Array = field(repr=False)
    indices: Array | None = field(repr=False)
    aims: tuple[str, ...]
    spec: LayerSpec
    runtime: str
    convert: bool


@in_standard_floats
def load_vectors(path: StrPath) -> SavedVectors:
    """Read golden vectors, as `GoldenVectors.save` and `qpool vectors` write them.

    Parameters
    ----------
    path : str or path
        The .npz file.

    Returns
    -------
    SavedVectors

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "int8")
    >>> qpool.golden_vectors(src, qpool.PoolConfig("avg", 2)).save("vectors.npz")
    >>> qpool.load_vectors("vectors.npz").input.shape[1:]
    (4, 4, 8)
    """
    path = Path(path)
    names = _names_in(path)
    if not holds_vectors(path):
        raise InputValueError(f"{path} is not a {FORMAT} file, as `qpool vectors` writes to .npz")
    if "version" in names:
        version = as_int(_array(path, "version").tolist(), f"the version of {path}")
        if version > VERSION:
            raise InputValueError(
                f"{path} has format version {version}, from a newer qpool: upgrade qpool"
            )
    if missing := [name for name in _REQUIRED if name not in names]:
        raise InputValueError(f"{path} lacks the array {missing[0]!r}")
    arrays = {name: _array(path, name) for name in names}
    with reading(path, f"a {FORMAT} file"):
        layer = dict(json.loads(str(arrays["layer"])))
    if missing := [name for name in ("op", "kernel", "shape", "dtype") if name not in layer]:
        raise InputValueError(f"the layer in {path} lacks the field {missing[0]!r}")
    if "version" in layer:
        check_layer_version(layer, f"the layer in {path}")
    # A file that does not say whether it was converted still says what converting changed.
    was_translated = str(arrays["translations"]) != ""
    return SavedVectors(
        input=arrays["input"],
        output=arrays["output"],
        indices=arrays.get("indices"),
        aims=tuple(map(str, arrays["aims"].flat)),
        spec=spec_from(layer),
        runtime=str(arrays["runtime"]),
        convert=bool(arrays["convert"].any()) if "convert" in arrays else was_translated,
    )


def holds_vectors(path: Path) -> bool:
    """Whether the file says that it holds golden vectors."""
    return "format" in _names_in(path) and str(_array(path, "format")) == FORMAT


def holds_cases(path: Path) -> bool:
    """Whether the file holds golden vectors, as a .npz file or as a header."""
    if path.suffix.lower() != ".h" or not path.is_file():
        return holds_vectors(path)
    with path.open("rb") as file:
        return f"/* {FORMAT} ".encode() in file.read(64)


def _names_in(path: Path) -> list[str]:
    """The names of the arrays in a .npz file. Any other file has none."""
    path.stat()  # a missing file is an OSError, as it is for the other formats
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return []
    with reading(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _array(path: Path, name: str) -> Array:
    ((_, array),) = read_arrays(path, name)
    return array
