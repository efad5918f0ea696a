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
from qpool._core.tensor import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    TensorInfo,
    is_per_channel,
    spatial_axes,
    with_other_sign,
)
from qpool._core.text import shape_text
from qpool._execution.chain import Chain, have_same_windows
from qpool._execution.ops import ReduceOp
from qpool.runtimes import Runtime

_IMAGE_RANK = len("NHWC")
_UINT8_TO_INT8 = 128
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
        if other.lowering and not other.lowering.ops:  # a fallback, which is no pool
            other = _with_its_windows(spec, other.runtime)
        return Chain(spec, runtime, other.lowering, other.translations)
    nearest = _with_its_windows(spec, runtime)
    if nearest.status or not as_defined(spec).status:
        return nearest
    repairs = (repair(spec, runtime, nearest) for repair in (_as_int8, _trimmed, _fallen_back))
    return next((each for each in repairs if each and each.status), nearest)


def assumed_operators(chain: Chain) -> tuple[str, ...]:
    """The operators that a converted chain stands for, as its runtime's format names them."""
    parts = {
        id(op.operator if isinstance(op, ReduceOp) else op): op for op in chain.ops
    }.values()  # one of each operator
    roles = (op.operator.config.op if isinstance(op, ReduceOp) else op.role for op in parts)
    names = chain.runtime.operator_names
    return tuple(names.get(role, role) for role in roles if role not in ("transpose", "shift"))


def _as_int8(spec: LayerSpec, runtime: Runtime, _nearest: Chain) -> Chain | None:
    """Converters move quantized uint8 to int8 for a runtime that has only that."""
    has_uint8 = "uint8" in (spec.src.dtype, spec.result_dtype)
    if "uint8" in runtime.dtypes or not (spec.src.quant and has_uint8):
        return None
    signed = converted(with_signs_changed(spec, "uint8"), runtime)
    ops = signed.lowering.ops if signed.lowering else [Reduce.of(signed.spec)]
    lowering = Lowering(between_shifts(spec, signed.spec, ops))
    return Chain(spec, runtime, lowering, ("uint8 as int8", *signed.translations))


def _ends(spec: LayerSpec) -> tuple[TensorInfo, TensorInfo]:
    quant = spec.out_quant or spec.src.quant
    return spec.src, TensorInfo(spec.src.shape, spec.result_dtype, spec.src.layout, quant)


def with_signs_changed(spec: LayerSpec, dtype: str) -> LayerSpec:
    """The same real values, with each end of this 8-bit dtype in the other one."""
    src, dst = (with_other_sign(end) if end.dtype == dtype else end for end in _ends(spec))
    return replace(spec, src=src, out_dtype=dst.dtype, out_quant=dst.quant)


def between_shifts(spec: LayerSpec, changed: LayerSpec, ops: Iterable[Op]) -> list[Op]:
    """A layer's ops, from those of the layer `with_signs_changed`."""

    def shift(old: TensorInfo, new: TensorInfo) -> list[Op]:
        step = _UINT8_TO_INT8 if new.dtype == "uint8" else -_UINT8_TO_INT8
        return [] if old == new else [Map("shift", lambda _, x: [x + step], new.dtype, new.quant)]

    (src, dst), (new_src, new_dst) = _ends(spec), _ends(changed)
    return [*shift(src, new_src), *ops, *shift(new_dst, dst)]


def _trimmed(spec: LayerSpec, runtime: Runtime, nearest: Chain) -> Chain | None:
    """Converters slice off the end of the input for a runtime whose windows must end flush."""
    if not any(error.code == "cells-left-over" for error in nearest.errors):
        return None
    chain = _rewritten(spec, runtime, trims=True)
    return Chain(spec, runtime, chain.lowering, (*chain.translations, "a slice of unread elements"))


def _fallen_back(spec: LayerSpec, runtime: Runtime, nearest: Chain) -> Chain | None:
    if (lowering := runtime.fallback(spec)) is None:
        return None
    problems = [replace(each, hint=nearest.errors[0].hint) for each in lowering.problems]
    return Chain(spec, runtime, Lowering(lowering.ops, problems), tuple(lowering.notes))


def _with_its_windows(spec: LayerSpec, runtime: Runtime) -> Chain:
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


