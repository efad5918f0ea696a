"""The ops that a session of ONNX Runtime runs for a node of an ONNX file.

Which kernel the optimizer leaves is asked, and not imitated. Without an answer, every kernel that
the pool might get is kept.
"""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qpool.models import Graph, Node, PoolingNode, Step, Tensor
from qpool.runtimes import (
    FloatPool,
    FloatStep,
    KernelPath,
    Layer,
    Lowering,
    Map,
    Pad,
    Problem,
    Reduce,
    Runtime,
    defects,
)
from qpool.runtimes.rounding import f32, ties_even

from .asking import Answer, NotAsked, ask
from .operators import FloatOperators, Reduction, UnquantizedOperator

_FUSED = {"AveragePool": "QLinearAveragePool", "GlobalAveragePool": "QLinearGlobalAveragePool"}
_EIGHT_BITS = ("uint8", "int8")
_INT8_TO_UINT8 = 128
_INTEGER_MAX_OPSET = 12  # the first in which MaxPool and ReduceMax take 8-bit integers
_ROW_MAJOR_OPSET = 19  # from which AveragePool has a plain loop of its own
_NO_GLOBAL_LP_OPSET = 22
_HALF_DIVISION_OPSET = 23  # from which QuantizeLinear rounds its quotient to float16 too
_LARGEST_VECTOR_KERNEL = 32
_AVX2_CHANNELS, _AVX512_CHANNELS = 8, 16  # the blocked layout (NCHWc) takes whole vectors of them
# An optimizer may remove any of these, or move a quantization past it.
_MAY_VANISH = ("identity", "reshape", "transpose", "select", "clamp", "pad", "other")
_MOST_NEIGHBOURS = 64
_MODELLED_RELEASE = (1, 32)


