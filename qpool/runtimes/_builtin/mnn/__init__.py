"""MNN's Pooling operator, on the CPU backend."""

from .runtime import Mnn

__all__ = ["Mnn"]
