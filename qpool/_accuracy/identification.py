"""Which runtime gave these bytes?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qpool import reference
from qpool._accuracy.comparison import distance, real_values, steps_between
from qpool._accuracy.converting import Runtimes, ports_for
from qpool._accuracy.job import Job, channels_last
from qpool._accuracy.port import Port
from qpool._accuracy.tables import Table, Tabular, percent
from qpool._descriptions.arguments import Array, as_array
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.geometry import interior
from qpool._descriptions.status import ValidationError
from qpool._descriptions.tensor import QuantParams, TensorInfo, scales_of

# Fewer differences than this fall on one side, or into another order, by chance.
_ENOUGH = 4
_REORDERED = "the same values in another order: check the layout"


@dataclass(frozen=True, repr=False)
class Identification(Tabular):
    """`matches` gave the output. The other fields describe the `nearest`, if none did."""

    matches: list[str]
    nearest: list[str]  #: runtimes that gave the same bytes as each other
    differing: float = 0.0  #: the share of outputs
    max_steps: float | None = 0
    pattern: str = ""  #: such as "ties only", "borders only" or "some channels only (0, 1)"
    index: tuple[int, ...] | None = None  #: the first output that differs

    def _table(self) -> Table:
        if self.matches:
            return Table(f"The output is that of: {', '.join(self.matches)}", [], [], [])
        lines = ["None of the runtimes tried gives this output."]
        if self.nearest:
            lines.append(f"Nearest: {', '.join(self.nearest)}")
            lines.append(
                f"{percent(self.differing)} of the outputs differ, by at most "
                f"{self.max_steps:g}; the first is {self.index}."
            )
        return Table("\n".join([*lines, f"Pattern: {self.pattern}"]), [], [], [])


def identify(
    x: Any,
    y: Any,
    config: PoolConfig,
    *,
    layout: str = "NHWC",
    quant: QuantParams | None = None,
    out_quant: QuantParams | None = None,
    runtimes: Runtimes = None,
    convert: bool = False,
) -> Identification:
    """The runtimes that turn `x` into `y`: bit for bit, or for floats to rounding error.

    `y` may be flat. With `convert`, each gets the layer as a model converter would hand it over.
    """
    x, y = as_array(x), as_array(y, "y")
    runtimes = list(runtimes) if isinstance(runtimes, Iterator) else runtimes
    job = Job(TensorInfo(x.shape, x.dtype, layout, quant), config, out_quant)
    found = identify_job(job, x, y, runtimes, convert)
    if not found.matches and {x.dtype.name, y.dtype.name} == {"uint8", "int8"} and not out_quant:
        viewed = identify_job(job, x, y.view(x.dtype), runtimes, convert)
        if viewed.matches:
            return Identification([], viewed.matches, pattern=f"{x.dtype} bytes read as {y.dtype}")
    return found


def identify_job(job: Job, x: Array, y: Array, runtimes: Runtimes, convert: bool) -> Identification:
    job = replace(job, out_dtype=y.dtype)
    ports = ports_for(job, runtimes, convert)
    outputs = {name: port.run(x) for name, port in ports.items() if port.status}
    if not outputs:
        if not ports:
            raise InputValueError("runtimes is empty")
        raise ValidationError(next(iter(ports.values())).status)
    sizes = tuple(size for size in y.shape if size != 1)
    departures = {
        name: ports[name].departures(x, own, y.reshape(own.shape))
        for name, own in outputs.items()
        if sizes in ((own.size,), own.squeeze().shape)
    }
    if matches := [name for name, differs in departures.items() if not differs.any()]:
        return Identification(matches, matches)
    if not departures:
        shapes = " or ".join(dict.fromkeys(str(own.shape) for own in outputs.values()))
        return Identification([], [], 1.0, None, f"its shape is {y.shape}, not {shapes}")

    counts = {name: np.count_nonzero(differs) for name, differs in departures.items()}
    values = np.sort(y, None)
    reordered = [
        name
        for name, count in counts.items()
        if count >= _ENOUGH and np.array_equal(np.sort(outputs[name], None), values)
    ]
    best = min(reordered or counts, key=counts.__getitem__)
    own, differs = outputs[best], departures[best]
    y = y.reshape(own.shape)
    patterns = [_REORDERED] if reordered else _patterns(ports[best], x, y, own, differs)
    return Identification(
        [],
        [name for name in departures if outputs[name].tobytes() == own.tobytes()],
        float(differs.mean()),
        distance(y[differs], own[differs])["max_steps"],
        "; ".join(patterns) or "none that qpool knows",
        tuple(np.argwhere(differs)[0].tolist()),
    )


def _patterns(port: Port, x: Array, y: Array, own: Array, differs: Array) -> list[str]:
    count, steps = int(differs.sum()), steps_between(y, own)[differs]
    by_channel = channels_last(differs, port.out_layout)
    channels = np.flatnonzero(by_channel.reshape(-1, port.layer.channels).any(axis=0)).tolist()
    listed = ", ".join(map(str, channels[:16])) + ", ..." * (len(channels) > 16)
    inside = (slice(r.start, r.stop) for r in map(interior, port.axes) if y.ndim > 2)
    inner = by_channel[(slice(None), *inside)]
    found = {
        "ties only": np.abs(steps).max() == 1 and _are_ties(port, x, differs),
        "borders only": inner.size and not inner.any(),
        f"some channels only ({listed})": _is_confined(channels, port.layer.channels, count),
        f"always {steps[0]:+g}": count >= _ENOUGH and (steps == steps[0]).all(),
    }
    return [pattern for pattern, holds in found.items() if holds]


def _is_confined(channels: list[int], total: int, count: int) -> bool:
    """Whether `count` differences would fall into so few channels by chance once in 100 or less."""
    is_run = len(channels) == channels[-1] - channels[0] + 1  # such as a vector's tail
    choices = total if is_run else math.comb(total, len(channels))
    return math.log(choices) + count * math.log(len(channels) / total) < math.log(0.01)


def _are_ties(port: Port, x: Array, differs: Array) -> bool:
    job = port.job
    exact = Port(job, "exact")
    if port.layer.dst.dtype.kind == "f" or not exact.status or exact.counts != port.counts:
        return False
    real = reference.pool(real_values(x, job.src.quant), job.config, layout=job.src.layout)
    steps = channels_last(real, port.out_layout) / scales_of(port.layer.dst.quant)
    steps = steps[channels_last(differs, port.out_layout)]
    return bool((np.abs(steps % 1 - 0.5) <= 1e-9 + 1e-14 * np.abs(steps)).all())
