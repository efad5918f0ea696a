"""ExecuTorch 1.4.1: its XNNPACK partitioner, and the limits of its back ends for Arm."""

from .runtime import ExecuTorch

__all__ = ["ExecuTorch"]
