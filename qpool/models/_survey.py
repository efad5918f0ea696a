"""All that reading a model finds."""

from __future__ import annotations

from collections import Counter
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

    @property
    def nodes_by_name(self) -> dict[str, PoolingNode]:
        """The nodes by name. Those that share a name have "#" and their `index` after it."""
        uses = Counter(node.name for node in self.nodes)
        # A subgraph's node may share both with one of the main graph, which is the one to keep.
        by_name: dict[str, PoolingNode] = {}
        for node in self.nodes:
            name = node.name if uses[node.name] == 1 else f"{node.name}#{node.index}"
            if name not in by_name or node.location.graph in ((), (0,)):
                by_name[name] = node
        return by_name
