"""Decodes an ONNX model into a `Graph`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from qpool._core.config import PoolConfig
from qpool._core.graph import Graph, Node, Shape, Tensor
from qpool._core.tensor import QuantParams
from qpool.models._errors import Damaged, Unreadable, decoding, is_named_as_pool, unknown_operator
from qpool.models._onnx import operators
from qpool.models._onnx.loading import load_model, place_of
from qpool.models._onnx.operators import REDUCTIONS, integers
from qpool.models._onnx.quantization import (
    QLINEAR_POOL_OUTPUT_SCALE,
    SCALE_INPUT,
    QuantSource,
    traced_quantization,
)
from qpool.models._onnx.shapes import infer_types
from qpool.models._onnx.values import (
    attributes_of,
    constant,
    element_of,
    input_of,
    name_of,
    number_in,
    operator_of,
    shape_of,
    size_of,
    subgraphs_of,
)

_NUMBERS = {
    each: each.numpy()
    for each in ir.DataType
    if each.name in ("FLOAT", "FLOAT16", "DOUBLE", "BOOL")
    or each.name.removeprefix("U") in ("INT8", "INT16", "INT32", "INT64")
}
_KEEP_DTYPE = ("pool", "reduce", "identity", "reshape", "transpose", "select", "pad", "clamp")
_IMAGE_RANK = 4


def import_graph(
    source: Path | bytes | ModelProto, label: str, input_shapes: Mapping[str, Shape]
) -> Graph:
    """The nodes of every graph and local function. Errors call the model `label`."""
    model, weightless, zeros_size = load_model(source, label, input_shapes)
    infer_types(model, label)
    importer = _Importer(model)
    nodes = [*importer.nodes_of(model.graph), *importer.pools_in_functions()]
    attributes = {
        "opset": model.opset_imports.get("", 1),
        "weightless": weightless,
        "zeros_size": zeros_size,
    }
    return Graph(
        "onnx",
        nodes,
        [importer.tensor(value) for value in model.graph.inputs if not value.is_initializer()],
        map(importer.quantized_tensor, model.graph.outputs),
        subgraph_outputs=importer.outputs,
        channels_last=False,
        is_optimized_on_load=True,
        attributes=attributes,
    )


class _Importer:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._tensors: dict[ir.Value, Tensor] = {}
        self._sources = traced_quantization(list(model.graph.all_nodes()))
        self._scopes = 0
        self.outputs: set[Tensor] = set()

    def nodes_of(self, graph: ir.Graph, *, is_inlined: bool = False) -> Iterator[Node]:
        """A graph's nodes, each after those of its subgraphs."""
        scope = self._scopes = self._scopes + 1
        for source in graph:
            taken = _branch_always_taken(source)
            for _, subgraph in subgraphs_of(source):
                yield from self.nodes_of(subgraph, is_inlined=subgraph is taken)
            if operator_of(source) in operators.FAKE_QUANTIZERS:
                yield from _as_pair(self._node(source, scope), source)
                continue
            if taken is None:
                yield self._node(source, scope)
                continue
            for inner, outer in zip(taken.outputs, source.outputs, strict=False):
                ends = (self.tensor(inner),), (self.tensor(outer),)
                yield Node("identity", "If", name_of(outer), *ends, 0, place_of(source), scope)
        if graph is not self._model.graph and not is_inlined:
            self.outputs.update(map(self.tensor, graph.outputs))

    def pools_in_functions(self) -> Iterator[Node]:
        """The pools of the functions that were not inlined, each once, at its first call."""
        calls = [(node, place_of(node)) for node in self._model.graph.all_nodes()]
        unread = dict(self._model.functions)
        for call, way in calls:
            if (function := unread.pop(call.op_identifier(), None)) is None:
                continue
            problem = f"it is in the local function {function.name}, which cannot be inlined"
            for index, inner in enumerate(function.all_nodes()):
                place = (*way, *place_of(inner))
                calls.append((inner, place))
                if operator_of(inner) in REDUCTIONS or is_named_as_pool(_label(inner)):
                    x, y = (
                        Tensor(name_of(input_of(inner, 0))),
                        Tensor(name_of(next(iter(inner.outputs), None))),
                    )
                    name = inner.name or y.name
                    yield Node(
                        "opaque", inner.op_type, name, (x,), (y,), index, place, problem=problem
                    )

    def quantized_tensor(self, value: ir.Value) -> Tensor:
        """The tensor, with the quantization that its neighbours state for bare integers."""
        tensor, source = self.tensor(value), self._sources.get(value)
        if source and not (tensor.is_float or tensor.quant):
            _set_dtype(tensor, source.element())
            with decoding(tensor):
                tensor.quant = source.read()
        return tensor

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            tensor = self._tensors[value] = Tensor(name_of(value), shape_of(value))
            tensor.problem = (
                f"the type of {tensor.name!r} is not in the file, and cannot be inferred"
            )
            _set_dtype(tensor, element_of(value))
        return self._tensors[value]

    def _node(self, source: ir.Node, scope: int) -> Node:
        kind = operators.kind_of(source)
        if source.op_identifier() in self._model.functions:
            kind = "other"
        values = list(filter(None, source.inputs))
        if kind in ("add", "multiply"):
            values.sort(key=lambda value: size_of(value) == 1)
        inputs = tuple(map(self.tensor, values))
        outputs = tuple(self.tensor(value) for value in source.outputs if value.name)
        name = source.name or (outputs[0].name if outputs else "")
        index, place = source.meta["index"], place_of(source)
        node = Node(kind, source.op_type, name, inputs, outputs, index, place, scope)
        if input_of(source, 0) is None or not (source.outputs and source.outputs[0].name):
            if kind in ("pool", "reduce"):
                raise Damaged(f"node {index}, {source.op_type}, lacks its input or its output")
            node.kind = "other"
            return node
        node.channel_axis, node.is_channel_axis_likely = operators.channel_axis_of(source)
        with decoding(node):
            self._decode(node, source, values)
        if node.kind in _KEEP_DTYPE:  # for tensors whose types could not be inferred
            for known, unknown in ((node.x, node.y), (node.y, node.x)):
                if unknown.dtype is None and known.dtype is not None:
                    unknown.dtype, unknown.problem = known.dtype, None
        return node

    def _decode(self, node: Node, source: ir.Node, values: list[ir.Value]) -> None:
        attributes = attributes_of(source)
        if node.kind in ("pool", "reduce"):
            node.attributes = {"domain": source.domain}
            with decoding(node):
                _decode_window(node, source)
            self._decode_pooled_types(node, source)
        elif node.kind in ("quantize", "dequantize"):
            self._decode_conversion(node, source)
        elif node.kind == "transpose":
            node.axes = tuple(integers(attributes, "perm") or reversed(range(node.x.rank)))
        elif node.kind == "pad":
            node.attributes = {"mode": attributes.get("mode", "constant")}
            _decode_pad(node, source)
        elif node.kind == "clamp":
            node.bounds = _bounds_of(source)
            node.kind = "clamp" if node.bounds else "math"
        elif node.kind in ("add", "subtract", "multiply", "divide") and len(values) == 2:
            if node.kind == "multiply" and values[0] is values[1]:
                node.kind = "square"
            elif node.x.is_float and size_of(values[1]) == 1:
                node.constant = number_in(values[1])
        elif source.op_type == "Pow" and len(values) == 2 and size_of(values[1]) == 1:
            node.kind = "square" if number_in(values[1]) == 2 else "math"
        elif (
            source.op_type == "Cast" and node.y.is_float != node.x.is_float and node.x.dtype != bool
        ):
            node.kind = "round" if node.x.dtype is not None else node.kind
        elif _does_nothing(node, source):
            node.kind = "identity"
        elif source.op_identifier() not in self._model.functions and node.kind != "round":
            node.problem = _why_opaque(node, source)
            node.kind = "opaque" if node.problem else node.kind

    def _decode_pooled_types(self, node: Node, source: ir.Node) -> None:
        if source.op_type.startswith("QLinear"):
            sources = [QuantSource(source, at) for at in (SCALE_INPUT, QLINEAR_POOL_OUTPUT_SCALE)]
            _set_dtype(node.x, sources[0].element())
            node.y.dtype, node.y.problem = node.x.dtype, node.x.problem
            node.quant, node.out_quant = (each.read() for each in sources)
        elif "Max" in source.op_type and (x := source.inputs[0]) is not None:
            node.quant = node.out_quant = self.quantized_tensor(x).quant
        _check_scales(node)

    def _decode_conversion(self, node: Node, source: ir.Node) -> None:
        x = source.inputs[0]
        assert x is not None
        if x.is_initializer() and (size_of(x) or 0) > 1 and len(shape_of(x) or ()) < 3:
            return  # a bias or a matrix of weights, which nothing pools
        stated = QuantSource(source, SCALE_INPUT)
        stored, real = (node.y, node.x) if node.kind == "quantize" else (node.x, node.y)
        _set_dtype(stored, stated.element())
        if real.dtype is None:
            _set_dtype(real, element_of(input_of(source, SCALE_INPUT)))
        if not x.is_initializer() or size_of(input_of(source, SCALE_INPUT)) == 1:
            node.quant = stated.read()
            _check_scales(node)


