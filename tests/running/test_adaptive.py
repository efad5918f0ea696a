"""Adaptive pooling: its checks, its plain equivalents, and what a runtime can make of it."""

import itertools

import cases
import numpy as np
import oracle
import pytest
from hypothesis import given

import qpool
from qpool import PoolConfig, TensorInfo
from qpool.runtimes import CellFormula, Formula, Layer, OrderedSum, Runtime

IMAGE = TensorInfo((1, 10, 10, 4), "int8")


def adaptive(output_size, op="avg", **options):
    return PoolConfig(op, "adaptive", output_size=output_size, **options)


def with_arithmetic(arithmetic):
    class Own(Runtime):
        takes_adaptive = True

        def arithmetic(self, layer):
            return arithmetic

    return Own()


@given(cases.cases(kernel="adaptive", channels=cases.CHANNELS[:16]))
def test_any_layer_matches_the_oracle(case):
    case.check(case.layer()(case.x))


@given(cases.cases(kernel="adaptive", dtypes=["float64"], channels=[1, 3]))
def test_the_reference_matches_the_oracle(case):
    wanted, _ = oracle.pool(case.x, case.config, layout=case.src.layout)
    got = qpool.reference.pool(case.x, case.config, layout=case.src.layout)
    np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-12)


def test_the_shorthands_pass_their_options_on():
    x = np.random.default_rng(0).integers(-99, 99, (2, 3, 10, 9)).astype(np.int8)
    options = {
        "layout": "NCHW",
        "quant": qpool.QuantParams(0.1, 3),
        "out_quant": qpool.QuantParams(0.01, -5),
        "out_dtype": "int16",
    }
    averages, _ = oracle.pool(x, adaptive((4, None), activation="relu"), **options)
    got = qpool.adaptive_avg_pool(x, (4, None), activation="relu", **options)
    np.testing.assert_array_equal(got, averages, strict=True)
    got = qpool.adaptive_max_pool(x, 7, activation="relu6", return_indices=True, **options)
    np.testing.assert_equal(got, oracle.pool(x, adaptive(7, "max", activation="relu6"), **options))


