"""What ATen's operators do, in the terms of a `Graph`, and what their arguments mean."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.graph import Kind, Node
from qpool._core.tensor import QuantParams
from qpool.models._errors import Unreadable, is_named_as_pool, unknown_operator

POOL = re.compile(r"aten\._?(adaptive_)?(max|avg)_pool([123])d(?:_with_indices)?")
_REDUCTIONS = {"mean": "mean", "amax": "max", "max": "max", "sum": "sum"}
_CLAMPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0), "hardtanh": (-1.0, 1.0)}
_OPERATORS: dict[Kind, str] = {
    "reduce": " ".join(_REDUCTIONS),
    "identity": "clone contiguous alias detach lift_fresh to _to_copy type_as dropout "
    "feature_dropout _clone_dim_order _to_dim_order",
    "reshape": "view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
    "transpose": "permute transpose swapaxes movedim t",
    "select": "slice select narrow split split_with_sizes chunk unbind expand repeat flip "
    "index _unsafe_index index_select pixel_shuffle pixel_unshuffle channel_shuffle",
    "pad": "pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d",
    "clamp": "relu relu6 hardtanh clamp clip clamp_min clamp_max",
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div true_divide",
    "square": "square",
    "abs": "abs",
    "round": "round floor",
    "math": "pow sqrt rsqrt reciprocal neg exp log sign maximum",
    "activation": "cat concat where minimum leaky_relu prelu elu selu gelu erf tanh mish silu "
    "sigmoid hardsigmoid hardswish softplus",
    "layer": "mm addmm bmm",
}
_KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names.split()}
_HAS_CHANNELS = re.compile(r"conv(\dd|olution|_transpose)|(batch|instance|group)_norm|upsample")
_HAS_FEATURES_LAST = re.compile(r"linear|matmul|layer_norm|softmax")
_CONVERSION = re.compile(r"quantized_decomposed\.((?:de)?quantize)_per_(?:tensor|channel)")
_QUANTIZER = re.compile(r"quantize|fake_quant")


def decode(node: Node) -> None:
    """Set a node's kind, and what that kind has, from its operator and its arguments."""
    name = node.operator.rpartition(".")[2].removesuffix("_").removesuffix("_copy")
    node.kind = _KINDS.get(name, _KINDS.get(f"{name}_copy", "other"))
    if pool := POOL.fullmatch(node.operator):
        _decode_pool(node, pool[2], int(pool[3]), is_adaptive=bool(pool[1]))
    elif conversion := _CONVERSION.fullmatch(node.operator):
        node.kind = "quantize" if conversion[1] == "quantize" else "dequantize"
        _decode_conversion(node)
    elif is_named_as_pool(name) and "backward" not in name:
        node.kind, node.problem = "opaque", unknown_operator(node.operator)
    elif node.operator.endswith("executorch_call_delegate"):
        node.kind = "opaque"
        node.problem = (
            "it is a region compiled for a delegate, and may hold pools that qpool cannot see: "
            "use the program from before it was lowered"
        )
    elif _QUANTIZER.search(name):
        node.kind = "round"
    elif _HAS_CHANNELS.search(name):
        node.kind, node.channel_axis = "layer", 1
    elif _HAS_FEATURES_LAST.search(name):
        node.kind, node.channel_axis, node.is_channel_axis_likely = "layer", -1, True
    elif node.kind == "reduce" and len(node.inputs) > 1:  # the greater of two tensors
        node.kind = "math"
    elif node.kind == "reduce":
        keep_dims = bool(node.attributes.get("keepdim"))
        node.config = PoolConfig(_REDUCTIONS[name], "global", keep_dims=keep_dims)
        node.axes = tuple(sorted(set(_axes(node, "dim") or range(node.x.rank))))
    elif node.kind == "transpose":
        node.axes = _order(node, name)
    elif node.kind == "pad":
        _decode_pad(node, name)
    else:
        _decode_elementwise(node, name)


def _decode_elementwise(node: Node, name: str) -> None:
    arguments = node.attributes
    if node.kind == "identity" and (arguments.get("train") or node.x.dtype != node.y.dtype):
        node.kind = "math" if node.x.is_float == node.y.is_float else "round"
    elif node.kind == "reshape" and node.x.dtype != node.y.dtype:
        node.kind = "other"
    elif node.kind == "clamp":
        bounds = [
            next((arguments[key] for key in keys if arguments.get(key) is not None), default)
            for keys, default in zip(
                (("min", "min_val"), ("max", "max_val")),
                _CLAMPS.get(name, (-math.inf, math.inf)),
                strict=True,
            )
        ]
        low, high = map(_number, bounds)
        if low is None or high is None or len(node.inputs) > 1 or not low <= high:
            node.kind = "math"
        else:
            node.bounds = low, high
    elif (name, arguments.get("exponent")) == ("pow", 2) or (
        name == "mul" and node.inputs == (node.x, node.x)
    ):
        node.kind = "square"
    elif arguments.get("rounding_mode"):
        node.kind = "round"
    elif arguments.get("alpha", 1) == 1 and "self" not in arguments:
        node.constant = _number(arguments.get("other"))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def _integers(node: Node, name: str) -> tuple[int, ...]:
    """An argument that lists integers. It is empty if the call leaves it out."""
    value = node.attributes.get(name)
    values = () if value is None else value if isinstance(value, tuple) else (value,)
    if not all(isinstance(each, int) for each in values):
        raise Unreadable(
            f"its {name} is computed at run time: if it depends on an input's size, give that "
            "with --input-shape or input_shapes"
        )
    return values


