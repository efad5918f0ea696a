"""Parts of a graph that are pools or may hold them, and that qpool cannot describe."""

from __future__ import annotations

import onnx_ir as ir

from qpool.models._onnx.configs import QONNX_CHANNELS_LAST, has_channels_last
from qpool.models._onnx.graph import (
    MICROSOFT,
    attributes_of,
    input_of,
    operator_of,
    shape_of,
    size_of,
)
from qpool.models._onnx.spelling import Spelling, operands
from qpool.models._problems import is_named_as_pool, unknown_operator

# Each holds a whole graph that was compiled for an accelerator.
COMPILED = ("EPContext", "Snpe")
# The pools of these domains all have "pool" in their names.
KNOWN_DOMAINS = (
    *("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training"),
    *(MICROSOFT, f"{MICROSOFT}.nchwc", "com.ms.internal.nhwc", QONNX_CHANNELS_LAST),
)
# These stand in ONNX's own domain, and run code that is not in the graph.
ESCAPES = ("ATen", "PythonOp")
# An operator with one of these in its name has another reason to change a shape.
OTHER_JOBS = ("conv", "matmul", "gemm", "attention", "im2col", "unpool")
IMAGE_RANK = 4
# What PyTorch's exporter puts between gathering an adaptive pool's windows and dividing their sums.
ADAPTIVE_STEPS = ("Transpose", "Where", "Gather", "Add", "QuantizeLinear", "DequantizeLinear")
ADAPTIVE_ENDS = ("ReduceMean", "Div")


def label_of(node: ir.Node) -> str:
    """The operator's name. PyTorch exports one that ONNX lacks as ATen, named in an attribute."""
    inner = attributes_of(node).get("operator") if node.op_type == "ATen" else None
    return f"ATen {inner}" if isinstance(inner, str) else operator_of(node)


def has_pool_in_name(node: ir.Node) -> bool:
    return is_named_as_pool(label_of(node) if node.op_type == "ATen" else node.op_type)


def read_region(node: ir.Node) -> Spelling | None:
    """The region that starts with this node, if it may pool. It always has a `problem`."""
    if not (ends := operands(node)):
        return None
    x, y = ends
    if operator_of(node) == "GatherND":
        return _gathered_pool(node, x)
    is_unknown = node.domain not in KNOWN_DOMAINS or node.op_type in ESCAPES
    if has_pool_in_name(node):
        problem = unknown_operator(label_of(node))
    elif node.op_type in COMPILED:
        problem = (
            f"{node.op_type} holds a compiled graph, whose pools qpool cannot see: "
            "give the model as it was before it was compiled"
        )
    elif is_unknown and _may_shrink_a_plane(node, x, y):
        problem = f"qpool does not know {label_of(node)}, which may shrink a plane by pooling it"
    else:
        return None
    channels_last = has_channels_last(node)
    return Spelling(node, (node,), x, y, None, shape_of(x), channels_last, problem=problem)


def _may_shrink_a_plane(node: ir.Node, x: ir.Value, y: ir.Value) -> bool:
    """Whether the output is smaller than the input, or the input is an image and it may be."""
    before, after = shape_of(x), shape_of(y)
    is_weight = x.is_initializer()
    if is_weight or any(word in label_of(node).lower() for word in OTHER_JOBS):
        return False
    if before is None or len(before) < IMAGE_RANK - 1:
        return False
    if after is None:
        return len(before) >= IMAGE_RANK
    if len(after) != len(before):
        sizes = size_of(x), size_of(y)
        return len(after) < len(before) and (None in sizes or sizes[0] != sizes[1])
    for old, new in zip(before[1:], after[1:], strict=True):
        if old is not None and new is not None:
            if new < old:
                return True
        elif old != new and len(before) >= IMAGE_RANK:
            return True
    return False


def _gathered_pool(gather: ir.Node, data: ir.Value) -> Spelling | None:
    """The nodes that PyTorch exports for an adaptive average whose sizes do not divide.

    The indices have two axes for each spatial one: the outputs, and the cells of each window.
    """
    indices = shape_of(input_of(gather, 1))
    if not indices or indices[-1] not in (1, 2, 3) or len(indices) != 2 * (indices[-1] or 0) + 1:
        return None
    steps = [gather]
    inside = {gather.outputs[0]}
    for step in steps:
        for node in step.outputs[0].consumers():
            if not operands(node) or node.outputs[0] in inside:
                continue
            if node.op_type in ADAPTIVE_ENDS:
                return _adaptive_pool([*steps, node], data)
            awaits_an_addend = node.op_type == "Add" and not inside.issuperset(node.inputs)
            if node.op_type in ADAPTIVE_STEPS and not awaits_an_addend:
                steps.append(node)
                inside.add(node.outputs[0])
    return None


def _adaptive_pool(steps: list[ir.Node], data: ir.Value) -> Spelling:
    gather, x = steps[0], data
    before = data.producer()
    if before and before.op_type == "Transpose" and (ends := operands(before)):
        steps, x = [before, *steps], ends[0]
    problem = (
        "it is an adaptive average whose sizes do not divide, which PyTorch exports as gathers: "
        "no runtime sees a pool here"
    )
    return Spelling(
        gather, tuple(steps), x, steps[-1].outputs[0], None, shape_of(x), problem=problem
    )
