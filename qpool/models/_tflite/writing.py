"""A layer as a TFLite file of one pool, with any steps round it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import flatbuffers  # type: ignore[import-untyped]
import numpy as np
import tflite  # type: ignore[import-untyped]

from qpool._core.arguments import Array
from qpool._core.config import ACTIVATIONS
from qpool._core.geometry import per_output, taps_below
from qpool._core.layer import Layer
from qpool._core.padding import Padding
from qpool._core.tensor import (
    QuantParams,
    TensorInfo,
    scales_of,
    spatial_axes,
    zero_points_of,
)
from qpool.models._errors import Inexpressible

_POOLS = {"avg": "AVERAGE_POOL_2D", "max": "MAX_POOL_2D", "rms": "L2_POOL_2D"}
_POOL_DTYPES = ("float32", "uint8", "int8", "int16")
_DTYPES = {
    "AVERAGE_POOL_2D": _POOL_DTYPES,
    "MAX_POOL_2D": _POOL_DTYPES,
    "L2_POOL_2D": ("float32",),
    "MEAN": (*_POOL_DTYPES, "int32"),
    "REDUCE_MAX": (*_POOL_DTYPES, "int32"),
}
_ACTIVATIONS = {(-math.inf, math.inf): "none"} | {b: name for name, b in ACTIVATIONS.items()}
# The version of each of these operators that first took a dtype. It is 1 for the others.
_OPERATOR_VERSIONS = {"int8": 2, "int16": 3}
_SCHEMA_VERSION = 3
_MAX_OPTION = 2**31 - 1  # a kernel's size and a stride are int32
_BUFFER_ALIGNMENT = 16  # the schema asks it of a buffer's data


def tflite_model(pad: Padding | None, layer: Layer, requantized: TensorInfo | None) -> bytes:
    """The file's bytes, for a batch of one."""
    operator = _operator_for(layer)
    _check_tensors(layer, operator)
    graph = _Graph(pad.src if pad else layer.src)
    if pad:
        widths = _Constant("paddings", np.array(pad.widths_of_all_axes, "<i4"))
        value = _Constant("pad_value", pad.stored_values[:1], layer.src.quant)
        graph.add("PADV2", [widths, value], layer.src, "padded")
    pooled = TensorInfo(layer.output_shape(), layer.dtype, layer.dst.layout, layer.dst.quant)
    name = "pooled" if requantized else "output"
    if operator in _POOLS.values():
        graph.add(operator, [], pooled, name, "Pool2DOptions", _pool_options(layer))
    else:
        axes = _Constant("axes", np.array(_reduced_axes(layer), "<i4"))
        options = {"KeepDims": layer.config.keep_dims}
        graph.add(operator, [axes], pooled, name, "ReducerOptions", options)
    if requantized:
        if requantized.dtype.name not in _POOL_DTYPES:
            raise Inexpressible(f"QUANTIZE gives no {requantized.dtype}")
        graph.add("QUANTIZE", [], requantized, "output")
    return graph.finish()


def _reduced_axes(layer: Layer) -> list[int]:
    positions = spatial_axes(layer.src.layout)
    return [at for at, axis in zip(positions, layer.axes, strict=True) if axis.count == 1]


class _Constant(NamedTuple):
    name: str
    values: Array
    quant: QuantParams | None = None


