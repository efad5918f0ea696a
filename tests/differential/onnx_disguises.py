"""Draws ONNX graphs whose pool has neighbours that an optimizer may remove, or stumble over."""

import numpy as np
import onnx
from drawn_models import Choices
from onnx import helper
from onnx_graphs import DrawnGraph, element_type

ON_FLOATS = [
    "0 + x",
    "1 * x",
    "x - 0",
    "Dropout",
    "Expand",
    "Cast",
    "Identity",
    "If",
    "Reshape, If",
]
ON_INTEGERS = ["Transposes", "Slice", "Identity", "If"]
PLACES = {"before": 4, "after": 4, "both": 2, "integers": 4, "elsewhere": 5}
ELSEWHERE = ["scales are inputs", "a dead reader", "output_dtype", "bfloat16", "opset 28"]
BEYOND_ANY_SIZE = 2**31


def draw_disguised_graph(seed):
    return _Disguised(Choices(seed)).drawn()


class _Disguised(DrawnGraph):
    def __init__(self, choose):
        super().__init__(choose)
        self.place = choose.one_of("disguise at", PLACES)
        among = {"integers": ON_INTEGERS, "elsewhere": ELSEWHERE}.get(self.place, ON_FLOATS)
        self.disguise = choose.one_of("disguise", among)
        self.is_qdq, self.form, self.float = True, None, "float32"
        needs = {"output_dtype": 23, "bfloat16": 19, "opset 28": 28}
        self.opset = max(self.opset, needs.get(self.disguise, 13))

    def disguised(self, x, rank):
        match self.disguise:
            case "0 + x":
                return self.node("Add", self.constant(0, self.float), x)
            case "1 * x":
                return self.node("Mul", self.constant(1, self.float), x)
            case "x - 0":
                return self.node("Sub", x, self.constant(0, self.float))
            case "Expand":
                return self.node("Expand", x, self.constant([1], "int64"))
            case "Cast":
                return self.node("Cast", x, to=element_type(self.float))
            case "If":
                return self.constant_if(x)
            case "Reshape, If":
                return self.constant_if(self.node("Reshape", x, self.constant([0] * rank, "int64")))
            case "Transposes":
                swap = [1, 0, *range(2, rank)]
                return self.node("Transpose", self.node("Transpose", x, perm=swap), perm=swap)
            case "Slice":
                ends = (self.constant([end], "int64") for end in (0, BEYOND_ANY_SIZE))
                return self.node("Slice", x, *ends)
        return self.node(self.disguise, x)

    def constant_if(self, x):
        def branch(name):
            name = f"{name}_{len(self.nodes)}"
            copy = helper.make_node("Identity", [x], [name])
            return helper.make_graph([copy], name, [], [onnx.ValueInfoProto(name=name)])

        branches = {name: branch(name) for name in ("then_branch", "else_branch")}
        return self.node("If", self.constant(True, bool), **branches)

    def between_quantizations(self, integers, before, after, reader):
        if self.place == "integers":
            integers = self.disguised(integers, 3 if before == "Reshape" else self.rank)
        return super().between_quantizations(integers, before, after, reader)

    def float_pool(self, tensor):
        if self.place in ("before", "both"):
            tensor = self.disguised(tensor, self.rank)
        if self.disguise == "a dead reader":
            self.node("Neg", tensor)
        pooled = super().float_pool(tensor)
        return self.disguised(pooled, self.rank) if self.place in ("after", "both") else pooled

    def dequantize(self, tensor, quant):
        if self.disguise == "output_dtype":
            wanted = element_type(self.float)
            return self.node(
                "DequantizeLinear", tensor, *self.parameters(quant), output_dtype=wanted
            )
        return super().dequantize(tensor, quant)

    def serialized(self, x):
        model = onnx.load_from_string(super().serialized(x))
        scales = {node.input[1] for node in self.nodes if "uantizeLinear" in node.op_type}
        for constant in model.graph.initializer:
            if constant.name in scales and self.disguise == "scales are inputs":
                declared = helper.make_tensor_value_info(constant.name, constant.data_type, [])
                model.graph.input.append(declared)
            if constant.name in scales and self.disguise == "bfloat16":
                upper_half = np.frombuffer(constant.raw_data, "<u2")[1:].tobytes()
                constant.data_type, constant.raw_data = onnx.TensorProto.BFLOAT16, upper_half
        return model.SerializeToString()