class NodeOnSession:
    """One node on one kind of session: "x86", "arm" or "unoptimized"."""

    def __init__(
        self,
        runtime: Runtime,
        node: PoolingNode,
        session: str,
        integer_path: Callable[[Layer], KernelPath] | None = None,
    ) -> None:
        assert node.graph
        self._runtime, self._node, self._graph = runtime, node, node.graph
        self._session, self._integer_path = session, integer_path
        self._pool, self._spec = node.steps[0].operator, node.spec
        self._is_qdq = node.is_qdq and self._spec.is_integer

    def lowerings(self) -> list[Lowering]:
        if missing := self._missing_kernel():
            return [self._failing(*missing)]
        if not any(_is_quantized(node) for node in self._graph.nodes):
            return [self._as_written()]
        try:
            answers = ask(self._graph)
        except NotAsked as why:
            return self._without_answer(f"ONNX Runtime was not asked, since {why}")
        answer, name = answers[self._session], f"ONNX Runtime {answers[self._session].version}"
        if answer.error is None and self._varies_by_version(answer.version):
            ways = self._unknown(f"this pool in version {answer.version}")
        elif answer.error is None:
            ways = self._as_optimized(answer.pools.get(self._pool.place))
        elif self._is_to_blame(answer, loads_unoptimized=answers["unoptimized"].error is None):
            hint = "Change the operators that it names, or export the model at an older opset."
            ways = [self._failing(answer.error.rstrip("."), hint)]
        else:
            return self._without_answer(
                f"{name} does not load the file ({answer.error.rstrip('.')})"
            )
        return [replace(way, asked=name) for way in ways]

    def _varies_by_version(self, version: str) -> bool:
        """Whether 1.20, 1.26 and the modelled version differ on such a pool."""
        release, config = tuple(map(int, version.split(".")[:2])), self._spec.config
        if release == _MODELLED_RELEASE:
            return False
        may_overhang = config.ceil_mode and (config.op == "avg" or release < _MODELLED_RELEASE)
        is_same = config.padding in ("same", "same_lower")
        may_crop = is_same and np.greater(config.stride or 1, config.kernel).any()
        return bool(may_overhang or may_crop or self._pool.x.dtype == "float16")

    def _missing_kernel(self) -> tuple[str, str] | None:
        """Why no session has a kernel for the operator as it is written, and what to use."""
        operator, opset = self._pool.operator, self._graph.attributes["opset"]
        if operator == "QLinearReduceMean":
            hint = "Use QLinearGlobalAveragePool, or ReduceMean between QDQ operators."
            return "it has no kernel for QLinearReduceMean", hint
        if operator == "GlobalLpPool" and opset >= _NO_GLOBAL_LP_OPSET:
            hint = f"Use an LpPool of the input's size, or an opset below {_NO_GLOBAL_LP_OPSET}."
            return f"it has no kernel for GlobalLpPool at opset {opset}", hint
        dtype = self._node.steps[0].dtype
        if (
            operator in ("MaxPool", "ReduceMax")
            and dtype.itemsize == 1
            and opset < _INTEGER_MAX_OPSET
        ):
            return (
                f"{operator} takes no {dtype} at opset {opset}",
                f"Use opset {_INTEGER_MAX_OPSET} or later.",
            )
        return None

    def _is_to_blame(self, answer: Answer, loads_unoptimized: bool) -> bool:
        """Whether a failure to load is this pool's, or else the optimizer's and no other pool's."""
        graph = self._graph
        # One quantize operator that cannot load stands for all: they share an opset and a type.
        converters = (node for node in graph.nodes if node.kind in ("quantize", "dequantize"))
        if any(node.place in answer.blamed for node in (*self._node.operators, *converters)):
            return True
        pools = (node for node in graph.nodes if node.kind in ("pool", "reduce"))
        return loads_unoptimized and not any(node.place in answer.blamed for node in pools)

    def _failing(self, why: str, hint: str) -> Lowering:
        message = f"{self._runtime.name} does not load the file: {why}"
        return Lowering((), [Problem("does-not-load", message, hint)])

    def _unknown(self, what: str) -> list[Lowering]:
        likeliest = self._in_float() if self._is_qdq else self._as_written()
        return [Lowering(likeliest.ops, [defects.not_modelled(self._runtime, what)])]

    def _as_optimized(self, optimized: PoolingNode | None) -> list[Lowering]:
        """The ops for what the session's own graph has in the pool's place."""
        node, spec = self._node, self._spec
        if self._session == "unoptimized":
            if node.has_merged_pairs:
                return self._unknown("two pairs in a row, which only its optimizer merges")
            return [self._in_float(is_blocked=False) if self._is_qdq else self._as_written()]
        if optimized is None or not optimized.steps or self._may_optimize_otherwise():
            return self._every_possibility()
        kernel = optimized.steps[0].operator
        is_fused = not kernel.x.is_float
        if not self._is_qdq:
            is_hidden = not spec.is_integer and (is_fused or _has_integer_ends(optimized))
            return (
                self._unknown("a float pool that its optimizer quantizes")
                if is_hidden
                else [self._as_written()]
            )
        if not self._keeps_the_quantization(optimized):
            return self._unknown("a pool whose quantization its optimizer changes")
        window = (
            kernel.config if kernel.kind == "pool" and kernel.config != self._pool.config else None
        )
        if (window and not node.pad) or (
            is_fused and spec.config.op != "max" and spec.config.activation
        ):
            return self._unknown("a pool whose window or activation its optimizer changes")
        if is_fused and spec.config.op != "max":
            is_unsigned = kernel.x.dtype == "uint8" and "int8" in (
                spec.src.dtype,
                spec.result_dtype,
            )
            return [self._fused(is_unsigned, window)]
        if is_fused and spec.out_quant in (None, spec.src.quant) and not spec.config.activation:
            path = partial(
                UnquantizedOperator if kernel.kind == "pool" else Reduction, self._runtime
            )
            return [Lowering(self._ops(path, window), notes=[self._note("pools the integers")])]
        return [
            self._in_float(is_blocked=kernel.attributes["domain"].endswith("nchwc"), window=window)
        ]

    def _may_optimize_otherwise(self) -> bool:
        """Whether the layer has other scales than the file, in a way that an optimizer looks at."""
        node, spec = self._node, self._spec
        assert node.src
        assert node.dst
        dst = (
            node.dst
            if node.gain
            else replace(node.dst, dtype=spec.result_dtype, quant=spec.out_quant)
        )
        is_as_read = (_grid_of(node.src), _grid_of(node.dst)) == (_grid_of(spec.src), _grid_of(dst))
        if is_as_read or not self._is_qdq:
            return False
        quants = (node.src.quant, node.dst.quant, spec.src.quant, spec.out_quant)
        has_axis = any(quant and quant.axis is not None for quant in quants)
        is_beyond_a_move = node.operators[-1].kind != "quantize"
        return has_axis or is_beyond_a_move or any(each.kind == "clamp" for each in node.operators)

    def _keeps_the_quantization(self, optimized: PoolingNode) -> bool:
        ends = [(self._node.src, optimized.src), (self._node.dst, optimized.dst)]
        # A max of integers has no output scale of its own, and an operator after it may have.
        is_bare_max = self._spec.config.op == "max" and not optimized.is_qdq
        if (
            self._node.dst is None
            or not self._node.dst.quant
            or (is_bare_max and not self._node.has_merged_pairs)
        ):
            ends.pop()
        if is_bare_max:  # nor has it an input scale, if the model's own input is its integers
            ends = [(ours, theirs) for ours, theirs in ends if theirs and theirs.quant]
        return all(_grid_of(ours) == _grid_of(theirs) for ours, theirs in ends)

    def _without_answer(self, why: str) -> list[Lowering]:
        sentence = (
            f"{why}. So loading was not checked, and each pool may be fused or left in float."
        )
        ways = self._as_optimized(None)
        return [replace(way, unchecked=sentence) for way in ways]

    def _every_possibility(self) -> list[Lowering]:
        node, spec = self._node, self._spec
        before = list(_neighbours(self._graph, node.operators[0].x, is_upstream=True))
        after = list(_neighbours(self._graph, node.operators[-1].y, is_upstream=False))
        if not self._is_qdq:
            has_ends = [
                any(each.kind == kind for each in (*side, *node.operators))
                for kind, side in (("dequantize", before), ("quantize", after))
            ]
            may_be_quantized = not spec.is_integer and (
                all(has_ends) or (has_ends[0] and spec.config.op == "max")
            )
            return (
                self._unknown("a float pool that its optimizer may quantize")
                if may_be_quantized
                else [self._as_written()]
            )
        assert node.src
        assert node.dst
        for end, side in ((node.src, before), (node.dst, after)):
            pairs = [each for each in side if each.kind in ("quantize", "dequantize")]
            if node.has_merged_pairs or (
                end.quant and any(each.quant != end.quant for each in pairs)
            ):
                return self._unknown("pairs in a row, which its optimizer may merge")
        between = node.operators[node.operators.index(self._pool) + 1 : -1]
        if (
            spec.config.op == "max"
            and spec.out_quant not in (None, spec.src.quant)
            and any(each.kind != "clamp" for each in between)
        ):
            return self._unknown("a max whose input scale its optimizer may move to its output")
        converters = (
            each for each in (*before, *node.operators) if each.operator == "DequantizeLinear"
        )
        if spec.src.dtype == "int8" and any(len(each.inputs) < 3 for each in converters):
            return self._unknown("int8 with no zero point, which its optimizer may clamp to uint8")
        if (
            self._pool.operator == "AveragePool"
            and not node.pad
            and self._graph.producer(self._pool.x, "pad")
        ):
            return self._unknown("a Pad that its optimizer may fold into the pool")
        ways = [self._in_float()]
        dtypes = {spec.src.dtype.name, spec.result_dtype.name}
        is_standard = (
            all(not each.operator.endswith("Quant") for each in node.operators) and not node.gain
        )
        if self._pool.operator in _FUSED and dtypes <= set(_EIGHT_BITS) and is_standard:
            signs = [False] * (len(dtypes) == 1) + [True] * (
                "int8" in dtypes and self._session == "x86"
            )
            windows = [None, spec.config] if node.pad and spec.config.pad_value is None else [None]
            ways += [
                self._fused(is_unsigned, window) for is_unsigned in signs for window in windows
            ]
        if len(ways) == 1:
            return ways
        return [
            replace(way, notes=[self._note("may fuse the pool, or run it in float")])
            for way in ways
        ]

    def _note(self, what: str) -> str:
        return f"{self._runtime.name} {what}."

    def _ops(self, path: Any, window: Any = None) -> list[Any]:
        """The node's ops. With a `window`, the optimizer has folded the pad into the pool."""
        *before, pool = self._node.as_one_pool(path)
        assert isinstance(pool, Reduce)
        if window is None:
            return [*before, pool]
        config = replace(window, activation=pool.config.activation)
        return [*(op for op in before if not isinstance(op, Pad)), replace(pool, config=config)]

    def _as_written(self) -> Lowering:
        spec, steps = self._spec, self._node.steps
        if self._pool.kind == "pool":
            is_bare_max = spec.config.op == "max" and spec.is_integer
            path = (
                partial(UnquantizedOperator, self._runtime) if is_bare_max else self._integer_path
            )
            return Lowering(self._ops(path))
        problems = []
        if (
            spec.is_integer
            and spec.config.op != "max"
            and (len(steps) > 1 or spec.config.op == "sum")
        ):
            problems.append(
                defects.not_modelled(self._runtime, "a sum of int32, which can overflow")
            )
        return Lowering(self._ops(partial(Reduction, self._runtime)), problems)

    def _fused(self, is_unsigned: bool, window: Any) -> Lowering:
        *ops, pool = self._ops(self._integer_path, window)
        # A clamp that is still there when the pool is fused cuts nothing off.
        pool = replace(pool, config=replace(pool.config, activation=None))
        words = f"fuses the pool into {_FUSED.get(self._pool.operator, 'an integer kernel')}"
        if not is_unsigned:
            return Lowering([*ops, pool], notes=[self._note(words)])
        src, out_quant, after = self._spec.src, pool.out_quant or self._spec.src.quant, []
        if src.dtype == "int8":
            ops.append(Map("shift", _shift_up, np.dtype("uint8"), _as_uint8(src.quant)))
        if self._spec.result_dtype == "int8":
            after = [Map("shift", _shift_down, np.dtype("int8"), out_quant)]
            out_quant = _as_uint8(out_quant)
        pool = replace(pool, out_dtype=np.dtype("uint8"), out_quant=out_quant)
        return Lowering(
            [*ops, pool, *after], notes=[self._note(f"{words}, after rewriting int8 as uint8")]
        )

    def _in_float(self, *, is_blocked: bool | None = None, window: Any = None) -> Lowering:
        """`is_blocked` is None where it is not known whether the pool has the blocked layout."""
        is_half, steps = self._pool.x.dtype == "float16", self._node.steps
        problems = []
        if is_half and self._spec.config.op != "max" and (self._session == "arm" or len(steps) > 1):
            problems.append(
                defects.not_modelled(self._runtime, "an average that it may add in float16")
            )

        is_x86 = self._session != "arm"
        is_measured = is_x86 and self._graph.attributes["opset"] < _HALF_DIVISION_OPSET

        def path(layer: Layer) -> KernelPath:
            order = self._order(layer, is_blocked)
            pool = FloatPool(
                order,
                steps=tuple(_float_step(step, layer) for step in steps if len(steps) > 1),
                precision="float32" if self._pool.x.dtype == "float32" else "float16",
                is_exact=is_measured if is_half else is_x86 or bool(order),
            )
            if self._node.gain:
                pool = replace(pool, quantize=partial(_quantized_after_gain, self._node))
            return FloatOperators(self._runtime, layer, pool)

        layout = {
            True: ", in its blocked layout",
            None: ", in a layout that is not known",
            False: "",
        }
        note = self._note(f"runs the pool in float{layout[is_blocked]}")
        return Lowering(self._ops(path, window), problems, [note])

    def _order(self, layer: Layer, is_blocked: bool | None) -> str | None:
        """The order in which the float operator adds a window, or None if it is not known."""
        config, is_x86 = layer.config, self._session != "arm"
        if self._session == "x86" and len(layer.axes) == 2 and layer.channels % _AVX2_CHANNELS == 0:
            # Whether such channels are blocked depends on the processor, and this one may differ.
            is_like_any_x86 = platform.machine().lower() in ("x86_64", "amd64")
            if layer.channels % _AVX512_CHANNELS or not is_like_any_x86:
                is_blocked = None
        else:
            is_blocked = False
        if self._pool.operator == "GlobalAveragePool" and is_x86:
            # It is blocked only if a float operator before it is.
            follows_integers = self._graph.producer(self._pool.x, "dequantize")
            return "four-lanes" if is_blocked is False or follows_integers else None
        if self._pool.operator != "AveragePool":
            return None
        has_plain_loop = self._graph.attributes["opset"] >= _ROW_MAJOR_OPSET
        if has_plain_loop or (config.ceil_mode and config.count_include_pad) or is_blocked:
            return "row-major"
        if is_blocked is None or not is_x86:
            return None
        if not layer.is_padded and all(a.kernel == a.size and a.stride == 1 for a in layer.axes):
            return "four-lanes"
        has_vector_kernel = (
            layer.axes[-1].stride <= 2 and max(layer.kernel) <= _LARGEST_VECTOR_KERNEL
        )
        return "by-column" if has_vector_kernel and len(layer.axes) > 1 else "row-major"


