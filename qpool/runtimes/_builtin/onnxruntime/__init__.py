"""ONNX Runtime, on its CPU provider: its kernels, and what a session makes of a graph."""

from .runtime import OnnxRuntime, OnnxRuntimeArm, OnnxRuntimeQdq

__all__ = ["OnnxRuntime", "OnnxRuntimeArm", "OnnxRuntimeQdq"]
