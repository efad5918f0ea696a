"""Hands a job to a runtime as a model converter would: the same windows, in its own terms."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from qpool import runtimes
from qpool._accuracy.job import Job
from qpool._accuracy.port import Port, telling_spans
from qpool._descriptions.arguments import as_bool
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.geometry import last_start
from qpool._descriptions.tensor import CHANNELS_FIRST, CHANNELS_LAST, QuantParams, TensorInfo
from qpool.runtimes import Runtime

Runtimes = Iterable[str | Runtime] | str | Runtime | None


def ports_for(job: Job, chosen: Runtimes, convert: bool) -> dict[str, Port]:
    if isinstance(chosen, str | Runtime):
        chosen = [chosen]
    ports: dict[str, Port] = {}
    for runtime in map(runtimes.get, runtimes.names() if chosen is None else chosen):
        if runtime.name in ports and ports[runtime.name].runtime is not runtime:
            raise InputValueError(f"two runtimes are named {runtime.name!r}")
        ports[runtime.name] = port_for(job, runtime, convert)
    return ports


def port_for(job: Job, runtime: str | Runtime, convert: bool) -> Port:
    """With `convert`, the nearest spelling that the runtime takes, or else objects to least."""
    runtime = runtimes.get(runtime)
    if not as_bool(convert, "convert") or runtime is runtimes.get("exact"):
        return Port(job, runtime)
    if not (meant := Port(job, "exact")).status:
        return Port(job, runtime)
    config = job.config
    if config.op == "mean" and runtime.mean_kernel != "own":
        config = replace(config, op="avg")
    if "activation" in runtime.lacks:
        config = replace(config, activation=None)
    tried = []
    for layout in _layouts(job.src.layout, runtime):
        for spelling in _spellings(meant, config):
            handed = _moved(replace(job, config=spelling), layout)
            port = Port(job, runtime, handed, _translations(job, spelling, layout))
            if port.status and _has_same_windows(port, meant, divisors=False):
                return port
            tried.append(port)
    return min(tried, key=lambda port: len(port.status.problems) - len(port.warnings))


def _layouts(layout: str, runtime: Runtime) -> list[str]:
    """The preferred one first. A runtime without 1-D pooling gets an image of one row."""
    families = (CHANNELS_LAST, CHANNELS_FIRST)[:: 1 if runtime.prefers_channels_last else -1]
    for rank in (len(layout), max(len(layout), 4)):
        if taken := [each[rank - 3] for each in families if each[rank - 3] in runtime.layouts]:
            return taken
    return [layout]


def _spellings(meant: Port, config: PoolConfig) -> Iterator[PoolConfig]:
    """Configurations that mean the same under `exact`, the least changed first."""
    yield config
    shape = dict(zip(meant.job.src.layout, meant.job.src.shape, strict=True))
    # Another spelling holds for some sizes only.
    if config.kernel == "global" or any(shape[a] is None for a in shape if a not in "NC"):
        return
    paddings = (
        *(config.padding, "valid", "same"),
        tuple(axis.before for axis in meant.axes),
        tuple((axis.before, axis.after) for axis in meant.axes),
        tuple((a.before, max(last_start(a) + a.span - a.size, 0)) for a in meant.axes),
    )
    for ceil_mode, counted, padding in itertools.product(
        (config.ceil_mode, not config.ceil_mode),
        dict.fromkeys((config.count_include_pad, False)),
        dict.fromkeys(paddings),
    ):
        other = replace(config, padding=padding, ceil_mode=ceil_mode, count_include_pad=counted)
        port = Port(replace(meant.job, config=other), "exact")
        if other != config and port.status and _has_same_windows(port, meant, divisors=True):
            yield other


def _has_same_windows(a: Port, b: Port, divisors: bool) -> bool:
    return a.counts == b.counts and all(
        one.taps == other.taps and (not divisors or one.divisor == other.divisor)
        for spans in telling_spans(a, b)
        for one, other in spans.values()
    )


def _moved(job: Job, layout: str) -> Job:
    def on_channels(quant: QuantParams | None) -> QuantParams | None:
        axis = -1 if layout.endswith("C") else 1
        return quant and QuantParams(quant.scale, quant.zero_point, axis=axis)

    src, config = job.src, job.config
    sizes = dict(zip(src.layout, src.shape, strict=True))
    if len(layout) > len(src.layout) and config.kernel != "global":
        options = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0}
        lifted: dict[str, Any] = {
            name: (across, *(value if isinstance(value, tuple) else (value,)))
            for name, across in options.items()
            if isinstance(value := getattr(config, name), int | tuple)
        }
        config = replace(config, **lifted)
    src = TensorInfo([sizes.get(a, 1) for a in layout], src.dtype, layout, on_channels(src.quant))
    return replace(job, src=src, config=config, out_quant=on_channels(job.out_quant))


def _translations(job: Job, config: PoolConfig, layout: str) -> tuple[str, ...]:
    was = job.config
    changes = {
        f"{job.src.layout} as {layout}": job.src.layout != layout,
        "mean as avg": was.op != config.op,
        f"padding {was.padding!r} as {config.padding!r}": was.padding != config.padding,
        f"ceil_mode {'on' if config.ceil_mode else 'off'}": was.ceil_mode != config.ceil_mode,
        "count_include_pad off": was.count_include_pad != config.count_include_pad,
        "the activation as a step of its own": was.activation != config.activation,
    }
    return tuple(change for change, is_made in changes.items() if is_made)
