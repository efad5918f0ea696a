"""However a graph spells a pool, what is read must give ONNX Runtime's values."""

import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from torch.nn import functional

import qpool
from qpool import PoolConfig
from qpool.models import survey

onnxruntime.disable_telemetry_events()

IMAGE = (2, 3, 4, 8)
DOMAINS = ("com.microsoft", "local", "qonnx.custom_op.channels_last", "qonnx.custom_op.general")
CONSTANTS = """float s = {0.5}, uint8 z = {3}, float cells = {32}, float share = {0.03125},
    float low = {-2.5}, int64[1] a1 = {1}, int64[1] a2 = {2}, int64[1] a3 = {3},
    int64[2] a12 = {1, 2}, int64[2] a23 = {2, 3}, int64[3] flat = {2, 3, -1},
    int64[3] tokens = {2, -1, 8}, int64[8] border = {0, 0, 1, 0, 0, 0, 1, 1}"""
MAX = "MaxPool <kernel_shape = [2, 2], strides = [2, 2]>"
PADDING = {"stride": (2, 2), "padding": ((1, 1), (0, 1))}


def model_of(body, shape=IMAGE, *, element="float", constants="", opset=21):
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in DOMAINS)])
    declared = ", ".join(filter(None, [CONSTANTS, constants]))
    sizes = ", ".join(map(str, shape))
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]>"
        f"g ({element}[{sizes}] x) => (y) <{declared}> {{ {body} }}"
    )


def whole_numbers(shape):
    """Their sums are exact in float32, in any order."""
    return np.random.default_rng(0).integers(-20, 5, shape).astype(np.float32)


def assert_gives_what_runs(model, node, x):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (y,) = session.run(None, {"x": x})
    assert (node.problem, node.input, node.output) == (None, "x", model.graph.output[0].name)
    result = qpool.pool(x, node.config, layout=node.src.layout)
    assert (node.src.shape, node.dst.shape) == (x.shape, result.shape)
    np.testing.assert_allclose(result.squeeze(), y.squeeze(), rtol=1e-6, atol=1e-6, strict=True)


def whole(op, keep_dims=True):
    return PoolConfig(op, "global", keep_dims=keep_dims)


@pytest.mark.parametrize(
    ("body", "config", "layout"),
    [
        ("y = ReduceMean (x, a2)", PoolConfig("mean", (4, 1)), "NCHW"),
        ("y = ReduceMax <keepdims = 0> (x, a3)", PoolConfig("max", (1, 8)), "NCHW"),
        ("y = ReduceMax (x, a12)", whole("max"), "NHWC"),
        ("h = ReduceMean (x, a3) y = ReduceMean (h, a2)", whole("mean"), "NCHW"),
        (
            "h = ReduceMax <keepdims = 0> (x, a2) y = ReduceMax <keepdims = 0> (h, a2)",
            whole("max", False),
            "NCHW",
        ),
        (
            "h = ReduceMean <keepdims = 0> (x, a1) y = ReduceMean <keepdims = 0> (h, a1)",
            whole("mean", False),
            "NHWC",
        ),
        ("h = ReduceMean <keepdims = 0> (x, a3) y = ReduceMean (h, a2)", whole("mean"), "NCHW"),
        ("y = ReduceSum (x, a23)", whole("sum"), "NCHW"),
        ("h = ReduceSum (x, a23) y = Div (h, cells)", whole("mean"), "NCHW"),
        ("h = ReduceSum (x, a23) y = Mul (share, h)", whole("mean"), "NCHW"),
        ("g = ReduceSum (x, a2) h = ReduceSum (g, a3) y = Mul (h, share)", whole("mean"), "NCHW"),
        (
            "h = Reshape (x, flat) y = ReduceMean <keepdims = 0> (h, a2)",
            whole("mean", False),
            "NCHW",
        ),
        ("h = Reshape (x, tokens) y = ReduceMax (h, a1)", whole("max"), "NHWC"),
        (
            f"h = Pad (x, border) y = {MAX} (h)",
            PoolConfig("max", (2, 2), **PADDING, pad_value=0),
            "NCHW",
        ),
        (
            f"h = Pad (x, border, low) y = {MAX} (h)",
            PoolConfig("max", (2, 2), **PADDING, pad_value=-2.5),
            "NCHW",
        ),
        (
            f"n = Neg (s) o = Sub (s, s) i = Div (n, o) h = Pad (x, border, i) y = {MAX} (h)",
            PoolConfig("max", (2, 2), **PADDING),
            "NCHW",
        ),
        (
            f"h = Pad (x, border) y = {MAX.replace('Max', 'Average')} (h)",
            PoolConfig("avg", (2, 2), **PADDING, count_include_pad=True),
            "NCHW",
        ),
        (
            f"h = Pad (x, border, low) y = {MAX.replace('Max', 'Average')} (h)",
            PoolConfig("avg", (2, 2), **PADDING, pad_value=-2.5),
            "NCHW",
        ),
    ],
)
def test_a_spelling_is_one_node(body, config, layout):
    model = model_of(body)
    found = survey(model)
    (node,) = found.nodes
    assert (node.config, node.src.layout, found.other_reductions) == (config, layout, 0)
    assert node.location.positions[-1] == len(model.graph.node) - 1
    assert_gives_what_runs(model, node, whole_numbers(IMAGE))


