"""The layer that a model's node stands for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qpool._descriptions.arguments import as_instance
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.tensor import TensorInfo
from qpool.models import PoolingNode


@dataclass(frozen=True)
class NodeLayer:
    """The pooling that a model's node stands for, as `layer_of` gives it.

    Attributes
    ----------
    spec : LayerSpec
        The layer.
    notes : tuple of str
        What the node does besides, which the layer leaves out.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "float32")
    >>> dst = qpool.TensorInfo((1, 2, 2, 8), "int8", quant=qpool.QuantParams(0.5))
    >>> node = qpool.models.PoolingNode("pool", src, dst, qpool.PoolConfig("max", 2), is_qdq=True)
    >>> qpool.layer_of(node).notes
    ('It is pooled as floats, and quantized afterwards.',)
    """

    spec: LayerSpec
    notes: tuple[str, ...] = ()


def layer_of(node: PoolingNode) -> NodeLayer:
    """Give the layer that a model's node stands for, as `audit` and `--model` take it.

    Where only one end of a QDQ node is quantized, the layer is the pooling alone, since a
    converter leaves a lone quantize or dequantize as a step of its own.

    Parameters
    ----------
    node : PoolingNode
        One of those that `qpool.models.read` lists. It must have no `problem`.

    Returns
    -------
    NodeLayer

    Examples
    --------
    >>> src, dst = (qpool.TensorInfo((1, size, size, 8), "float32") for size in (4, 2))
    >>> node = qpool.models.PoolingNode("pool", src, dst, qpool.PoolConfig("max", 2))
    >>> qpool.layer_of(node).spec.config
    PoolConfig('max', 2)
    """
    as_instance(node, PoolingNode, "node")
    src, dst, config = node.src, node.dst, node.config
    if node.problem or not (src and dst and config):
        raise InputValueError(f"node {node.name!r} cannot be read: {node.problem}")
    bare = LayerSpec(src, config, return_indices=node.has_indices)
    reads_floats, writes_floats = src.dtype.kind == "f", dst.dtype.kind == "f"
    if not node.is_qdq or reads_floats == writes_floats:
        return NodeLayer(replace(bare, out_quant=dst.quant, out_dtype=dst.dtype))
    if reads_floats:
        return NodeLayer(bare, ("It is pooled as floats, and quantized afterwards.",))
    if config.op == "max":
        note = "Its output is left in float. It is pooled as integers, and then dequantized."
        return NodeLayer(bare, (note,))
    in_floats = replace(bare, src=TensorInfo(src.shape, dst.dtype, src.layout))
    return NodeLayer(in_floats, ("Its output is left in float, so it is pooled as floats.",))