def _as_pair(node: Node, source: ir.Node) -> list[Node]:
    """QONNX's Quant as a quantize and a dequantize, if its integers are those of a whole dtype."""
    attributes, bits = attributes_of(source), number_in(input_of(source, 3))
    scale, zero_point = (input_of(source, position) for position in (1, 2))
    is_plain = bits in (8, 16) and not attributes.get("narrow", 1)
    is_plain &= str(attributes.get("rounding_mode", "ROUND")).upper() in ("ROUND", "HALF_EVEN")
    if not (is_plain and node.outputs and size_of(scale) == size_of(zero_point) == 1):
        return [node]
    step, zero = number_in(scale), number_in(zero_point)
    if step is None or zero is None or step <= 0 or zero % 1 or node.x.dtype != "float32":
        return [node]
    dtype = np.dtype(f"{'' if attributes.get('signed', 1) else 'u'}int{bits:.0f}")
    integers, quant = Tensor(node.y.name, node.x.shape, dtype), QuantParams(step, int(zero))
    return [
        replace(node, kind="quantize", inputs=(node.x,), outputs=(integers,), quant=quant),
        replace(node, kind="dequantize", inputs=(integers,), quant=quant),
    ]


def _set_dtype(tensor: Tensor, element: int) -> None:
    if element in _NUMBERS:
        tensor.dtype, tensor.problem = _NUMBERS[ir.DataType(element)], None
    elif element:
        name = next((each.name for each in ir.DataType if each == element), element)
        tensor.dtype, tensor.problem = (
            None,
            f"tensor {tensor.name!r} has type {name}, which qpool lacks",
        )


