"""The one path from a request to a verdict and a plan, which every public entry point takes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import cast

from qpool import runtimes
from qpool._core import checks
from qpool._core.arguments import as_instance
from qpool._core.checks import MAX_PADDING
from qpool._core.config import OPS, PoolConfig
from qpool._core.geometry import Axis, requested_axes
from qpool._core.layer import Layer, LayerSpec, output_layout
from qpool._core.padding import Padding
from qpool._core.plain_pools import plain_pool_hint
from qpool._core.status import Problem, Status
from qpool._core.tensor import (
    DTYPES,
    POOLED_LAYOUTS,
    QuantParams,
    TensorInfo,
    scales_of,
    spatial_axes,
)
from qpool.runtimes import KernelPath, Runtime
from qpool.runtimes._capabilities import capability_faults
from qpool.runtimes.checks import destination_matches

# An unknown size is tried at this many neighbouring values, so that a fault which needs an odd
# size or an even one, say, is not taken for the layer's own.
_SIZES_TRIED = 3
# The first number of channels that is tried, where nothing says how many there are.
_LIKELY_CHANNELS = 16


@dataclass(frozen=True)
class Review:
    """A runtime's verdict on a layer, and what it worked out on the way."""

    status: Status
    runtime: Runtime
    layer: Layer | None  # None if the request is too malformed to place any window
    dst: TensorInfo  # with its shape inferred as far as the input's is known
    pad: Padding | None = None  # the step for a `pad_value`. `layer` is then the pool after it.


@dataclass(frozen=True)
class _Trial:
    """The layer with a size chosen for each unknown one, and what the runtime refuses in it."""

    layer: Layer
    refusals: list[Problem]
    pad: Padding | None


def review(
    spec: LayerSpec,
    runtime: str | Runtime,
    *,
    dst: TensorInfo | None = None,
    indices: TensorInfo | None = None,
    may_pad: bool = False,
) -> Review:
    """The runtime's verdict. `dst` and `indices` take the place of the outputs of `spec`.

    With `may_pad`, a `pad_value` is a step before the pool, even if the runtime takes none.
    """
    runtime = runtimes.get(runtime)
    src, config = spec.src, spec.config
    layout = output_layout(src, config)
    inferred = TensorInfo((None,) * len(layout), spec.result_dtype, layout, spec.out_quant)
    if indices is None and spec.return_indices:
        indices = TensorInfo(inferred.shape, runtime.index_dtype, layout)
    dst = inferred if dst is None else as_instance(dst, TensorInfo, "dst")
    if layout == "NC" and all(size is None for size in dst.shape):
        # A `dst` with no known size gives only a dtype and quantization, whatever its rank.
        dst = TensorInfo(inferred.shape, dst.dtype, "NC", dst.quant)
    if indices is not None:
        as_instance(indices, TensorInfo, "indices")

    blocking = list(checks.structure_faults(src, config))
    refusals = [*blocking, *checks.option_faults(config), *checks.dtype_faults(src, dst)]
    dst, quant_faults = _resolve_quantization(src, config, dst, runtime)
    if blocking or any(problem.code == "quant-length" for problem in quant_faults):
        return Review(
            ordered_status([*refusals, *quant_faults], accepted=False), runtime, None, dst
        )

    refusals += checks.mean_faults(src, config)
    may_pad = may_pad or runtime.takes_pad_value
    unknown = _unknown_outputs(src, config)
    expected_dst = _without_sizes(dst, unknown)
    expected_indices = None if indices is None else _without_sizes(indices, unknown)
    trials = [
        _run_trial(sized, config, expected_dst, expected_indices, runtime, may_pad)
        for sized in _inputs_to_try(src, config, dst)
    ]
    refusals += _faults_in_every_trial([trial.refusals for trial in trials])
    if trials[0].layer.is_adaptive and len(trials) > 1:
        refusals = _with_hint_for_any_size(refusals, trials[0].layer, src)
    refuses_quantization = bool(quant_faults) and runtime.checks_quantization
    accepted = not refusals and not refuses_quantization
    defects: list[Problem] = []
    if accepted and not quant_faults:
        passed = [trial.layer for trial in trials if not trial.refusals]
        defects = _faults_in_every_trial([list(runtime.defects(layer)) for layer in passed])

    layer = trials[0].layer
    dst = TensorInfo(_known_output_shape(layer, unknown), dst.dtype, layout, dst.quant)
    status = ordered_status([*refusals, *quant_faults, *defects], accepted)
    return Review(status, runtime, layer, dst, trials[0].pad)


def steps_of(reviewed: Review) -> list[tuple[LayerSpec, Review]]:
    """Each reduction of a valid layer whose kernel runs several. The last has its status."""
    layer, runtime = reviewed.layer, reviewed.runtime
    if not (layer and reviewed.status and layer.has_outputs):
        return []
    found: list[tuple[LayerSpec, Review]] = []
    for op in runtime.choose_path(layer).reductions():
        src = found[-1][1].dst if found else layer.src
        spec = LayerSpec(src, op.config, out_quant=op.out_quant, out_dtype=op.out_dtype)
        found.append((spec, review(spec, with_path(runtime, op.path) if op.path else runtime)))
    if found:
        found[-1] = found[-1][0], replace(found[-1][1], status=reviewed.status, dst=reviewed.dst)
    return found


