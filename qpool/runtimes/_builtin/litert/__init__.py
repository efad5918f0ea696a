"""LiteRT (TensorFlow Lite), with and without its default delegate, and for microcontrollers."""

from .arm import LiteRtArm, LiteRtXnnpackArm
from .builtin import LiteRt
from .micro import LiteRtMicro
from .xnnpack import LiteRtXnnpack

__all__ = ["LiteRt", "LiteRtArm", "LiteRtMicro", "LiteRtXnnpack", "LiteRtXnnpackArm"]
