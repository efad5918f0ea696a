"""The one path from a request to a verdict and a plan, which every public entry point takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from qpool import runtimes
from qpool._descriptions import checks
from qpool._descriptions.arguments import as_instance
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.geometry import Axis, requested_axes
from qpool._descriptions.layer import Layer, output_layout, output_shape
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.status import Problem, Status
from qpool._descriptions.tensor import QuantParams, TensorInfo, scales_of, spatial_axes
from qpool.runtimes import Runtime, _rules
from qpool.runtimes._features import capability_faults


@dataclass(frozen=True)
class Review:
    status: Status
    runtime: Runtime
    layer: Layer | None  # None if the request is too malformed to place any window
    dst: TensorInfo  # with its shape inferred as far as the input's is known


def review(
    spec: LayerSpec,
    runtime: str | Runtime,
    *,
    dst: TensorInfo | None = None,
    indices: TensorInfo | None = None,
) -> Review:
    """The runtime's verdict. `dst` and `indices` take the place of the outputs of `spec`."""
    runtime = runtimes.get(runtime)
    src, config = spec.src, spec.config
    layout = output_layout(src, config)
    inferred = TensorInfo((None,) * len(layout), spec.result_dtype, layout, spec.out_quant)
    if indices is None and spec.return_indices:
        indices = TensorInfo(inferred.shape, runtime.index_dtype, layout)
    dst = inferred if dst is None else as_instance(dst, TensorInfo, "dst")
    if inferred.layout == "NC" and all(size is None for size in dst.shape):  # it says no shape
        dst = TensorInfo(inferred.shape, dst.dtype, "NC", dst.quant)
    if indices is not None:
        as_instance(indices, TensorInfo, "indices")

    blocking = list(checks.structure_faults(src, config))
    refusals = [*blocking, *checks.option_faults(config), *checks.dtype_faults(src, dst)]
    dst, quant_faults = _resolve_quantization(src, config, dst, runtime)
    if blocking or any(problem.code == "quant-length" for problem in quant_faults):
        return Review(_status([*refusals, *quant_faults], False), runtime, None, dst)

    # With sizes unknown, a fault is the layer's own if it shows at every size that is tried.
    trials = [
        _review_sizes(trial, config, dst, indices, runtime) for trial in _trials(src, config, dst)
    ]
    layer = trials[0][0]
    refusals += _common([found for _, found in trials])
    accepted = not refusals and not (quant_faults and runtime.checks_quantization)
    defects: list[Problem] = []
    if accepted and not quant_faults:
        defects = _common([list(runtime.defects(tried)) for tried, found in trials if not found])
    dst = TensorInfo(_known_shape(src, layer), dst.dtype, inferred.layout, dst.quant)
    return Review(_status([*refusals, *quant_faults, *defects], accepted), runtime, layer, dst)


def _status(problems: Iterable[Problem], accepted: bool) -> Status:
    ordered = sorted(dict.fromkeys(problems), key=lambda problem: problem.severity)
    return Status(tuple(ordered), accepted)


def _common(findings: list[list[Problem]]) -> list[Problem]:
    codes = [{problem.code for problem in found} for found in findings]
    return [p for found in findings[:1] for p in found if all(p.code in each for each in codes)]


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
        quant = QuantParams(quant.scale, quant.zero_point, axis=1)
    if dst.quant:
        if channels is None and src.quant and src.quant.axis is not None:
            channels = len(scales_of(src.quant))
        faults += checks.quant_faults(
            TensorInfo(dst.shape, dst.dtype, layout, quant), "output", channels
        )
    return TensorInfo(dst.shape, dst.dtype, dst.layout, quant), faults


def _trials(src: TensorInfo, config: PoolConfig, dst: TensorInfo) -> list[tuple[TensorInfo, str]]:
    """The input with likely sizes for its unknown ones, each with the letters of those axes."""
    unknown = "".join(a for a, size in zip(src.layout, src.shape, strict=True) if size is None)
    per_channel = [
        len(scales_of(t.quant)) for t in (src, dst) if t.quant and t.quant.axis is not None
    ]
    letters = [src.layout[axis] for axis in spatial_axes(src.layout)]
    axes = dict(zip(letters, requested_axes(config, (1,) * len(letters)), strict=True))
    shapes = []
    for spare in (0, 1, 2) if set(unknown) - {"N"} else (0,):
        sizes = {"N": 1, "C": per_channel[0] if per_channel else 16 + spare}
        for letter, axis in axes.items():
            room = max(axis.span - axis.before - axis.after, 0)
            sizes[letter] = room + max(axis.stride, 1) * (2 + abs(axis.before + axis.after)) + spare
        shapes.append(
            [sizes[a] if n is None else n for a, n in zip(src.layout, src.shape, strict=True)]
        )
    return [(TensorInfo(shape, src.dtype, src.layout, src.quant), unknown) for shape in shapes]


def _review_sizes(
    trial: tuple[TensorInfo, str],
    config: PoolConfig,
    dst: TensorInfo,
    indices: TensorInfo | None,
    runtime: Runtime,
) -> tuple[Layer, list[Problem]]:
    src, unknown = trial
    sizes = {letter: size or 0 for letter, size in zip(src.layout, src.shape, strict=True)}
    axes = requested_axes(config, tuple(sizes[src.layout[a]] for a in spatial_axes(src.layout)))
    dst, indices = _forget(dst, unknown), indices and _forget(indices, unknown)
    layer = Layer(src, config, dst, indices, axes, sizes["N"], sizes["C"])
    layer = replace(layer, axes=tuple(_place(runtime, layer, axis) for axis in axes))
    faults = list(capability_faults(runtime, layer))
    if too_large := list(checks.size_faults(layer)):
        return layer, faults + too_large
    faults += [*runtime.refusals(layer), *runtime.destination_faults(layer)]
    if indices:
        faults += _rules.destination_faults(layer, indices, "indices")
        if indices.dtype != runtime.index_dtype:
            message = f"indices are {indices.dtype}, and {runtime.name} gives {runtime.index_dtype}"
            faults.append(
                Problem("indices-dtype", message, f"Describe them as {runtime.index_dtype}.")
            )
    return layer, faults


def _place(runtime: Runtime, layer: Layer, axis: Axis) -> Axis:
    if layer.is_global:
        return runtime._global_shape(layer, axis)
    return runtime.shape(layer, axis) if axis.stride else axis


def _forget(tensor: TensorInfo, letters: str) -> TensorInfo:
    """Sizes that depend on an unknown one cannot be wrong."""
    layout = "NC" if len(tensor.shape) == 2 else tensor.layout
    if not letters or len(tensor.shape) != len(layout):
        return tensor
    shape = [None if a in letters else n for a, n in zip(layout, tensor.shape, strict=True)]
    return TensorInfo(shape, tensor.dtype, tensor.layout, tensor.quant)


def _known_shape(src: TensorInfo, layer: Layer) -> list[int | None]:
    unknown = {a for a, size in zip(src.layout, src.shape, strict=True) if size is None}
    if layer.is_global:
        unknown &= {"N", "C"}
    layout = output_layout(src, layer.config)
    return [None if a in unknown else n for a, n in zip(layout, output_shape(layer), strict=True)]
