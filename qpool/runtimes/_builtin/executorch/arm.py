"""Which pools of a .pt2 file ExecuTorch 1.4.1 gives to an Ethos-U, or to CMSIS-NN on a Cortex-M.

The rules are read from its partitioners and passes. Nothing ran on a device.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from qpool.models import Node, PoolingNode
from qpool.runtimes import Axis, Layer, Lowering, Pad, Problem, Reduce, Runtime, Transpose, defects

from .kernels import missing_stride

_FROM_SOURCE = "The limits are those of ExecuTorch 1.4.1, from its source and not from a device."
_U55_STRIDE, _U55_PADDED_KERNEL, _U55_KERNEL_WIDTH, _U55_SIZE = 3, 8, 256, 2**16
_IN_TWO = "Pool in two steps."
Limits = Iterator[tuple[str, str]]  # what breaks a limit, and the cure


def on_ethos_u(npu: Runtime, node: PoolingNode, *, is_u55: bool) -> Lowering:
    spec, call = node.spec, node.steps[0].operator
    problems = [
        Problem("cpu-fallback", f"ExecuTorch keeps it off {npu.name}, on the CPU: {limit}", hint)
        for limit, hint in _ethos_u_limits(node, call, is_u55)
    ]
    has_check = call.operator.startswith("aten.max_pool2d") or (
        call.operator == "aten.avg_pool2d" and is_u55
    )
    if has_check and not call.attributes.get("stride"):
        problems.append(missing_stride(npu, call))
    is_open = len(spec.src.shape) < len("NCHW") or call.is_unbatched or None in spec.src.shape
    if is_open or (is_u55 and spec.config.kernel == "adaptive"):
        what = "ExecuTorch's limits on a 1-D, unbatched, dynamic or adaptive pool"
        problems += [] if problems else [defects.not_modelled(npu, what)]
    return Lowering((), problems, [_FROM_SOURCE])


def _ethos_u_limits(node: PoolingNode, call: Node, is_u55: bool) -> Limits:
    spec = node.spec
    if not {spec.src.dtype.name, spec.result_dtype.name} <= {"int8", "int16"}:
        yield "the pool is not quantized to int8 or int16", "Quantize it with EthosUQuantizer."
    if node.has_indices:
        yield "the program uses a max's indices", "Leave return_indices out."
    if "adaptive_max" in call.operator:
        yield "the max is adaptive", "Use F.max_pool2d with a kernel and a stride, or torch.amax."
    if "pool3d" in call.operator and (spec.config.op, spec.config.kernel) != ("avg", "global"):
        yield "the pool is 3-D", "Pool the planes with a 2-D pool, and then the depth with another."
    if None in spec.src.shape or "pool2d" not in call.operator or spec.config.kernel == "adaptive":
        return
    assert call.config
    plane = call.x.shape[-2:] if call.x.shape else ()
    layer = Layer.of(replace(spec.src, shape=(*spec.src.shape[:2], *plane)), call.config)
    is_strided_and_dilated = any(axis.dilation > 1 and axis.stride > 1 for axis in layer.axes)
    if is_strided_and_dilated and any(axis.count > 1 for axis in layer.axes):
        yield "the max is both dilated and strided", "Use a stride of 1, and slice the result."
    if is_u55:
        yield from _u55_limits(layer)


def _u55_limits(layer: Layer) -> Limits:
    config, (height, width) = layer.config, layer.kernel
    if width > _U55_KERNEL_WIDTH or height * width > _U55_SIZE:
        yield f"a kernel of {height}x{width} is over 256 columns or 65,536 elements", _IN_TWO
    if max(layer.channels, *(axis.size for axis in layer.axes)) > _U55_SIZE:
        yield f"an axis of {layer.src.shape} is longer than 65,536", "Split the input."
    strides = tuple(axis.stride for axis in layer.axes)
    if max(strides) > _U55_STRIDE and not layer.is_global:
        yield f"the stride {strides} is above {_U55_STRIDE}", _IN_TWO
    if layer.op != "avg":
        return
    if layer.batch > 1:
        yield f"an average takes a batch of 1, not {layer.batch}", "Export with a batch of 1."
    pads_first = config.count_include_pad or config.divisor_override
    if not pads_first and max(height, width) > _U55_PADDED_KERNEL and any(map(_pads, layer.axes)):
        limit = f"uncounted padding takes a kernel of at most 8x8, and this one is {height}x{width}"
        yield limit, "Pass count_include_pad=True, or use a smaller kernel."


def _pads(axis: Axis) -> bool:
    return axis.before > 0 or axis.last_start + axis.kernel > axis.size


def on_cortex_m(runtime: Runtime, node: PoolingNode) -> Lowering:
    call = node.steps[0].operator
    problems = [
        Problem("float-fallback", f"ExecuTorch keeps it from {runtime.name}: {limit}", hint)
        for limit, hint in _cortex_m_limits(node, call)
    ]
    if problems:
        return Lowering((), problems, [_FROM_SOURCE])
    *ops, pool = node.as_one_pool(runtime.choose_path)
    assert isinstance(pool, Reduce)
    config = pool.config
    if config.count_include_pad and isinstance(config.padding, tuple):  # a pad operator goes first
        widths = [(each, each) if isinstance(each, int) else each for each in config.padding]
        if ops and any(map(any, widths)):
            return Lowering((), [defects.not_modelled(runtime, "two pads")], [_FROM_SOURCE])
        ops += [Pad(tuple(widths), 0)] if any(map(any, widths)) else []
        pool = replace(pool, config=replace(config, padding=0, count_include_pad=False))
    return Lowering([Transpose("NHWC"), *ops, pool], (), [_FROM_SOURCE])


def _cortex_m_limits(node: PoolingNode, call: Node) -> Limits:
    spec, config, name = node.spec, call.config, call.operator.removeprefix("aten.")
    assert config
    is_int8 = spec.src.dtype == spec.result_dtype == "int8"
    if not is_int8 or any(
        each and each.axis is not None for each in (spec.src.quant, spec.out_quant)
    ):
        yield "the pool is not in int8, with one scale", "Quantize it with CortexMQuantizer."
    is_to_one = name == "adaptive_avg_pool2d" and config.kernel == "global"
    if call.is_unbatched or not (is_to_one or name.startswith(("max_pool2d", "avg_pool2d"))):
        hint = "Use F.avg_pool2d or F.max_pool2d on a batch, or F.adaptive_avg_pool2d(x, 1)."
        yield f"this {name} stays in float", hint
        return
    options = {
        "ceil_mode": config.ceil_mode,
        "dilation": config.dilation not in (1, (1, 1)),
        "divisor_override": config.divisor_override,
        "return_indices": node.has_indices,
    }
    for option in filter(options.get, options):
        yield f"a pool with {option} stays in float", f"Leave {option} out."
    if config.op == "max" and is_int8 and spec.out_quant not in (None, spec.src.quant):
        yield "a max that requantizes stays in float", "Quantize it with CortexMQuantizer."
    _, channels, *plane = spec.src.shape
    has_two_orders = channels != 1 and math.prod(size or 2 for size in plane) > 1
    if has_two_orders and not call.x.is_channels_last:
        hint = "Export with the model and its input in torch.channels_last."
        yield "its kernels need the channels last in memory", hint