def with_path(runtime: Runtime, path: Callable[[Layer], KernelPath]) -> Runtime:
    """A copy of a runtime that runs every layer on one kernel path, and leaves the checks to it."""
    pinned = copy.copy(runtime)
    vars(pinned).update(ops=OPS, dtypes=DTYPES, layouts=POOLED_LAYOUTS, lacks=())
    vars(pinned).update(can_rescale=True, mean_kernel="own", choose_path=path)
    vars(pinned).update(
        divisors=lambda layer, axis: path(layer).divisors(axis),
        arithmetic=lambda layer: path(layer).arithmetic(),
        depends_on_batch=lambda layer: path(layer).depends_on_batch,
    )
    return pinned


def ordered_status(problems: Iterable[Problem], accepted: bool) -> Status:
    """Each problem once, with the errors before the warnings."""
    distinct = dict.fromkeys(problems)
    errors = [problem for problem in distinct if problem.severity == "error"]
    warnings = [problem for problem in distinct if problem.severity != "error"]
    return Status((*errors, *warnings), accepted)


def _faults_in_every_trial(trials: list[list[Problem]]) -> list[Problem]:
    """The faults that show at every size tried, and so do not depend on an unknown size."""
    if not trials or not all(trials):
        return []
    shared = set.intersection(*({fault.code for fault in trial} for trial in trials))
    return [fault for fault in trials[0] if fault.code in shared]


def _with_hint_for_any_size(
    refusals: list[Problem], tried: Layer, src: TensorInfo
) -> list[Problem]:
    """The plain pool that suits a trial's sizes need not suit the unknown ones of `src`."""
    for_trial, for_any = plain_pool_hint(tried, tried.src), plain_pool_hint(tried, src)
    return [replace(each, hint=for_any) if each.hint == for_trial else each for each in refusals]


def _resolve_quantization(
    src: TensorInfo, config: PoolConfig, dst: TensorInfo, runtime: Runtime
) -> tuple[TensorInfo, list[Problem]]:
    """`dst` with its default quantization filled in, and the faults of both tensors'."""
    channels = dict(zip(src.layout, src.shape, strict=False)).get("C")
    faults = list(checks.quant_faults(src, "input", channels))
    quant = dst.quant
    if quant is None and src.quant and dst.dtype.kind != "f":
        quant = src.quant
        if dst.dtype != src.dtype and runtime.checks_quantization:
            faults.append(
                Problem(
                    "out-quant-missing",
                    f"a quantized {src.dtype} input goes to {dst.dtype} with no parameters",
                    "Give out_quant (or dst's quant): the input's would not suit another range.",
                )
            )
    layout = dst.layout if config.keep_dims else "NC"
    if quant and not config.keep_dims and quant.axis == src.layout.index("C"):
        # The spatial axes go, so the channels move.
        quant = QuantParams(quant.scale, quant.zero_point, axis=layout.index("C"))
    if dst.quant:
        if channels is None and src.quant and src.quant.axis is not None:
            channels = len(scales_of(src.quant))
        faults += checks.quant_faults(
            TensorInfo(dst.shape, dst.dtype, layout, quant), "output", channels
        )
    if quant is not dst.quant:
        dst = TensorInfo(dst.shape, dst.dtype, dst.layout, quant)
    return dst, faults


def _unknown_outputs(src: TensorInfo, config: PoolConfig) -> set[str]:
    """The layout's letters for the axes whose size is neither known nor set by `output_size`."""
    if None not in src.shape:
        return set()
    unknown = {letter for letter, size in zip(src.layout, src.shape, strict=True) if size is None}
    letters = [src.layout[axis] for axis in spatial_axes(src.layout)]
    sizes = config.output_size
    per_axis = sizes if isinstance(sizes, tuple) else (sizes,) * len(letters)
    given = {letter for letter, size in zip(letters, per_axis, strict=True) if size is not None}
    return unknown - given


def _inputs_to_try(src: TensorInfo, config: PoolConfig, dst: TensorInfo) -> list[TensorInfo]:
    """The input with likely sizes in place of its unknown ones, once for each trial."""
    if None not in src.shape:
        return [src]
    letters = [src.layout[axis] for axis in spatial_axes(src.layout)]
    axes = requested_axes(config, (1,) * len(letters))
    per_channel = [each.quant for each in (src, dst) if each.quant and each.quant.axis is not None]
    # An unknown batch is taken as 1, so by itself it needs one trial.
    trial_count = _SIZES_TRIED if None in src.shape[1:] else 1
    inputs = []
    for extra in range(trial_count):
        likely = {
            letter: roomy_size(axis) + extra for letter, axis in zip(letters, axes, strict=True)
        }
        likely["N"] = 1
        likely["C"] = len(scales_of(per_channel[0])) if per_channel else _LIKELY_CHANNELS + extra
        shape = [
            likely[letter] if size is None else size
            for letter, size in zip(src.layout, src.shape, strict=True)
        ]
        inputs.append(TensorInfo(shape, src.dtype, src.layout, src.quant))
    return inputs


