"""Draws small TFLite graphs round one quantized pool, and runs them on LiteRT."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from drawn_models import Choices, Drawn, steps_towards, tied_inputs
from model_files import TfliteGraph

RESOLVERS = {
    "tflite": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "tflite-xnnpack": OpResolverType.AUTO,
}
POOLS = {
    "AVERAGE_POOL_2D": 6,
    "MAX_POOL_2D": 4,
    "MEAN": 10,
    "REDUCE_MAX": 4,
    "SUM": 1,
    "SUM and MUL": 2,
}


class DrawnTflite(Drawn):
    suffix = ".tflite"
    failures = (RuntimeError, ValueError)

    def run_untouched(self):
        return _run(self.content, self.audit_options["home"], [self.inputs])

    def run_part(self, known, wanted):
        if wanted in known:
            return known[wanted]
        part = TfliteGraph()
        part.model = schema.ModelT.InitFromPackedBuf(self.content)
        (graph,) = part.model.subgraphs
        indices = {tensor.name.decode(): index for index, tensor in enumerate(graph.tensors)}
        graph.inputs, graph.outputs = [indices[name] for name in known], [indices[wanted]]
        graph.operators = steps_towards(
            indices[wanted], graph.inputs, graph.operators, lambda op: (op.inputs, op.outputs)
        )
        return _run(part.to_bytes(), self.audit_options["home"], list(known.values()))


def _run(content, home, feeds):
    """The model's first output, for each position in `feeds`, which has a list for each input."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=RESOLVERS[home])
    interpreter.allocate_tensors()
    outputs = []
    for values in zip(*feeds, strict=True):
        for details, value in zip(interpreter.get_input_details(), values, strict=True):
            interpreter.set_tensor(details["index"], value)
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return outputs


def draw_tflite_graph(seed, home):
    return _Graph(Choices(seed)).drawn(home)


