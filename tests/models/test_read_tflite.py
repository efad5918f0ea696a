import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from model_files import TfliteGraph, write_tflite

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.models import PoolingNode, read

QUANT = (0.1, -128)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def started(shape=(1, 8, 8, 4), out_shape=(1, 4, 4, 4), dtype="int8", quant=QUANT):
    graph = TfliteGraph()
    x = graph.tensor("x", shape, dtype, quant)
    return graph, x, graph.tensor("y", out_shape, dtype, quant)


@pytest.mark.parametrize(
    ("operator", "op"), [("AVERAGE_POOL_2D", "avg"), ("MAX_POOL_2D", "max"), ("L2_POOL_2D", "rms")]
)
def test_a_pool_is_read_as_the_file_has_it(path, operator, op):
    window = {"kernel": (3, 2), "stride": (2, 1), "padding": "SAME", "activation": "RELU6"}
    write_tflite(path, op=operator, shape=(None, 9, None, 4), out_quant=(0.2, 3), **window)
    expected = PoolingNode(
        "pool",
        TensorInfo((None, 9, None, 4), "int8", "NHWC", QuantParams(*QUANT)),
        TensorInfo((None, 5, None, 4), "int8", "NHWC", QuantParams(0.2, 3)),
        PoolConfig(op, (3, 2), stride=(2, 1), padding="same", activation="relu6"),
        operator=operator,
        input="x",
        output="pool",
    )
    assert read(path) == [expected]


@pytest.mark.parametrize(("operator", "op"), [("MEAN", "mean"), ("REDUCE_MAX", "max")])
@pytest.mark.parametrize(
    ("shape", "axes", "keep_dims", "out_shape", "layout"),
    [
        ((1, 8, 8, 4), [1, 2], True, (1, 1, 1, 4), "NHWC"),
        ((1, 8, 8, 4), [-2, 1, 2], False, (1, 4), "NC"),
        ((1, 8, 4), 1, True, (1, 1, 4), "NWC"),
        ((1, 2, 8, 8, 4), [1, 2, 3], True, (1, 1, 1, 1, 4), "NDHWC"),
    ],
)
def test_a_spatial_reduction_is_a_global_pool(
    path, operator, op, shape, axes, keep_dims, out_shape, layout
):
    graph, x, y = started(shape, out_shape)
    graph.reduce(operator, x, y, axes, keep_dims)
    (node,) = read(graph.write(path))
    assert node.config == PoolConfig(op, "global", keep_dims=keep_dims)
    assert (node.dst.shape, node.dst.layout, node.problem) == (out_shape, layout, None)


@pytest.mark.parametrize("axes", [[3], [1, 3], [1, 2, 3], [0, 1, 2], []], ids=str)
def test_a_mean_over_other_axes_is_not_listed(path, axes):
    graph, x, y = started()
    graph.reduce("MEAN", x, y, axes)
    assert read(graph.write(path)) == []


def test_computed_axes_are_a_problem(path):
    graph, x, y = started(out_shape=(1, 4))
    graph.operator("MEAN", [x, graph.tensor("axes", [2], "int32")], y)
    (node,) = read(graph.write(path))
    assert "axes are computed" in node.problem
    assert (node.src.shape, node.dst.shape, node.config) == ((1, 8, 8, 4), (1, 4), None)


def test_a_mean_of_unknown_rank_is_a_problem(path):
    graph, x, y = started((), ())
    graph.reduce("MEAN", x, y)
    assert "rank" in read(graph.write(path))[0].problem


def test_axes_may_be_stored_after_the_flatbuffer(path):
    graph, x, y = started(out_shape=(1, 4))
    graph.reduce("MEAN", x, y)
    buffer = graph.model.buffers[1]
    buffer.data, buffer.offset, buffer.size = None, 4096, 8
    path.write_bytes(graph.to_bytes().ljust(4096, b"\0") + np.array([1, 2], "<i4").tobytes())
    assert read(path)[0].config == PoolConfig("mean", "global", keep_dims=False)


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_operator_code_is_enough(path, field):
    graph, x, y = started()
    graph.pool("MAX_POOL_2D", x, y)
    setattr(graph.model.operatorCodes[0], field, 0)
    assert [node.operator for node in read(graph.write(path))] == ["MAX_POOL_2D"]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_table_with_only_a_range_is_no_quantization(path, dtype):
    graph, x, y = started(dtype=dtype, quant=([], []))
    graph.graph.tensors[x].quantization.min = graph.graph.tensors[x].quantization.max = [1.0]
    graph.pool("MAX_POOL_2D", x, y)
    assert read(graph.write(path))[0].src == TensorInfo((1, 8, 8, 4), dtype)


def test_per_channel_quantization(path):
    write_tflite(path, shape=(1, 4, 4, 2), quant=([0.5, 0.25], [1, 2], 3))
    assert read(path)[0].src.quant == QuantParams((0.5, 0.25), (1, 2), axis=3)


def test_invalid_values_are_left_for_validate(path):
    (node,) = read(write_tflite(path, stride=(0, 2), quant=(0.0, 300)))
    assert (node.problem, node.config.stride, node.dst.shape) == (None, (0, 2), (1, None, 4, 16))
    assert node.src.quant == QuantParams(0.0, 300)
    assert not qpool.validate(node.src, node.config, dst=node.dst)


def test_the_window_overrules_a_recorded_output_shape(path):
    graph, x, y = started(out_shape=(1, 7, 7, 4))
    graph.pool("MAX_POOL_2D", x, y)
    assert read(graph.write(path))[0].dst.shape == (1, 4, 4, 4)


@pytest.mark.parametrize(
    ("options", "word"), [({"activation": "TANH"}, "TANH"), ({"dtype": "int4"}, "INT4")]
)
def test_what_qpool_lacks_is_a_problem(path, options, word):
    (node,) = read(write_tflite(path, **options))
    assert word in node.problem
    assert node.config.kernel == (2, 2)


@pytest.mark.parametrize(
    "operator", ["MaxPool3D", "FlexAvgPool3D", "FlexMean", "STABLEHLO_REDUCE_WINDOW"]
)
def test_other_pools_are_listed_with_a_problem(path, operator):
    graph, x, y = started()
    graph.operator("MaxUnpooling2D", [x], y)
    graph.operator(operator, [x], y)
    (node,) = read(graph.write(path))
    assert operator in node.problem
    assert (node.index, node.config, node.dst.shape) == (1, None, (1, 4, 4, 4))


def test_a_composite_and_its_subgraph_are_both_listed(path):
    graph, x, y = started()
    options = schema.StableHLOCompositeOptionsT()
    options.name, options.decompositionSubgraphIndex = "aten.avg_pool2d.default", 1
    graph.operator("STABLEHLO_COMPOSITE", [x], y, options)
    graph.start_subgraph()
    graph.pool("AVERAGE_POOL_2D", graph.tensor("a", (1, 8, 8, 4)), graph.tensor(b"b\xff", ()))
    outer, inner = read(graph.write(path))
    assert "aten.avg_pool2d.default" in outer.problem
    assert (inner.name, inner.index, inner.problem) == ("b\\xff", 0, None)
