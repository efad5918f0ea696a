"""Decodes a TFLite file into a `Graph`."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]

from qpool._core.arguments import Array
from qpool._core.config import ACTIVATIONS, PoolConfig
from qpool._core.errors import needing
from qpool._core.graph import Graph, Kind, Node, Shape, Tensor
from qpool._core.tensor import QuantParams, of_channel
from qpool.models._errors import Damaged, Unreadable, decoding, is_named_as_pool, unknown_operator
from qpool.models._tflite.file import NO_TENSOR, Table, TfliteFile, as_list, names_in

ARGMAX_POOL = "MaxPoolingWithArgmax2D"
POOLS = {"AVERAGE_POOL_2D": "avg", "MAX_POOL_2D": "max", "L2_POOL_2D": "rms"}
_REDUCTIONS = {"MEAN": "mean", "REDUCE_MAX": "max", "SUM": "sum"}
_CLAMPS = {name.upper(): bounds for name, bounds in ACTIVATIONS.items()} | {
    "RELU_0_TO_1": (0.0, 1.0)
}
_ARITHMETIC: dict[str, Kind] = {"ADD": "add", "SUB": "subtract", "MUL": "multiply", "DIV": "divide"}
_WITH_CHANNELS_LAST = (
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "CONV_3D_TRANSPOSE"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
    "FULLY_CONNECTED",
)
_OPERATORS: dict[Kind, tuple[str, ...]] = {
    "pool": (*POOLS, ARGMAX_POOL),
    "reduce": tuple(_REDUCTIONS),
    "pad": ("PAD", "PADV2"),
    "transpose": ("TRANSPOSE",),
    "reshape": ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"),
    "select": ("SLICE", "STRIDED_SLICE"),
    "gather": ("GATHER_ND",),
    "clamp": tuple(_CLAMPS),
    "square": ("SQUARE", "SQUARED_DIFFERENCE"),
    "abs": ("ABS",),
    "round": ("ROUND", "FLOOR", "FAKE_QUANT", "FlexFakeQuantWithMinMaxVars", "CAST"),
    "math": ("POW", "SQRT", "RSQRT", "EXP", "LOG", "NEG", "MAXIMUM"),
    "layer": (*_WITH_CHANNELS_LAST, "BATCH_MATMUL"),
    "other": ("GATHER",),
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names} | _ARITHMETIC
# These reduce with any function, and so may pool.
_GENERAL_REDUCTIONS = (
    *("REDUCE_WINDOW", "STABLEHLO_REDUCE_WINDOW", "STABLEHLO_REDUCE"),
    *("FlexMean", "FlexMax", "FlexSum"),
)
# A compiler puts one of these in place of any number of operators.
_COMPILED_REGIONS = {
    "ethos-u": "an Ethos-U",
    "edgetpu-custom-op": "an Edge TPU",
    "NeutronGraph": "a Neutron NPU",
    "DISPATCH_OP": "an accelerator",
    "DELEGATE": "a delegate",
}
_TYPES = names_in(tflite.TensorType)
_NOT_NUMPY_NUMBERS = ("STRING", "RESOURCE", "VARIANT", "INT4", "BFLOAT16")
_PADDINGS = names_in(tflite.Padding)
_FUSED_ACTIVATIONS = names_in(tflite.ActivationFunctionType)
# MediaPipe stores the C struct TfLitePoolParams, whose paddings have other numbers than a file's.
_POOL_PARAMS = struct.Struct("<6i")
_STRUCT_PADDINGS = {1: "SAME", 2: "VALID"}
_MAX_LISTED_AXES = 64


def import_graph(source: Path | bytes, label: str, input_shapes: Mapping[str, Shape]) -> Graph:
    """The operators of every subgraph, in order. Errors call the model `label`."""
    file = TfliteFile(source, label)
    subgraphs = [Subgraph(file, number) for number in range(len(file.subgraphs))]
    if input_shapes:
        with needing("litert"):
            from qpool.models._tflite.running import resize
        resize(source, subgraphs[0].tensors, input_shapes)
    nodes = [node for subgraph in subgraphs for node in subgraph.nodes()]
    ends = subgraphs[0].ends("Inputs"), subgraphs[0].ends("Outputs")
    inner = [tensor for subgraph in subgraphs[1:] for tensor in subgraph.ends("Outputs")]
    return Graph("tflite", nodes, *ends, subgraph_outputs=inner, channels_last=True)


class Subgraph:
    """Decodes one subgraph. `tensors` is in the order of their numbers."""

    def __init__(self, file: TfliteFile, number: int) -> None:
        self._file, self._number, self.table = file, number, file.subgraphs[number]
        self.tensors: list[Tensor] = []
        self._constants: dict[Tensor, Array] = {}
        self._variables: set[Tensor] = set()
        for table in self.table.tables("Tensors"):
            tensor, stored = Tensor(table.string("Name"), _shape(table)), file.stored_bytes(table)
            tensor.number = len(self.tensors)
            with decoding(tensor):
                tensor.dtype = _dtype(table, tensor.name)
                if stored.size <= tensor.dtype.itemsize:  # the scales of weights are never needed
                    tensor.quant = _quant(table, tensor)
            if stored.size or 0 in (tensor.shape or ()):
                self._constants[tensor] = stored
            if table.number("IsVariable"):
                self._variables.add(tensor)
            self.tensors.append(tensor)

    def ends(self, field: str) -> list[Tensor]:
        """The subgraph's "Inputs" or "Outputs"."""
        numbers = self.table.numbers(field)
        return [self.tensors[number] for number in numbers if 0 <= number < len(self.tensors)]

    def nodes(self) -> list[Node]:
        return [self._node(*each) for each in enumerate(self.table.tables("Operators"))]

    def _node(self, position: int, table: Table) -> Node:
        operator = self._file.operator_name(table)
        inputs, outputs = (
            [self.tensors[number] for number in table.numbers(field) if number != NO_TENSOR]
            for field in ("Inputs", "Outputs")
        )
        kind = _KINDS.get(operator, "activation")
        if kind in ("add", "multiply"):
            inputs.sort(key=self._constants.__contains__)
        name = outputs[0].name if outputs else ""
        place = (self._number, position)
        node = Node(kind, operator, name, (*inputs,), (*outputs,), position, place, self._number)
        keeps_state = "VARIABLE" in operator or not self._variables.isdisjoint(inputs)
        node.attributes = {
            "version": self._file.operator_version(table),
            "keeps_state": keeps_state,
        }
        if not (inputs and outputs) or (kind == "reduce" and len(inputs) < 2):
            if kind in ("pool", "reduce"):
                raise Damaged(f"operator {position}, {operator}, lacks an input or its output")
            return node
        node.quant, node.out_quant = node.x.quant, node.y.quant
        if operator == "CAST" and node.x.is_float == node.y.is_float:
            node.kind = "math"
        if kind == "pool" or operator in _WITH_CHANNELS_LAST:
            node.channel_axis = -1
        with decoding(node):
            self._decode(node, table)
        return node

    def _decode(self, node: Node, table: Table) -> None:
        if node.kind == "pool":
            if node.x.shape is None:
                node.x.shape = (None,) * len("NHWC")
            _decode_pool(node, table)
        elif node.kind == "reduce":
            options = _options(table, "ReducerOptions")
            keep_dims = options is not None and options.number("KeepDims") != 0
            node.config = PoolConfig(_REDUCTIONS[node.operator], "global", keep_dims=keep_dims)
            axes = self._integers(node, "its axes")
            node.axes = tuple(sorted({a + node.x.rank if a < 0 else a for a in axes}))
        elif node.kind == "transpose":
            node.axes = tuple(self._integers(node, "its axes"))
        elif node.kind == "pad":
            self._decode_pad(node)
        elif node.kind == "clamp":
            node.bounds = _CLAMPS[node.operator]
        elif node.operator in _ARITHMETIC:
            self._decode_arithmetic(node, table)
        elif node.operator in ("QUANTIZE", "DEQUANTIZE"):
            self._decode_conversion(node)
        else:
            _decode_opaque(node, table)

    def _decode_pad(self, node: Node) -> None:
        numbers = self._integers(node, "its sizes")
        node.widths = tuple(zip(numbers[::2], numbers[1::2], strict=False))
        if len(node.inputs) < 3:
            node.constant = of_channel(node.quant, 0)[1]
        elif (node.inputs[2].dtype, node.inputs[2].quant) == (node.x.dtype, node.quant):
            node.constant = self._number_in(node.inputs[2])

    def _decode_arithmetic(self, node: Node, table: Table) -> None:
        other = node.inputs[-1]
        if node.operator == "MUL" and other is node.x:
            node.kind = "square"
        options = _options(table, f"{node.operator.title()}Options")
        is_clamped = options is not None and options.number("FusedActivationFunction")
        has_one_scale = other.quant is None or other.quant.axis is None
        if other.dtype == node.x.dtype and has_one_scale and not is_clamped:
            node.constant, node.constant_quant = self._number_in(other), other.quant

    def _decode_conversion(self, node: Node) -> None:
        if node.x.is_float and node.y.is_float:  # a float16 model dequantizes its constants
            if node.x in self._constants and node.y.dtype is not None:
                values = self._values(node.x)[:2].astype(node.y.dtype)
                self._constants[node.y] = values.view(np.uint8)
        elif node.y.is_float and node.quant:
            node.kind = "dequantize"
        elif node.x.is_float and node.out_quant:
            node.kind, node.quant = "quantize", node.out_quant

    def _values(self, tensor: Tensor) -> Array:
        """A constant's numbers as they are stored, in one row."""
        stored = self._constants[tensor]
        if tensor.dtype is None:
            raise Unreadable(tensor.problem)
        if stored.size % tensor.dtype.itemsize:
            raise Damaged(f"a constant takes {stored.size} bytes, and is of type {tensor.dtype}")
        return stored.view(tensor.dtype.newbyteorder("<"))

    def _number_in(self, tensor: Tensor) -> float | None:
        stored = self._constants.get(tensor)
        if stored is None or tensor.dtype is None or stored.size != tensor.dtype.itemsize:
            return None
        values = self._values(tensor)
        return values.item() if values.dtype.kind in "iuf" else None

    def _integers(self, node: Node, role: str) -> list[int]:
        """The numbers of an operator's second input, which lists axes or sizes."""
        tensor = node.inputs[min(1, len(node.inputs) - 1)]
        if tensor.dtype is None or tensor.dtype.kind != "i":
            raise Unreadable(tensor.problem or f"{role} are {tensor.dtype}, not integers")
        if tensor not in self._constants:
            raise Unreadable(
                f"{role} are computed at run time, so they may not be the spatial ones"
            )
        if self._values(tensor).size > _MAX_LISTED_AXES:
            raise Unreadable(f"tensor {tensor.name!r} lists over {_MAX_LISTED_AXES} axes or sizes")
        return as_list(self._values(tensor))


