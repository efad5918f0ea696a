"""The pooling nodes of .tflite and .onnx files. Reading needs the `models` extra."""

from qpool._core.graph import Graph, Node, Tensor
from qpool.models._capture import capture
from qpool.models._editing import rescale
from qpool.models._node import ModelSurvey, NodeLocation, PoolingNode, Step
from qpool.models._read import read, survey

__all__ = [
    "Graph",
    "ModelSurvey",
    "Node",
    "NodeLocation",
    "PoolingNode",
    "Step",
    "Tensor",
    "capture",
    "read",
    "rescale",
    "survey",
]
