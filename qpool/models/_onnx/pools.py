"""Pools that are spelled as a pooling operator."""

from __future__ import annotations

import onnx_ir as ir

from qpool._core.config import PoolConfig
from qpool.models._onnx.configs import has_channels_last, pool_config
from qpool.models._onnx.graph import attributes_of, is_used, shape_of
from qpool.models._onnx.spelling import Spelling
from qpool.models._problems import FirstProblem
from qpool.models._shapes import Shape


def read_pool(node: ir.Node, x: ir.Value, y: ir.Value) -> Spelling:
    """The pool of a node whose operator is in `configs.POOLS`."""
    problems = FirstProblem()
    config = problems.attempt(pool_config, node)
    shape = shape_of(x)
    if shape is None:
        shape = _shape_of_unknown_sizes(y, config)
    has_indices = node.op_type == "MaxPool" and any(map(is_used, node.outputs[1:]))
    if has_indices and attributes_of(node).get("storage_order"):
        problems.note("its indices are in column-major order, and qpool's are row-major")
    return Spelling(
        node,
        (node,),
        x,
        y,
        config,
        shape,
        channels_last=has_channels_last(node),
        has_indices=has_indices,
        problem=problems.message,
    )


def _shape_of_unknown_sizes(y: ir.Value, config: PoolConfig | None) -> Shape | None:
    """A stand-in for an input's shape, with the rank that the kernel or the output implies."""
    if config and isinstance(config.kernel, tuple):
        return (None,) * (2 + len(config.kernel))
    out_shape = shape_of(y)
    return (None,) * len(out_shape) if out_shape else None
