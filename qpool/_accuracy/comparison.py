"""Every runtime on the same input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qpool import reference
from qpool._accuracy.converting import Runtimes, ports_for
from qpool._accuracy.job import Job
from qpool._accuracy.port import Port, unequal
from qpool._accuracy.tables import Table, Tabular, percent
from qpool._descriptions.arguments import Array, as_array
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._running.quantization import dequantize


@dataclass(frozen=True, eq=False)
class Accuracy:
    """One runtime's result. If it refuses, `refusal` says why, and the figures are None.

    A step is one integer, or for floats one unit in the last place.
    """

    status: Status
    refusal: str | None = None
    translations: tuple[str, ...] = ()  #: what `convert` changed
    output: Array | None = field(default=None, repr=False)
    differing: float | None = None  #: the share of outputs that are not `exact`'s
    max_steps: float | None = None  #: the largest difference from `exact`
    bias: float | None = None  #: the mean difference from `exact`, in steps
    sqnr_db: float | None = None  #: against the float reference


class Comparison(Tabular, Mapping[str, Accuracy]):
    """Maps each runtime's name to its `Accuracy`."""

    def __init__(self, results: dict[str, Accuracy]) -> None:
        self._results = results

    def __getitem__(self, name: str) -> Accuracy:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def groups(self) -> list[list[str]]:
        """The names of the runtimes that ran, grouped by identical bytes."""
        groups: dict[object, list[str]] = {}
        for name, result in self.items():
            if result.output is not None:
                groups.setdefault((result.output.shape, result.output.tobytes()), []).append(name)
        return list(groups.values())

    def _table(self) -> Table:
        rows = [[", ".join(names), *_cells(self[names[0]])] for names in self.groups]
        notes = [f"{name} refuses: {r.refusal}" for name, r in self.items() if r.refusal]
        notes += [
            f"{name}, warning [{problem.code}]: {problem.message}"
            for name, result in self.items()
            for problem in (result.status.problems if result.status else ())
        ]
        translated: dict[str, list[str]] = {}
        for name, result in self.items():
            translated.setdefault(", ".join(result.translations), []).append(name)
        notes += [f"translated for {', '.join(v)}: {k}" for k, v in translated.items() if k]
        if any(r.output is not None and r.output.dtype.kind == "f" for r in self.values()):
            notes.append("The real runtimes' floats agree with these to rounding error.")
        return Table(
            "", ["runtimes", "differ from exact", "max steps", "bias", "SQNR"], rows, notes
        )


def _cells(result: Accuracy) -> list[str]:
    if result.differing is None or result.max_steps is None:
        return [f"shape {np.shape(result.output)}", "", "", ""]  # type: ignore[arg-type]
    sqnr = f"{result.sqnr_db:.2f} dB"
    return [percent(result.differing), f"{result.max_steps:g}", f"{result.bias:+.3f}", sqnr]


def compare(
    x: Any,
    config: PoolConfig,
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    runtimes: Runtimes = None,
    convert: bool = False,
) -> Comparison:
    """Pool `x` under each runtime, and measure it against `exact` and the float reference.

    With `convert`, each gets the layer as a model converter would hand it over.
    """
    x = as_array(x)
    job = Job(TensorInfo(x.shape, x.dtype, layout, quant), config, out_quant)
    return compare_job(job, x, runtimes, convert)


def compare_job(job: Job, x: Array, runtimes: Runtimes, convert: bool) -> Comparison:
    ports, exact = ports_for(job, runtimes, convert), Port(job, "exact")
    wanted = exact.run(x)
    real = reference.pool(real_values(x, job.src.quant), job.config, layout=job.src.layout)
    results = {}
    for name, port in ports.items():
        y = port.run(x) if port.status else None
        figures: dict[str, Any] = {} if y is None else {"differing": 1.0}
        if y is not None and y.shape == wanted.shape:
            figures = distance(y, wanted)
            figures["sqnr_db"] = _sqnr(real_values(y, exact.layer.dst.quant), real)
        results[name] = Accuracy(port.status, port.refusal, port.translations, y, **figures)
    return Comparison(results)


def real_values(stored: Array, quant: QuantParams | None) -> Array:
    return dequantize(stored, quant, dtype="float64") if quant else stored.astype(np.float64)


def steps_between(y: Array, wanted: Array) -> Array:
    with np.errstate(all="ignore"):
        steps = np.subtract(y, wanted, dtype=np.float64)
        if y.dtype.kind == "f":
            steps /= np.spacing(np.maximum(np.abs(y), np.abs(wanted)))
    return np.where(unequal(y, wanted), np.where(np.isnan(steps), np.inf, steps), 0)


def distance(y: Array, wanted: Array) -> dict[str, Any]:
    steps = steps_between(y, wanted)
    largest = float(np.abs(steps).max(initial=0))
    return {
        "differing": int(np.count_nonzero(steps)) / max(steps.size, 1),
        "max_steps": largest if y.dtype.kind == "f" else int(largest),
        "bias": float(steps[np.isfinite(steps)].sum()) / max(steps.size, 1),
    }


def _sqnr(got: Array, real: Array) -> float:
    """Over the outputs whose reference is finite."""
    got, real = got[np.isfinite(real)], real[np.isfinite(real)]
    unit = float(np.abs(real).max(initial=0)) or 1  # so that no square overflows
    with np.errstate(all="ignore"):
        power, noise = np.square(real / unit).sum(), np.square((got - real) / unit).sum()
        return float(10 * np.log10(power / noise)) if noise else math.inf
