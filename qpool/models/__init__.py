"""The pooling nodes of .tflite and .onnx files. Reading needs the `models` extra."""

from qpool.models._formats import read
from qpool.models._node import PoolingNode

__all__ = ["PoolingNode", "read"]
