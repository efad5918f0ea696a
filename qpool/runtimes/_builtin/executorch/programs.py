"""What XnnpackPartitioner makes of a .pt2 node. It goes by how each call is written."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from qpool.models import Graph, Node, PoolingNode
from qpool.runtimes import Lowering, Problems, Runtime, defects

from .kernels import (
    USE_INT8,
    Delegated,
    DelegatedIntegers,
    Portable,
    does_not_load,
    does_not_lower,
    missing_stride,
    no_adaptive_max,
    takes_average,
    uint8_faults,
)

_IMAGE_RANK = len("NCHW")
_LISTS = ("kernel_size", "stride", "padding", "dilation")


def lower_node(runtime: Runtime, node: PoolingNode) -> Lowering:
    graph, call = node.graph, node.steps[0].operator
    assert graph
    kernel = _kernel(graph, call)
    problems = [
        *_call_faults(runtime, call, kernel),
        *_pad_faults(runtime, graph, call),
        *_dtype_faults(runtime, graph, node),
        *_order_faults(runtime, graph, call, kernel),
    ]
    if any(problem.severity == "error" for problem in problems):
        return Lowering((), problems)
    if node.gain or len(node.steps) > 1:  # float operators, whose roundings are only bounded
        *_, any_order = Runtime.lower(runtime, node)
        return Lowering(any_order.ops, [*problems, *any_order.problems], [Portable.note])
    return Lowering(node.as_one_pool(partial(kernel, runtime)), problems, [kernel.note])


def _kernel(graph: Graph, call: Node) -> type[Portable]:
    """Choose the kernel. XNNPACK works in integers only right between two conversions."""
    config, name = call.config, call.operator.removeprefix("aten.")
    assert config
    quantized = DelegatedIntegers if _is_between_conversions(graph, call) else Delegated
    if name == "max_pool2d":
        assert isinstance(config.kernel, tuple)
        assert isinstance(config.stride, tuple)
        is_dense = all(map(int.__le__, config.stride, config.kernel))
        is_dynamic_ceil = config.ceil_mode and None in (call.x.shape or ())
        return quantized if is_dense and not is_dynamic_ceil else Portable
    if name in ("avg_pool1d", "avg_pool2d"):
        assert isinstance(config.kernel, tuple)
        return Delegated if takes_average(config, math.prod(config.kernel)) else Portable
    if name == "adaptive_avg_pool1d" and config.kernel == "global" and not call.is_unbatched:
        return Delegated
    is_plane_mean = name == "mean" and call.axes == (2, 3) and not call.attributes.get("dtype")
    is_to_one = name == "adaptive_avg_pool2d" and config.kernel == "global"
    if (is_plane_mean or is_to_one) and config.keep_dims and call.x.rank == _IMAGE_RANK:
        # With the channels last, the adaptive pool decomposes into a mean and a change of strides.
        return Delegated if is_to_one and call.x.is_channels_last else quantized
    return Portable


def _call_faults(runtime: Runtime, call: Node, kernel: type[Portable]) -> Problems:
    """List the calls that the partitioner trips over, though PyTorch takes them."""
    name, written = call.operator.removeprefix("aten."), call.attributes
    if "adaptive_max" in name:
        yield no_adaptive_max(runtime)
    if name not in ("max_pool2d", "avg_pool2d"):
        return
    is_delegated = kernel is not Portable
    if not written.get("stride") and (is_delegated or name == "max_pool2d"):
        yield missing_stride(runtime, call)
        return
    # The partitioner reads these of every call, and the delegate reads the rest.
    read = ["kernel_size"]
    if name == "max_pool2d":  # it stops at a first stride that is too long
        read = [*read, "stride"] if written["stride"][0] <= written["kernel_size"][0] else []
    for option in _LISTS if is_delegated else read:
        if len(sizes := list(written.get(option) or ())) == 1:
            hint = f"Pass {option}={sizes[0]}, or a size for each axis."
            yield does_not_lower(runtime, f"{name} with a {option} of one entry", hint)
    if is_delegated and call.is_unbatched:
        hint = "Pool x.unsqueeze(0), and squeeze the result."
        yield does_not_lower(runtime, f"{name} of an input with no batch axis", hint)


def _pad_faults(runtime: Runtime, graph: Graph, call: Node) -> Problems:
    reshape = graph.producer(call.x, "reshape")
    pad = graph.producer((reshape or call).x, "pad")
    if pad is None or pad.constant is None or min(map(min, pad.widths), default=0) < 0:
        return
    own_padding = "Give the pool its own padding= in place of F.pad"
    if math.isinf(pad.constant):
        hint = f"{own_padding}, or pad with a finite value."
        yield does_not_lower(runtime, f"a pad of {pad.constant}", hint)
    elif graph.producer(pad.x, "dequantize"):
        hint = f"{own_padding}, or annotate the pad so that a quantize follows it."
        yield does_not_load(runtime, "a pad between a dequantize and a float pool", hint)


def _dtype_faults(runtime: Runtime, graph: Graph, node: PoolingNode) -> Problems:
    """List the faults of the pool's integers in the delegate of an operator next to it."""
    first, last = node.operators[0], node.operators[-1]
    neighbours: list[tuple[Node, Node | None]] = []
    if first.kind == "dequantize" and (quantize := graph.producer(first.x, "quantize")):
        clamp = graph.producer(quantize.x, "clamp")
        neighbours.append((quantize, clamp and graph.producer(clamp.x, "layer")))
        neighbours.append((quantize, graph.producer(quantize.x)))
    if last.kind == "quantize":
        neighbours += [(dq, each) for dq in graph.readers(last.y) for each in graph.readers(dq.y)]
    for conversion, neighbour in neighbours:
        if not (neighbour and conversion.quant and graph.producer(neighbour.x, "dequantize")):
            continue
        is_elementwise = neighbour.kind in ("clamp", "add", "multiply")
        has_weights = "conv" in neighbour.operator or "linear" in neighbour.operator
        if not (has_weights or (is_elementwise and _is_between_conversions(graph, neighbour))):
            continue
        dtype = (conversion.y if conversion.kind == "quantize" else conversion.x).dtype
        if dtype == "uint8":
            clamp = graph.only_reader(neighbour.y, "clamp")
            ends = graph.producer(neighbour.x), graph.only_reader((clamp or neighbour).y)
            zero_points = [np.max(end.quant.zero_point) for end in ends if end and end.quant]
            yield from uint8_faults(runtime, int(max(zero_points, default=0)))
        elif dtype == "int16":
            yield does_not_lower(runtime, f"the int16 {neighbour.operator} next to it", USE_INT8)