def roomy_size(axis: Axis) -> int:
    """A size that holds a few windows clear of the padding, with the last one ending flush."""
    if not axis.is_regular:
        return 2 * max(axis.count, 1)
    padding = axis.before + axis.after
    for_one_window = max(axis.span - padding, 0)
    further_windows = 2 + abs(padding)
    return for_one_window + further_windows * max(axis.stride, 1)


def _run_trial(
    src: TensorInfo,
    config: PoolConfig,
    dst: TensorInfo,
    indices: TensorInfo | None,
    runtime: Runtime,
    may_pad: bool,
) -> _Trial:
    """Have the runtime place the windows on an input of known sizes, and list its refusals."""
    layer = _unplaced(src, config, dst, indices)
    if layer.is_adaptive and not runtime.takes_adaptive:  # its hooks know nothing of such windows
        return _Trial(layer, list(capability_faults(runtime, layer)), None)
    pad = _pad_step(layer) if may_pad and not layer.is_adaptive else None
    if pad:
        unpadded = replace(config, padding=0, pad_value=None, count_include_pad=False)
        layer = _unplaced(pad.dst, unpadded, dst, indices)
    axes = tuple([_place(runtime, layer, axis) for axis in layer.axes])
    layer = Layer(layer.src, layer.config, dst, indices, axes, layer.batch, layer.channels)
    faults = list(capability_faults(runtime, layer))
    if pad and indices:
        message = "a maximum may lie in the padding, which has no index"
        faults.append(Problem("indices-of-padding", message, "Drop the indices, or pad_value."))
    if too_large := list(checks.size_faults(layer)):
        return _Trial(layer, faults + too_large, pad)
    faults += [*runtime.refusals(layer), *runtime.destination_faults(layer)]
    if indices:
        faults += destination_matches(layer, "indices")
        if indices.dtype != runtime.index_dtype:
            message = f"indices are {indices.dtype}, and {runtime.name} gives {runtime.index_dtype}"
            faults.append(
                Problem("indices-dtype", message, f"Describe them as {runtime.index_dtype}.")
            )
    return _Trial(layer, faults, pad)


def _unplaced(
    src: TensorInfo, config: PoolConfig, dst: TensorInfo, indices: TensorInfo | None
) -> Layer:
    """The layer with its axes as the configuration states them."""
    shape = cast("tuple[int, ...]", src.shape)
    axes = requested_axes(config, tuple(shape[axis] for axis in spatial_axes(src.layout)))
    return Layer(src, config, dst, indices, axes, shape[0], shape[src.layout.index("C")])


def _pad_step(layer: Layer) -> Padding | None:
    """The step that a `pad_value` stands for. Malformed padding is left for the checks to name."""
    config = layer.config
    if config.pad_value is None or not all(axis.is_well_formed for axis in layer.axes):
        return None
    axes = layer.axes if layer.is_global else [a.padded_as(config.padding) for a in layer.axes]
    widths = tuple((axis.before, axis.after) for axis in axes)
    if not all(0 <= width <= MAX_PADDING for pair in widths for width in pair):
        return None
    return Padding(layer.src, widths, config.pad_value)


def _place(runtime: Runtime, layer: Layer, axis: Axis) -> Axis:
    """The axis with its padding resolved and its outputs counted. A stride of 0 has none."""
    if layer.is_global:
        return Axis(axis.name, axis.size, axis.kernel, count=1)
    return runtime.shape(layer, axis) if axis.stride else axis


def _without_sizes(tensor: TensorInfo, letters: set[str]) -> TensorInfo:
    """An expected output without its sizes on these axes, where a trial's would not match them."""
    layout = "NC" if len(tensor.shape) == 2 else tensor.layout
    if not letters or len(tensor.shape) != len(layout):
        return tensor
    shape = _blanked(tensor.shape, layout, letters)
    return TensorInfo(shape, tensor.dtype, tensor.layout, tensor.quant)


def _known_output_shape(layer: Layer, unknown: set[str]) -> list[int | None]:
    """A trial's output shape, with None for each size that depends on an unknown one."""
    if layer.is_global:  # its spatial sizes are 1, whatever the input's
        unknown = unknown & {"N", "C"}
    return _blanked(layer.output_shape(), output_layout(layer.src, layer.config), unknown)


def _blanked(shape: Iterable[int | None], layout: str, letters: set[str]) -> list[int | None]:
    return [None if letter in letters else size for letter, size in zip(layout, shape, strict=True)]