@pytest.mark.parametrize("body", ["y = Div (h, s)", "y = Div (cells, h)", "y = Mul (h, cells)"])
def test_a_sum_with_another_factor_stays_a_sum(body):
    (node,) = survey(model_of(f"h = ReduceSum (x, a23) {body}")).nodes
    assert (node.config, node.output) == (whole("sum"), "h")


@pytest.mark.parametrize(
    ("between", "element"),
    [
        ("q = QuantizeLinear (h, s) i = DequantizeLinear (q, s)", "float"),
        ("i = Identity (h) other = Abs (h)", "float"),
        ("", "int32"),
    ],
)
def test_steps_stay_apart_if_the_first_is_rounded_or_needed(between, element):
    middle = "i" if between else "h"
    body = f"h = ReduceMean <keepdims = 0> (x, a3) {between} y = ReduceMean ({middle}, a2)"
    first, second = survey(model_of(body, element=element)).nodes
    assert (first.config, first.src.layout) == (PoolConfig("mean", (1, 8)), "NCHW")
    assert (second.config, second.src.layout) == (whole("mean"), "NCW")


def test_a_dynamic_axis_is_a_problem_only_when_pooled_alone():
    assert "dynamic" in survey(model_of("y = ReduceMean (x, a3)", (1, 3, 4, "W"))).nodes[0].problem
    assert survey(model_of("y = ReduceMean (x, a2)", (1, 3, 4, "W"))).nodes[0].problem is None


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (f'h = Pad <mode = "edge"> (x, border) y = {MAX} (h)', "edge"),
        (f"b = Neg (border) h = Pad (x, b) y = {MAX} (h)", "crops"),
        (f"h = Pad (x, a12, low, a1) y = {MAX} (h)", "channels"),
        (f"h = Pad (x, a12, low, a3) y = {MAX} (h)", "wholly"),
        (f"h = Pad (x, border) p, y = {MAX} (h)", "indices"),
        ("h = Pad (x, border) y = MaxPool <kernel_shape = [2, 2], ceil_mode = 1> (h)", "ceil"),
        ("h = Pad (x, border) y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (h)", "own"),
    ],
)
def test_a_pad_that_is_not_padding_stays_outside(body, words):
    (node,) = survey(model_of(body)).nodes
    assert (node.input, node.problem, node.config.pad_value) == ("h", None, None)
    assert words in " ".join(node.notes)


STANDARDIZE = """m = ReduceMean (x, {0}) d = Sub (x, m) p = Mul (d, d) v = ReduceMean (p, {0})
    e = Add (v, s) r = Sqrt (e) y = Div (d, r)"""


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (STANDARDIZE.format("a3"), 2),
        (STANDARDIZE.format("a23"), 2),
        ("p = Pow (x, s) v = ReduceMean (p, a3) r = Sqrt (v) i = Reciprocal (r) y = Mul (x, i)", 1),
        (
            "m = ReduceMax (x, a3) d = Sub (x, m) e = Exp (d) t = ReduceSum (e, a3) y = Div (e, t)",
            2,
        ),
        ("y = ReduceMean (x, a1)", 1),
        ("y = ReduceSum (x)", 1),
        ("t = Transpose <perm = [0, 1, 3, 2]> (x) m = MatMul (x, t) y = ReduceMax (m, a3)", 1),
    ],
    ids=["layer", "instance", "rms", "softmax", "channels", "everything", "attention"],
)
def test_other_reductions_are_only_counted(body, count):
    found = survey(model_of(body))
    assert (found.nodes, found.other_reductions) == ((), count)


def test_a_mean_that_gates_its_input_is_a_pool():
    (node,) = survey(model_of("m = ReduceMean (x, a23) g = Sigmoid (m) y = Mul (x, g)")).nodes
    assert node.config == whole("mean")