def _rewritten(spec: LayerSpec, runtime: Runtime, *, trims: bool = False) -> Chain:
    exact = as_defined(spec)
    if not exact.status or not exact.has_few_windows:  # no meaning to keep, or too slow to check
        return Chain(spec, runtime)
    tried = []
    for forms, requantizes in _forms_by_ops(spec, exact, runtime):
        failing = []
        for attempt in _attempts(spec, runtime, forms, requantizes=requantizes, trims=trims):
            tried.append(attempt)
            if not attempt.status.accepted or _ignores_quantization(attempt):
                continue
            if not attempt.status:
                failing.append(attempt)
            elif have_same_windows(attempt, exact, and_divisors=False):
                return attempt
        # A converter sees only that the runtime accepts it. But none has a pool change the dtype.
        if failing and (requantizes or spec.src.dtype == spec.result_dtype):
            return min(failing, key=_error_count)
    running = [attempt for attempt in tried if attempt.status]
    alike = (each for each in running if have_same_windows(each, exact, and_divisors=False))
    return next(alike, min(tried, key=_error_count))


def _error_count(attempt: Chain) -> int:
    return len(attempt.errors)


def _ignores_quantization(attempt: Chain) -> bool:
    return any(problem.code == "quant-ignored" for problem in attempt.warnings)


def _forms_by_ops(
    spec: LayerSpec, exact: Chain, runtime: Runtime
) -> Iterator[tuple[Iterable[PoolConfig], bool]]:
    """For each set of added ops, the fewest first: the layer's forms, and whether to requantize."""
    config = _without_what_it_lacks(spec.config, runtime)
    if config.divisor_override and not runtime.takes_divisor_override:
        plain = replace(config, divisor_override=None, count_include_pad=True)
        holds_at_any_size = _has_known_plane(exact) or not config.ceil_mode
        config = plain if holds_at_any_size and _means_the_same(exact, plain) else config
    configs = [config]
    if config.activation is not None:
        configs.append(replace(config, activation=None))
    # An op would leave the indices those of another tensor.
    can_requantize = _can_requantize_afterwards(spec) and not spec.return_indices
    has_mean = runtime.mean_kernel == "own" and _is_global_average(exact)
    prefers_mean = has_mean and runtime.global_average == "mean" and config.kernel == "global"
    ways = [False, True] if can_requantize else [False]
    if can_requantize and "requantization" in runtime.lacks and exact.layer.requantizes:
        ways = [True]  # every other form would be refused
    for requantizes in ways:
        for each in configs:
            mean = PoolConfig(
                "mean", "global", activation=each.activation, keep_dims=each.keep_dims
            )
            if (each.pad_value is None or runtime.takes_pad_value) and not prefers_mean:
                yield _forms(exact, each), requantizes
            if has_mean:
                yield [mean], requantizes
            if not spec.return_indices:
                yield _padded_forms(exact, each), requantizes


def _attempts(
    spec: LayerSpec,
    runtime: Runtime,
    forms: Iterable[PoolConfig],
    *,
    requantizes: bool,
    trims: bool,
) -> Iterator[Chain]:
    """Each form in each of the runtime's layouts."""
    layouts = _layouts_to_try(spec.src.layout, runtime)
    for layout, in_turn in zip(layouts, itertools.tee(forms, len(layouts)), strict=True):
        for config in in_turn:
            moved = in_layout(replace(spec, config=config), layout)
            ops: list[Op] = [] if layout == spec.src.layout else [Transpose(layout)]
            if requantizes:
                ops += [
                    Reduce(moved.config, trims=trims),
                    Map("requantize", None, moved.result_dtype, moved.out_quant),
                ]
            else:
                ops.append(replace(Reduce.of(moved), trims=trims))
            if config.activation != spec.config.activation:
                ops.append(Clamp(spec.config.activation))
            words = _translations(spec, config, layout, runtime, requantizes=requantizes)
            yield Chain(spec, runtime, Lowering(ops), words)


def _layouts_to_try(layout: str, runtime: Runtime) -> list[str]:
    """The runtime's layouts for a tensor of this rank, the preferred one first.

    An image of one row comes last, for a runtime without this operation in 1-D.
    """
    by_preference: tuple[str, ...]
    if runtime.prefers_channels_last is None:
        by_preference = (layout, *CHANNELS_LAST, *CHANNELS_FIRST)
    elif runtime.prefers_channels_last:
        by_preference = CHANNELS_LAST + CHANNELS_FIRST
    else:
        by_preference = CHANNELS_FIRST + CHANNELS_LAST
    ranks = dict.fromkeys((len(layout), max(len(layout), _IMAGE_RANK)))
    of_those_ranks = (each for rank in ranks for each in by_preference if len(each) == rank)
    return [each for each in dict.fromkeys(of_those_ranks) if each in runtime.layouts] or [layout]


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
    if exact.spec.config.divisor_override:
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
    if was.divisor_override != config.divisor_override:
        words.append("divisor_override as a plain average")
    elif was.count_include_pad != config.count_include_pad:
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
    return shape_text(value) if isinstance(value, tuple) else str(value)


def _pad_value(spec: LayerSpec, value: float) -> str:
    if value == -math.inf:
        return "the lowest value"
    return "the zero point" if value == 0 and spec.src.quant else f"{value:g}"
