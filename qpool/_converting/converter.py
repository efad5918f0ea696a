"""Hands a layer to a runtime as a model converter would: the same windows, in its own terms."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from qpool import runtimes
from qpool._converting.layouts import in_layout, layouts_to_try
from qpool._converting.runtime_layer import RuntimeLayer, paired_edges
from qpool._descriptions.arguments import as_bool
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.tensor import spatial_axes
from qpool.runtimes import Runtime

Runtimes = str | Runtime | Iterable[str | Runtime]


def on_runtimes(spec: LayerSpec, chosen: Runtimes, convert: bool) -> dict[str, RuntimeLayer]:
    """The layer on each of some runtimes or groups, by name."""
    return {each.name: on_runtime(spec, each, convert) for each in runtimes.select(chosen)}


def on_runtime(spec: LayerSpec, runtime: str | Runtime, convert: bool) -> RuntimeLayer:
    """The layer on a runtime, as it is written or converted.

    Converting gives the nearest spelling that the runtime takes, or else the one with the fewest
    errors.
    """
    runtime = runtimes.get(runtime)
    if not as_bool(convert, "convert") or not runtime.is_converted:
        return RuntimeLayer(spec, runtime)
    exact = RuntimeLayer(spec, "exact")
    if not exact.status or not exact.has_few_windows:  # no meaning to keep, or too slow to check
        return RuntimeLayer(spec, runtime)
    config = _without_what_it_lacks(spec.config, runtime)
    tried = []
    for layout in layouts_to_try(spec.src.layout, runtime):
        for spelling in _spellings(exact, config):
            converted = in_layout(replace(spec, config=spelling), layout)
            candidate = RuntimeLayer(spec, runtime, converted, _in_words(spec, spelling, layout))
            if candidate.status and have_same_windows(candidate, exact, and_divisors=False):
                return candidate
            tried.append(candidate)
    return min(tried, key=lambda each: len(each.errors))


def omitted_by_default() -> tuple[str, ...]:
    """The names of the runtimes that `compare` and `audit` use only when asked."""
    default = runtimes.names("default")
    return tuple(name for name in runtimes.names() if name not in default)


def _without_what_it_lacks(config: PoolConfig, runtime: Runtime) -> PoolConfig:
    if config.op == "mean" and runtime.mean_kernel != "own":
        config = replace(config, op="avg")
    if "activation" in runtime.lacks:  # `RuntimeLayer` applies it after the pool
        config = replace(config, activation=None)
    return config


def _spellings(exact: RuntimeLayer, config: PoolConfig) -> Iterator[PoolConfig]:
    """Configurations that mean the same under `exact`, the least changed first."""
    yield config
    src = exact.spec.src
    # Another spelling holds for some sizes only.
    if config.kernel == "global" or any(src.shape[a] is None for a in spatial_axes(src.layout)):
        return
    symmetric = tuple(axis.before for axis in exact.axes)
    explicit = tuple((axis.before, axis.after) for axis in exact.axes)
    as_far_as_read = tuple((a.before, max(a.last_start + a.span - a.size, 0)) for a in exact.axes)
    for ceil_mode, counted, padding in itertools.product(
        (config.ceil_mode, not config.ceil_mode),
        dict.fromkeys((config.count_include_pad, False)),
        dict.fromkeys((config.padding, "valid", "same", symmetric, explicit, as_far_as_read)),
    ):
        other = replace(config, padding=padding, ceil_mode=ceil_mode, count_include_pad=counted)
        if other == config:
            continue
        respelled = RuntimeLayer(replace(exact.spec, config=other), "exact")
        if respelled.status and have_same_windows(respelled, exact, and_divisors=True):
            yield other


def have_same_windows(a: RuntimeLayer, b: RuntimeLayer, *, and_divisors: bool) -> bool:
    if a.counts != b.counts:
        return False
    pairs = list(itertools.chain.from_iterable(paired_edges(a, b)))
    if and_divisors and any(one.divisor != other.divisor for one, other in pairs):
        return False
    return all(one.taps == other.taps for one, other in pairs)


def _in_words(spec: LayerSpec, config: PoolConfig, layout: str) -> tuple[str, ...]:
    """What changes when the layer gets this configuration and layout."""
    was = spec.config
    changes = {
        f"{spec.src.layout} as {layout}": spec.src.layout != layout,
        "mean as avg": was.op != config.op,
        f"padding {was.padding!r} as {config.padding!r}": was.padding != config.padding,
        f"ceil_mode {'on' if config.ceil_mode else 'off'}": was.ceil_mode != config.ceil_mode,
        "count_include_pad off": was.count_include_pad != config.count_include_pad,
        "the activation as a step of its own": was.activation != config.activation,
    }
    return tuple(change for change, is_made in changes.items() if is_made)
