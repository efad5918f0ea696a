"""ONNX Runtime's CPU provider."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from peers.case import Array, Case, Peer, Unsupported, after


def onnxruntime(case: Case) -> Peer:
    """One NHWC node with bound input and output. Float has only the global average."""
    from onnx import helper

    layer, q, window = case.layer, case.quant, _window(case)
    contrib = partial(helper.make_node, outputs=["y"], domain="com.microsoft")
    constants = _constants(case)
    if q and layer.op == "max":
        node = contrib("NhwcMaxPool", ["x"], **window)
    elif q and layer.is_global:
        node = contrib("QLinearGlobalAveragePool", ["x", *constants], channels_last=1)
    elif q:
        node = contrib("QLinearAveragePool", ["x", *constants], channels_last=1, **window)
    elif case.kind == "float32" and layer.op == "avg" and layer.is_global:
        node = helper.make_node("ReduceMean", ["x"], ["y"], axes=(1, 2))
    else:
        raise Unsupported
    return session_peer([node], case.x, case.out, constants, case.threads)


def onnxruntime_qdq(case: Case) -> Peer:
    """An NCHW pool in float, between a dequantize and a quantize that are not fused with it."""
    from onnx import helper

    if not case.quant:
        raise Unsupported
    operator, window = "MaxPool" if case.layer.op == "max" else "AveragePool", _window(case)
    if case.layer.is_global:
        operator, window = f"Global{operator}", {}
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "in_scale", "in_zero"], ["real"]),
        helper.make_node(operator, ["real"], ["pooled"], **window),
        helper.make_node("QuantizeLinear", ["pooled", "out_scale", "out_zero"], ["y"]),
    ]
    x, out = (each.transpose(0, 3, 1, 2).copy() for each in (case.x, case.out))
    # The opset that is modelled. Up to 18, an average adds in another order.
    peer = session_peer(nodes, x, out, _constants(case), case.threads, optimizes=False, opset=21)
    return replace(peer, result=after(peer.run, lambda: out.transpose(0, 2, 3, 1)))


def _window(case: Case) -> dict[str, Any]:
    layer = case.layer
    return {"kernel_shape": layer.kernel, "strides": layer.stride, "pads": layer.pads}


def _constants(case: Case) -> dict[str, Array]:
    if not (q := case.quant):
        return {}
    types: tuple[DTypeLike, ...] = (np.float32, case.x.dtype) * 2
    return {k: np.array(v, t) for k, v, t in zip(q._fields, q, types, strict=True)}


def session_peer(
    nodes: list[Any],
    x: Array,
    out: Array,
    constants: dict[str, Array],
    threads: int = 1,
    optimizes: bool = True,
    opset: int = 17,
) -> Peer:
    """Nodes that lead from "x" to "y", which are bound to the two arrays."""
    import onnxruntime as ort
    from onnx import helper, numpy_helper

    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        "pool",
        [helper.make_tensor_value_info("x", element, x.shape)],
        [helper.make_tensor_value_info("y", element, out.shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    if not optimizes:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, x.dtype, out.shape, out.ctypes.data)
    run = partial(session._sess.run_with_iobinding, binding._iobinding, ort.RunOptions())
    return Peer(run, after(run, lambda: out), keep=(session, binding, x))
