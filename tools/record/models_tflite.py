"""Turns a case into a one-operator .tflite model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from corpus import Case
from geometry import spatial, window

POOLS = {"avg": "AVERAGE_POOL_2D", "max": "MAX_POOL_2D", "l2": "L2_POOL_2D"}
REDUCTIONS = {"mean": "MEAN", "max": "REDUCE_MAX"}


def is_reduction(case: Case) -> bool:
    """MEAN, or REDUCE_MAX, for which a global `max` without `keep_dims` stands."""
    return case["op"] == "mean" or not case.get("keep_dims", True)


def output_shape(case: Case) -> list[int]:
    """`out_shape`, or else what LiteRT infers. A size that makes no sense is 0."""
    if "out_shape" in case:
        return case["out_shape"]
    batch, _, _, channels = case["shape"]
    if is_reduction(case):
        return [batch, 1, 1, channels] if case.get("keep_dims", True) else [batch, channels]
    kernel, stride, _ = window(case)
    sizes = []
    for size, length, step in zip(spatial(case), kernel, stride, strict=True):
        room = size - 1 if case["padding"] == "same" else size - length
        sizes.append(max(room // step + 1, 0) if length > 0 and step > 0 else 0)
    return [batch, *sizes, channels]


def with_pooled_axes(shape: Sequence[int]) -> list[int]:
    """An output's shape as a corpus stores it: N x C becomes N x 1 x 1 x C."""
    return [shape[0], 1, 1, shape[1]] if len(shape) == 2 else list(shape)


def tensor(
    name: str, shape: list[int], dtype: str, quant: list[Any] | None, buffer: int = 0
) -> Any:
    result = schema.TensorT()
    result.shape, result.buffer, result.name = shape, buffer, name
    result.type = getattr(schema.TensorType, dtype.upper())
    if quant:
        result.quantization = schema.QuantizationParametersT()
        scale, zero_point = quant
        result.quantization.scale, result.quantization.zeroPoint = [scale], [zero_point]
    return result


def one_operator_model(name: str, options: Any, tensors: list[Any], constant: bytes = b"") -> bytes:
    """The first tensor is the input and the last the output; buffer 1 holds `constant`."""
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
    operator = schema.OperatorT()
    operator.inputs, operator.outputs = list(range(len(tensors) - 1)), [len(tensors) - 1]
    operator.builtinOptions = options
    operator.builtinOptionsType = getattr(
        schema.BuiltinOptions, type(options).__name__.removesuffix("T")
    )
    graph = schema.SubGraphT()
    graph.tensors, graph.operators = tensors, [operator]
    graph.inputs, graph.outputs = [0], operator.outputs
    model = schema.ModelT()
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [graph]
    model.buffers = [schema.BufferT(), schema.BufferT()]
    model.buffers[1].data = np.frombuffer(constant, np.uint8)
    builder = flatbuffers.Builder(512)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def build(case: Case, stored_shape: list[int]) -> bytes:
    """The model, with `stored_shape` as its output's shape."""
    x = tensor("x", case["shape"], case["dtype"], case["quant"])
    out_dtype = case.get("out_dtype", case["dtype"])
    y = tensor("y", stored_shape, out_dtype, case["out_quant"] or case["quant"])
    if is_reduction(case):
        options = schema.ReducerOptionsT()
        options.keepDims = case.get("keep_dims", True)
        axes = tensor("axes", [2], "int32", None, buffer=1)
        height_and_width = np.array([1, 2], "<i4").tobytes()
        return one_operator_model(REDUCTIONS[case["op"]], options, [x, axes, y], height_and_width)
    kernel, stride, _ = window(case)
    options = schema.Pool2DOptionsT()
    options.filterHeight, options.filterWidth = kernel
    options.strideH, options.strideW = stride
    options.padding = getattr(schema.Padding, case["padding"].upper())
    activation = case.get("activation", "none").upper()
    options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
    return one_operator_model(POOLS[case["op"]], options, [x, y])
