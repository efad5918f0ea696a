"""What OpenVINO runs for a node of an ONNX or a TFLite file.

Its rewrites move a pool onto integers only in a plain chain of ONNX operators. Elsewhere the pool
may stay in float, so only bounds are claimed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qpool.models import PoolingNode
from qpool.runtimes import (
    FloatPool,
    KernelPath,
    Lowering,
    Problems,
    Reduce,
    Runtime,
    Transpose,
    checks,
    defects,
)

_MOVES = ("identity", "reshape")


def lowerings(runtime: Runtime, node: PoolingNode) -> list[Lowering]:
    spec, pool = node.spec, node.steps[0].operator
    if unknown := _unmodelled(node):
        return [Lowering((), [defects.not_modelled(runtime, unknown)])]
    if not spec.is_integer and (pool.kind != "pool" or spec.src.layout.endswith("C")):
        return [Lowering(())]
    if not spec.is_integer or (_is_in_plain_chain(node) and pool.kind == "pool"):
        return [Lowering(node.as_one_pool())]
    if spec.config.op == "max":
        return [Lowering((), notes=[f"{runtime.name} takes the maximum of the stored values."])]
    note = f"{runtime.name} may pool the integers, or floats."
    ways: list[Sequence[Any]] = [_on_integers(node), node.as_one_pool(partial(_InFloat, runtime))]
    return [Lowering(ops, notes=[note]) for ops in ways]


def _on_integers(node: PoolingNode) -> list[Transpose | Reduce]:
    """The node as the average pool that it may become, channels first."""
    spec = node.spec
    layout = "NC" + spec.src.layout.replace("N", "").replace("C", "")
    return [Transpose(layout), replace(Reduce.of(spec), config=replace(spec.config, op="avg"))]


def _unmodelled(node: PoolingNode) -> str | None:
    spec, pool = node.spec, node.steps[0].operator
    assert node.graph
    if node.pad:
        return "a Pad before a pool, which it may fold"
    if not spec.is_integer:
        is_plain = spec.src.dtype == "float32" or (
            pool.kind == "pool" and node.graph.format == "onnx"
        )
        is_known = is_plain and spec.config.op != "rms" and not spec.return_indices
        return (
            None
            if is_known or (is_plain and node.graph.format == "onnx")
            else f"this {pool.operator}"
        )
    if node.graph.format == "onnx" and not node.is_qdq:
        return f"{pool.operator} of integers with no DequantizeLinear before it"
    is_of_bytes = spec.src.dtype == spec.result_dtype and spec.src.dtype.itemsize == 1
    is_per_tensor = all(q and q.axis is None for q in (spec.src.quant, spec.out_quant))
    if _is_alone(node):
        return None
    if not (is_of_bytes and is_per_tensor) or pool.x.dtype == "float16" or node.gain:
        return "a pool that lacks one 8-bit dtype, or one float32 scale, at both ends"
    others = [
        each for each in node.operators if each.kind not in (*_MOVES, "quantize", "dequantize")
    ]
    if others != [pool] or spec.config.op not in ("max", "avg", "mean") or spec.config.activation:
        return f"{', then '.join(each.operator for each in others)} between integers"
    if _is_in_plain_chain(node):
        return None
    if spec.config.op == "max" and spec.src.quant != spec.out_quant:
        return "a max with two scales at a branch"
    if spec.config.ceil_mode or (spec.config.count_include_pad and _is_padded(spec.config.padding)):
        return "an average that counts padding, or has ceil_mode, at a branch"
    return None


def _is_padded(padding: Any) -> bool:
    return padding != "valid" if isinstance(padding, str) else bool(np.any(padding))


def _is_alone(node: PoolingNode) -> bool:
    """Whether a dequantize, a float32 pool and a quantize are the whole graph."""
    assert node.graph
    kinds = [each.kind for each in node.graph.nodes if each.kind != "identity"]
    is_whole = kinds == ["dequantize", "pool", "quantize"] and len(node.graph.outputs) == 1
    return is_whole and node.graph.format == "onnx" and node.steps[0].dtype == "float32"


def _is_in_plain_chain(node: PoolingNode) -> bool:
    """Whether an ONNX pool alone reads its input, and its result goes to no Concat."""
    graph, first, last = node.graph, node.operators[0], node.operators[-1]
    assert graph
    if graph.format != "onnx":
        return False
    quantize = graph.producer(first.x)
    tensors = [each.x for each in filter(None, [quantize, *node.operators])]
    is_unshared = all(len(graph.readers(x)) == 1 and not graph.is_output(x) for x in tensors)
    later = (
        each for user in graph.readers(last.y) for y in user.outputs for each in graph.readers(y)
    )
    return is_unshared and not any(each.operator == "Concat" for each in later)


class _InFloat(KernelPath):
    """A float pool, and a FakeQuantize that multiplies by the scale's reciprocal."""

    def refusals(self) -> Problems:
        return checks.standard_refusals(self.layer)

    def arithmetic(self) -> FloatPool:
        return FloatPool(
            None,
            quantize=("divide", "reciprocal", "reciprocal-fused"),
            dequantize=("subtract-first", "scale-first"),
            is_exact=False,
        )
