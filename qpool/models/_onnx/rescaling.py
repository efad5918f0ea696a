"""Gives a pool's output a new scale and zero point, in every node that depends on them."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from qpool._core.arguments import Array
from qpool._core.tensor import QuantParams, of_channel
from qpool.models._onnx.editing import Editor, UnsafeEditError, operator_of, title_of
from qpool.models._onnx.values import attributes_of, input_of, name_of

# These move or pick the values of their first input, so they work on integers as on floats.
_MOVING = (
    *("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Tile", "Slice", "Split", "Gather", "DepthToSpace", "SpaceToDepth", "MaxPool"),
    *("GlobalMaxPool", "ReduceMax", "ReduceMin", "Resize"),
)
_WITH_INDICES = ("MaxPool", "Dropout")  # whose second output is not data
# On floats these stay in their input's range too. Parameters shared across one remain shared.
_IN_RANGE = (*_MOVING, "AveragePool", "GlobalAveragePool", "ReduceMean", "Relu", "Clip", "Pad")
_SCALE_BLIND = ("Shape", "Size", "ArgMax", "ArgMin")
_QLINEAR_POOLS = ("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean")
# In these, each integer input is followed by its scale and its zero point.
_QLINEAR = (
    *_QLINEAR_POOLS,
    *("QLinearConv", "QLinearMatMul", "QGemm", "QLinearAdd", "QLinearMul", "QLinearConcat"),
    *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearWhere"),
)
# An int32 bias is counted in steps of the input's scale times the weights'.
_QLINEAR_BIAS = {"QLinearConv": 8, "QGemm": 6}
_WITH_BIAS = (
    *("Conv", "ConvTranspose", "Gemm"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
)
# Positions among a node's inputs.
_BIAS, _SCALE, _ZERO_POINT, _POOL_OUTPUT_SCALE = 2, 1, 2, 3


_OPSET_OF_CLIP_INPUTS = 11


class Rescaling:
    """A walk from a pool's output through all the tensors that have its parameters."""

    def __init__(
        self, editor: Editor, old: QuantParams, new: QuantParams, dtype: np.dtype[Any]
    ) -> None:
        self.notes: list[str] = []  # what else had to change
        self.tensors: list[str] = []  # all that now have the new parameters
        self.model_outputs: list[str] = []  # those of them that leave the model
        self._editor, self._dtype = editor, dtype
        self._old_scale, self._old_zero_point = of_channel(old, 0)
        self._scale, self._zero_point = of_channel(new, 0)
        self._integers: list[ir.Value] = []  # tensors whose readers are still to be visited

    def start_at(self, output: ir.Value, clamp: tuple[float, float] | None) -> None:
        """With `clamp`, the pool's results stay between those two real values."""
        writer = output.producer()
        if writer and operator_of(writer) in _QLINEAR_POOLS:
            self._requantize(writer, _POOL_OUTPUT_SCALE)
        elif writer and operator_of(writer) == "QuantizeLinear":
            self._follow_floats(writer.inputs[0] or output, is_dequantized=False)
        else:
            self._follow_floats(output, is_dequantized=False)
        if not self._integers:
            raise UnsafeEditError("no operator of the main graph states its output scale")
        own = list(self._integers)
        while self._integers:
            self._follow_integers(self._integers.pop())
        if clamp:
            for integers in own:
                self._clamp(integers, *clamp)
            self.notes.append(f"A Clip keeps its results from {clamp[0]:.6g} to {clamp[1]:.6g}.")

    def _clamp(self, integers: ir.Value, low: float, high: float) -> None:
        """In a pair of its own, so that the pool and its readers are still fused."""
        editor, writer = self._editor, integers.producer()
        assert writer
        parameters = [
            editor.add_constant("scale", np.array(self._scale, np.float32)),
            editor.add_constant("zero_point", np.array(self._zero_point, self._dtype)),
        ]
        value = editor.add_before(writer, editor.copy_of(writer), name_of(integers))
        if pool := value.producer() if operator_of(writer) in _QLINEAR_POOLS else None:
            editor.swap_names(writer, pool)
        value = editor.add(writer, "DequantizeLinear", [value, *parameters])
        if editor.opset < _OPSET_OF_CLIP_INPUTS:
            value = editor.add(writer, "Clip", [value], min=low, max=high)
        else:
            ends = [editor.add_constant("end", np.array(end, np.float32)) for end in (low, high)]
            value = editor.add(writer, "Clip", [value, *ends])
        editor.substitute(integers, editor.add(writer, "QuantizeLinear", [value, *parameters]))

    def _follow_integers(self, value: ir.Value) -> None:
        """Every reader of the integers must be understood: they now mean something else."""
        self.tensors.append(name_of(value))
        if value.is_graph_output():
            self.model_outputs.append(name_of(value))
            self.notes.append(
                f"The model's output {value.name!r} is integers: dequantize it with scale "
                f"{np.float32(self._scale)!s} and zero point {self._zero_point} from now on."
            )
        for node, position in self._editor.readers(value):
            operator = operator_of(node)
            keeps_zero = operator == "Pad" and self._zero_point == self._old_zero_point
            if operator == "DequantizeLinear" and position == 0:
                self._restate(node, _SCALE)
                self._follow_floats(node.outputs[0], is_dequantized=True)
            elif operator in _QLINEAR:
                self._follow_qlinear(node, position)
            elif position == 0 and (operator in _MOVING or keeps_zero):
                self._integers += _data_outputs(node)
            elif operator not in _SCALE_BLIND:
                raise UnsafeEditError(
                    f"{title_of(node)} reads the integers {value.name!r} with no scale"
                )

    def _follow_qlinear(self, node: ir.Node, position: int) -> None:
        self._restate(node, position + 1)
        if node.op_type in _QLINEAR_POOLS and self._has_old_parameters(node, _POOL_OUTPUT_SCALE):
            self._requantize(node, _POOL_OUTPUT_SCALE)
            self.notes.append(f"{title_of(node)} shared the parameters, and still does.")
        bias_position = _QLINEAR_BIAS.get(node.op_type)
        if bias_position and input_of(node, bias_position):
            self._editor.set_constant(node, bias_position, self._in_new_steps(node, bias_position))
            self.notes.append(f"The bias of {title_of(node)} is requantized.")

    def _follow_floats(self, start: ir.Value, is_dequantized: bool) -> None:
        """Floats mean what they did. Only what a runtime would fuse with them must keep up."""
        values = [start]
        while values:
            for node, position in self._editor.readers(values.pop()):
                operator = operator_of(node)
                if operator == "QuantizeLinear" and self._has_old_parameters(node, _SCALE):
                    self._requantize(node, _SCALE)
                    if is_dequantized:
                        self.notes.append(
                            f"{title_of(node)} shared the parameters, and still does."
                        )
                elif operator in _IN_RANGE and position == 0:
                    values += _data_outputs(node)
                elif is_dequantized and operator in _WITH_BIAS and position < _BIAS:
                    self._follow_bias(node, _BIAS)
                elif is_dequantized and operator == "MatMul":  # with an Add, it is fused as a Gemm
                    for adder, product in self._editor.readers(node.outputs[0]):
                        if operator_of(adder) == "Add":
                            self._follow_bias(adder, 1 - product)

    def _follow_bias(self, node: ir.Node, position: int) -> None:
        """A fused kernel adds an int32 bias as it is stored, whatever scale the file gives it."""
        editor, bias = self._editor, input_of(node, position)
        source = bias.producer() if bias else None
        if (
            source is None
            or operator_of(source) != "DequantizeLinear"
            or not editor.reads_int32(source)
        ):
            return  # such as a residual connection
        if input_of(source, _ZERO_POINT) and editor.constant(source, _ZERO_POINT).any():
            raise UnsafeEditError(f"the bias of {title_of(node)} has a zero point")
        source = editor.own_producer(node, position)
        scales = editor.constant(source, _SCALE)
        new_scales = scales.astype(np.float64) * self._scale / self._old_scale
        editor.set_constant(source, 0, self._in_new_steps(source, 0))
        editor.set_constant(source, _SCALE, np.asarray(new_scales, scales.dtype))
        self.notes.append(f"The bias of {title_of(node)} is requantized.")

    def _in_new_steps(self, node: ir.Node, position: int) -> Array:
        ratio = np.float64(self._old_scale / self._scale)
        steps = np.rint(self._editor.constant(node, position) * ratio)
        if np.abs(steps).max(initial=0) > np.iinfo(np.int32).max:
            raise UnsafeEditError(f"the bias of {title_of(node)} would not fit in int32")
        return np.asarray(steps, np.int32)

    def _requantize(self, writer: ir.Node, scale_position: int) -> None:
        self._restate(writer, scale_position)
        self._integers.append(writer.outputs[0])

    def _has_old_parameters(self, node: ir.Node, scale_position: int) -> bool:
        scale = self._editor.constant(node, scale_position)
        zero_point = self._zero_point_of(node, scale_position + 1)
        is_single = scale.size == zero_point.size == 1
        old = self._old_scale, self._old_zero_point
        return is_single and (scale.item(), zero_point.item()) == old

    def _restate(self, node: ir.Node, scale_position: int) -> None:
        """Replace the scale at a position, and the zero point after it, in their shape and type."""
        if not self._has_old_parameters(node, scale_position):
            raise UnsafeEditError(f"{title_of(node)} reads its integers with other parameters")
        scale = self._editor.constant(node, scale_position)
        if scale.dtype.type(self._scale) != np.float64(self._scale):
            raise UnsafeEditError(f"the new scale would be rounded to {scale.dtype}")
        self._editor.set_constant(node, scale_position, np.full_like(scale, self._scale))
        if self._zero_point != self._old_zero_point:
            dtype = self._zero_point_of(node, scale_position + 1).dtype
            if dtype != self._dtype:
                raise UnsafeEditError(f"{title_of(node)} shares the parameters, in {dtype}")
            zero_point = np.full(scale.shape, self._zero_point, dtype)
            self._editor.set_constant(node, scale_position + 1, zero_point)

    def _zero_point_of(self, node: ir.Node, position: int) -> Array:
        if input_of(node, position):
            return self._editor.constant(node, position)
        if node.op_type != "QuantizeLinear":
            return np.zeros((), self._dtype)
        stated = attributes_of(node).get("output_dtype") or ir.DataType.UINT8
        return np.zeros((), ir.DataType(stated).numpy())


def _data_outputs(node: ir.Node) -> list[ir.Value]:
    return list(node.outputs[:1] if node.op_type in _WITH_INDICES else node.outputs)
