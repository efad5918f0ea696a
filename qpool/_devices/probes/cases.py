"""One pool of a probe, and the values that its model file reads and writes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool._core.errors import InputValueError
from qpool._core.layer import Layer, LayerSpec
from qpool._core.tensor import QuantParams, TensorInfo, along_axis, flip_sign, value_range
from qpool._io.layers import fields_of, spec_from

_OFF_GRID = 0.2  # in LSBs: float16 keeps a dequantized byte well within it


class Port(NamedTuple):
    """An input or an output of a model file, for one run."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class ProbeCase:
    """One pool of a `Probe`, which documents the attributes."""

    name: str
    spec: LayerSpec
    inputs: Array = field(repr=False)
    operators: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    file: str = ""
    ends: tuple[str, str] = ("integer", "integer")
    ports: tuple[Port, Port] | None = field(default=None, repr=False)  # a model's own, if known

    @cached_property
    def layer(self) -> Layer:
        return layer_of(self.spec)

    @cached_property
    def dst(self) -> TensorInfo:
        """The output of all the runs."""
        return replace(self.layer.dst, shape=(len(self.inputs), *self.layer.output_shape()[1:]))

    def port(self, side: int) -> Port:
        """Describe the input of its file for side 0, and the output for side 1."""
        if self.ports:
            shape, dtype = self.ports[side]
        elif side:
            shape, dtype = self.layer.output_shape(), self.spec.result_dtype
        else:
            shape, dtype = (1, *self.inputs.shape[1:]), self.spec.src.dtype
        return Port(shape, np.dtype("float32") if self.ends[side] == "float" else dtype)

    def fed(self) -> Array:
        """Give the inputs in the dtype that its file reads."""
        x, dtype = self.inputs, self.port(0).dtype
        if dtype.kind == "f":
            scales, zero_points = along_axis(self.spec.src.quant or QuantParams(1.0), x.ndim)
            return np.asarray((x.astype(np.int64) - zero_points) * scales, dtype)
        return x if x.dtype == dtype else flip_sign(x)


def layer_of(spec: LayerSpec) -> Layer:
    layer = Layer.of(spec.src, spec.config, spec.out_quant)
    return replace(layer, dst=replace(layer.dst, dtype=spec.result_dtype))


def case_spec(spec: LayerSpec) -> LayerSpec:
    """Give a layer as a probe has it: a batch of 1, padding in pairs, and its `out_quant`.

    Every other size must be known. The result is unchanged by a second call, or by saving it.
    """
    src, config = replace(spec.src, shape=(1, *spec.src.shape[1:])), spec.config
    axes = Layer.of(src, config).axes
    padding = tuple((a.before, a.after) if a.is_regular else (0, 0) for a in axes)
    ceil_mode = config.ceil_mode and config.padding not in ("same", "same_lower")
    config = replace(config, padding=padding, ceil_mode=ceil_mode)
    plain = spec_from(fields_of(replace(spec, src=src, config=config)))
    return replace(plain, out_quant=plain.out_quant or plain.src.quant)


def integers_of(values: Array, tensor: TensorInfo, port: Port, label: str) -> Array:
    """Turn what a file reads or writes into the integers of the layer's `tensor`."""
    if values.dtype == port.dtype == "uint16":
        return flip_sign(values)
    if values.dtype == tensor.dtype:
        return values
    if values.dtype.kind not in "iuf":
        raise InputValueError(f"{label} holds {values.dtype}, and not numbers")
    steps, slack = values, 0.0
    if values.dtype.kind == port.dtype.kind == "f":
        scales, zero_points = along_axis(tensor.quant or QuantParams(1.0), values.ndim)
        steps, slack = values / scales + zero_points, _OFF_GRID
    (low, high), whole = value_range(tensor.dtype), np.rint(steps.astype(np.float64))
    with np.errstate(invalid="ignore"):
        is_stored = (abs(steps - whole) <= slack) & (low <= whole) & (whole <= high)
    if not is_stored.all():
        raise InputValueError(
            f"{label} holds {values[~is_stored][0]} as {values.dtype}, which stands for no "
            f"{tensor.dtype} value: save each tensor as the model has it, as {port.dtype}"
        )
    return np.asarray(whole, tensor.dtype)
