"""Golden vectors as a .npz file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qpool._core.arguments import Array
from qpool._core.layer import LayerSpec
from qpool._io.documents import to_json
from qpool._io.dumps import write_dump
from qpool._io.layers import layer_document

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