class _Graph:
    """Writes one chain of operators. `last`, `shape` and `quant` describe its end so far."""

    def __init__(self, choose):
        self.choose, self.file = choose, TfliteGraph()
        self.op = choose.one_of("pool", POOLS)
        self.is_windowed = self.op.endswith("POOL_2D")
        self.dtype = choose.one_of("dtype", {"int8": 14, "uint8": 4, "int16": 2})
        rank = 4 if self.is_windowed else choose.one_of("rank", {3: 1, 4: 4, 5: 1})
        batch, channels = choose.one_of("N", [1, 1, 2]), choose.one_of("C", [3, 8, 16, 35])
        plane = choose.integers("plane", 3, 8, rank - 2)
        is_channels_first = rank == 4 and choose.one_of("channels first", {False: 7, True: 1})
        self.channel_axis = 1 if is_channels_first else rank - 1
        self.shape = [batch, channels, *plane] if is_channels_first else [batch, *plane, channels]
        self.quant = self.usable(choose.quant("quant", self.dtype))
        self.last = self.file.tensor("x", self.shape, self.dtype, self.quant)

    @property
    def spatial(self):
        return [axis for axis in range(1, len(self.shape)) if axis != self.channel_axis]

    def usable(self, quant):
        """TFLite's int16 is symmetric."""
        return (quant[0], 0) if self.dtype == "int16" else quant

    def next_quant(self, name):
        """The parameters of an operator's output, or None inside a float island."""
        if self.quant is None:
            return None
        keeps_scale = self.op not in ("MEAN", "SUM", "SUM and MUL")
        if keeps_scale and self.choose.one_of("as a converter writes it", {True: 2, False: 1}):
            return self.quant
        return self.usable(self.choose.quant_after(name, self.dtype, self.quant))

    def drawn(self, home):
        choose, first_quant = self.choose, self.quant
        inputs = tied_inputs(choose.rng, self.shape, self.dtype, self.channel_axis)
        if self.is_windowed and self.channel_axis == 1:
            self.transpose([0, 2, 3, 1])
        is_island = choose.one_of("float island", {False: 6, True: 1})
        if is_island:
            self.step("DEQUANTIZE", quant=None)
        if len(self.shape) == 4 and choose.one_of("pad", {False: 5, True: 1}):
            self.pad()
        if self.is_windowed:
            self.pool()
        else:
            self.reduction()
        if choose.one_of("after", {None: 7, "RESHAPE": 1}):
            self.shape = [self.shape[0], math.prod(self.shape[1:])]
            self.step("RESHAPE", self.file.constant("shape", self.shape), quant=self.quant)
        if is_island:
            quant = choose.quant_after("out_quant", self.dtype, first_quant)
            self.step("QUANTIZE", quant=self.usable(quant))
        self.file.graph.tensors[self.last].name = "y"
        return DrawnTflite(self.file.to_bytes(), inputs, choose.made, audit_options={"home": home})

    def result(self, quant):
        """Adds the tensor that the next operator writes, and returns its input and its output."""
        name, dtype = f"t{len(self.file.graph.tensors)}", self.dtype if quant else "float32"
        source, self.quant = self.last, quant
        self.last = self.file.tensor(name, self.shape, dtype, quant)
        return source, self.last

    def step(self, op, *constants, quant, options=None):
        x, y = self.result(quant)
        self.file.operator(op, [x, *constants], y, options)

    def transpose(self, order):
        self.shape = [self.shape[axis] for axis in order]
        self.channel_axis = order.index(self.channel_axis)
        self.step("TRANSPOSE", self.file.constant("order", order), quant=self.quant)

    def number(self, value, quant):
        """A constant: the stored integer `value` with `quant`, or without one the float."""
        index = self.file.constant("number", value, self.dtype if quant else "float32")
        if quant:
            table = self.file.graph.tensors[index].quantization = schema.QuantizationParametersT()
            table.scale, table.zeroPoint = [quant[0]], [quant[1]]
        return index

    def pad(self):
        sides = np.zeros((len(self.shape), 2), int)
        sides[self.spatial] = np.reshape(self.choose.integers("sides", 0, 1, 4), (2, 2))
        self.shape = (self.shape + sides.sum(axis=1)).tolist()
        constants = [self.file.constant("sides", sides)]
        op = self.choose.one_of("pad with", ["PAD", "PADV2"]) if self.quant else "PAD"
        if op == "PADV2":
            constants.append(self.number(np.iinfo(self.dtype).min, self.quant))
        self.step(op, *constants, quant=self.quant)

    def pool(self):
        choose = self.choose
        kernel = choose.one_of("kernel", [(2, 2), (2, 2), (3, 3), (2, 3), tuple(self.shape[1:3])])
        stride = choose.integers("stride", 1, 2, 2)
        padding = choose.one_of("padding", ["VALID", "SAME"])
        activation = choose.one_of("activation", {"NONE": 6, "RELU": 1, "RELU6": 1})
        for axis, size, step in zip((1, 2), kernel, stride, strict=True):
            reach = 1 if padding == "SAME" else size
            self.shape[axis] = (self.shape[axis] - reach) // step + 1
        x, y = self.result(self.next_quant("out_quant"))
        self.file.pool(self.op, x, y, kernel, stride, padding, activation)

    def reduction(self):
        choose, axes = self.choose, self.spatial
        keeps_dims = choose.one_of("keep_dims", [False, True])
        if self.op == "SUM and MUL":
            self.sum_and_factor(keeps_dims)
            return
        spelling = choose.one_of("axes", {"all": 6, "one": 2, "two steps": 2, "reversed": 1})
        if spelling == "one":
            axes = [choose.one_of("axis", axes)]
        elif spelling == "reversed":
            axes = [axis - len(self.shape) for axis in reversed(axes)]
        elif spelling == "two steps" and len(axes) > 1:
            self.reduce(self.op, axes[-1:], keeps_dims, self.next_quant("middle quant"))
            axes = axes[:-1]
        self.reduce(self.op, axes, keeps_dims, self.next_quant("out_quant"))

    def sum_and_factor(self, keeps_dims):
        cells = math.prod(self.shape[axis] for axis in self.spatial)
        out_quant = self.next_quant("out_quant")
        if out_quant:
            highest = np.iinfo(self.dtype).max
            total_quant = (self.quant[0] * cells, self.quant[1])
            factor = self.number(highest, (1 / cells / highest, 0))
        else:
            total_quant, factor = None, self.number(1 / cells, None)
        self.reduce("SUM", self.spatial, keeps_dims, total_quant)
        self.step("MUL", factor, quant=out_quant, options=schema.MulOptionsT())

    def reduce(self, op, axes, keeps_dims, quant):
        self.shape = list(np.zeros(self.shape).sum(tuple(axes), keepdims=keeps_dims).shape)
        x, y = self.result(quant)
        self.file.reduce(op, x, y, axes, keeps_dims)
