"""MNN's Pooling operator, on the CPU backend."""

from .runtime import Mnn, MnnArm

__all__ = ["Mnn", "MnnArm"]
