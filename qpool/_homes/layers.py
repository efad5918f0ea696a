"""The layer that a node stands for, by the rules that hold for every format."""

from __future__ import annotations

from dataclasses import replace

from qpool._core.layer import LayerSpec
from qpool._core.tensor import TensorInfo
from qpool.models import PoolingNode


def layer_for(node: PoolingNode) -> tuple[LayerSpec, tuple[str, ...]]:
    """The layer of a node that was read in full, and notes on what the layer leaves out."""
    src, dst, config = node.src, node.dst, node.config
    assert src is not None
    assert dst is not None
    assert config is not None
    bare = LayerSpec(src, config, return_indices=node.has_indices)
    reads_floats, writes_floats = src.dtype.kind == "f", dst.dtype.kind == "f"
    if not node.is_qdq or reads_floats == writes_floats:
        return replace(bare, out_quant=dst.quant, out_dtype=dst.dtype), ()
    if reads_floats:
        return bare, ("It is pooled as floats, and quantized afterwards.",)
    if config.op == "max":
        note = "Its output is left in float. It is pooled as integers, and then dequantized."
        return bare, (note,)
    in_floats = replace(bare, src=TensorInfo(src.shape, dst.dtype, src.layout))
    return in_floats, ("Its output is left in float, so it is pooled as floats.",)