def _shape(table: Table) -> Shape | None:
    """The sizes, or None if the rank is unknown. Old files record a scalar so too.

    The interpreter runs on the stored shape. The signature goes stale when a model is edited, and
    only marks the sizes that may change.
    """
    stored, signature = table.numbers("Shape"), table.numbers("ShapeSignature")
    sizes = stored or signature
    if not sizes and not table.number("HasRank"):
        return None
    marks = signature if len(signature) == len(sizes) else sizes
    return tuple(None if min(pair) < 0 else pair[0] for pair in zip(sizes, marks, strict=True))


def _dtype(table: Table, name: str) -> np.dtype[Any]:
    code = table.number("Type")
    type_name = _TYPES.get(code)
    if type_name is None or type_name in _NOT_NUMPY_NUMBERS:
        raise Unreadable(f"tensor {name!r} has type {type_name or code}, which qpool lacks")
    return np.dtype(type_name.lower())


def _quant(tensor_table: Table, tensor: Tensor) -> QuantParams | None:
    table = tensor_table.table("Quantization")
    if table is None or tensor.dtype is None or tensor.dtype.kind not in "iu":
        return None
    if table.number("DetailsType"):
        raise Unreadable(f"tensor {tensor.name!r} has custom or blockwise quantization")
    scales, zero_points = table.numbers("Scale"), table.numbers("ZeroPoint") or [0]
    if not scales:  # a table may hold only the range seen in training
        return None
    if len(scales) == len(zero_points) == 1:
        return QuantParams(scales[0], zero_points[0])
    zero_point = zero_points[0] if len(zero_points) == 1 else zero_points
    return QuantParams(scales, zero_point, axis=table.number("QuantizedDimension"))


