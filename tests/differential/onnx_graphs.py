"""Draws small ONNX graphs round one quantized pool, and runs them on ONNX Runtime."""

import math

import numpy as np
import onnx
import onnxruntime
from drawn_models import Choices, Drawn, real_values, steps_towards, tied_inputs
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

onnxruntime.disable_telemetry_events()

FATAL_ONLY = 4  # a level of ONNX Runtime's log
POOLS = {
    "AveragePool": 30,
    "MaxPool": 12,
    "GlobalAveragePool": 16,
    "GlobalMaxPool": 3,
    "GlobalLpPool": 1,
    "ReduceMean": 6,
    "ReduceMax": 3,
    "one axis": 4,
    "two steps": 2,
    "sum and factor": 3,
    "flattened mean": 2,
}
INTEGER_POOLS = {
    "QLinearAveragePool": 4,
    "QLinearGlobalAveragePool": 3,
    "MaxPool": 3,
    "ReduceMax": 1,
    "QLinearReduceMean": 1,
}
BEFORE = {None: 12, "Pad": 3, "Relu": 1, "Transpose": 2, "Reshape": 1, "pair": 1}
AFTER = {None: 10, "Relu": 3, "Clip": 2, "Reshape": 2, "Flatten": 1, "Transpose": 1, "pair": 1}
SECOND_READERS = {None: 12, "of the integers": 1, "of the input": 2, "of the result": 1, "user": 1}
# Other ways to write a quantization, and the opset that each needs. Some of them do not load.
FORMS = {
    "scale of shape [1]": 10,
    "no zero point": 10,
    "per axis": 13,
    "float16": 19,
    "output_dtype": 21,
}


class DrawnOnnx(Drawn):
    suffix = ".onnx"
    failures = (
        errors.Fail,
        errors.InvalidArgument,
        errors.InvalidGraph,
        errors.NotImplemented,
        errors.RuntimeException,
    )

    def run_untouched(self):
        session = _session(self.content, optimized=True)
        return [session.run(["y"], {"x": x})[0] for x in self.inputs]

    def run_part(self, known, wanted, optimized=False):
        if wanted in known:
            return known[wanted]
        model = onnx.load_from_string(self.content)
        nodes = steps_towards(wanted, known, model.graph.node, _reads_and_writes)
        inputs = [_declared(name, each[0].dtype, each[0].shape) for name, each in known.items()]
        outputs = [onnx.ValueInfoProto(name=wanted)]
        graph = helper.make_graph(nodes, "part", inputs, outputs, model.graph.initializer)
        model.graph.CopyFrom(graph)
        session = _session(model.SerializeToString(), optimized)
        feeds = (dict(zip(known, each, strict=True)) for each in zip(*known.values(), strict=True))
        return [session.run([wanted], feed)[0] for feed in feeds]


def _reads_and_writes(node):
    in_branches = [name for each in node.attribute for n in each.g.node for name in n.input]
    return [*node.input, *in_branches], node.output


def _session(content, optimized):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options)


def _declared(name, dtype, shape):
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def draw_onnx_graph(seed):
    return DrawnGraph(Choices(seed)).drawn()


