"""Converts a layer for a runtime as a model converter would: the same windows, in its own terms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from qpool import runtimes
from qpool._core.config import PoolConfig
from qpool._core.geometry import covers_input
from qpool._core.layer import LayerSpec, in_layout
from qpool._core.ops import Clamp, Lowering, Map, Op, Reduce, Transpose
from qpool._core.plain_pools import plain_pools
from qpool._core.tensor import CHANNELS_FIRST, CHANNELS_LAST, is_per_channel, spatial_axes
from qpool._execution.chain import Chain, have_same_windows
from qpool.runtimes import Runtime

_IMAGE_RANK = len("NHWC")
_TABULATED_DTYPES = ("uint8", "int8", "uint16", "int16")


def converted(spec: LayerSpec, runtime: Runtime) -> Chain:
    """The nearest form of the layer that the runtime takes.

    If there is none, this adds the fewest ops that make one. Failing that too, it gives the attempt
    with the fewest errors.
    """
    if not runtime.is_converted:
        return Chain(spec, runtime)
    if runtime.converted_as:
        other = converted(spec, runtimes.get(runtime.converted_as))
        return Chain(spec, runtime, other.lowering, other.translations)
    exact = as_defined(spec)
    if spec.config.kernel != "adaptive" or not exact.status:
        return _rewritten(spec, runtime)
    # An adaptive pool that the runtime refuses becomes a plain one, if one has its windows.
    pools = plain_pools(exact.layer, spec.src)
    tried = [_rewritten(spec, runtime)] if runtime.takes_adaptive or not pools else []
    for config in pools:
        if tried and tried[-1].status.accepted:
            break
        plain = _rewritten(replace(spec, config=config), runtime)
        lowering = plain.lowering or Lowering([Reduce.of(plain.spec)])
        tried.append(Chain(spec, runtime, lowering, (_as_plain_pool(config), *plain.translations)))
    return tried[-1] if tried[-1].status.accepted else min(tried, key=_error_count)


@lru_cache(maxsize=8)
def as_defined(spec: LayerSpec) -> Chain:
    """The layer on `exact`. It is kept, since every target's converter starts from it."""
    return Chain(spec, "exact")


def _rewritten(spec: LayerSpec, runtime: Runtime) -> Chain:
    exact = as_defined(spec)
    if not exact.status or not exact.has_few_windows:  # no meaning to keep, or too slow to check
        return Chain(spec, runtime)
    tried = []
    for attempts in _attempts_by_ops(spec, exact, runtime):
        failing = []
        for attempt in attempts:
            tried.append(attempt)
            if not attempt.status.accepted or _ignores_quantization(attempt):
                continue
            if not attempt.status:
                failing.append(attempt)
            elif have_same_windows(attempt, exact, and_divisors=False):
                return attempt
        if failing:  # a converter sees only that the runtime accepts it, and adds no further op
            return min(failing, key=_error_count)
    running = [attempt for attempt in tried if attempt.status]
    alike = (each for each in running if have_same_windows(each, exact, and_divisors=False))
    return next(alike, min(tried, key=_error_count))


def _error_count(attempt: Chain) -> int:
    return len(attempt.errors)


def _ignores_quantization(attempt: Chain) -> bool:
    return any(problem.code == "quant-ignored" for problem in attempt.warnings)


def _attempts_by_ops(spec: LayerSpec, exact: Chain, runtime: Runtime) -> Iterator[Iterator[Chain]]:
    """For each set of added ops, the fewest first, the forms of the layer with them."""
    config = _without_what_it_lacks(spec.config, runtime)
    configs = [config]
    if config.activation is not None:
        configs.append(replace(config, activation=None))
    # An op would leave the indices those of another tensor.
    can_requantize = _can_requantize_afterwards(spec) and not spec.return_indices
    for requantizes in (False, True) if can_requantize else (False,):
        for each in configs:
            if each.pad_value is None or runtime.takes_pad_value:
                yield _attempts(spec, runtime, _forms(exact, each), requantizes)
            if runtime.mean_kernel == "own" and _is_global_average(exact):
                mean = PoolConfig(
                    "mean", "global", activation=each.activation, keep_dims=each.keep_dims
                )
                yield _attempts(spec, runtime, [mean], requantizes)
            if not spec.return_indices:
                yield _attempts(spec, runtime, _padded_forms(exact, each), requantizes)


def _attempts(
    spec: LayerSpec, runtime: Runtime, forms: Iterable[PoolConfig], requantizes: bool
) -> Iterator[Chain]:
    """Each form in each of the runtime's layouts."""
    layouts = _layouts_to_try(spec.src.layout, runtime)
    for layout, in_turn in zip(layouts, itertools.tee(forms, len(layouts)), strict=True):
        for config in in_turn:
            moved = in_layout(replace(spec, config=config), layout)
            ops: list[Op] = [] if layout == spec.src.layout else [Transpose(layout)]
            if requantizes:
                ops += [
                    Reduce(moved.config),
                    Map("requantize", None, moved.result_dtype, moved.out_quant),
                ]
            else:
                ops.append(Reduce.of(moved))
            if config.activation != spec.config.activation:
                ops.append(Clamp(spec.config.activation))
            words = _translations(spec, config, layout, runtime, requantizes=requantizes)
            yield Chain(spec, runtime, Lowering(ops), words)


