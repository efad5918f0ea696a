"""Edits of the pools of an ONNX model: other operators, and new output parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from qpool._core.arguments import as_bool, as_instance
from qpool._core.caching import cached_property
from qpool._core.config import PoolConfig
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import Layer, LayerSpec
from qpool._core.tensor import (
    QuantParams,
    TensorInfo,
    of_channel,
    real_range,
    scales_of,
    value_range,
    zero_points_of,
)
from qpool._io.writing import StrPath
from qpool.models._node import ModelSurvey, PoolingNode
from qpool.models._read import path_or_content, survey

if TYPE_CHECKING:
    from onnx import ModelProto

    from qpool.models._onnx.editing import Editor
    from qpool.models._onnx.rescaling import Rescaling

_ROUND_NUMBERS = 0.5  # an activation's bounds are multiples of this, and calibrated ends are not
Rewrite = Literal["global-average", "pad"]


@in_standard_floats
def rescale(
    model: StrPath | bytes | ModelProto,
    out_quants: Mapping[str, QuantParams],
    *,
    keep_range: bool = True,
) -> ModelProto:
    """Give pools of an ONNX model new output scales and zero points, in a copy of the model.

    What depends on them follows: each reader of the integers, the QDQ pairs that share them
    beyond a Flatten, a Reshape, another pool or the like, and the next layer's int32 bias. A
    constant that other nodes share keeps its value for those. If anything cannot be followed,
    this raises `InputError`. Where the integers are an output of the model, whoever dequantizes
    them must use the new parameters.

    Parameters
    ----------
    model : str, path, bytes or onnx.ModelProto
        An ONNX model, in QDQ or QOperator form. It is left as it is.
    out_quants : mapping of str to QuantParams
        One scale and one zero point for each pool to change, by the name that `read` gives it.
    keep_range : bool, default True
        A quantizer may drop a Relu or a Clip, and leave the clamping to the output's range. So
        where the old range cuts results off at a round number, such as 0 or 6, and the new one
        would let them through, a Clip is added. False lets them through.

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
    copy = EditedModel(model, keep_range=as_bool(keep_range, "keep_range"))
    names = [node.name for node in copy.nodes]
    for name, quant in out_quants.items():
        as_instance(quant, QuantParams, f"the out_quant of {name!r}")
        if names.count(name) != 1:
            raise InputValueError(
                f"{names.count(name)} pooling nodes are named {name!r}; the model has {names}"
            )
    # In graph order, since a pool's new parameters pass on to a later pool that shared the old.
    for node in copy.nodes:
        if node.name in out_quants:
            copy.edit(node, None, out_quants[node.name])
    return copy.finish()


def rewrites_of(node: PoolingNode, spec: LayerSpec) -> Iterator[tuple[Rewrite, PoolConfig]]:
    """The other ways to write a node whose layer is now `spec`, each with its configuration."""
    config = spec.config
    if len(node.steps) != 1 or node.pad or not spec.is_integer:
        return
    if node.steps[0].dtype not in ("float32", spec.src.dtype):
        return
    operator = node.steps[0].operator.operator
    if operator == "ReduceMean" and config.kernel == "global":
        yield "global-average", replace(config, op="avg")
    if operator in ("AveragePool", "QLinearAveragePool") and config.count_include_pad:
        padded = replace(config, pad_value=0.0)
        if None not in spec.src.shape[1:]:
            # As far as windows read and padding counts. Ceil mode then keeps the same last window.
            axes = Layer.of(replace(spec.src, shape=(1, *spec.src.shape[1:])), config).axes
            widths = [
                (a.before, min(a.after, max(a.last_start + a.span - a.size, 0))) for a in axes
            ]
            if any(map(any, widths)):
                yield "pad", replace(padded, padding=tuple(widths), count_include_pad=False)
        elif not (config.ceil_mode or isinstance(config.padding, str)):
            yield "pad", replace(padded, count_include_pad=False)


