"""Layers as ONNX files of pooling operators, in the standard domain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from qpool._core.arguments import Array
from qpool._core.geometry import ceil_div
from qpool._core.graph import Tensor
from qpool._core.layer import Layer
from qpool._core.padding import Padding
from qpool._core.tensor import QuantParams, TensorInfo, scales_of, zero_points_of
from qpool.models._errors import Inexpressible

_POOLS = {"max": "MaxPool", "avg": "AveragePool", "l2": "LpPool"}
_AUTO_PADS = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}
_EIGHT_BITS, _SIXTEEN_BITS = ("uint8", "int8"), ("uint16", "int16")
# From 19 on every pool has dilations, and ONNX Runtime adds as `onnxruntime-qdq` does.
_USUAL_OPSET = 19
_OPSET_OF_SIXTEEN_BITS = 21
_OPSET_THAT_DROPS_WINDOWS = 22  # those that ceil mode would start past the input


def onnx_model(
    pad: Padding | None, layer: Layer, requantized: TensorInfo | None, *, has_own_mean: bool
) -> bytes:
    """The file's bytes, for a batch of one. Without `has_own_mean`, a mean is a global average."""
    if requantized:
        if layer.op != "max":
            raise Inexpressible("a toolchain may merge its requantize step into the average")
        layer = replace(layer, dst=requantized)  # a max commutes with the step
    chain = Chains()
    chain.start("input", pad.src if pad else layer.src)
    _add_layer(chain, pad, layer, has_own_mean)
    chain.end("output", _output_of(layer))
    if layer.indices is not None:
        chain.outputs.append(_value("indices", np.dtype(np.int64), layer.output_shape()))
    return chain.finish(_opset(layer))


def onnx_pools(layers: Mapping[str, Layer], ends: str) -> bytes:
    """Write several pools side by side. Each reads NAME_input, and writes NAME."""
    chain = Chains()
    for name, layer in layers.items():
        chain.prefix = f"{name}_"
        chain.start(f"{name}_input", layer.src, ends)
        _add_layer(chain, None, layer, has_own_mean=True)
        chain.end(name, _output_of(layer), ends)
    return chain.finish(max(map(_opset, layers.values())))


def _output_of(layer: Layer) -> TensorInfo:
    return replace(layer.dst, shape=layer.output_shape())


def _add_layer(chain: Chains, pad: Padding | None, layer: Layer, has_own_mean: bool) -> None:
    _check(layer)
    rank = len(layer.src.layout)
    if pad:
        widths = np.array(pad.widths_of_all_axes, np.int64).T.ravel()
        chain.add("Pad", {"pads": widths, "pad_value": np.array(pad.stored_values[0])})
    # The axes are moved outside the QDQ pair, which a toolchain fuses only if it is unbroken.
    if layer.channels_last:
        chain.add("Transpose", perm=[0, rank - 1, *range(1, rank - 1)])
    if layer.src.quant:
        chain.add("DequantizeLinear", _quantization("input", layer.src))
    keeps_dims = _add_pool(chain, layer, has_own_mean)
    if layer.indices is not None:
        chain.nodes[-1].output.append("indices")
    if layer.dst.quant:
        chain.add("QuantizeLinear", _quantization("output", layer.dst))
    if keeps_dims and not layer.config.keep_dims:
        chain.add("Flatten")
    elif keeps_dims and layer.channels_last:
        chain.add("Transpose", perm=[0, *range(2, rank), 1])


