"""Each way in which a .tflite file spells a pool is read as one node, and nothing else is."""

import math
import struct

import pytest
from tflite_chains import Chain

from qpool import PoolConfig, QuantParams
from qpool.models import survey

IMAGE = (1, 4, 6, 8)
SIDES = [(0, 0), (1, 0), (1, 2), (0, 0)]
WINDOW = {"stride": (2, 2), "padding": ((1, 0), (1, 2))}
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def surveyed(chain):
    return survey(chain.graph.to_bytes())


def only_node(chain):
    (node,) = surveyed(chain).nodes
    return node


def after_a_pool():
    """A chain whose channels are known to be last."""
    return Chain(IMAGE).pool("MAX_POOL_2D", (1, 1), (1, 1))


def floats(shape=IMAGE):
    return Chain(shape, "float32")


@pytest.mark.parametrize(
    ("chain", "layout", "config", "positions"),
    [
        (Chain(IMAGE).reduce("MEAN", [2], False), "NHWC", PoolConfig("mean", (1, 6)), (0,)),
        (Chain(IMAGE).reduce("REDUCE_MAX", [1]), "NHWC", PoolConfig("max", (4, 1)), (0,)),
        (Chain(IMAGE).reduce("SUM", [1, 2]), "NHWC", PoolConfig("sum", "global"), (0,)),
        (Chain(IMAGE).reduce("MEAN", [-1, -2]), "NCHW", PoolConfig("mean", "global"), (0,)),
        (
            Chain(IMAGE).reduce("MEAN", [1], False).reduce("MEAN", [1], False),
            *("NHWC", PoolConfig("mean", "global", keep_dims=False), (0, 1)),
        ),
        (
            Chain(IMAGE).reduce("REDUCE_MAX", [3]).reduce("REDUCE_MAX", [2]),
            *("NCHW", PoolConfig("max", "global"), (0, 1)),
        ),
        (
            floats().reduce("SUM", [1, 2]).scale("DIV", 24),
            *("NHWC", PoolConfig("mean", "global"), (0, 1)),
        ),
        (
            floats().reduce("SUM", [1, 2]).scale("MUL", 0.5),
            *("NHWC", PoolConfig("sum", "global"), (0,)),
        ),
        (
            Chain(IMAGE).reshape([1, 4, 48]).reduce("MEAN", [2]),
            *("NCW", PoolConfig("mean", "global"), (1,)),
        ),
        (
            Chain(IMAGE).transpose(TO_LAST).pool("MAX_POOL_2D", (2, 2), (2, 2)).transpose(TO_FIRST),
            *("NCHW", PoolConfig("max", (2, 2), stride=(2, 2), padding="valid"), (0, 1, 2)),
        ),
    ],
)
def test_a_spelling_is_one_node(chain, layout, config, positions):
    node = only_node(chain)
    assert (node.problem, node.src.layout, node.config) == (None, layout, config)
    assert (node.location.graph, node.location.positions) == ((0,), positions)


@pytest.mark.parametrize(
    ("operator", "stored", "config"),
    [
        ("AVERAGE_POOL_2D", None, PoolConfig("avg", (3, 3), count_include_pad=True, **WINDOW)),
        ("AVERAGE_POOL_2D", 7, PoolConfig("avg", (3, 3), pad_value=2, **WINDOW)),
        ("AVERAGE_POOL_2D", -128, PoolConfig("avg", (3, 3), pad_value=-math.inf, **WINDOW)),
        ("MAX_POOL_2D", None, PoolConfig("max", (3, 3), pad_value=0, **WINDOW)),
        ("MAX_POOL_2D", -128, PoolConfig("max", (3, 3), **WINDOW)),
    ],
)
def test_a_pad_becomes_the_padding(operator, stored, config):
    node = only_node(Chain(IMAGE, quant=(0.5, 3)).pad(SIDES, stored).pool(operator, (3, 3), (2, 2)))
    assert (node.src.shape, node.config, node.index) == (IMAGE, config, 1)


def test_a_pad_of_channels_stays_outside():
    node = only_node(Chain(IMAGE).pad([(0, 0)] * 3 + [(0, 1)]).pool("MAX_POOL_2D", (2, 2), (2, 2)))
    assert node.src.shape == (1, 4, 6, 9)
    assert "not part of it" in node.notes[0]


def test_a_float_island_is_a_pool_of_the_integers_round_it():
    node = only_node(Chain(IMAGE).dequantize().reduce("MEAN", [1, 2]).quantize((0.25, 1)))
    assert (node.is_qdq, node.src.dtype, node.dst.quant) == (True, "int8", QuantParams(0.25, 1))
    assert "could run in int8" in node.notes[0]


def test_steps_are_two_nodes_if_the_first_is_used_elsewhere():
    chain = Chain(IMAGE).reduce("MEAN", [2])
    middle = chain.last
    chain.reduce("MEAN", [1]).graph.graph.outputs.append(middle)
    assert [node.config.kernel for node in surveyed(chain).nodes] == [(1, 6), (4, 1)]


def test_the_channels_are_followed_through_a_transpose():
    found = surveyed(after_a_pool().transpose(TO_FIRST).unary("RELU").reduce("MEAN", [3]))
    assert (found.nodes[-1].src.layout, found.nodes[-1].config.kernel) == ("NCHW", (1, 6))


def centred():
    chain = floats().reduce("MEAN", [1])
    chain.graph.operator("SUB", [0, chain.last], chain.graph.tensor("centred", IMAGE, "float32"))
    return chain


@pytest.mark.parametrize(
    "chain",
    [
        Chain(IMAGE).reduce("MEAN", [3]),
        Chain((1, 6, 8)).reduce("MEAN", [-1]),
        Chain((4, 8)).reduce("SUM", [1]),
        after_a_pool().reduce("MEAN", [2, 3]),
        after_a_pool().transpose(TO_FIRST).reduce("REDUCE_MAX", [1]),
        floats().unary("SQUARE").reduce("MEAN", [2, 3]),
        centred(),
    ],
)
def test_other_reductions_are_counted(chain):
    found = surveyed(chain)
    assert found.other_reductions == 1
    assert all(node.operator == "MAX_POOL_2D" for node in found.nodes)


def test_a_stale_signature_only_marks_the_dynamic_sizes():
    chain = after_a_pool()
    chain.graph.graph.tensors[0].shapeSignature = [-1, 120, 6, 8]
    assert only_node(chain).src.shape == (None, 4, 6, 8)


@pytest.mark.parametrize("operator", ["ethos-u", "edgetpu-custom-op", "DISPATCH_OP"])
def test_a_compiled_region_is_a_problem(operator):
    node = only_node(Chain(IMAGE).unary(operator))
    assert (node.operator, node.config) == (operator, None)
    assert "may hold pools" in node.problem


def test_mediapipes_max_is_read_with_its_indices():
    chain = floats().pool("MAX_POOL_2D", (2, 3), (1, 2), "SAME")
    node = only_node(chain.as_argmax_pool(struct.pack("<8i", 1, 2, 1, 3, 2, 0, -1, -1)))
    assert node.config == PoolConfig("max", (2, 3), stride=(1, 2), padding="same")
    assert (node.has_indices, node.problem) == (True, None)
    assert "options" in only_node(chain.as_argmax_pool(b"\1")).problem


def test_steps_are_two_nodes_if_the_scale_between_them_is_unusable():
    chain = Chain(IMAGE).reduce("MEAN", [2], quant=(0.0, 0)).reduce("MEAN", [1], quant=(0.5, 0))
    assert [node.location.positions for node in surveyed(chain).nodes] == [(0,), (1,)]
