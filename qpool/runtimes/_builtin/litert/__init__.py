"""LiteRT (TensorFlow Lite), with and without its default delegate."""

from .builtin import LiteRt
from .xnnpack import LiteRtXnnpack

__all__ = ["LiteRt", "LiteRtXnnpack"]
