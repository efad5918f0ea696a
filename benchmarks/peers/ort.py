"""ONNX Runtime's CPU provider."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from peers.case import Case, Peer, Unsupported, after


def onnxruntime(case: Case) -> Peer:
    """One NHWC node with bound input and output. Float has only the global average."""
    import onnxruntime as ort
    from onnx import helper, numpy_helper

    layer, q, dtype = case.layer, case.quant, case.x.dtype
    window: dict[str, Any] = {
        "kernel_shape": layer.kernel,
        "strides": layer.stride,
        "pads": layer.pads,
    }
    contrib = partial(helper.make_node, outputs=["y"], domain="com.microsoft")
    constants = {}
    if q and layer.op == "max":
        node = contrib("NhwcMaxPool", ["x"], **window)
    elif q:
        types: tuple[DTypeLike, ...] = (np.float32, dtype, np.float32, dtype)
        constants = {k: np.array(v, t) for k, v, t in zip(q._fields, q, types, strict=True)}
        if layer.is_global:
            node = contrib("QLinearGlobalAveragePool", ["x", *constants], channels_last=1)
        else:
            node = contrib("QLinearAveragePool", ["x", *constants], channels_last=1, **window)
    elif case.kind == "float32" and layer.op == "avg" and layer.is_global:
        node = helper.make_node("ReduceMean", ["x"], ["y"], axes=(1, 2))
    else:
        raise Unsupported
    element = helper.np_dtype_to_tensor_dtype(dtype)
    graph = helper.make_graph(
        [node],
        layer.name,
        [helper.make_tensor_value_info("x", element, layer.shape)],
        [helper.make_tensor_value_info("y", element, layer.out_shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = case.threads, 1
    options.log_severity_level = 3
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, dtype, layer.shape, case.x.ctypes.data)
    binding.bind_output("y", "cpu", 0, dtype, layer.out_shape, case.out.ctypes.data)
    run = partial(session._sess.run_with_iobinding, binding._iobinding, ort.RunOptions())
    return Peer(run, after(run, lambda: case.out), keep=(session, binding))