class EditedModel:
    """A copy of an ONNX model, whose pools are edited in graph order."""

    def __init__(
        self,
        model: StrPath | bytes | ModelProto,
        found: ModelSurvey | None = None,
        *,
        keep_range: bool = True,
    ) -> None:
        found = found or survey(model)
        if found.format == "pt2":
            raise InputValueError(
                "qpool rewrites only ONNX models, and not a .pt2 program: audit it, make the "
                "change that the audit names in the PyTorch code, and export it again"
            )
        if found.format != "onnx":
            raise InputValueError(
                "qpool rewrites only ONNX models. In TFLite files it does not pay: only a MEAN "
                "can have an output scale of its own, LiteRT's kernels disagree on MEAN, and the "
                "change gained no accuracy where it was measured"
            )
        from qpool.models._onnx.storage import whole_copy

        self._original, self.sources = whole_copy(path_or_content(model))
        self.nodes, self._keeps_range = found.nodes, keep_range
        self._quants: dict[str, QuantParams] = {}  # of the tensors that have changed
        self._is_edited = False

    @cached_property
    def _editor(self) -> Editor:
        from qpool.models._onnx.editing import Editor

        return Editor(self._original)

    def spec_of(self, node: PoolingNode) -> LayerSpec:
        """A node's layer, with the parameters that the edits of earlier pools have passed on."""
        spec, src = node.spec, self._quant_of(node.input, node.src)
        if not (spec.is_integer and {node.input, node.output} & self._quants.keys()):
            return spec
        assert node.src
        assert node.dst
        dst = replace(node.dst, quant=self._quant_of(node.output, node.dst))
        return replace(node, src=replace(node.src, quant=src), dst=dst).spec

    def _quant_of(self, name: str, tensor: TensorInfo | None) -> QuantParams | None:
        return self._quants.get(name, tensor.quant if tensor else None)

    def with_scale(self, node: PoolingNode, scale: float) -> QuantParams:
        return QuantParams(scale, of_channel(self._quant_of(node.output, node.dst), 0)[1])

    def edit(
        self,
        node: PoolingNode,
        rewrite: Rewrite | None,
        quant: QuantParams | None,
        *,
        moves_outputs: bool = True,
        is_trial: bool = False,
    ) -> tuple[str, ...]:
        """Edit a pool in full or not at all, and say what else changed with it."""
        from qpool.models._onnx.editing import UnsafeEditError

        try:
            if obstacle := _obstacle(node, quant):
                raise UnsafeEditError(obstacle)
            with self._editor.transaction(is_trial=is_trial):
                if rewrite:
                    self._rewrite(node, rewrite)
                rescaling = self._rescale(node, quant) if quant else None
                if rescaling and rescaling.model_outputs and not moves_outputs:
                    raise MovedOutputError(
                        f"a new scale would change what the model's output "
                        f"{rescaling.model_outputs[0]!r} means, which --rescale-outputs allows"
                    )
        except UnsafeEditError as error:
            done = "rescaled" if quant else "rewritten"
            raise InputValueError(f"{node.name!r} cannot be {done} safely: {error}") from None
        if not is_trial:
            self._is_edited |= bool(rewrite or rescaling)
            if rescaling and quant:
                self._quants |= dict.fromkeys([node.output, *rescaling.tensors], quant)
        return tuple(rescaling.notes) if rescaling else ()

    def _rewrite(self, node: PoolingNode, rewrite: Rewrite) -> None:
        from qpool.models._onnx.rewriting import as_global_average, with_own_pad

        (step,), config = node.steps, dict(rewrites_of(node, self.spec_of(node)))[rewrite]
        if rewrite == "global-average":
            as_global_average(self._editor, step.operator.y.name, step.layout)
        else:
            assert node.src
            src = replace(node.src, quant=self._quant_of(node.input, node.src))
            with_own_pad(self._editor, step.operator.y.name, step.layout, src, config)

    def _rescale(self, node: PoolingNode, quant: QuantParams) -> Rescaling | None:
        from qpool.models._onnx.rescaling import Rescaling

        old = self._quant_of(node.output, node.dst)
        assert node.dst
        assert old
        if of_channel(old, 0) == of_channel(quant, 0):
            return None
        rescaling = Rescaling(self._editor, old, quant, node.dst.dtype)
        rescaling.start_at(self._editor.value(node.output), self._clamp(node, old, quant))
        return rescaling

    def _clamp(
        self, node: PoolingNode, old: QuantParams, new: QuantParams
    ) -> tuple[float, float] | None:
        """The old range, if it may be an activation whose work the new one would undo."""
        assert node.src
        assert node.dst
        assert node.config
        reach, quant = (-math.inf, math.inf), self._quant_of(node.input, node.src)
        if quant and quant.axis is None and node.config.op in ("max", "avg", "mean"):
            reach = real_range(node.src.dtype, quant)
        was, now = (real_range(node.dst.dtype, each) for each in (old, new))
        step, _ = of_channel(old, 0)
        cuts = (reach[0] < was[0] - step, was[1] + step < reach[1])
        is_activation = any(
            is_cut and abs(math.remainder(end, _ROUND_NUMBERS)) <= step / 2
            for end, is_cut in zip(was, cuts, strict=True)
        )
        widened = max(was[0] - max(now[0], reach[0]), min(now[1], reach[1]) - was[1])
        return was if self._keeps_range and is_activation and widened > step else None

    def finish(self) -> ModelProto:
        return self._editor.finish() if self._is_edited else self._original


class MovedOutputError(InputValueError):
    """An edit would give one of the model's outputs other parameters."""


def _obstacle(node: PoolingNode, quant: QuantParams | None) -> str | None:
    if node.problem or node.dst is None:
        return node.problem
    if node.location.graph:
        return "it is in a subgraph or a local function"
    if quant is None:
        return None
    if node.dst.quant is None:
        return "its output is not quantized"
    if not (node.is_qdq or node.operator.startswith("QLinear")):
        return "it pools bare integers, and has no output scale of its own"
    if node.has_merged_pairs:
        return "the new parameters would be merged with others"
    if any(len(scales_of(q)) > 1 or len(zero_points_of(q)) > 1 for q in (node.dst.quant, quant)):
        return "only one scale and one zero point for the whole output can be followed"
    low, high = value_range(node.dst.dtype)
    if not low <= zero_points_of(quant)[0] <= high:
        return f"the zero point {quant.zero_point} is outside {node.dst.dtype}"
    if not 0 < scales_of(quant)[0] < float("inf"):
        return f"the scale {quant.scale} is not positive and finite"
    return None
