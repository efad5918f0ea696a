"""The pooling nodes of .tflite and .onnx files. Reading needs the `models` extra."""

import typing as _typing

from qpool._core import loading as _loading
from qpool._core.graph import Graph, Node, Tensor

if _typing.TYPE_CHECKING:
    from qpool.models._capture import capture
    from qpool.models._editing import rescale
    from qpool.models._node import ModelSurvey, NodeLocation, PoolingNode, Step
    from qpool.models._read import read, survey
else:
    __getattr__, __dir__ = _loading.lazy_names(
        __name__,
        {
            "_capture": "capture",
            "_editing": "rescale",
            "_node": "ModelSurvey NodeLocation PoolingNode Step",
            "_read": "read survey",
        },
    )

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
