"""The pooling operators of a TFLite file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import tflite  # type: ignore[import-untyped]

from qpool._descriptions.config import ACTIVATIONS, PoolConfig
from qpool._descriptions.tensor import CHANNELS_LAST, QuantParams, TensorInfo
from qpool.models._node import PoolingNode
from qpool.models._problems import (
    Damaged,
    FirstProblem,
    Unreadable,
    is_named_as_pool,
    unknown_operator,
)
from qpool.models._shapes import Shape, layout_of, layouts_pooled_by, pooled_shape, recorded_shape
from qpool.models._survey import ModelSurvey
from qpool.models._tflite.file import NO_TENSOR, TfliteFile
from qpool.models._tflite.tables import Table, as_list, names_in

POOLS = {"AVERAGE_POOL_2D": "avg", "MAX_POOL_2D": "max", "L2_POOL_2D": "rms"}
REDUCTIONS = {"MEAN": "mean", "REDUCE_MAX": "max"}
# These reduce each window with any function, and so may pool.
GENERAL_WINDOWS = ("REDUCE_WINDOW", "STABLEHLO_REDUCE_WINDOW")
TYPES = names_in(tflite.TensorType)
PADDINGS = names_in(tflite.Padding)
FUSED_ACTIVATIONS = names_in(tflite.ActivationFunctionType)
NOT_NUMPY_NUMBERS = ("STRING", "RESOURCE", "VARIANT", "INT4", "BFLOAT16")


def read_tflite(source: Path | bytes, label: str) -> ModelSurvey:
    """The pooling nodes of every subgraph, in order."""
    file = TfliteFile(source, label)
    nodes = (
        _read_operator(file, subgraph, index)
        for subgraph in file.subgraphs
        for index in range(subgraph.length("Operators"))
    )
    return ModelSurvey("tflite", tuple(node for node in nodes if node))


def _read_operator(file: TfliteFile, subgraph: Table, index: int) -> PoolingNode | None:
    """Describe one operator as a pooling node, or give None if it does not pool."""
    operator = subgraph.table_at("Operators", index)
    kind = file.operator_name(operator)
    label = _composite_name(operator) if kind == "STABLEHLO_COMPOSITE" else kind
    if not (kind in REDUCTIONS or kind in GENERAL_WINDOWS or is_named_as_pool(label)):
        return None
    inputs, outputs = operator.numbers("Inputs"), operator.numbers("Outputs")
    needed = 2 if kind in REDUCTIONS else 1  # a reduction's second input is its axes
    if len(inputs) < needed or not outputs or NO_TENSOR in (*inputs[:needed], outputs[0]):
        raise Damaged(f"operator {index}, {kind}, lacks an input or its output")
    x, y = subgraph.table_at("Tensors", inputs[0]), subgraph.table_at("Tensors", outputs[0])

    problems = FirstProblem()
    shape, config = _shape(x), None
    if kind in POOLS:
        shape = shape or (None, None, None, None)  # these operators take only NHWC
        config = problems.attempt(_pool_config, POOLS[kind], operator, problems)
    elif kind in REDUCTIONS:
        axes = problems.attempt(_axes, file, subgraph.table_at("Tensors", inputs[1]))
        if not layouts_pooled_by(axes, shape, CHANNELS_LAST):
            return None
        if axes is not None:
            config = PoolConfig(REDUCTIONS[kind], "global", keep_dims=_keeps_dims(operator))
    else:
        problems.note(unknown_operator(label))

    src = dst = None
    layout = problems.attempt(layout_of, shape, channels_last=True)
    if layout and shape:
        src = problems.attempt(_describe, x, shape, layout, problems)
        if config:
            out_shape, out_layout = pooled_shape(shape, layout, config)
        else:
            out_shape, out_layout = recorded_shape(shape, layout, _shape(y))
        if len(out_shape) == len(out_layout):
            dst = problems.attempt(_describe, y, out_shape, out_layout, problems)
    return PoolingNode(
        name=y.string("Name"),
        src=src,
        dst=dst,
        config=config,
        problem=problems.message,
        index=index,
        operator=kind,
        input=x.string("Name"),
        output=y.string("Name"),
    )


def _options(operator: Table, name: str) -> Table | None:
    """The operator's builtin options, if they are the table of this name."""
    if operator.number("BuiltinOptionsType") != getattr(tflite.BuiltinOptions, name):
        return None
    return operator.union("BuiltinOptions", getattr(tflite, name))


