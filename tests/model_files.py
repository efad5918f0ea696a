"""Small model files, built with the formats' own libraries."""

from pathlib import Path

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import helper, numpy_helper


class TfliteGraph:
    """Tensors are referred to by their index, which `tensor` and the operators return."""

    def __init__(self):
        self.model = schema.ModelT()
        self.model.version, self.model.operatorCodes, self.model.subgraphs = 3, [], []
        self.model.buffers = [schema.BufferT()]
        self.start_subgraph()

    def start_subgraph(self):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], [0]
        self.model.subgraphs.append(self.graph)

    def tensor(self, name, shape, dtype="int8", quant=None):
        tensor = schema.TensorT()
        tensor.name, tensor.type = name, getattr(schema.TensorType, dtype.upper())
        tensor.shape = [1 if size is None else size for size in shape]
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        if quant:
            table = tensor.quantization = schema.QuantizationParametersT()
            table.scale, table.zeroPoint = (np.ravel(each).tolist() for each in quant[:2])
            table.quantizedDimension = quant[2] if len(quant) > 2 else 0
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, name, values, dtype="int32"):
        values = np.asarray(values, dtype)
        index = self.tensor(name, values.shape, dtype)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        return index

    def operator(self, op, inputs, output, options=None):
        """An `op` that is not a builtin's name is a custom operator."""
        code = schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(schema.BuiltinOperator, op) else op
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = inputs, [output]
        kind = type(options).__name__.removesuffix("T")
        if hasattr(schema.BuiltinOptions, kind):
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        elif options:
            operator.builtinOptions2 = options
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = [output]
        return output

    def pool(self, op, x, y, kernel=(2, 2), stride=(2, 2), padding="VALID", activation="NONE"):
        options = schema.Pool2DOptionsT()
        options.filterHeight, options.filterWidth = kernel
        options.strideH, options.strideW = stride
        options.padding = getattr(schema.Padding, padding)
        options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
        return self.operator(op, [x], y, options)

    def reduce(self, op, x, y, axes=(1, 2), keep_dims=False):
        options = schema.ReducerOptionsT()
        options.keepDims = keep_dims
        return self.operator(op, [x, self.constant("axes", axes)], y, options)

    def to_bytes(self):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def write(self, path):
        Path(path).write_bytes(self.to_bytes())
        return path


def _output_size(size, kernel, stride, padding):
    """The size to record for an axis. An invalid window gets one too, so that it can be written."""
    if not size:
        return size
    reach = 1 if padding == "SAME" else kernel
    return max((size - reach) // max(stride, 1) + 1, 0)


def write_tflite(
    path,
    *,
    op="AVERAGE_POOL_2D",
    shape=(1, 8, 8, 16),
    kernel=(2, 2),
    stride=(2, 2),
    padding="VALID",
    dtype="int8",
    quant=(0.1, -128),
    out_quant=None,
    name="pool",
    activation="NONE",
    keep_dims=False,
):
    """One operator. MEAN and REDUCE_MAX go over height and width. Floats ignore `quant`."""
    quant = None if dtype.startswith("float") else quant
    graph = TfliteGraph()
    x = graph.tensor("x", shape, dtype, quant)
    if op in ("MEAN", "REDUCE_MAX"):
        plane = (1, 1) if keep_dims else ()
        y = graph.tensor(name, (shape[0], *plane, shape[3]), dtype, out_quant or quant)
        graph.reduce(op, x, y, keep_dims=keep_dims)
    else:
        plane = [
            _output_size(*axis, padding) for axis in zip(shape[1:3], kernel, stride, strict=True)
        ]
        y = graph.tensor(name, (shape[0], *plane, shape[3]), dtype, out_quant or quant)
        graph.pool(op, x, y, kernel, stride, padding, activation)
    return graph.write(path)


def write_qdq_onnx(
    path,
    *,
    op="AveragePool",
    shape=(None, 16, 8, 8),
    dtype="int8",
    quant=(0.1, -128),
    out_quant=None,
    name="pool",
    **attributes,
):
    """DequantizeLinear, `op`, QuantizeLinear, from the tensor "x" to the tensor "y".

    A windowed `op` without `kernel_shape` gets a kernel and a stride of 2 on every axis.
    """
    spatial = len(shape) - 2
    if not op.startswith(("Global", "Reduce")) and "kernel_shape" not in attributes:
        attributes = {"kernel_shape": [2] * spatial, "strides": [2] * spatial, **attributes}
    constants, inputs = {}, ["real_x"]
    if op.startswith("Reduce"):
        constants["axes"] = np.array(attributes.pop("axes", range(2, len(shape))), np.int64)
        inputs.append("axes")
    for tensor, (scale, zero_point) in {"x": quant, "y": out_quant or quant}.items():
        constants[f"{tensor}_scale"] = np.array(scale, np.float32)
        constants[f"{tensor}_zero"] = np.array(zero_point, dtype)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    sizes = [f"size{axis}" if size is None else size for axis, size in enumerate(shape)]
    graph = helper.make_graph(
        [
            helper.make_node("DequantizeLinear", ["x", "x_scale", "x_zero"], ["real_x"]),
            helper.make_node(op, inputs, ["real_y"], name=name, **attributes),
            helper.make_node("QuantizeLinear", ["real_y", "y_scale", "y_zero"], ["y"]),
        ],
        "qdq",
        [helper.make_tensor_value_info("x", element, sizes)],
        [helper.make_tensor_value_info("y", element, None)],
        [numpy_helper.from_array(value, key) for key, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    Path(path).write_bytes(model.SerializeToString())
    return path


def write_onnx(path, text, *, opset=21):
    """A graph in ONNX's text syntax, which may use com.microsoft and a domain named local."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}>\n{text}")
    Path(path).write_bytes(model.SerializeToString())
    return path
