"""TFLite files whose operators stand in a row, and the real interpreter to run them."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from model_files import TfliteGraph

RESOLVERS = {
    "tflite": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "tflite-xnnpack": OpResolverType.AUTO,
}


class Chain:
    """Each method adds an operator that reads the last one's output, and returns the chain."""

    def __init__(self, shape, dtype="int8", quant=(0.5, 0)):
        self.graph = TfliteGraph()
        self.shape, self.dtype, self.quant = tuple(shape), dtype, quant
        self.input_shape, self.input_dtype = self.shape, dtype
        self.last = self._tensor()

    def reduce(self, op, axes, keep_dims=True, quant=None):
        reduced = {axis % len(self.shape) for axis in axes}
        shape = [1 if axis in reduced else size for axis, size in enumerate(self.shape)]
        if not keep_dims:
            shape = [size for axis, size in enumerate(shape) if axis not in reduced]
        self.graph.reduce(op, *self._advance(shape, quant), axes, keep_dims)
        return self

    def pool(self, op, kernel, stride, padding="VALID", activation="NONE", quant=None):
        batch, *plane, channels = self.shape
        reach = kernel if padding == "VALID" else (1, 1)
        plane = [(n - k) // s + 1 for n, k, s in zip(plane, reach, stride, strict=True)]
        x, y = self._advance((batch, *plane, channels), quant)
        self.graph.pool(op, x, y, kernel, stride, padding, activation)
        return self

    def scale(self, op, stored, constant_quant=None, quant=None):
        """MUL or DIV by a constant."""
        constant = self._constant(stored, constant_quant)
        x, y = self._advance(self.shape, quant)
        options = schema.MulOptionsT() if op == "MUL" else schema.DivOptionsT()
        self.graph.operator(op, [x, constant], y, options)
        return self

    def pad(self, widths, stored=None, quant=None):
        """PAD, or PADV2 if a value is given."""
        inputs = [self.graph.constant("widths", widths)]
        if stored is not None:
            inputs.append(self._constant(stored, self.quant))
        shape = [size + sum(pair) for size, pair in zip(self.shape, widths, strict=True)]
        x, y = self._advance(shape, quant)
        self.graph.operator("PAD" if stored is None else "PADV2", [x, *inputs], y)
        return self

    def transpose(self, order):
        x, y = self._advance([self.shape[axis] for axis in order])
        self.graph.operator("TRANSPOSE", [x, self.graph.constant("order", order)], y)
        return self

    def reshape(self, shape):
        x, y = self._advance(shape)
        self.graph.operator("RESHAPE", [x, self.graph.constant("shape", shape)], y)
        return self

    def unary(self, op):
        x, y = self._advance(self.shape)
        self.graph.operator(op, [x], y)
        return self

    def dequantize(self):
        self.dtype = "float32"
        return self.unary("DEQUANTIZE")

    def quantize(self, quant, dtype="int8"):
        self.dtype, self.quant = dtype, quant
        return self.unary("QUANTIZE")

    def as_argmax_pool(self, options):
        """Make the last operator MediaPipe's max, whose indices are an output of the model."""
        graph, code = self.graph.graph, self.graph.model.operatorCodes[-1]
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode = "MaxPoolingWithArgmax2D"
        operator = graph.operators[-1]
        operator.builtinOptions, operator.builtinOptionsType = None, 0
        operator.customOptions = list(options)
        operator.outputs = graph.outputs = [self.last, self._tensor()]
        return self

    def run(self, x, runtime):
        """The real interpreter's output, or None if it fails."""
        try:
            interpreter = Interpreter(
                model_content=self.graph.to_bytes(),
                experimental_op_resolver_type=RESOLVERS[runtime],
                num_threads=1,
            )
            interpreter.allocate_tensors()
            interpreter.set_tensor(0, np.asarray(x, self.input_dtype).reshape(self.input_shape))
            interpreter.invoke()
        except RuntimeError:
            return None
        return interpreter.get_tensor(self.last)

    def _tensor(self):
        quant = None if self.dtype.startswith("float") else self.quant
        name = f"t{len(self.graph.graph.operators)}-{len(self.graph.graph.tensors)}"
        return self.graph.tensor(name, self.shape, self.dtype, quant)

    def _advance(self, shape, quant=None):
        """The last tensor, and a new one."""
        self.shape, self.quant = tuple(shape), quant or self.quant
        before, self.last = self.last, self._tensor()
        return before, self.last

    def _constant(self, stored, quant):
        index = self.graph.constant("constant", stored, self.dtype)
        if quant and not self.dtype.startswith("float"):
            table = self.graph.graph.tensors[index].quantization = schema.QuantizationParametersT()
            table.scale, table.zeroPoint = [quant[0]], [quant[1]]
        return index