def _axes(node: Node, name: str) -> tuple[int, ...]:
    rank = node.x.rank or 1
    if not all(-rank <= axis < rank for axis in _integers(node, name)):
        raise Unreadable(f"its {name} names an axis that its input lacks")
    return tuple(axis % rank for axis in _integers(node, name))


def _order(node: Node, name: str) -> tuple[int, ...] | None:
    if name == "permute":
        return _axes(node, "dims")
    swapped = _axes(node, "dim0") + _axes(node, "dim1")
    places = dict(zip(swapped, reversed(swapped), strict=True))
    return tuple(places.get(axis, axis) for axis in range(node.x.rank)) if swapped else None


def _decode_pool(node: Node, op: str, rank: int, *, is_adaptive: bool) -> None:
    def sizes(name: str, default: Any) -> Any:
        values = _integers(node, name)
        return values * rank if len(values) == 1 else values or default

    arguments = node.attributes
    node.kind, node.is_unbatched = "pool", node.x.rank == rank + 1
    node.channel_axis = None if node.is_unbatched else 1
    if node.x.rank not in (rank + 1, rank + 2):
        raise Unreadable(f"it pools {rank} axes of a tensor of rank {node.x.rank}")
    if is_adaptive:
        wanted = arguments.get("output_size")
        if not (isinstance(wanted, tuple) and all(isinstance(n, int | None) for n in wanted)):
            wanted = sizes("output_size", ())
        if set(wanted) == {1}:
            node.config = PoolConfig(op, "global")
        else:
            node.config = PoolConfig(op, "adaptive", output_size=wanted)
        return
    kernel = sizes("kernel_size", ())
    node.config = PoolConfig(
        op,
        kernel,
        stride=sizes("stride", kernel),
        padding=sizes("padding", 0),
        dilation=sizes("dilation", 1),
        ceil_mode=bool(arguments.get("ceil_mode")),
        count_include_pad=op == "avg" and bool(arguments.get("count_include_pad", True)),
        divisor_override=next(iter(_integers(node, "divisor_override")), None),
    )


def _decode_pad(node: Node, name: str) -> None:
    mode = node.attributes.get("mode", "constant" if name in ("pad", "constant_pad_nd") else name)
    node.attributes = {**node.attributes, "mode": mode}
    if mode != "constant":
        raise Unreadable("it repeats the input's elements")
    node.constant = _number(node.attributes.get("value") or 0)
    sizes = _integers(node, "pad")  # of the last axis first
    widths = tuple(zip(sizes[::2], sizes[1::2], strict=False))[::-1]
    node.widths = ((0, 0),) * (node.x.rank - len(widths)) + widths


def _decode_conversion(node: Node) -> None:
    arguments = node.attributes
    integers, floats = (node.y, node.x) if node.kind == "quantize" else (node.x, node.y)
    if integers.dtype is None or integers.dtype.kind not in "iu":
        raise Unreadable(integers.problem or f"it is quantized to {integers.dtype}")
    is_per_channel = node.operator.endswith("channel")
    scales, zero_points = (
        value if isinstance(value, tuple) else (value,)
        for value in (
            arguments.get("scales" if is_per_channel else "scale"),
            arguments.get("zero_points" if is_per_channel else "zero_point") or 0,
        )
    )
    are_whole = all(isinstance(each, int) for each in zero_points)
    if not (scales and are_whole) or None in map(_number, scales):
        raise Unreadable("its scale or zero point is computed at run time, or is not a number")
    if is_per_channel:
        axis = (*_axes(node, "axis"), 0)[0]
        zero_point = zero_points[0] if len(zero_points) == 1 else zero_points
        node.quant = QuantParams(scales, zero_point, axis=axis)
    else:
        node.quant = QuantParams(scales[0], zero_points[0])
    low, high = arguments.get("quant_min"), arguments.get("quant_max")
    limits = np.iinfo(integers.dtype)
    if (low, high) != (limits.min, limits.max):
        raise Unreadable(
            f"{node.name!r} narrows {integers.dtype} to the range {low} to {high}, which qpool "
            "cannot express, and to which XNNPACK does not clamp: quantize activations with "
            f"quant_min={limits.min} and quant_max={limits.max}"
        )
    if floats.dtype != "float32":
        raise Unreadable(f"{node.name!r} converts floats other than float32, which round again")