def _is_between_conversions(graph: Graph, node: Node) -> bool:
    return bool(graph.producer(node.x, "dequantize") and graph.only_reader(node.y, "quantize"))


def _order_faults(runtime: Runtime, graph: Graph, call: Node, kernel: type[Portable]) -> Problems:
    """List the faults of a portable kernel on a channels-last tensor."""
    if kernel is not Portable or not call.x.is_channels_last:
        return
    name, hint = call.operator.removeprefix("aten."), "Pool x.contiguous()."
    if name == "amax":
        yield does_not_load(runtime, "amax of a channels-last tensor", hint)
    elif "avg_pool2d" in name and (reader := _delegate_of_images(graph, call)):
        # The delegate takes the axes in another order, and fails once it sees the wrong sizes.
        what = f"a channels-last {name} before a delegated {reader.operator.removeprefix('aten.')}"
        _, channels, height, width = call.y.shape or ()
        may_run = channels == height == width or height == width == 1
        yield defects.not_modelled(runtime, what) if may_run else does_not_load(runtime, what, hint)


def _delegate_of_images(graph: Graph, call: Node) -> Node | None:
    """Find a convolution or a delegated pool that gets a call's result, with its shape."""
    reached, seen = [call], {call}
    for node in reached:
        for reader in graph.readers(node.y):
            if reader in seen or not reader.outputs:
                continue
            is_pool = reader.kind in ("pool", "reduce") and reader.config
            if "conv" in reader.operator or (is_pool and _kernel(graph, reader) is not Portable):
                return reader
            if reader.kind in ("quantize", "dequantize", "clamp", "add", "multiply"):
                reached.append(reader)
                seen.add(reader)
    return None
