"""A small network with three pools and a branch, in both formats, and a plain cut-and-splice.

    x - mix - avg 2x2 -+- mix - max 3x3 -+- add - global avg - mix - y
                       +-----------------+

`Cut` shares nothing with qpool's stages. It builds the network again with no pools in it, so that
their inputs are outputs and their outputs are inputs, and runs all of that once for each pool.
"""

import numpy as np
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from model_files import TfliteGraph
from onnx import TensorProto, helper, numpy_helper

import qpool

onnxruntime.disable_telemetry_events()

CHANNELS, CLASSES = 8, 12
# Each pool's name, window, and the sizes of its input and its output.
POOLS = {
    "first": (qpool.PoolConfig("avg", 2), 8, 4),
    "branch": (qpool.PoolConfig("max", 3, stride=1, padding=1), 4, 4),
    "last": (qpool.PoolConfig("avg", 4), 4, 1),
}
SCALE, OUT_SCALE, WEIGHT_SCALE = (float(np.float32(each)) for each in (0.1, 0.03, 0.005))


def weights():
    rng = np.random.default_rng(0)
    shapes = [(CHANNELS, CHANNELS), (CHANNELS, CHANNELS), (CLASSES, CHANNELS)]
    return [rng.integers(-60, 60, shape).astype(np.int8) for shape in shapes]


