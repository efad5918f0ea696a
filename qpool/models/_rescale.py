"""`rescale`: new output parameters for the pools of an ONNX model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from qpool._core.arguments import as_instance
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.tensor import (
    QuantParams,
    TensorInfo,
    scales_of,
    value_range,
    zero_points_of,
)
from qpool._io.writing import StrPath
from qpool.models._node import PoolingNode
from qpool.models._read import path_or_content, read, survey

if TYPE_CHECKING:
    from onnx import ModelProto


@in_standard_floats
def rescale(
    model: StrPath | bytes | ModelProto, out_quants: Mapping[str, QuantParams]
) -> ModelProto:
    """Give pools of an ONNX model new output scales and zero points, in a copy of the model.

    What depends on them follows: each reader of the integers, the QDQ pairs that share them
    beyond a Flatten, a Reshape, another pool or the like, and the next layer's int32 bias. A
    constant that other nodes share keeps its value for those. If anything cannot be followed,
    this raises `InputError`. Where the integers are an output of the model, whoever dequantizes
    them must use the new parameters. A `RuntimeWarning` says if the old zero point may have
    stood for a Relu, and the new one cannot.

    Parameters
    ----------
    model : str, path, bytes or onnx.ModelProto
        An ONNX model, in QDQ or QOperator form. It is left as it is.
    out_quants : mapping of str to QuantParams
        One scale and one zero point for each pool to change, by the name that `read` gives it.

    Returns
    -------
    onnx.ModelProto
        The new model. It holds any external data of a model that was given by its path.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (uint8[1, 8, 7, 7] x) => (y) <float s = {0.1}, uint8 z = {0}> {
    ...     a = DequantizeLinear(x, s, z)  pool = GlobalAveragePool(a)
    ...     q = QuantizeLinear(pool, s, z)  y = DequantizeLinear(q, s, z) }'''
    >>> model = onnx.parser.parse_model(text)
    >>> finer = qpool.models.rescale(model, {"pool": qpool.QuantParams(0.025)})
    >>> (node,) = qpool.models.read(finer)
    >>> node.src.quant, node.dst.quant
    (QuantParams(0.1, 0), QuantParams(0.025, 0))
    """
    if not isinstance(out_quants, Mapping):
        kind = type(out_quants).__name__
        raise InputTypeError(f"out_quants must map node names to QuantParams, and is a {kind}")
    copy, nodes, _ = editable_copy(model)
    names = [node.name for node in nodes]
    for name, quant in out_quants.items():
        as_instance(quant, QuantParams, f"the out_quant of {name!r}")
        if names.count(name) != 1:
            raise InputValueError(
                f"{names.count(name)} pooling nodes are named {name!r}; the model has {names}"
            )
    # In graph order, since a pool's new parameters pass on to a later pool that shared the old.
    for number, name in enumerate(names):
        if name in out_quants:
            copy, _ = with_out_quant(copy, number, out_quants[name])
            if _lets_negatives_through(nodes[number], out_quants[name]):
                warnings.warn(
                    f"the old zero point of {name!r} clamped its negative results, and the new one "
                    "does not: if the quantizer dropped a Relu there, keep the old zero point",
                    RuntimeWarning,
                    stacklevel=3,
                )
    return copy


def _lets_negatives_through(node: PoolingNode, quant: QuantParams) -> bool:
    def has_negatives(tensor: TensorInfo, quant: QuantParams | None) -> bool:
        return quant is None or max(zero_points_of(quant)) > value_range(tensor.dtype)[0]

    src, dst = node.src, node.dst
    assert src
    assert dst
    was_clamped = has_negatives(src, src.quant) and not has_negatives(dst, dst.quant)
    return was_clamped and has_negatives(dst, quant)


def editable_copy(
    model: StrPath | bytes | ModelProto,
) -> tuple[ModelProto, tuple[PoolingNode, ...], tuple[Path, ...]]:
    """A copy of an ONNX model, its pooling nodes, and the files that it came from."""
    found = survey(model)
    if found.format != "onnx":
        raise InputValueError(
            "qpool rewrites only ONNX models. In TFLite files it does not pay: where it was "
            "measured, a scale of the pool's own gained no accuracy beyond noise, and it takes a "
            "MEAN, on which the runtimes differ"
        )
    from qpool.models._onnx.storage import whole_copy

    copy, files = whole_copy(path_or_content(model))
    return copy, found.nodes, files


def with_out_quant(
    model: ModelProto, number: int, quant: QuantParams
) -> tuple[ModelProto, tuple[str, ...]]:
    """A copy in which the pool at this place in `read`'s list is rescaled, and what followed."""
    from qpool.models._onnx.editing import Editor, UnsafeEditError
    from qpool.models._onnx.rescaling import rescale_output

    node = read(model)[number]
    try:
        if obstacle := _obstacle(node, quant):
            raise UnsafeEditError(obstacle)
        if _has_out_quant(node, quant):
            return model, ()
        assert node.dst
        assert node.dst.quant
        editor = Editor(model)
        notes = rescale_output(editor, node.output, node.dst.quant, quant, node.dst.dtype)
        copy = editor.finish()
        if not _has_out_quant(read(copy)[number], quant):
            raise UnsafeEditError("the new parameters would be rounded, or merged with others")
    except UnsafeEditError as error:
        raise InputValueError(f"{node.name!r} cannot be rescaled safely: {error}") from None
    return copy, notes


def _obstacle(node: PoolingNode, quant: QuantParams) -> str | None:
    if node.problem or node.dst is None:
        return node.problem
    if node.location.graph:
        return "it is in a subgraph or a local function"
    if node.dst.quant is None:
        return "its output is not quantized"
    if not (node.is_qdq or node.operator.startswith("QLinear")):
        return "it pools bare integers, and has no output scale of its own"
    if any(len(scales_of(q)) > 1 or len(zero_points_of(q)) > 1 for q in (node.dst.quant, quant)):
        return "only one scale and one zero point for the whole output can be followed"
    low, high = value_range(node.dst.dtype)
    if not low <= zero_points_of(quant)[0] <= high:
        return f"the zero point {quant.zero_point} is outside {node.dst.dtype}"
    if not 0 < scales_of(quant)[0] < float("inf"):
        return f"the scale {quant.scale} is not positive and finite"
    return None


def _has_out_quant(node: PoolingNode, quant: QuantParams) -> bool:
    stated = node.dst.quant if node.dst else None
    return (scales_of(stated), zero_points_of(stated)) == (scales_of(quant), zero_points_of(quant))