class _Graph:
    """Operators that each read the output of the one before."""

    def __init__(self, src: TensorInfo) -> None:
        self._file = _Flatbuffer()
        self._version = _OPERATOR_VERSIONS.get(src.dtype.name, 1)
        self._tensors: list[int] = []
        self._buffers = [self._file.table("Buffer")]  # buffer 0 is empty by convention
        self._operators: list[int] = []
        self._codes: list[int] = []
        self._input = self._latest = self._activation("input", src)

    def add(
        self,
        operator: str,
        constants: list[_Constant],
        dst: TensorInfo,
        name: str,
        options_name: str = "NONE",
        options: Mapping[str, int] | None = None,
    ) -> None:
        file = self._file
        output = self._activation(name, dst)
        fields = {
            "OpcodeIndex": len(self._codes),
            "Inputs": file.numbers([self._latest, *map(self._constant, constants)], "int32"),
            "Outputs": file.numbers([output], "int32"),
            "BuiltinOptionsType": getattr(tflite.BuiltinOptions, options_name),
        }
        if options:
            fields["BuiltinOptions"] = file.table(options_name, **options)
        self._operators.append(file.table("Operator", **fields))
        number = getattr(tflite.BuiltinOperator, operator)
        code = file.table(
            "OperatorCode",
            BuiltinCode=number,
            DeprecatedBuiltinCode=number,  # the only one that older readers know
            Version=self._version,
        )
        self._codes.append(code)
        self._latest = output

    def finish(self) -> bytes:
        file = self._file
        graph = file.table(
            "SubGraph",
            Name=file.string("main"),
            Tensors=file.tables(self._tensors),
            Inputs=file.numbers([self._input], "int32"),
            Outputs=file.numbers([self._latest], "int32"),
            Operators=file.tables(self._operators),
        )
        model = file.table(
            "Model",
            Version=_SCHEMA_VERSION,
            Description=file.string("qpool"),
            OperatorCodes=file.tables(self._codes),
            Subgraphs=file.tables([graph]),
            Buffers=file.tables(self._buffers),
        )
        return file.finish(model)

    def _constant(self, constant: _Constant) -> int:
        name, values, quant = constant
        self._buffers.append(self._file.buffer(values.tobytes()))
        return self._tensor(name, values.shape, values.dtype.name, quant)

    def _activation(self, name: str, tensor: TensorInfo) -> int:
        self._buffers.append(self._file.table("Buffer"))
        return self._tensor(name, (1, *tensor.shape[1:]), tensor.dtype.name, tensor.quant)

    def _tensor(
        self, name: str, shape: Sequence[Any], dtype: str, quant: QuantParams | None
    ) -> int:
        position = len(self._tensors)
        self._tensors.append(self._file.tensor(position, name, shape, dtype, quant))
        return position


def _operator_for(layer: Layer) -> str:
    config = layer.config
    if not layer.channels_last:
        raise Inexpressible(f"TFLite has the channels last, and this layer is {layer.src.layout}")
    if config.op == "mean":
        if config.activation is not None:
            raise Inexpressible("MEAN has no fused activation")
        return "MEAN"
    if config.op not in _POOLS:
        raise Inexpressible(f"TFLite has no {config.op} pool")
    only_picks_an_element = (
        config.op == "max" and config.activation is None and not layer.requantizes
    )
    is_image_to_image = config.keep_dims and layer.src.layout == "NHWC"
    if layer.is_global and only_picks_an_element and not is_image_to_image:
        return "REDUCE_MAX"
    operator = _POOLS[config.op]
    if layer.src.layout != "NHWC":
        raise Inexpressible(f"{operator} takes NHWC, not {layer.src.layout}")
    if not config.keep_dims:
        raise Inexpressible(f"{operator} keeps its spatial axes. Keep them, or use a mean.")
    return operator


def _check_tensors(layer: Layer, operator: str) -> None:
    if layer.indices is not None:
        raise Inexpressible(f"{operator} gives no indices")
    if layer.dtype.name not in _DTYPES[operator]:
        raise Inexpressible(f"{operator} takes {', '.join(_DTYPES[operator])}, not {layer.dtype}")
    if layer.dst.dtype != layer.dtype:
        raise Inexpressible(f"{operator} cannot turn {layer.dtype} into {layer.dst.dtype}")
    if any(quant and quant.axis is not None for quant in (layer.src.quant, layer.dst.quant)):
        raise Inexpressible(f"{operator} takes one scale for a tensor, not one for each channel")


