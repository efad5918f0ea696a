"""What ONNX Runtime and OpenVINO make of a pooling node of an ONNX file."""

from __future__ import annotations

from dataclasses import replace

from qpool._core.layer import LayerSpec
from qpool._core.tensor import QuantParams, TensorInfo, zero_points_of
from qpool._homes import layers
from qpool._homes.onnx.openvino import run_by_openvino
from qpool._homes.onnx.session import Session
from qpool._homes.result import HomeRun
from qpool.models import PoolingNode
from qpool.models._onnx.surroundings import Surroundings
from qpool.runtimes import Runtime
from qpool.runtimes._builtin.onnxruntime import OnnxRuntime, OnnxRuntimeArm, OnnxRuntimeQdq
from qpool.runtimes._builtin.openvino import OpenVino

_UINT16_TO_INT16 = -(2**15)


def layer_for(node: PoolingNode) -> tuple[LayerSpec, tuple[str, ...]]:
    """The node's layer, and notes on it. Quantized uint16, which qpool lacks, becomes int16."""
    src, dst = _as_signed(node.src), _as_signed(node.dst)
    spec, notes = layers.layer_for(replace(node, src=src, dst=dst))
    if spec.is_integer and (src, dst) != (node.src, node.dst):
        notes += ("Its uint16 is taken as int16, with values and zero points 32768 lower.",)
    return spec, notes


def as_run_by(node: PoolingNode, spec: LayerSpec, runtime: Runtime) -> HomeRun | None:
    """How a runtime runs the node with its neighbours, or None if it does not read ONNX."""
    around = node.details
    if not isinstance(around, Surroundings):  # a node that no file gave
        return None
    # A user's subclass may have other kernels, and gets the converter's layer.
    if type(runtime) is OpenVino:
        return run_by_openvino(runtime, around, spec)
    if type(runtime) not in (OnnxRuntime, OnnxRuntimeArm, OnnxRuntimeQdq):
        return None
    assert isinstance(runtime, OnnxRuntime)
    session = Session(runtime, around, spec)
    return HomeRun(session, session.notes)


def _as_signed(tensor: TensorInfo | None) -> TensorInfo | None:
    if tensor is None or tensor.quant is None or tensor.dtype != "uint16":
        return tensor
    quant = tensor.quant
    lowered = [zero_point + _UINT16_TO_INT16 for zero_point in zero_points_of(quant)]
    signed = QuantParams(
        quant.scale, lowered[0] if quant.axis is None else lowered, axis=quant.axis
    )
    return TensorInfo(tensor.shape, "int16", tensor.layout, signed)