@pytest.mark.parametrize(
    ("config", "code", "words"),
    [
        (adaptive(7, stride=1), "adaptive-with-options", "stride=1"),
        (adaptive(7, padding=1), "adaptive-with-options", "padding=1"),
        (adaptive(7, padding="same"), "adaptive-with-options", "padding=same"),
        (adaptive(7, dilation=2), "adaptive-with-options", "dilation=2"),
        (adaptive(7, ceil_mode=True), "adaptive-with-options", "ceil_mode=True"),
        (adaptive(7, pad_value=0), "adaptive-with-options", "pad_value=0"),
        (adaptive(1, keep_dims=False), "needs-global", "keep_dims"),
        (adaptive(1, "mean"), "needs-global", "'avg'"),
        (adaptive(None), "output-size-missing", "output_size=7"),
        (PoolConfig("avg", 2, output_size=5), "needs-adaptive", "kernel is 2"),
        (adaptive((7, 7, 7)), "option-rank", "3 entries"),
        (adaptive((7, -1)), "output-size-negative", "(7, -1)"),
        (adaptive((7, 0)), "output-empty", "0 along the width"),
        (adaptive(2**20 + 1), "too-large", "1,048,576"),
        (adaptive(10**5000), "too-large", "over 40 digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(config, code, words):
    (problem,) = qpool.validate(IMAGE, config).problems
    assert problem.code == code
    assert words in str(problem)


def test_an_empty_axis_is_refused():
    status = qpool.validate(TensorInfo((1, 0, 5, 3), "int8"), adaptive(2))
    assert [problem.code for problem in status.problems] == ["input-empty"]


@pytest.mark.parametrize("output_size", [2.5, "7", (7, 1.5), [[7, 7]]])
def test_a_malformed_output_size_raises(output_size):
    with pytest.raises(qpool.InputError, match="output_size"):
        adaptive(output_size)


def test_the_output_size_is_known_where_the_input_is_not():
    src = TensorInfo((None, None, None, 8), "uint8")
    assert qpool.output_info(src, adaptive((7, None))).shape == (None, 7, None, 8)
    assert qpool.validate(src, adaptive(7), dst=TensorInfo((4, 7, 7, 8), "uint8"))
    assert not qpool.validate(src, adaptive(7), dst=TensorInfo((4, 7, 6, 8), "uint8"))


def test_an_axis_that_is_kept_may_be_of_any_length():
    src = TensorInfo((1, 10, 2**30, 1), "uint8")
    assert qpool.PoolingLayer(src, adaptive((7, None))).dst.shape == (1, 7, 2**30, 1)


def test_operations_count_each_cell_of_each_window():
    cells = sum(count for _, count in oracle.adaptive_windows(10, 7))
    assert qpool.PoolingLayer(IMAGE, adaptive(7)).operations == 4 * cells**2


def test_a_runtime_that_does_not_opt_in_refuses_and_is_asked_nothing():
    class Older(Runtime):
        def shape(self, layer, axis):
            raise AssertionError

        def refusals(self, layer):
            raise AssertionError

    (problem,) = qpool.validate(IMAGE, adaptive(5), runtime=Older()).problems
    assert problem.code == "not-expressible"
    assert "adaptive pooling" in problem.message


def plain_windows(size, count):
    """The cells of every plain pool with that many outputs, which needs no ceil mode."""
    for kernel, stride in itertools.product(range(1, size + count + 1), range(1, size + 1)):
        for before in range(kernel):
            starts = [output * stride - before for output in range(count)]
            yield [list(range(max(start, 0), min(start + kernel, size))) for start in starts]


@pytest.mark.parametrize("size", range(1, 13))
def test_a_plain_pool_is_found_exactly_where_there_is_one(size):
    for count in range(1, size + 4):
        wanted = [cells for cells, _ in oracle.adaptive_windows(size, count)]
        plain = Layer.of(TensorInfo((1, size, 1), "int8", "NWC"), adaptive(count)).plain_config
        assert (plain is not None) == (wanted in plain_windows(size, count)), count
        if plain:
            assert [cells for cells, _ in oracle.windows([size], plain)[0]] == wanted


@pytest.mark.parametrize(("size", "count"), [(7, 7), (14, 7), (13, 6), (5, 3), (7, 1)])
def test_such_a_layer_gets_the_plain_pools_loop(size, count):
    src = TensorInfo((1, size, size, 64), "uint8")
    plain = qpool.PoolingLayer(src, Layer.of(src, adaptive(count)).plain_config)
    assert qpool.PoolingLayer(src, adaptive(count)).implementation == plain.implementation


@pytest.mark.parametrize("implementation", [None, "generic"])
@pytest.mark.parametrize("channels", [1, 64])
@pytest.mark.parametrize("output_size", [(7, 5), (1, 1), (2, 3)])
def test_a_formula_sees_each_windows_sizes(implementation, channels, output_size):
    runtime = with_arithmetic(
        Formula(lambda w: w.total + 16 * w.shape[0] + w.shape[1], reads_shape=True)
    )
    x = np.zeros((1, 10, 8, channels), np.uint8)
    config = adaptive(output_size)
    layer = qpool.PoolingLayer(
        TensorInfo(x.shape, x.dtype), config, runtime=runtime, implementation=implementation
    )
    rows, columns = oracle.windows((10, 8), config)
    wanted = [[16 * height + width for _, width in columns] for _, height in rows]
    assert layer(x)[0, :, :, -1].tolist() == wanted


@pytest.mark.parametrize("size", [10, 13])
def test_no_adaptive_window_is_at_a_border(size):
    x = np.arange(size, dtype=np.uint8).reshape(1, size, 1)
    runtime = with_arithmetic(CellFormula(lambda cells: cells.values[:, 0] + 100 * cells.is_whole))
    got = qpool.adaptive_avg_pool(x, 7, layout="NWC", runtime=runtime)
    assert got.ravel().tolist() == [100 + cells[0] for cells, _ in oracle.adaptive_windows(size, 7)]


@pytest.mark.parametrize("implementation", [None, "generic"])
def test_an_ordered_sum_weighs_the_cells_of_smaller_windows_too(implementation):
    x = np.random.default_rng(0).integers(0, 256, (1, 29, 300)).astype(np.uint8)
    layer = qpool.PoolingLayer(
        TensorInfo(x.shape, x.dtype, "NWC"),
        adaptive(5),
        runtime=with_arithmetic(OrderedSum(weigh_cells=True)),
        implementation=implementation,
    )
    for got, (cells, count) in zip(layer(x)[0], oracle.adaptive_windows(29, 5), strict=True):
        weighed = x[0, cells].astype(np.float32) * (np.float32(1) / np.float32(count))
        np.testing.assert_array_equal(got, np.rint(np.cumsum(weighed, axis=0)[-1]))


def with_windows(starts, ends):
    class Own(Runtime):
        takes_adaptive = True

        def shape(self, layer, axis):
            return axis.with_windows(starts, ends)

    return Own()


@pytest.mark.parametrize("channels", [1, 3, 64])
def test_a_runtime_gives_its_own_ends(channels):
    x = np.repeat(np.arange(0, 100, 10, dtype=np.uint8).reshape(1, 10, 1), channels, axis=2)
    runtime = with_windows([6, 0, 9], [9, 2, 10])
    y = qpool.adaptive_avg_pool(x, 3, layout="NWC", runtime=runtime)
    assert y[0, :, -1].tolist() == [70, 5, 90]


@pytest.mark.parametrize(
    ("starts", "ends", "words"),
    [
        ([0, 5], [5, 11], "window 1 runs from 5 to 11"),
        ([-1, 5], [5, 10], "window 0 runs from -1"),
        ([0, 5], [0, 10], "window 0 runs from 0 to 0"),
        ([0], [10], "has 2 outputs"),
    ],
)
def test_ends_outside_the_input_are_refused(starts, ends, words):
    with pytest.raises(qpool.InputError, match=words):
        qpool.validate(IMAGE, adaptive(2), runtime=with_windows(starts, ends))


def test_a_table_of_windows_acts_as_its_tuple():
    src = qpool.TensorInfo((1, 7, 1), "uint8", "NWC")
    (axis,) = qpool.runtimes.Layer.of(src, qpool.PoolConfig("avg", "adaptive", output_size=3)).axes
    pairs = ((0, 3), (2, 3), (4, 3))
    by_hand = qpool.runtimes.Axis("width", 7, 3, count=3, table=pairs)
    assert (axis, hash(axis), repr(axis.table)) == (by_hand, hash(by_hand), repr(pairs))
    assert (axis.table[-1], axis.table[1:], list(axis.table)) == (pairs[-1], pairs[1:], list(pairs))
    assert (by_hand.starts.tolist(), by_hand.cells.tolist()) == ([0, 2, 4], [3, 3, 3])
    assert axis != axis.with_windows([0, 2, 4], [3, 5, 6])


def test_the_most_windows_on_a_vast_axis_are_placed_without_overflow():
    size, count = 2**45 + 12345, 2**20
    src = qpool.TensorInfo((1, size, 1), "uint8", "NWC")
    config = qpool.PoolConfig("max", "adaptive", output_size=count)
    (axis,) = qpool.runtimes.Layer.of(src, config).axes
    for output in (0, 1, 777_777, count - 1):
        start, end = output * size // count, -(-(output + 1) * size // count)
        assert axis.table[output] == (start, end - start)
