"""Layers as TFLite files of pools, with any steps round them."""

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
from qpool._core.graph import Tensor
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
_LAST_OLD_CODE = 127
_MAX_OPTION = 2**31 - 1  # a kernel's size and a stride are int32
_BUFFER_ALIGNMENT = 16  # the schema asks it of a buffer's data


def tflite_model(pad: Padding | None, layer: Layer, requantized: TensorInfo | None) -> bytes:
    """The file's bytes, for a batch of one."""
    chain = Chains()
    chain.start("input", pad.src if pad else layer.src)
    _add_layer(chain, pad, layer, "pooled" if requantized else "output")
    if requantized:
        if requantized.dtype.name not in _POOL_DTYPES:
            raise Inexpressible(f"QUANTIZE gives no {requantized.dtype}")
        chain.add("QUANTIZE", [], requantized, "output")
    chain.end()
    return chain.finish()


def tflite_pools(layers: Mapping[str, Layer], ends: str) -> bytes:
    """Write several pools side by side. Each reads NAME_input, and writes NAME."""
    chain = Chains()
    for name, layer in layers.items():
        chain.prefix = f"{name}_"
        chain.start(f"{name}_input", layer.src, ends)
        pooled = _add_layer(chain, None, layer, f"{name}_pooled" if ends == "float" else name)
        chain.end(as_floats=(name, pooled) if ends == "float" else None)
    return chain.finish()


def _add_layer(chain: Chains, pad: Padding | None, layer: Layer, name: str) -> TensorInfo:
    operator = _operator_for(layer)
    _check_tensors(layer, operator)
    if pad:
        widths = Constant("paddings", np.array(pad.widths_of_all_axes, "<i4"))
        value = Constant("pad_value", pad.stored_values[:1], layer.src.quant)
        chain.add("PADV2", [widths, value], layer.src, "padded")
    pooled = TensorInfo(layer.output_shape(), layer.dtype, layer.dst.layout, layer.dst.quant)
    if operator in _POOLS.values():
        chain.add(operator, [], pooled, name, "Pool2DOptions", _pool_options(layer))
    else:
        axes = Constant(f"{chain.prefix}axes", np.array(_reduced_axes(layer), "<i4"))
        options = {"KeepDims": layer.config.keep_dims}
        chain.add(operator, [axes], pooled, name, "ReducerOptions", options)
    return pooled


def _reduced_axes(layer: Layer) -> list[int]:
    positions = spatial_axes(layer.src.layout)
    return [at for at, axis in zip(positions, layer.axes, strict=True) if axis.count == 1]


class Constant(NamedTuple):
    name: str
    values: Array
    quant: QuantParams | None = None


class Chains:
    """Rows of operators from an input to an output. Tensors go by their numbers."""

    def __init__(self) -> None:
        self._file = _Flatbuffer()
        self._tensors: list[int] = []
        self._buffers = [self._file.table("Buffer")]  # buffer 0 is empty by convention
        self._operators: list[int] = []
        self._codes: dict[tuple[str, int], int] = {}  # by the operator's name and version
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._version, self.latest = 1, 0
        self.prefix = ""  # of the constants' names

    def start(self, name: str, src: Tensor | TensorInfo, end: str = "integer") -> None:
        """Add an input. With the end "float" it holds real values, which are then quantized."""
        self._version = _OPERATOR_VERSIONS.get(str(src.dtype), 1)
        self.latest = self.activation(name, _floats_like(src) if end == "float" else src)
        self._inputs.append(self.latest)
        if end == "float":
            self.add("QUANTIZE", [], src, f"{name}_quantized")

    def end(self, as_floats: tuple[str, Tensor | TensorInfo] | None = None) -> None:
        """Make the latest tensor an output, or dequantize it to one, given a name and itself."""
        if as_floats:
            self.add("DEQUANTIZE", [], _floats_like(as_floats[1]), as_floats[0])
        self._outputs.append(self.latest)

    def add(
        self,
        operator: str,
        constants: list[Constant],
        dst: Tensor | TensorInfo,
        name: str,
        options_name: str = "NONE",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Add an operator that reads the latest tensor."""
        output = self.activation(name, dst)
        inputs = [self.latest, *map(self.constant, constants)]
        self.connect(operator, self._version, inputs, output, options_name, options)

    def connect(
        self,
        operator: str,
        version: int,
        inputs: list[int],
        output: int,
        options_name: str,
        options: Mapping[str, Any] | None,
    ) -> None:
        """Add an operator between tensors. An option is a number, or a list of int32."""
        file, number = self._file, getattr(tflite.BuiltinOperator, operator)
        if (operator, version) not in self._codes:
            self._codes[operator, version] = file.table(
                "OperatorCode",
                BuiltinCode=number,
                DeprecatedBuiltinCode=min(number, _LAST_OLD_CODE),  # all that older readers know
                Version=version,
            )
        fields = {
            "OpcodeIndex": list(self._codes).index((operator, version)),
            "Inputs": file.numbers(inputs, "int32"),
            "Outputs": file.numbers([output], "int32"),
            "BuiltinOptionsType": getattr(tflite.BuiltinOptions, options_name),
        }
        if options is not None:
            parts = {
                name: file.numbers(value, "int32") if isinstance(value, list) else value
                for name, value in options.items()
            }
            fields["BuiltinOptions"] = file.table(options_name, **parts)
        self._operators.append(file.table("Operator", **fields))
        self.latest = output

    def finish(self) -> bytes:
        file = self._file
        graph = file.table(
            "SubGraph",
            Name=file.string("main"),
            Tensors=file.tables(self._tensors),
            Inputs=file.numbers(self._inputs, "int32"),
            Outputs=file.numbers(self._outputs, "int32"),
            Operators=file.tables(self._operators),
        )
        model = file.table(
            "Model",
            Version=_SCHEMA_VERSION,
            Description=file.string("qpool"),
            OperatorCodes=file.tables(list(self._codes.values())),
            Subgraphs=file.tables([graph]),
            Buffers=file.tables(self._buffers),
        )
        return file.finish(model)

    def constant(self, constant: Constant) -> int:
        name, values, quant = constant
        self._buffers.append(self._file.buffer(values.tobytes()))
        return self._tensor(name, values.shape, values.dtype.name, quant)

    def activation(self, name: str, tensor: Tensor | TensorInfo) -> int:
        assert tensor.shape
        self._buffers.append(self._file.table("Buffer"))
        return self._tensor(name, (1, *tensor.shape[1:]), str(tensor.dtype), tensor.quant)

    def _tensor(
        self, name: str, shape: Sequence[Any], dtype: str, quant: QuantParams | None
    ) -> int:
        position = len(self._tensors)
        self._tensors.append(self._file.tensor(position, name, shape, dtype, quant))
        return position


def _floats_like(tensor: Tensor | TensorInfo) -> Tensor:
    if not tensor.quant:
        raise Inexpressible("its integers have no scale, which float ends need")
    return Tensor("", tensor.shape, np.dtype("float32"))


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
    if config.divisor_override:
        raise Inexpressible("AVERAGE_POOL_2D has no divisor_override")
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
                QuantizedDimension=(quant.axis or 0) % max(len(shape), 1),
            )
        return self.table("Tensor", **fields)

    def finish(self, model: int) -> bytes:
        self._builder.Finish(model, file_identifier=b"TFL3")
        return bytes(self._builder.Output())
