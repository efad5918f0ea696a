"""ONNX Runtime, on its CPU provider."""

from .runtime import OnnxRuntime

__all__ = ["OnnxRuntime"]