def _options(operator: Table, name: str) -> Table | None:
    """The builtin options, if they are the table of this name."""
    if operator.number("BuiltinOptionsType") != getattr(tflite.BuiltinOptions, name):
        return None
    return operator.union("BuiltinOptions", getattr(tflite, name))


def _decode_pool(node: Node, table: Table) -> None:
    if node.operator == ARGMAX_POOL:
        stored = table.array("CustomOptions")[: _POOL_PARAMS.size].tobytes()
        if len(stored) < _POOL_PARAMS.size:
            raise Unreadable(f"the options of {ARGMAX_POOL} are missing, so its window is unknown")
        fields, paddings = _POOL_PARAMS.unpack(stored), _STRUCT_PADDINGS
    elif options := _options(table, "Pool2DOptions"):
        names = ("Padding", "StrideW", "StrideH", "FilterWidth", "FilterHeight")
        fields, paddings = (*map(options.number, (*names, "FusedActivationFunction")),), _PADDINGS
    else:
        raise Unreadable("it has no Pool2DOptions, so its window is unknown")
    padding, stride_width, stride_height, width, height, fused = fields
    if padding not in paddings:
        raise Unreadable(f"its padding, {padding}, is neither SAME nor VALID")
    activation = _FUSED_ACTIVATIONS.get(fused, str(fused))
    node.config = PoolConfig(
        POOLS.get(node.operator, "max"),
        (height, width),
        stride=(stride_height, stride_width),
        padding=paddings[padding],
        activation=activation if activation.lower() in ACTIVATIONS else None,
    )
    if activation != "NONE" and node.config.activation is None:
        raise Unreadable(f"its fused activation, {activation}, is not a clamp")


def _decode_opaque(node: Node, table: Table) -> None:
    """Mark an operator that may pool, or hold a pool."""
    label = node.operator
    if label == "STABLEHLO_COMPOSITE":
        options = table.union("BuiltinOptions2", tflite.StableHLOCompositeOptions)
        label = options.string("Name") if options else ""
    if node.operator in _COMPILED_REGIONS:
        node.kind = "opaque"
        node.problem = (
            f"{label} is a region compiled for {_COMPILED_REGIONS[label]}, and may hold pools that "
            "qpool cannot see: use the model from before it was compiled"
        )
    elif node.operator in _GENERAL_REDUCTIONS or is_named_as_pool(label):
        node.kind, node.problem = "opaque", unknown_operator(label)