class DrawnGraph:
    """Writes one graph, from its input to its output. Each step returns its result's name."""

    def __init__(self, choose):
        self.choose = choose
        self.nodes, self.constants, self.side_outputs = [], [], []
        self.merged = {}
        self.is_qdq = choose.one_of("qdq", {True: 9, False: 1})
        self.opset = choose.one_of("opset", [11, 13, 13, 17, 18, 19, 21, 21, 22, 23])
        has_wide_types = self.is_qdq and self.opset >= 21
        wide_types = {"int16": 1, "uint16": 1} if has_wide_types else {}
        self.dtype = choose.one_of("dtype", {"int8": 10, "uint8": 7} | wide_types)
        forms = {form: 1 for form, since in FORMS.items() if self.is_qdq and self.opset >= since}
        self.form = choose.one_of("form", {None: 25} | forms)
        self.float = "float16" if self.form == "float16" else "float32"
        self.quant = choose.quant("quant", self.dtype)
        self.out_quant = choose.quant_after("out_quant", self.dtype, self.quant)
        if choose.one_of("huge ratio", {False: 40, True: 1}):
            self.out_quant = (self.quant[0] / 2**14, self.out_quant[1])
        self.rank = choose.one_of("rank", {3: 1, 4: 10, 5: 1})
        batch, self.channels = choose.one_of("N", [1, 1, 2]), choose.one_of("C", [3, 8, 16, 35])
        self.shape = [batch, self.channels, *choose.integers("plane", 4, 8, self.rank - 2)]
        self.spatial = list(range(2, self.rank))

    def drawn(self):
        choose, is_plain = self.choose, self.is_qdq and self.form is None
        before = choose.one_of("before", BEFORE) if is_plain else None
        after = choose.one_of("after", AFTER) if is_plain else None
        has_pair = "pair" in (before, after)
        reader = None if has_pair else choose.one_of("second reader", SECOND_READERS)
        # Inside a network, a pool's integers come from a QuantizeLinear and go to its opposite.
        ends = {"floats": 1} if has_pair else {"floats": 7, "integers": 2, "in": 1, "out": 1}
        floats_at = choose.one_of("ends", ends)

        shape, channel_axis = self.shape, 1
        if before == "Transpose":
            shape, channel_axis = [shape[0], *shape[2:], shape[1]], self.rank - 1
        inputs = tied_inputs(choose.rng, shape, self.dtype, channel_axis)
        if before == "Reshape":
            inputs = [x.reshape(*shape[:2], -1) for x in inputs]
        tensor = "x"
        if floats_at in ("floats", "in"):
            inputs = [real_values(x, *self.quant).astype(self.float) for x in inputs]
            if before == "pair":
                tensor = self.pair(tensor, choose.quant("first pair", self.dtype))
            tensor = self.quantize(tensor, self.quant)
        if reader == "of the integers":
            self.side_outputs.append(self.dequantize(tensor, self.quant))

        if self.is_qdq:
            tensor = self.between_quantizations(tensor, before, after, reader)
        else:
            tensor = self.integer_pool(tensor)
        if floats_at in ("floats", "out"):
            tensor = self.dequantize(tensor, self.out_quant)
        if after == "pair":
            self.pair(tensor, choose.quant("last pair", self.dtype))
            self.merged["merged_output"] = "y"
        self.nodes[-1].output[0] = "y"
        return DrawnOnnx(self.serialized(inputs[0]), inputs, choose.made, **self.merged)

    def serialized(self, x):
        outputs = [onnx.ValueInfoProto(name=name) for name in ("y", *self.side_outputs)]
        inputs = [_declared("x", x.dtype, x.shape)]
        graph = helper.make_graph(self.nodes, "drawn", inputs, outputs, self.constants)
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()

    def between_quantizations(self, integers, before, after, reader):
        tensor = self.dequantize(integers, self.quant)
        if before == "pair":
            self.merged["merged_input"] = tensor
        if reader == "of the input":
            self.side_outputs.append(self.node("Neg", tensor))
        tensor = self.float_pool(self.step_before(tensor, before))
        if reader == "of the result":
            self.side_outputs.append(self.node("Neg", tensor))
        if reader == "user":
            self.side_outputs.append(tensor)
        return self.quantize(self.step_after(tensor, after), self.out_quant)

    def node(self, op, *inputs, **attributes):
        output = f"{op}_{len(self.nodes)}"
        domain = "com.microsoft" if op.startswith("QLinear") else ""
        self.nodes.append(helper.make_node(op, inputs, [output], domain=domain, **attributes))
        return output

    def constant(self, values, dtype):
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def parameters(self, quant):
        scale, zero_point = quant
        if self.form == "scale of shape [1]":
            scale, zero_point = [scale], [zero_point]
        if self.form == "per axis":
            scale = scale * np.linspace(1, 2, self.channels)
            zero_point = [zero_point] * self.channels
        if self.form in ("no zero point", "output_dtype"):
            return [self.constant(scale, self.float)]
        return [self.constant(scale, self.float), self.constant(zero_point, self.dtype)]

    def quantize(self, tensor, quant):
        stated = {"output_dtype": element_type(self.dtype)} if self.form == "output_dtype" else {}
        return self.node("QuantizeLinear", tensor, *self.parameters(quant), **stated)

    def dequantize(self, tensor, quant):
        return self.node("DequantizeLinear", tensor, *self.parameters(quant))

    def pair(self, tensor, quant):
        return self.dequantize(self.quantize(tensor, quant), quant)

    def step_before(self, tensor, step):
        if step == "Pad":
            sides = self.choose.integers("Pad", 0, 1, 2 * len(self.spatial))
            starts, ends = sides[: len(self.spatial)], sides[len(self.spatial) :]
            for axis, start, end in zip(self.spatial, starts, ends, strict=True):
                self.shape[axis] += start + end
            lowest = (np.iinfo(self.dtype).min - self.quant[1]) * np.float32(self.quant[0])
            value = self.choose.one_of("Pad with", [None, 0.0, 0.0, float(lowest)])
            inputs = [self.constant([0, 0, *starts, 0, 0, *ends], "int64")]
            if value is not None:
                inputs.append(self.constant(value, self.float))
            return self.node("Pad", tensor, *inputs)
        if step == "Transpose":
            return self.node("Transpose", tensor, perm=[0, self.rank - 1, *range(1, self.rank - 1)])
        if step == "Reshape":
            return self.node("Reshape", tensor, self.constant(self.shape, "int64"))
        return self.node("Relu", tensor) if step == "Relu" else tensor

    def step_after(self, tensor, step):
        if step == "Clip":
            bounds = self.choose.one_of("Clip", [(0, 6), (-1, 1), (-20000, 20000), (0, 20000)])
            return self.node("Clip", tensor, *(self.constant(b, self.float) for b in bounds))
        if step == "Reshape":
            return self.node("Reshape", tensor, self.constant([self.shape[0], -1], "int64"))
        if step == "Transpose":
            return self.node("Transpose", tensor, perm=[0, *range(2, self.rank), 1])
        return self.node(step, tensor) if step in ("Relu", "Flatten") else tensor

    def window(self, op):
        choose, axes = self.choose, len(self.spatial)
        kernel = choose.one_of("kernel", [[2] * axes, [2] * axes, [3] * axes, [2, 3, 1][:axes]])
        window = {"kernel_shape": kernel, "strides": choose.integers("strides", 1, 2, axes)}
        padding = choose.one_of("padding", {None: 6, "pads": 3, "SAME_UPPER": 1, "SAME_LOWER": 1})
        if padding == "pads":
            sides = choose.integers("pads", 0, 1, 2 * axes)
            window["pads"] = np.minimum(sides, np.tile(kernel, 2) - 1).tolist()
        elif padding:
            window["auto_pad"] = padding
            window["strides"] = np.minimum(window["strides"], kernel).tolist()
        if padding in (None, "pads"):
            window["ceil_mode"] = choose.one_of("ceil_mode", {0: 3, 1: 1})
        if op != "MaxPool":
            window["count_include_pad"] = choose.one_of("count_include_pad", [0, 1])
        if op == "MaxPool" or (op == "AveragePool" and self.opset >= 19):
            dilation = choose.one_of("dilation", {None: 12, 1: 1, 2: 1})
            if dilation == 1 or (dilation == 2 and padding is None and max(kernel) == 2):
                window["dilations"] = [dilation] * axes
        return window

    def reduce(self, op, tensor, axes, keeps_dims):
        axes_are_an_input_since = 13 if op == "ReduceSum" else 18
        if self.opset >= axes_are_an_input_since:
            return self.node(op, tensor, self.constant(axes, "int64"), keepdims=keeps_dims)
        return self.node(op, tensor, axes=axes, keepdims=keeps_dims)

    def float_pool(self, tensor):
        choose = self.choose
        op = choose.one_of("pool", POOLS)
        if op in ("AveragePool", "MaxPool"):
            return self.node(op, tensor, **self.window(op))
        if op.startswith("Global"):
            return self.node(op, tensor)
        if op == "flattened mean":
            flat = self.node("Reshape", tensor, self.constant([*self.shape[:2], -1], "int64"))
            self.rank = 3
            return self.reduce("ReduceMean", flat, [2], keeps_dims=1)
        keeps_dims = choose.one_of("keepdims", [0, 1])
        axes = [choose.one_of("axis", self.spatial)] if op == "one axis" else self.spatial
        if not keeps_dims:
            self.rank -= len(axes)
        if op == "sum and factor":
            total = self.reduce("ReduceSum", tensor, axes, keeps_dims)
            cells = math.prod(self.shape[2:])
            if choose.one_of("factor", ["Div", "Mul"]) == "Div":
                return self.node("Div", total, self.constant(cells, self.float))
            return self.node("Mul", total, self.constant(1 / cells, self.float))
        if op in ("ReduceMean", "ReduceMax"):
            return self.reduce(op, tensor, axes, keeps_dims)
        reduction = choose.one_of("reduction", ["ReduceMean", "ReduceMean", "ReduceMax"])
        if op == "two steps" and len(axes) > 1:
            tensor, axes = self.reduce(reduction, tensor, axes[-1:], keeps_dims), axes[:-1]
        return self.reduce(reduction, tensor, axes, keeps_dims)

    def integer_pool(self, tensor):
        op = self.choose.one_of("pool", INTEGER_POOLS)
        if op == "MaxPool":
            return self.node(op, tensor, **self.window(op))
        if op == "ReduceMax":
            return self.reduce(op, tensor, self.spatial, keeps_dims=1)
        inputs = [tensor, *self.parameters(self.quant), *self.parameters(self.out_quant)]
        if op == "QLinearReduceMean":
            return self.node(op, *inputs, axes=self.spatial, keepdims=1)
        return self.node(op, *inputs, **(self.window(op) if op == "QLinearAveragePool" else {}))