@pytest.mark.parametrize("opset", [11, 17, 21])
def test_shapes_pass_a_quantized_mean(opset):
    mean = "com.microsoft.QLinearReduceMean <axes = [2], keepdims = 1> (x, s, z, s, z)"
    model = model_of(
        f"h = {mean} y = MaxPool <kernel_shape = [1, 2]> (h)", element="uint8", opset=opset
    )
    first, second = survey(model).nodes
    assert (first.dst.shape, second.src) == ((2, 3, 1, 8), first.dst)


def test_qonnx_pools_have_their_channels_last():
    last, general = DOMAINS[-2:]
    body = f"""q = {general}.Quant (x, s, s, s) w = ConstantOfShape (filters)
        c = {last}.Conv <kernel_shape = [3, 3]> (q, w) n = {last}.BatchNormalization (c)
        a = {last}.{MAX} (n) b = {last}.AveragePool <kernel_shape = [2, 1]> (a)
        y = {general}.MaxPoolNHWC <kernel_shape = [1, 2]> (b)"""
    model = model_of(body, (1, 10, 12, 3), constants="int64[4] filters = {6, 3, 3, 3}")
    assert [(n.config.op, n.src.layout, n.src.shape, n.problem) for n in survey(model).nodes] == [
        ("max", "NHWC", (1, 8, 10, 6), None),
        ("avg", "NHWC", (1, 4, 5, 6), None),
        ("max", "NHWC", (1, 3, 5, 6), None),
    ]


@pytest.mark.parametrize(
    ("operator", "recorded", "words"),
    [
        ("com.microsoft.EPContext", "float[2, 3, 4, 8] h", "compiled"),
        ("local.Shrink", "float[2, 3, 2, 4] h", "local.Shrink"),
        ("local.Shrink", "float[2, 3] h", "local.Shrink"),
        ("local.Anything", "", "local.Anything"),
        ("local.Activate", "float[2, 3, 4, 8] h", None),
        ("local.Flatten", "float[2, 96] h", None),
        ("local.DeformConv", "float[2, 3, 2, 4] h", None),
        ("com.microsoft.Gelu", "", None),
    ],
)
def test_a_region_that_may_pool_is_listed(operator, recorded, words):
    nodes = survey(model_of(f"h = {operator} (x) y = Relu (h)", constants=recorded)).nodes
    assert [words in node.problem for node in nodes] == ([True] if words else [])


def test_a_mean_over_windows_made_by_a_reshape_is_listed():
    constants = "int64[6] windows = {2, 3, 2, 2, 4, 2}, int64[2] a35 = {3, 5}"
    model = model_of("h = Reshape (x, windows) y = ReduceMean (h, a35)", constants=constants)
    assert "windows" in survey(model).nodes[0].problem


class Heads(torch.nn.Module):
    """Several functions of one input, since each export takes a second or more."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return tuple(function(x) for function in self.functions)


def exported(path, functions, x, dynamo):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = (torch.from_numpy(x),)
        heads = Heads(functions).eval()
        torch.onnx.export(heads, arguments, path, dynamo=dynamo, verbose=False, input_names=["x"])
    return survey(path)


@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorchs_spellings_give_its_values(tmp_path, dynamo):
    functions = [
        lambda x: x.mean(3).mean(2),
        lambda x: x.amax(2),
        lambda x: x.sum((2, 3)) / (x.shape[2] * x.shape[3]),
        lambda x: x.flatten(2).mean(-1),
        lambda x: functional.max_pool2d(functional.pad(x, (0, 1, 1, 1), value=-0.5), 2),
        lambda x: functional.avg_pool2d(functional.pad(x, (1, 1, 0, 2)), 3, 2),
        lambda x: functional.adaptive_avg_pool2d(x, 1),
    ]
    x = whole_numbers((2, 3, 5, 7))
    found = exported(tmp_path / "heads.onnx", functions, x, dynamo)
    assert found.other_reductions == 0
    for node, function in zip(found.nodes, functions, strict=True):
        assert (node.problem, node.input) == (None, "x")
        result = qpool.pool(x, node.config, layout=node.src.layout)
        expected = function(torch.from_numpy(x)).numpy()
        np.testing.assert_allclose(result.squeeze(), expected.squeeze(), rtol=1e-6, strict=True)


def test_pytorchs_uneven_adaptive_pools_are_listed(tmp_path):
    functions = [
        lambda x: functional.adaptive_avg_pool2d(x, 6),
        lambda x: functional.adaptive_avg_pool2d(x, (5, 7)),
    ]
    found = exported(tmp_path / "heads.onnx", functions, whole_numbers((1, 2, 13, 13)), dynamo=True)
    assert [node.dst.shape for node in found.nodes] == [(1, 2, 6, 6), (1, 2, 5, 7)]
    assert all("adaptive" in node.problem for node in found.nodes)
    assert found.other_reductions == 0