def _composite_name(operator: Table) -> str:
    options = operator.union("BuiltinOptions2", tflite.StableHLOCompositeOptions)
    return options.string("Name") if options else ""


def _keeps_dims(operator: Table) -> bool:
    options = _options(operator, "ReducerOptions")
    return options is not None and options.number("KeepDims") != 0


def _pool_config(op: str, operator: Table, problems: FirstProblem) -> PoolConfig:
    options = _options(operator, "Pool2DOptions")
    if options is None:
        raise Unreadable("it has no Pool2DOptions, so its window is unknown")
    padding = options.number("Padding")
    if padding not in PADDINGS:
        raise Unreadable(f"its padding, {padding}, is neither SAME nor VALID")
    code = options.number("FusedActivationFunction")
    activation = FUSED_ACTIVATIONS.get(code, str(code))
    if activation.lower() not in ("none", *ACTIVATIONS):
        problems.note(f"its fused activation, {activation}, is not a clamp")
    return PoolConfig(
        op,
        (options.number("FilterHeight"), options.number("FilterWidth")),
        stride=(options.number("StrideH"), options.number("StrideW")),
        padding=PADDINGS[padding],
        activation=activation if activation.lower() in ACTIVATIONS else None,
    )


def _axes(file: TfliteFile, tensor: Table) -> list[int]:
    """The axes of a reduction, from the constant that holds them."""
    stored, dtype = file.stored_bytes(tensor), _dtype(tensor)
    if dtype.kind != "i":
        raise Unreadable(f"its axes are {dtype}, not integers")
    if not stored.size and 0 not in tensor.numbers("Shape"):
        raise Unreadable("its axes are computed at run time, so they may not be the spatial ones")
    if stored.size % dtype.itemsize:
        raise Damaged(f"a reduction's axes take {stored.size} bytes, and are of type {dtype}")
    return as_list(stored.view(dtype.newbyteorder("<")))


def _shape(tensor: Table) -> Shape | None:
    """The tensor's sizes, or None if its rank is unknown. Old files record a scalar so too."""
    sizes = tensor.numbers("ShapeSignature") or tensor.numbers("Shape")
    if not sizes and not tensor.number("HasRank"):
        return None
    return tuple(None if size < 0 else size for size in sizes)


def _dtype(tensor: Table) -> np.dtype[Any]:
    code = tensor.number("Type")
    name = TYPES.get(code)
    if name is None or name in NOT_NUMPY_NUMBERS:
        raise Unreadable(
            f"tensor {tensor.string('Name')!r} has type {name or code}, which qpool lacks"
        )
    return np.dtype(name.lower())


def _describe(tensor: Table, shape: Shape, layout: str, problems: FirstProblem) -> TensorInfo:
    dtype = _dtype(tensor)
    quant = problems.attempt(_quantization, tensor) if dtype.kind in "iu" else None
    return TensorInfo(shape, dtype, layout, quant)


def _quantization(tensor: Table) -> QuantParams | None:
    table = tensor.table("Quantization")
    if table is None:
        return None
    if table.number("DetailsType"):
        raise Unreadable(f"tensor {tensor.string('Name')!r} has custom or blockwise quantization")
    scales = table.numbers("Scale")
    zero_points = table.numbers("ZeroPoint") or [0]
    if not scales:  # a table may hold only the range seen in training
        return None
    if len(scales) == len(zero_points) == 1:
        return QuantParams(scales[0], zero_points[0])
    zero_point = zero_points[0] if len(zero_points) == 1 else zero_points
    return QuantParams(scales, zero_point, axis=table.number("QuantizedDimension"))
