"""LiteRT's builtin kernels and its XNNPACK delegate."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from suite import Layer

from peers.case import Case, Peer, Unsupported, after


def _same_pads(layer: Layer) -> tuple[int, int, int, int]:
    """Return the padding of LiteRT's SAME, which must give the layer's output size."""
    totals = []
    for size, out, kernel, stride in zip(
        layer.shape[1:3], layer.out_shape[1:3], layer.kernel, layer.stride, strict=True
    ):
        if out != math.ceil(size / stride):
            raise Unsupported
        totals.append(max((out - 1) * stride + kernel - size, 0))
    rows, columns = totals
    return rows // 2, columns // 2, rows - rows // 2, columns - columns // 2


def _flatbuffer(case: Case, mean: bool) -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as fb

    layer, q = case.layer, case.quant
    element = getattr(fb.TensorType, case.x.dtype.name.upper())
    tensors = [fb.TensorT(shape=list(s), type=element) for s in (layer.shape, layer.out_shape)]
    if q:
        for tensor, (scale, zero) in zip(tensors, (q[:2], q[2:]), strict=True):
            tensor.quantization = fb.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
    buffers, op = [fb.BufferT()], fb.OperatorT(inputs=[0], outputs=[1])
    if mean:
        code, op.inputs = fb.BuiltinOperator.MEAN, [0, 2]
        buffers.append(fb.BufferT(data=np.array([1, 2], np.int32).view(np.uint8)))
        tensors.append(fb.TensorT(shape=[2], type=fb.TensorType.INT32, buffer=1))
        op.builtinOptionsType = fb.BuiltinOptions.ReducerOptions
        op.builtinOptions = fb.ReducerOptionsT(keepDims=True)
    else:
        code = getattr(
            fb.BuiltinOperator, "MAX_POOL_2D" if layer.op == "max" else "AVERAGE_POOL_2D"
        )
        op.builtinOptionsType = fb.BuiltinOptions.Pool2DOptions
        op.builtinOptions = pool = fb.Pool2DOptionsT()
        pool.padding = fb.Padding.SAME if any(layer.pads) else fb.Padding.VALID
        pool.filterHeight, pool.filterWidth = layer.kernel
        pool.strideH, pool.strideW = layer.stride
    model = fb.ModelT(
        version=3,
        operatorCodes=[fb.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[fb.SubGraphT(tensors=tensors, inputs=[0], outputs=[1], operators=[op])],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@contextmanager
def _quiet_stderr() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def litert(case: Case, xnnpack: bool, mean: bool) -> Peer:
    """A one-op model whose input is already in the arena; ``mean`` uses the MEAN op."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    layer = case.layer
    is_global_average = layer.op == "avg" and layer.is_global
    possible = is_global_average if mean else not case.requantizes
    if case.kind == "int32" or not possible:
        raise Unsupported
    pads = _same_pads(layer) if any(layer.pads) else None
    resolver = (
        OpResolverType.BUILTIN if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    with _quiet_stderr():
        interpreter = Interpreter(
            model_content=_flatbuffer(case, mean),
            num_threads=case.threads,
            experimental_op_resolver_type=resolver,
        )
        interpreter.allocate_tensors()
    if xnnpack and all(op["op_name"] != "DELEGATE" for op in interpreter._get_ops_details()):
        raise Unsupported
    interpreter.set_tensor(0, case.x)
    run = interpreter._interpreter.Invoke
    return Peer(run, after(run, lambda: interpreter.get_tensor(1)), pads, keep=interpreter)
