"""OpenVINO's CPU plugin."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from peers.case import Case, Peer, Unsupported, after


@cache
def _openvino_core() -> Any:
    import openvino as ov

    return ov.Core()


def openvino(case: Case) -> Peer:
    """Transpose, pool, transpose, used only if the compiler removes both transposes."""
    import openvino as ov
    from openvino import opset1 as ops

    layer = case.layer
    if case.requantizes:
        raise Unsupported
    parameter = ops.parameter(layer.shape, case.x.dtype)
    nchw = ops.transpose(parameter, np.array([0, 3, 1, 2]))
    window = (layer.stride, layer.pads[:2], layer.pads[2:], layer.kernel)
    pooled = ops.max_pool(nchw, *window) if layer.op == "max" else ops.avg_pool(nchw, *window, True)
    model = ov.Model([ops.transpose(pooled, np.array([0, 2, 3, 1]))], [parameter])
    config = {
        "INFERENCE_NUM_THREADS": case.threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    compiled = _openvino_core().compile_model(model, "CPU", config)
    for node in compiled.get_runtime_model().get_ops():
        if node.get_rt_info()["layerType"].astype(str) in ("Transpose", "Convert"):
            raise Unsupported
    request = compiled.create_infer_request()
    request.set_input_tensor(ov.Tensor(case.x, shared_memory=True))
    request.set_output_tensor(ov.Tensor(case.out, shared_memory=True))
    run = partial(ov._pyopenvino.InferRequest.infer, request, {}, True, False)
    return Peer(run, after(run, lambda: case.out), keep=compiled)