class Chains:
    """Rows of nodes from an input to an output, in which each reads the one before.

    An end is "integer", "float" or "convolution". The last two leave every integer as it is.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.prefix = self.latest = ""  # of the names that are added, and the tensor to read next

    def start(self, name: str, tensor: Tensor | TensorInfo, end: str = "integer") -> None:
        self.inputs.append(_end_value(name, tensor, end))
        self.latest = name
        if end == "float":
            self._convert("QuantizeLinear", tensor)
        elif end == "convolution":
            self._convolve(tensor)

    def end(self, name: str, tensor: Tensor | TensorInfo, end: str = "integer") -> None:
        if end == "float":
            self._convert("DequantizeLinear", tensor)
        elif end == "convolution":
            self._convolve(tensor)
        self.nodes[-1].output[0] = name
        if self.prefix:  # some toolchains, such as tract, call an output by its node's name
            self.nodes[-1].name = name
        self.outputs.append(_end_value(name, tensor, end))

    def add(
        self, operator: str, constants: dict[str, Array] | None = None, **attributes: Any
    ) -> None:
        name = f"{self.prefix}{operator}_{len(self.nodes)}"
        stem = f"{name}_" if self.prefix else ""
        named = {stem + key: value for key, value in (constants or {}).items()}
        inputs, self.latest = [self.latest, *named], f"{name}_output"
        self.nodes.append(helper.make_node(operator, inputs, [self.latest], name, **attributes))
        self.constants += [numpy_helper.from_array(value, key) for key, value in named.items()]

    def finish(self, opset: int) -> bytes:
        opsets = [helper.make_opsetid("", opset)]
        version = helper.find_min_ir_version_for(opsets)
        return self.finish_as(
            ModelProto(ir_version=version, opset_import=opsets, producer_name="qpool")
        )

    def finish_as(self, model: ModelProto) -> bytes:
        """Give the bytes of `model`, with these nodes as its graph."""
        model.graph.CopyFrom(
            helper.make_graph(self.nodes, "pool", self.inputs, self.outputs, self.constants)
        )
        return bytes(model.SerializeToString())

    def _convert(self, operator: str, tensor: Tensor | TensorInfo) -> None:
        axis = tensor.quant.axis if tensor.quant else None
        self.add(operator, _quantization("end", tensor), axis=axis)

    def _convolve(self, tensor: Tensor | TensorInfo) -> None:
        """Add a depthwise 1x1 convolution by 1. A matrix is reshaped to an image, and back."""
        assert tensor.shape
        shape = image = (1, *tensor.shape[1:])
        if len(shape) < 3:
            image = (*shape, 1, 1, 1)[:4]
            self._reshape(tensor, image)
        self._convert("DequantizeLinear", tensor)
        x, self.latest = self.latest, f"{self.prefix}weights_{len(self.nodes)}"
        weights = Tensor(self.latest, dtype=np.dtype("int8"), quant=QuantParams(1.0))
        ones = np.ones((image[1] or 1, *[1] * (len(image) - 1)), weights.dtype)
        self.constants.append(numpy_helper.from_array(ones, weights.name))
        self._convert("DequantizeLinear", weights)
        self.add("Conv", group=len(ones), kernel_shape=ones.shape[2:])
        self.nodes[-1].input.insert(0, x)
        self._convert("QuantizeLinear", tensor)
        if image != shape:
            self._reshape(tensor, shape)

    def _reshape(self, tensor: Tensor | TensorInfo, shape: Sequence[int | None]) -> None:
        self._convert("DequantizeLinear", tensor)
        self.add("Reshape", {"shape": np.array(shape, np.int64)})
        self._convert("QuantizeLinear", tensor)


def _end_value(name: str, tensor: Tensor | TensorInfo, end: str) -> ValueInfoProto:
    assert tensor.shape
    return _value(name, np.dtype("float32" if end == "float" else tensor.dtype), tensor.shape)


def _check(layer: Layer) -> None:
    src, dst = layer.src, layer.dst
    if layer.op not in _POOLS:
        raise Inexpressible(f"ONNX has no {layer.op} pool")
    if layer.config.divisor_override:
        raise Inexpressible("AveragePool has no divisor_override")
    if layer.config.activation is not None:
        raise Inexpressible("ONNX's pools have no fused activation. Leave it out.")
    if layer.indices is not None and (layer.channels_last or layer.is_global):
        raise Inexpressible("only MaxPool gives indices, of a window and with the channels first")
    if src.quant or dst.quant:
        for tensor in (src, dst):
            dtypes = (*_EIGHT_BITS, *_SIXTEEN_BITS) if tensor.quant else ("float32",)
            if tensor.dtype.name not in dtypes:
                raise Inexpressible(
                    "QuantizeLinear and DequantizeLinear go between float32 and 8 or 16 bits with "
                    f"a scale, and this layer goes from {src.dtype} to {dst.dtype}"
                )
    elif src.dtype != dst.dtype:
        raise Inexpressible(f"a pool cannot turn {src.dtype} into {dst.dtype}")
    elif not layer.is_float and not (layer.op == "max" and src.dtype.name in _EIGHT_BITS):
        raise Inexpressible(f"ONNX has no {layer.op} pool of bare {src.dtype}. Give a scale.")


def _add_pool(chain: Chains, layer: Layer, has_own_mean: bool) -> bool:
    """Adds the operator itself, and says whether its output still has the spatial axes."""
    config = layer.config
    if not layer.is_global:
        chain.add(_POOLS[layer.op], **_window(layer))
        return True
    is_bare_integer = not layer.is_float and not layer.src.quant  # which GlobalMaxPool lacks
    if config.op == "mean" and (has_own_mean or layer.is_float):
        reduction = "ReduceMean"
    elif config.op == "max" and (is_bare_integer or not config.keep_dims):
        reduction = "ReduceMax"
    else:
        chain.add(f"Global{_POOLS[layer.op]}")
        return True
    axes = np.arange(2, len(layer.src.layout), dtype=np.int64)
    chain.add(reduction, {"axes": axes}, keepdims=int(config.keep_dims))
    return config.keep_dims


def _window(layer: Layer) -> dict[str, Any]:
    """The attributes. Defaults are left out: ONNX Runtime's integer kernel rejects `dilations`."""
    config, axes = layer.config, layer.axes
    attributes: dict[str, Any] = {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
    }
    is_dilated = any(axis.dilation > 1 for axis in axes)
    if is_dilated:
        attributes["dilations"] = [axis.dilation for axis in axes]
    # Toolchains disagree on `auto_pad` for windows that are dilated or leave gaps.
    has_gaps = is_dilated or any(axis.stride > axis.kernel for axis in axes)
    if isinstance(config.padding, str) and config.padding in _AUTO_PADS and not has_gaps:
        attributes["auto_pad"] = _AUTO_PADS[config.padding]
    elif layer.is_padded:
        attributes["pads"] = [axis.before for axis in axes] + [axis.after for axis in axes]
    if _uses_ceil_mode(layer):
        attributes["ceil_mode"] = 1
    if config.count_include_pad and layer.op == "avg":
        attributes["count_include_pad"] = 1
    return attributes


