"""Hands a layer to a runtime as a model converter would: the same windows, in its own terms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from qpool import runtimes
from qpool._converting.layouts import in_layout, layouts_to_try
from qpool._converting.requantizing import can_requantize_afterwards
from qpool._converting.runtime_layer import RuntimeLayer, paired_edges
from qpool._converting.wording import plain_pool_in_words, translations
from qpool._core.arguments import as_bool
from qpool._core.config import PoolConfig
from qpool._core.geometry import covers_input
from qpool._core.layer import LayerSpec
from qpool._core.plain_pools import plain_pools
from qpool._core.tensor import spatial_axes
from qpool.runtimes import Runtime

Runtimes = str | Runtime | Iterable[str | Runtime]


def on_runtimes(spec: LayerSpec, chosen: Runtimes, convert: bool) -> dict[str, RuntimeLayer]:
    """The layer on each of some runtimes or groups, by name."""
    return {each.name: on_runtime(spec, each, convert) for each in runtimes.select(chosen)}


def on_runtime(spec: LayerSpec, runtime: str | Runtime, convert: bool) -> RuntimeLayer:
    """The layer on a runtime, as it is written or converted.

    Converting gives the nearest spelling that the runtime takes. If there is none, it adds the
    fewest steps that make one. Failing that too, it gives the attempt with the fewest errors.
    """
    runtime = runtimes.get(runtime)
    if not as_bool(convert, "convert") or not runtime.is_converted:
        return RuntimeLayer(spec, runtime)
    if runtime.converted_as:
        return _converted(spec, runtimes.get(runtime.converted_as)).handed_to(runtime)
    return _converted(spec, runtime)


@lru_cache(maxsize=8)
def as_defined(spec: LayerSpec) -> RuntimeLayer:
    """The layer on `exact`. It is kept, since every target's converter starts from it."""
    return RuntimeLayer(spec, "exact")


def _converted(spec: LayerSpec, runtime: Runtime) -> RuntimeLayer:
    """An adaptive pool that the runtime refuses becomes a plain one, if one has its windows."""
    exact = as_defined(spec)
    if spec.config.kernel != "adaptive" or not exact.status:
        return _respelled(spec, runtime)
    pools = plain_pools(exact.layer, spec.src)
    tried = [_respelled(spec, runtime)] if runtime.takes_adaptive or not pools else []
    for config in pools:
        if tried and tried[-1].status.accepted:
            break
        plain = _respelled(replace(spec, config=config), runtime)
        tried.append(plain.standing_for(spec, plain_pool_in_words(config)))
    return tried[-1] if tried[-1].status.accepted else min(tried, key=_error_count)


def _respelled(spec: LayerSpec, runtime: Runtime) -> RuntimeLayer:
    exact = as_defined(spec)
    if not exact.status or not exact.has_few_windows:  # no meaning to keep, or too slow to check
        return RuntimeLayer(spec, runtime)
    tried = []
    for attempts in _attempts_by_steps(spec, exact, runtime):
        failing = []
        for attempt in attempts:
            tried.append(attempt)
            if not attempt.status.accepted or _ignores_quantization(attempt):
                continue
            if not attempt.status:
                failing.append(attempt)
            elif have_same_windows(attempt, exact, and_divisors=False):
                return attempt
        if failing:  # a converter sees only that the runtime accepts it, and adds no further step
            return min(failing, key=_error_count)
    running = [attempt for attempt in tried if attempt.status]
    alike = (each for each in running if have_same_windows(each, exact, and_divisors=False))
    return next(alike, min(tried, key=_error_count))


def omitted_by_default() -> tuple[str, ...]:
    """The names of the runtimes that `compare` and `audit` use only when asked."""
    default = runtimes.names("default")
    return tuple(name for name in runtimes.names() if name not in default)


def _error_count(attempt: RuntimeLayer) -> int:
    return len(attempt.errors)


def _ignores_quantization(attempt: RuntimeLayer) -> bool:
    return any(problem.code == "quant-ignored" for problem in attempt.warnings)


def _attempts_by_steps(
    spec: LayerSpec, exact: RuntimeLayer, runtime: Runtime
) -> Iterator[Iterator[RuntimeLayer]]:
    """For each set of added steps, the fewest first, the ways to spell the layer with them."""
    config = _without_what_it_lacks(spec.config, runtime)
    configs = [config]
    if config.activation is not None:
        configs.append(replace(config, activation=None))
    # A step would leave the indices those of another tensor.
    can_requantize = can_requantize_afterwards(spec) and not spec.return_indices
    for requantizes in (False, True) if can_requantize else (False,):
        for each in configs:
            if each.pad_value is None or runtime.takes_pad_value:
                yield _attempts(spec, runtime, _spellings(exact, each), requantizes)
            if runtime.mean_kernel == "own" and _is_global_average(exact):
                mean = PoolConfig(
                    "mean", "global", activation=each.activation, keep_dims=each.keep_dims
                )
                yield _attempts(spec, runtime, [mean], requantizes)
            if not spec.return_indices:
                yield _attempts(spec, runtime, _padded_spellings(exact, each), requantizes)