def _float_step(step: Step, layer: Layer) -> FloatStep:
    operator, axes = step.operator, step.axes(layer)
    if operator.constant is not None and operator.kind == "multiply":
        return FloatStep((), multiply_by=operator.constant)
    if operator.constant is not None:
        return FloatStep((), divide_by=operator.constant)
    is_mean = operator.config is not None and operator.config.op == "mean"
    return FloatStep(axes, None, math.prod(layer.kernel[axis] for axis in axes) if is_mean else 1)


def _quantized_after_gain(node: PoolingNode, real: Any, _scale: Any, zero_point: int) -> Any:
    """The file's own factor and scale, which the layer's output scale stands for."""
    assert node.gain
    assert node.dst
    assert node.dst.quant
    factor = f32(node.gain.constant or 1)
    real = real / factor if node.gain.kind == "divide" else real * factor
    return ties_even(real / f32(node.dst.quant.scale)) + zero_point


def _is_quantized(node: Node) -> bool:
    return node.kind in ("quantize", "dequantize") or node.operator.startswith("QLinear")


def _has_integer_ends(node: PoolingNode) -> bool:
    return all(end and end.quant for end in (node.src, node.dst))


def _grid_of(tensor: Any) -> object:
    """Equal for tensors whose integers stand for the same real values, as int8 and uint8 may."""
    if tensor is None or tensor.quant is None:
        return None
    zero_points = np.subtract(tensor.quant.zero_point, np.iinfo(tensor.dtype).min)
    return tensor.dtype.itemsize, tensor.quant.scale, zero_points.tolist()


