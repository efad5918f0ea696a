"""MNN's Pooling operator, on the CPU backend."""

from .arm import MnnArm
from .runtime import Mnn

__all__ = ["Mnn", "MnnArm"]