def _pool_options(layer: Layer) -> dict[str, int]:
    activation = _ACTIVATIONS.get(layer.activation_bounds)
    if activation is None:
        raise Inexpressible(f"a fused activation is one of {', '.join(ACTIVATIONS)}")
    height, width = layer.axes
    if max(height.kernel, width.kernel, height.stride, width.stride) > _MAX_OPTION:
        raise Inexpressible(f"a kernel or a stride is at most {_MAX_OPTION:,}")
    return {
        "Padding": getattr(tflite.Padding, _padding(layer).upper()),
        "FilterHeight": height.kernel,
        "FilterWidth": width.kernel,
        "StrideH": height.stride,
        "StrideW": width.stride,
        "FusedActivationFunction": getattr(tflite.ActivationFunctionType, activation.upper()),
    }


def _padding(layer: Layer) -> str:
    """Which of TFLite's two paddings gives the layer's windows and divisors."""
    config = layer.config
    plain = replace(config, dilation=1, ceil_mode=False, count_include_pad=False)
    for padding in ("same", "valid") if config.padding == "same" else ("valid", "same"):
        if _windows_of(Layer.of(layer.src, replace(plain, padding=padding))) == _windows_of(layer):
            return padding
    raise Inexpressible(
        "TFLite pads as 'valid' or 'same', with no dilation, ceil_mode or count_include_pad, and "
        "neither gives these windows and divisors"
    )


def _windows_of(layer: Layer) -> object:
    """Along each axis, every output's first element, their number and step, and its divisor."""
    windows = []
    for axis in layer.axes:
        skipped = per_output(axis, taps_below(axis, 0)) * axis.dilation
        firsts = np.arange(axis.count) * axis.stride - axis.before + skipped
        divisors = axis.cells if layer.op == "max" else layer.standard_divisors(axis)
        columns = (firsts, per_output(axis, axis.cells), per_output(axis, divisors))
        step = axis.dilation if axis.cells.max(initial=0) > 1 else 1
        windows.append((step, *(column.tobytes() for column in columns)))
    return windows


class _Flatbuffer:
    """Builds a file from its leaves up. Each method gives the offset of what it added."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder()

    def table(self, kind: str, **fields: int) -> int:
        """A table of the schema, from numbers and from the offsets of its parts."""
        getattr(tflite, f"{kind}Start")(self._builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(self._builder, value)
        return int(getattr(tflite, f"{kind}End")(self._builder))

    def tables(self, offsets: Sequence[int]) -> int:
        size = flatbuffers.number_types.UOffsetTFlags.bytewidth
        self._builder.StartVector(size, len(offsets), size)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def numbers(self, values: Sequence[Any], dtype: str) -> int:
        return int(self._builder.CreateNumpyVector(np.array(values, dtype)))

    def string(self, text: str) -> int:
        return int(self._builder.CreateString(text))

    def buffer(self, data: bytes) -> int:
        self._builder.Prep(_BUFFER_ALIGNMENT, len(data))
        return self.table("Buffer", Data=self._builder.CreateByteVector(data))

    def tensor(
        self, position: int, name: str, shape: Sequence[Any], dtype: str, quant: QuantParams | None
    ) -> int:
        fields = {
            "Name": self.string(name),
            "Shape": self.numbers(shape, "int32"),
            "Type": getattr(tflite.TensorType, dtype.upper()),
            "Buffer": position + 1,
        }
        if quant:
            fields["Quantization"] = self.table(
                "QuantizationParameters",
                Scale=self.numbers(scales_of(quant), "float32"),
                ZeroPoint=self.numbers(zero_points_of(quant), "int64"),
            )
        return self.table("Tensor", **fields)

    def finish(self, model: int) -> bytes:
        self._builder.Finish(model, file_identifier=b"TFL3")
        return bytes(self._builder.Output())