def _attempts(
    spec: LayerSpec, runtime: Runtime, spellings: Iterable[PoolConfig], requantizes: bool
) -> Iterator[RuntimeLayer]:
    """Each spelling in each of the runtime's layouts."""
    layouts = layouts_to_try(spec.src.layout, runtime)
    for layout, in_turn in zip(layouts, itertools.tee(spellings, len(layouts)), strict=True):
        for spelling in in_turn:
            converted = in_layout(replace(spec, config=spelling), layout)
            words = translations(spec, spelling, layout, runtime, requantizes=requantizes)
            yield RuntimeLayer(spec, runtime, converted, words, pads=True, requantizes=requantizes)


def _without_what_it_lacks(config: PoolConfig, runtime: Runtime) -> PoolConfig:
    if config.op == "mean" and runtime.mean_kernel != "own":
        config = replace(config, op="avg")
    if "activation" in runtime.lacks:  # `RuntimeLayer` applies it after the pool
        config = replace(config, activation=None)
    return config


def _is_global_average(exact: RuntimeLayer) -> bool:
    if exact.spec.config.op != "avg" or exact.layer.is_adaptive:  # its plain pool may be one
        return False
    is_unpadded = not exact.layer.is_padded and exact.spec.config.pad_value is None
    covers_plane = _has_known_plane(exact) and is_unpadded and all(map(covers_input, exact.axes))
    return exact.layer.is_global or covers_plane


def _has_known_plane(exact: RuntimeLayer) -> bool:
    src = exact.spec.src
    return all(src.shape[axis] is not None for axis in spatial_axes(src.layout))


def _padding_as_far_as_read(exact: RuntimeLayer) -> tuple[tuple[int, int], ...]:
    return tuple((a.before, max(a.last_start + a.span - a.size, 0)) for a in exact.axes)


def _padded_spellings(exact: RuntimeLayer, config: PoolConfig) -> Iterator[PoolConfig]:
    """Configurations with a `pad_value` that mean the same under `exact`.

    An average that leaves its padding out of the divisor has none.
    """
    if config.pad_value is not None:
        pads_nothing = _has_known_plane(exact) and not exact.layer.is_padded
        yield replace(config, pad_value=None) if pads_nothing else config
        return
    if not any(axis.has_borders for axis in exact.axes):
        return
    padded = replace(config, pad_value=-math.inf if config.op == "max" else 0.0)
    if _has_known_plane(exact):
        in_full = replace(padded, padding=_padding_as_far_as_read(exact), ceil_mode=False)
        options = [in_full, padded] if config.ceil_mode else [padded]
    else:  # in ceil mode, the last window depends on the size
        options = [] if config.ceil_mode else [padded]
    yield from (option for option in options if _means_the_same(exact, option))


@lru_cache(maxsize=64)
def _means_the_same(exact: RuntimeLayer, config: PoolConfig) -> bool:
    respelled = RuntimeLayer(replace(exact.spec, config=config), "exact")
    return bool(respelled.status) and have_same_windows(respelled, exact, and_divisors=True)


def _spellings(exact: RuntimeLayer, config: PoolConfig) -> Iterator[PoolConfig]:
    """Configurations that mean the same under `exact`, the least changed first."""
    yield config
    # Another spelling holds for some sizes only.
    has_no_window = config.kernel in ("global", "adaptive")
    if has_no_window or config.pad_value is not None or not _has_known_plane(exact):
        return
    symmetric = tuple(axis.before for axis in exact.axes)
    explicit = tuple((axis.before, axis.after) for axis in exact.axes)
    as_far_as_read = _padding_as_far_as_read(exact)
    for ceil_mode, counted, padding in itertools.product(
        (config.ceil_mode, not config.ceil_mode),
        dict.fromkeys((config.count_include_pad, False)),
        dict.fromkeys((config.padding, "valid", "same", symmetric, explicit, as_far_as_read)),
    ):
        other = replace(config, padding=padding, ceil_mode=ceil_mode, count_include_pad=counted)
        if other != config and _means_the_same(exact, other):
            yield other


def have_same_windows(a: RuntimeLayer, b: RuntimeLayer, *, and_divisors: bool) -> bool:
    if a.counts != b.counts:
        return False
    pairs = list(itertools.chain.from_iterable(paired_edges(a, b)))
    if and_divisors and any(one.divisor != other.divisor for one, other in pairs):
        return False
    return all(one.taps == other.taps for one, other in pairs)
