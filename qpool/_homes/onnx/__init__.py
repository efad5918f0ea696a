"""What ONNX Runtime makes of a node of a .onnx file."""

from __future__ import annotations

from qpool._descriptions.spec import LayerSpec
from qpool._homes.layers import layer_for
from qpool._homes.result import HomeRun
from qpool.models import PoolingNode
from qpool.runtimes import Runtime

__all__ = ["as_run_by", "layer_for"]

_READERS = ("onnxruntime", "onnxruntime-arm")


def as_run_by(node: PoolingNode, spec: LayerSpec, runtime: Runtime) -> HomeRun | None:
    """How the runtime runs the node, or None if it does not read this format."""
    return HomeRun(runtime) if runtime.name in _READERS else None