def _check_scales(node: Node) -> None:
    if any(quant and np.min(quant.scale) < 0 for quant in (node.quant, node.out_quant)):
        raise Unreadable(
            "its scale is negative: ONNX Runtime accepts that, and qpool cannot model it"
        )


def _decode_window(node: Node, source: ir.Node) -> None:
    attributes = attributes_of(source)
    if node.kind == "pool":
        node.config = operators.pool_config(source)
        has_indices = any(value.uses() or value.is_graph_output() for value in source.outputs[1:])
        if has_indices and attributes.get("storage_order"):
            raise Unreadable("its indices are in column-major order, and qpool's are row-major")
        return
    keep_dims = bool(attributes.get("keepdims", 1))
    node.config = PoolConfig(REDUCTIONS[operator_of(source)], "global", keep_dims=keep_dims)
    if source.domain or not input_of(source, 1):
        axes = integers(attributes, "axes")
    else:
        axes = _integers_in(source, 1, "its axes")
    node.axes = tuple(sorted({axis + node.x.rank if axis < 0 else axis for axis in axes}))


def _integers_in(source: ir.Node, position: int, role: str) -> list[int]:
    stored = constant(input_of(source, position), role)
    if stored.dtype.kind != "i":
        raise Unreadable(f"{role} are {stored.dtype}, not integers")
    return list(stored.ravel().tolist())