def _layouts_to_try(layout: str, runtime: Runtime) -> list[str]:
    """The runtime's layouts for a tensor of this rank, the preferred one first.

    An image of one row comes last, for a runtime without this operation in 1-D.
    """
    if runtime.prefers_channels_last:
        by_preference = CHANNELS_LAST + CHANNELS_FIRST
    else:
        by_preference = CHANNELS_FIRST + CHANNELS_LAST
    ranks = dict.fromkeys((len(layout), max(len(layout), _IMAGE_RANK)))
    of_those_ranks = (each for rank in ranks for each in by_preference if len(each) == rank)
    return [each for each in of_those_ranks if each in runtime.layouts] or [layout]


def _can_requantize_afterwards(spec: LayerSpec) -> bool:
    """Whether an op can take the layer's output from the input's quantization to its own."""
    quant, out_quant = spec.src.quant, spec.out_quant
    if quant is None or out_quant is None or is_per_channel(quant, out_quant):
        return False
    dtypes = (spec.src.dtype.name, spec.result_dtype.name)
    changes = quant != out_quant or spec.src.dtype != spec.result_dtype
    return changes and all(dtype in _TABULATED_DTYPES for dtype in dtypes)


def _without_what_it_lacks(config: PoolConfig, runtime: Runtime) -> PoolConfig:
    if config.op == "mean" and runtime.mean_kernel != "own":
        config = replace(config, op="avg")
    if "activation" in runtime.lacks:  # a clamp follows the pool instead
        config = replace(config, activation=None)
    return config


def _is_global_average(exact: Chain) -> bool:
    if exact.spec.config.op != "avg" or exact.layer.is_adaptive:  # its plain pool may be one
        return False
    is_unpadded = not exact.layer.is_padded and exact.spec.config.pad_value is None
    covers_plane = _has_known_plane(exact) and is_unpadded and all(map(covers_input, exact.axes))
    return exact.layer.is_global or covers_plane


def _has_known_plane(exact: Chain) -> bool:
    src = exact.spec.src
    return all(src.shape[axis] is not None for axis in spatial_axes(src.layout))


def _padding_as_far_as_read(exact: Chain) -> tuple[tuple[int, int], ...]:
    return tuple((a.before, max(a.last_start + a.span - a.size, 0)) for a in exact.axes)


def _padded_forms(exact: Chain, config: PoolConfig) -> Iterator[PoolConfig]:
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
def _means_the_same(exact: Chain, config: PoolConfig) -> bool:
    rewritten = Chain(replace(exact.spec, config=config), "exact")
    return bool(rewritten.status) and have_same_windows(rewritten, exact, and_divisors=True)


def _forms(exact: Chain, config: PoolConfig) -> Iterator[PoolConfig]:
    """Configurations that mean the same under `exact`, the least changed first."""
    yield config
    # Another form holds for some sizes only.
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


def _translations(
    spec: LayerSpec, config: PoolConfig, layout: str, runtime: Runtime, *, requantizes: bool
) -> tuple[str, ...]:
    """What changes when the layer gets this configuration and layout, in the order of the ops."""
    was = spec.config
    words = []
    if spec.src.layout != layout:
        words.append(f"{spec.src.layout} as {layout}")
    if was.op != config.op:
        words.append(f"{was.op} as {config.op}")
    takes_it_as_written = runtime.takes_pad_value and was.pad_value is not None
    if config.pad_value is not None and not takes_it_as_written:
        words.append(f"a pad step with {_pad_value(spec, config.pad_value)}")
    elif was.padding != config.padding:
        words.append(f"padding {was.padding!r} as {config.padding!r}")
    if was.ceil_mode != config.ceil_mode:
        words.append(f"ceil_mode {'on' if config.ceil_mode else 'off'}")
    if was.count_include_pad != config.count_include_pad:
        words.append("count_include_pad off")
    if requantizes:
        words.append("a requantize step")
    if was.activation != config.activation:
        words.append("the activation as a step of its own")
    return tuple(words)


def _as_plain_pool(config: PoolConfig) -> str:
    """The translation of an adaptive pool into this plain one."""
    if config.kernel == "global":
        return "adaptive as global"
    options = {"kernel": config.kernel, "stride": config.stride, "padding": config.padding}
    given = (f"{name} {_sizes(value)}" for name, value in options.items() if value)
    return f"adaptive as {' '.join(given)}"


def _sizes(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _pad_value(spec: LayerSpec, value: float) -> str:
    if value == -math.inf:
        return "the lowest value"
    return "the zero point" if value == 0 and spec.src.quant else f"{value:g}"
