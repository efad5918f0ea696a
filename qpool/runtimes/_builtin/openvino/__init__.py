"""OpenVINO's CPU plugin, given an ONNX model."""

from .runtime import OpenVino

__all__ = ["OpenVino"]