def _uses_ceil_mode(layer: Layer) -> bool:
    """A 'same' padding fixes the output's size by itself."""
    return layer.config.ceil_mode and layer.config.padding not in _AUTO_PADS


def _opset(layer: Layer) -> int:
    drops_a_window = any(a.count <= ceil_div(a.room, a.stride) for a in layer.axes)
    if _uses_ceil_mode(layer) and drops_a_window:
        return _OPSET_THAT_DROPS_WINDOWS
    if layer.dtype.name in _SIXTEEN_BITS or layer.dst.dtype.name in _SIXTEEN_BITS:
        return _OPSET_OF_SIXTEEN_BITS
    return _USUAL_OPSET


def _quantization(role: str, tensor: Tensor | TensorInfo) -> dict[str, Array]:
    """A scale and a zero point: scalars, or one of each for every channel along axis 1."""
    scales, zero_points = np.broadcast_arrays(scales_of(tensor.quant), zero_points_of(tensor.quant))
    return {
        f"{role}_scale": scales.astype(np.float32).squeeze(),
        f"{role}_zero_point": zero_points.astype(tensor.dtype).squeeze(),
    }


def _value(name: str, dtype: np.dtype[Any], shape: Sequence[int | None]) -> ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_value_info(name, element, [1, *shape[1:]])
