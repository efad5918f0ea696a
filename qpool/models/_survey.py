"""All that reading a model finds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from qpool.models._node import PoolingNode


@dataclass(frozen=True)
class ModelSurvey:
    """A model's pooling nodes, and a count of the reductions that were passed over.

    Attributes
    ----------
    format : {"onnx", "tflite"}
        The model's format.
    nodes : tuple of PoolingNode
        What `read` lists.
    other_reductions : int
        How many means, maxima and sums are not pools, such as a layer normalization's.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (float[N, 8, 7, 7] x) => (y) { y = GlobalAveragePool (x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "head.onnx")
    >>> found = qpool.models.survey("head.onnx")
    >>> found.format, len(found.nodes), found.other_reductions
    ('onnx', 1, 0)
    """

    format: Literal["onnx", "tflite"]
    nodes: tuple[PoolingNode, ...]
    other_reductions: int = 0
