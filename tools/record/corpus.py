"""Writes recorded cases in the format that docs/recording.md describes."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

Case = dict[str, Any]
Arrays = dict[str, np.ndarray]

DEFAULTS: Case = {
    "layout": "NHWC",
    "stride": None,
    "padding": "valid",
    "dilation": None,
    "ceil_mode": False,
    "count_include_pad": False,
    "quant": None,
    "out_quant": None,
}


def destinations(seed: int) -> list[tuple[Path, int]]:
    """Where to write, and from which seed. CORPUS_OUT="DIR=SEED,..." asks for other corpora."""
    found = []
    for item in os.environ.get("CORPUS_OUT", ".").split(","):
        folder, _, other_seed = item.partition("=")
        found.append((Path(folder), int(other_seed) if other_seed else seed))
    return found


class Corpus:
    """The cases of one runtime: NAME.jsonl holds the settings, NAME.npz the arrays."""

    def __init__(self, runtime: str, recorded_with: str, folder: Path) -> None:
        self.runtime, self.recorded_with, self.folder = runtime, recorded_with, folder
        self.cases: list[Case] = []
        self.arrays: dict[str, np.ndarray] = {}

    def add(self, settings: Case, **arrays: np.ndarray) -> None:
        case_id = f"{len(self.cases):04d}"
        self.cases.append({"id": case_id, "runtime": self.runtime, **DEFAULTS, **settings})
        self.arrays.update({f"{case_id}.{name}": a for name, a in arrays.items()})

    def save(self) -> None:
        header = {"recorded_with": self.recorded_with}
        lines = [json.dumps(row, separators=(",", ":")) for row in [header, *self.cases]]
        (self.folder / f"{self.runtime}.jsonl").write_text("\n".join(lines) + "\n")
        np.savez_compressed(self.folder / f"{self.runtime}.npz", **self.arrays)