class OnnxNetwork:
    layout, home = "NCHW", "onnxruntime"

    def __init__(self, dtype="uint8", batch="N", size=8):
        self.dtype, self.batch, self.size = dtype, batch, size
        self.zero_point = 120 if dtype == "uint8" else -8

    def samples(self, count, size=8):
        return np.random.default_rng(1).normal(0, 4, (count, CHANNELS, size, size)).astype("f4")

    def build(self, is_cut=False):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        constants = {
            "scale": np.float32(SCALE),
            "out_scale": np.float32(OUT_SCALE),
            "weight_scale": np.float32(WEIGHT_SCALE),
            "zero": np.array(self.zero_point, self.dtype),
            "weight_zero": np.int8(0),
        }
        shape = [self.batch, CHANNELS, self.size, self.size]
        nodes, inputs = [], [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
        outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
        unused_weights = iter(weights())

        def node(op, *reads, writes=None, **attributes):
            writes = writes or f"t{len(nodes)}"
            nodes.append(helper.make_node(op, reads, [writes], **attributes))
            return writes

        def real(q):
            return node("DequantizeLinear", q, "scale", "zero")

        def quantized(x, scale="scale"):
            return node("QuantizeLinear", x, scale, "zero")

        def mix(q, scale="scale"):
            name = f"w{len(nodes)}"
            constants[name] = next(unused_weights)[..., None, None]
            w = node("DequantizeLinear", name, "weight_scale", "weight_zero")
            return quantized(node("Conv", real(q), w), scale)

        def pool(name, q, op, kernel, **attributes):
            if is_cut:
                outputs.append(helper.make_tensor_value_info(q, element, None))
                inputs.append(helper.make_tensor_value_info(name, element, None))
                return name
            return quantized(node(op, real(q), name=name, kernel_shape=[kernel] * 2, **attributes))

        trunk = pool("first", mix(quantized("x")), "AveragePool", 2, strides=[2, 2])
        branch = pool("branch", mix(trunk), "MaxPool", 3, pads=[1] * 4)
        joined = quantized(node("Add", real(trunk), real(branch)))
        last = pool("last", joined, "AveragePool", 4, strides=[4, 4])
        node("DequantizeLinear", mix(last, "out_scale"), "out_scale", "zero", writes="y")
        tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
        graph = helper.make_graph(nodes, "branching", inputs, outputs, tensors)
        opsets = [helper.make_opsetid("", 19)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def runner(self, is_cut):
        session = onnxruntime.InferenceSession(self.build(is_cut))
        names = [each.name for each in session.get_inputs()]
        return lambda *values: session.run(None, dict(zip(names, values, strict=True)))

    def dequantized(self, y):
        return y.astype(np.float64)


class TfliteNetwork:
    layout, home, dtype, zero_point = "NHWC", "tflite-xnnpack", "int8", -8

    def samples(self, count):
        return np.random.default_rng(1).integers(-128, 128, (count, 8, 8, CHANNELS), np.int8)

    def build(self, is_cut=False):
        graph, unused_weights = TfliteGraph(), iter(weights())
        sources, results = [], []

        def tensor(name, size, channels=CHANNELS, scale=SCALE):
            return graph.tensor(name, (1, size, size, channels), quant=(scale, self.zero_point))

        def constant(values, dtype, scale):
            index = graph.constant("constant", values, dtype)
            table = graph.graph.tensors[index].quantization = schema.QuantizationParametersT()
            table.scale, table.zeroPoint = [scale], [0]
            return index

        def mix(x, size, scale=SCALE):
            w, options = next(unused_weights), schema.Conv2DOptionsT()
            options.strideH = options.strideW = 1
            filters = constant(w[:, None, None], "int8", WEIGHT_SCALE)
            bias = constant(np.zeros(len(w)), "int32", WEIGHT_SCALE * SCALE)
            y = tensor("mixed", size, len(w), scale)
            return graph.operator("CONV_2D", [x, filters, bias], y, options)

        def pool(name, x, op, kernel, stride, padding="VALID"):
            y = tensor(name, POOLS[name][2])
            if is_cut:
                sources.append(x)
                results.append(y)
                return y
            return graph.pool(op, x, y, (kernel, kernel), (stride, stride), padding)

        trunk = pool("first", mix(tensor("x", 8), 8), "AVERAGE_POOL_2D", 2, 2)
        branch = pool("branch", mix(trunk, 4), "MAX_POOL_2D", 3, 1, "SAME")
        joined = graph.operator("ADD", [trunk, branch], tensor("sum", 4), schema.AddOptionsT())
        y = mix(pool("last", joined, "AVERAGE_POOL_2D", 4, 4), 1, OUT_SCALE)
        graph.graph.inputs, graph.graph.outputs = [0, *results], [y, *sources]
        return graph.to_bytes()

    def runner(self, is_cut):
        interpreter = Interpreter(model_content=self.build(is_cut))
        interpreter.allocate_tensors()

        def run(*values):
            for details, value in zip(interpreter.get_input_details(), values, strict=True):
                interpreter.set_tensor(details["index"], value)
            interpreter.invoke()
            return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]

        return run

    def dequantized(self, y):
        return (y.astype(np.float64) - self.zero_point) * OUT_SCALE


class Cut:
    def __init__(self, network):
        self.network, self.run = network, network.runner(is_cut=True)

    def pooled(self, name, x, runtime):
        quant, layout = qpool.QuantParams(SCALE, self.network.zero_point), self.network.layout
        spec = qpool.LayerSpec(qpool.TensorInfo(x.shape, x.dtype, layout, quant), POOLS[name][0])
        return qpool.Deployment(spec, runtime, convert=True).run(x)

    def spliced(self, samples, runtime):
        """The real outputs with a runtime's pools, and each pool's inputs by its name."""
        pooled = {}
        for name, (_, _, size) in POOLS.items():
            sizes = {"N": len(samples), "C": CHANNELS, "H": size, "W": size}
            pooled[name] = np.zeros(
                [sizes[axis] for axis in self.network.layout], self.network.dtype
            )
        for position, name in enumerate(POOLS):
            pooled[name] = self.pooled(name, self._all(samples, pooled)[1 + position], runtime)
        y, *sources = self._all(samples, pooled)
        return self.network.dequantized(y), dict(zip(POOLS, sources, strict=True))

    def _all(self, samples, pooled):
        feeds = zip(samples, *pooled.values(), strict=True)
        results = [self.run(*(value[None] for value in feed)) for feed in feeds]
        return [np.concatenate(each) for each in zip(*results, strict=True)]
