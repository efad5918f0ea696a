"""The pooling nodes of .tflite and .onnx files. Reading needs the `models` extra."""

from qpool.models._capture import capture
from qpool.models._node import NodeLocation, PoolingNode
from qpool.models._read import read, survey
from qpool.models._rescale import rescale
from qpool.models._survey import ModelSurvey

__all__ = ["ModelSurvey", "NodeLocation", "PoolingNode", "capture", "read", "rescale", "survey"]
