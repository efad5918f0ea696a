"""A pooling node, whichever format it came from."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from qpool._core.config import PoolConfig
from qpool._core.tensor import TensorInfo


@dataclass(frozen=True)
class NodeLocation:
    """Where a pooling node is in its file.

    Attributes
    ----------
    graph : tuple of int and str
        The way to the graph that holds it. In a TFLite file this is the subgraph's number. In an
        ONNX file it is empty for the main graph, and each step inward adds two entries: the
        position of a node, and then the name of its attribute that holds a graph, or the name of
        the local function that it calls.
    positions : tuple of int
        The positions, in that graph's list of operators, of all that lie between the node's
        `input` and its `output`, in rising order.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (float[1, 8, 7, 7] x) => (y) { r = Relu (x)  y = GlobalMaxPool (r) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "head.onnx")
    >>> qpool.models.read("head.onnx")[0].location
    NodeLocation(graph=(), positions=(1,))
    """

    graph: tuple[int | str, ...] = ()
    positions: tuple[int, ...] = ()


@dataclass(frozen=True)
class PoolingNode:
    """One pooling operator of a model file, as `read` lists it.

    `src`, `config` and `dst` are what `qpool.validate` takes. Reading does not judge whether the
    layer is valid.

    Attributes
    ----------
    name : str
        The node's name, or else that of its output.
    src, dst : TensorInfo or None
        Its input and its output, in the file's layout. A dynamic size is None.
    config : PoolConfig or None
        Its operation and its window.
    problem : str or None
        None if the node was read in full. Otherwise it says why not, and `src`, `dst` and `config`
        are filled as far as they are known.
    index : int
        Its position in its own graph's list of operators.
    operator : str
        The format's name for it, such as "MaxPool" or "MAX_POOL_2D".
    input, output : str
        The names of the tensors that `src` and `dst` describe.
    is_qdq : bool
        Whether it runs on floats, after a DequantizeLinear or before a QuantizeLinear. `src` and
        `dst` then describe the integer tensors beyond those.
    has_indices : bool
        Whether the model uses the indices of a MaxPool.
    notes : tuple of str
        What the reader made of its spelling and its neighbours, in plain words.
    location : NodeLocation
        Where it is in its file.
    details : hashable
        The facts of its graph that decide how its format's own runtime runs it. The content is
        private, but two nodes with equal `src`, `dst`, `config` and `details` fare alike.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (float[1, 8, 7, 7] x) => (y) { y = GlobalLpPool <p = 3> (x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "head.onnx")
    >>> (node,) = qpool.models.read("head.onnx")
    >>> node.operator, node.src.shape, node.config
    ('GlobalLpPool', (1, 8, 7, 7), None)
    >>> node.problem
    'it takes the norm with p=3, and qpool has only p=2'
    """

    name: str
    src: TensorInfo | None = None
    dst: TensorInfo | None = None
    config: PoolConfig | None = None
    problem: str | None = None
    index: int = 0
    operator: str = ""
    input: str = ""
    output: str = ""
    is_qdq: bool = False
    has_indices: bool = False
    notes: tuple[str, ...] = ()
    location: NodeLocation = field(default=NodeLocation(), compare=False)
    details: Hashable = field(default=None, compare=False, repr=False)