def _as_uint8(quant: Any) -> Any:
    zero_point = np.add(quant.zero_point, _INT8_TO_UINT8).tolist()
    return replace(quant, zero_point=zero_point)


def _shift_up(_layer: Layer, values: Any) -> list[Any]:
    return [values + _INT8_TO_UINT8]


def _shift_down(_layer: Layer, values: Any) -> list[Any]:
    return [values - _INT8_TO_UINT8]


def _neighbours(graph: Graph, start: Tensor, *, is_upstream: bool) -> Iterator[Node]:
    """The nodes that an optimizer could bring next to a tensor, by removing those between."""
    tensors = [start]
    for tensor in tensors:
        for node in filter(
            None, [graph.producer(tensor)] if is_upstream else graph.readers(tensor)
        ):
            yield node
            may_do_nothing = node.constant in (0, 1) or node.operator in (
                "Cast",
                "Dropout",
                "Where",
            )
            if node.kind in (*_MAY_VANISH, "quantize", "dequantize") or may_do_nothing:
                beyond = node.inputs if is_upstream else node.outputs
                if is_upstream and node.operator in ("If", "Loop"):
                    beyond = tuple(graph.subgraph_outputs)
                tensors += [each for each in beyond if each not in tensors][
                    : _MOST_NEIGHBOURS - len(tensors)
                ]
        if not is_upstream and tensor in graph.subgraph_outputs:
            holders = (node for node in graph.nodes if node.operator in ("If", "Loop"))
            tensors += [y for node in holders for y in node.outputs if y not in tensors][
                : _MOST_NEIGHBOURS - len(tensors)
            ]