def _decode_pad(node: Node, source: ir.Node) -> None:
    attributes, rank = attributes_of(source), node.x.rank
    if node.attributes["mode"] != "constant":
        raise Unreadable(f"its mode is {node.attributes['mode']}")
    given = input_of(source, 2)  # the value, the sizes and the axes are inputs since opset 11
    value = number_in(given) if given else attributes.get("value", 0.0)
    node.constant = value if isinstance(value, float) else None
    pads = (
        _integers_in(source, 1, "its sizes")
        if input_of(source, 1)
        else integers(attributes, "pads")
    )
    axes = _integers_in(source, 3, "its axes") if input_of(source, 3) else range(rank)
    if len(pads) != 2 * len(axes) or not all(-rank <= axis < rank for axis in axes):
        raise Unreadable("its sizes or its axes are malformed")
    widths = [(0, 0)] * rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis] = (before, after)
    node.widths = tuple(widths)


def _bounds_of(source: ir.Node) -> tuple[float, float] | None:
    """What a Relu or a Clip clamps to, or None if that is no constant range."""
    if source.op_type == "Relu":
        return 0.0, math.inf
    attributes = attributes_of(source)  # up to opset 10
    low, high = (
        number_in(given) if (given := input_of(source, position)) else attributes.get(name, default)
        for position, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return (
        (low, high) if isinstance(low, float) and isinstance(high, float) and low <= high else None
    )


def _does_nothing(node: Node, source: ir.Node) -> bool:
    """Whether the first output is the first input, so that an optimizer may remove the node."""
    if source.domain:
        return False
    if source.op_type == "Dropout":
        return input_of(source, 2) is None or number_in(input_of(source, 2)) == 0
    if source.op_type in ("Cast", "CastLike"):
        return (
            bool(element_of(source.inputs[0]))
            and node.x.dtype == node.y.dtype
            and node.x.dtype is not None
        )
    if source.op_type in ("Concat", "Sum", "Max", "Min", "Mean"):
        return len(node.inputs) == 1
    is_whole = source.op_type in ("Expand", "Tile") and node.x.shape == node.y.shape
    return is_whole and node.x.shape is not None and None not in node.x.shape[1:]


def _branch_always_taken(source: ir.Node) -> ir.Graph | None:
    """The branch of an If whose condition is a constant."""
    if operator_of(source) != "If" or (condition := number_in(input_of(source, 0))) is None:
        return None
    return dict(subgraphs_of(source)).get("then_branch" if condition else "else_branch")


def _label(source: ir.Node) -> str:
    """The operator's name. PyTorch exports one that ONNX lacks as ATen, named in an attribute."""
    inner = attributes_of(source).get("operator") if source.op_type == "ATen" else None
    return f"ATen {inner}" if isinstance(inner, str) else source.op_type


def _why_opaque(node: Node, source: ir.Node) -> str | None:
    """Why an operator that qpool does not know may pool, or None if it cannot."""
    label = f"{source.domain}.{_label(source)}".removeprefix(".")
    if is_named_as_pool(_label(source)):
        return unknown_operator(label)
    if source.op_type in operators.COMPILED:
        return (
            f"{source.op_type} holds a compiled graph, whose pools qpool cannot see: "
            "give the model as it was before it was compiled"
        )
    is_known = source.domain in operators.KNOWN_DOMAINS and source.op_type not in operators.ESCAPES
    has_other_job = any(word in label.lower() for word in operators.OTHER_JOBS)
    x = source.inputs[0]
    if is_known or has_other_job or x is None or x.is_initializer() or not _may_shrink(node):
        return None
    return f"qpool does not know {label}, which may shrink a plane by pooling it"


def _may_shrink(node: Node) -> bool:
    """Whether the output is smaller than the input, or the input is an image and it may be."""
    before, after = node.x.shape, node.y.shape
    if before is None or len(before) < _IMAGE_RANK - 1:
        return False
    if after is None:
        return len(before) >= _IMAGE_RANK
    if len(after) != len(before):
        is_dynamic = None in before or None in after
        sizes = [math.prod(size or 0 for size in shape) for shape in (before, after)]
        return len(after) < len(before) and (is_dynamic or sizes[0] != sizes[1])
    return any(
        new < old
        if old is not None and new is not None
        else old != new and len(before) >= _IMAGE_RANK
        for old, new in zip(before[1:], after[1:], strict=True)
    )
