"""The pooling operators of a TFLite file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]

from qpool._descriptions.config import ACTIVATIONS, PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.tensor import CHANNELS_LAST, QuantParams, TensorInfo
from qpool.models._node import PoolingNode
from qpool.models._problems import Attempts, Unreadable, is_named_as_pool, text, unknown_operator
from qpool.models._shapes import Shape, layout_of, layouts_pooled_by, pooled_shape
from qpool.models._tflite.file import TfliteFile, as_list, names_in

POOLS = {"AVERAGE_POOL_2D": "avg", "MAX_POOL_2D": "max", "L2_POOL_2D": "rms"}
REDUCTIONS = {"MEAN": "mean", "REDUCE_MAX": "max"}
GENERAL_WINDOWS = ("REDUCE_WINDOW", "STABLEHLO_REDUCE_WINDOW")
TYPES = names_in(tflite.TensorType)
PADDINGS = names_in(tflite.Padding)
FUSED_ACTIVATIONS = names_in(tflite.ActivationFunctionType)
NOT_NUMPY_NUMBERS = ("STRING", "RESOURCE", "VARIANT", "INT4", "BFLOAT16")


def read_tflite(path: Path) -> list[PoolingNode]:
    file = TfliteFile(path)
    nodes = (
        _read_operator(file, subgraph, index)
        for subgraph in file.subgraphs
        for index in range(subgraph.OperatorsLength())
    )
    return [node for node in nodes if node]


def _read_operator(file: TfliteFile, subgraph: Any, index: int) -> PoolingNode | None:
    """None if it does not pool."""
    operator = subgraph.Operators(index)
    kind = file.operator_name(operator)
    label = _composite_name(operator) if kind == "STABLEHLO_COMPOSITE" else kind
    if not (kind in REDUCTIONS or kind in GENERAL_WINDOWS or is_named_as_pool(label)):
        return None
    inputs, outputs = as_list(operator.InputsAsNumpy()), as_list(operator.OutputsAsNumpy())
    needed = 2 if kind in REDUCTIONS else 1
    if len(inputs) < needed or not outputs or -1 in (*inputs[:needed], outputs[0]):
        raise InputValueError(f"operator {index}, {kind}, lacks an input or its output")
    x, y = subgraph.Tensors(inputs[0]), subgraph.Tensors(outputs[0])

    attempt = Attempts()
    shape, config = _shape(x), None
    if kind in POOLS:
        shape = shape or (None,) * 4
        config = attempt(_pool_config, POOLS[kind], operator, attempt)
    elif kind in REDUCTIONS:
        axes = attempt(_axes, file, subgraph.Tensors(inputs[1]))
        if not layouts_pooled_by(axes, shape, CHANNELS_LAST):
            return None
        if axes is not None:
            config = PoolConfig(REDUCTIONS[kind], "global", keep_dims=_keeps_dims(operator))
    else:
        attempt.note(unknown_operator(label))

    src = dst = None
    if (layout := attempt(layout_of, shape, channels_last=True)) and shape:
        src = attempt(_describe, x, shape, layout, attempt)
        out_shape, out_layout = pooled_shape(shape, layout, config)
        if config is None:  # only the file can say
            out_shape = _shape(y) or out_shape
            out_layout = "NC" if len(out_shape) == 2 else layout
        if len(out_shape) == len(out_layout):
            dst = attempt(_describe, y, out_shape, out_layout, attempt)
    return PoolingNode(
        name=text(y.Name()),
        src=src,
        dst=dst,
        config=config,
        problem=attempt.problem,
        index=index,
        operator=kind,
        input=text(x.Name()),
        output=text(y.Name()),
    )


def _options(kind: type, table: Any) -> Any:
    options = kind()
    options.Init(table.Bytes, table.Pos)
    return options


def _composite_name(operator: Any) -> str:
    table = operator.BuiltinOptions2()
    return text(_options(tflite.StableHLOCompositeOptions, table).Name()) if table else ""


def _keeps_dims(operator: Any) -> bool:
    table = operator.BuiltinOptions()
    if not table or operator.BuiltinOptionsType() != tflite.BuiltinOptions.ReducerOptions:
        return False
    return bool(_options(tflite.ReducerOptions, table).KeepDims())


def _pool_config(op: str, operator: Any, attempt: Attempts) -> PoolConfig:
    table = operator.BuiltinOptions()
    if not table or operator.BuiltinOptionsType() != tflite.BuiltinOptions.Pool2DOptions:
        raise Unreadable("it has no Pool2DOptions, so its window is unknown")
    options = _options(tflite.Pool2DOptions, table)
    if options.Padding() not in PADDINGS:
        raise Unreadable(f"its padding, {options.Padding()}, is neither SAME nor VALID")
    code = options.FusedActivationFunction()
    activation = FUSED_ACTIVATIONS.get(code, str(code))
    if activation.lower() not in ("none", *ACTIVATIONS):
        attempt.note(f"its fused activation, {activation}, is not a clamp")
    return PoolConfig(
        op,
        (options.FilterHeight(), options.FilterWidth()),
        stride=(options.StrideH(), options.StrideW()),
        padding=PADDINGS[options.Padding()],
        activation=activation if activation.lower() in ACTIVATIONS else None,
    )


def _axes(file: TfliteFile, tensor: Any) -> list[int]:
    stored, dtype = file.stored_bytes(tensor), _dtype(tensor)
    if dtype.kind != "i":
        raise Unreadable(f"its axes are {dtype}, not integers")
    if not stored.size and 0 not in as_list(tensor.ShapeAsNumpy()):
        raise Unreadable("its axes are computed at run time, so they may not be the spatial ones")
    return as_list(stored.view(dtype.newbyteorder("<")))


def _shape(tensor: Any) -> Shape | None:
    """None if even the rank is unknown, which old files do not tell from a scalar."""
    sizes = as_list(tensor.ShapeSignatureAsNumpy()) or as_list(tensor.ShapeAsNumpy())
    if not sizes and not tensor.HasRank():
        return None
    return tuple(None if size < 0 else size for size in sizes)


def _dtype(tensor: Any) -> np.dtype[Any]:
    name = TYPES.get(tensor.Type())
    if name is None or name in NOT_NUMPY_NUMBERS:
        raise Unreadable(
            f"tensor {text(tensor.Name())!r} has type {name or tensor.Type()}, which qpool lacks"
        )
    return np.dtype(name.lower())


def _describe(tensor: Any, shape: Shape, layout: str, attempt: Attempts) -> TensorInfo:
    dtype = _dtype(tensor)
    quant = attempt(_quantization, tensor) if dtype.kind in "iu" else None
    return TensorInfo(shape, dtype, layout, quant)


def _quantization(tensor: Any) -> QuantParams | None:
    table = tensor.Quantization()
    if table is None:
        return None
    if table.DetailsType():
        raise Unreadable(f"tensor {text(tensor.Name())!r} has custom or blockwise quantization")
    scales = as_list(table.ScaleAsNumpy())
    zero_points = as_list(table.ZeroPointAsNumpy()) or [0]
    if not scales:  # a table may hold only the range seen in training
        return None
    if len(scales) == len(zero_points) == 1:
        return QuantParams(scales[0], zero_points[0])
    zero_point = zero_points[0] if len(zero_points) == 1 else zero_points
    return QuantParams(scales, zero_point, axis=table.QuantizedDimension())
