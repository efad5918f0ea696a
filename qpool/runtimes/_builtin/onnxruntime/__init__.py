"""ONNX Runtime, on its CPU provider."""

from .arm import OnnxRuntimeArm
from .qdq import OnnxRuntimeQdq
from .runtime import OnnxRuntime

__all__ = ["OnnxRuntime", "OnnxRuntimeArm", "OnnxRuntimeQdq"]
