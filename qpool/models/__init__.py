"""The pooling nodes of .tflite and .onnx files. Reading needs the `models` extra."""

from qpool.models._node import PoolingNode
from qpool.models._read import read

__all__ = ["PoolingNode", "read"]
