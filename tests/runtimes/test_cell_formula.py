"""Arithmetic that is a function of a window's cells."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool.runtimes import CellFormula, Formula, Layer, Runtime, Windows, rounding

SRC = TensorInfo((1, 6, 6, 2), "int8", quant=QuantParams(0.1, 3))


def runtime(arithmetic, name="npu"):
    return type("Npu", (Runtime,), {"name": name, "arithmetic": lambda self, layer: arithmetic})()


def weighted(cells):
    """Tells every order of the cells, every shape, and every field of `Cells` from another."""
    weights = np.arange(1, cells.values.shape[1] + 1)
    marks = cells.divisor + 3 * cells.channel + 7 * int(cells.is_whole) + 11 * cells.shape[0]
    return (cells.values @ weights + marks) % 100


@given(data=st.data())
def test_the_function_gets_each_windows_cells_in_row_major_order(data):
    rank = data.draw(st.integers(1, 3))
    kernel, stride, dilation = (data.draw(st.integers(1, most)) for most in (3, 3, 2))
    padding = data.draw(st.integers(0, kernel // 2))
    sizes = data.draw(st.tuples(*[st.integers(5, 7)] * rank))
    x = data.draw(arrays(np.int8, (2, *sizes, 3)))
    config = PoolConfig("avg", kernel, stride=stride, dilation=dilation, padding=padding)
    npu, axes = runtime(CellFormula(weighted, bands=(2,))), "DHW"[-rank:]
    got = qpool.pool(x, config, layout=f"N{axes}C", runtime=npu)
    for image, *position, channel in np.ndindex(got.shape):
        taps = [
            [
                at
                for tap in range(kernel)
                if 0 <= (at := i * stride - padding + tap * dilation) < size
            ]
            for i, size in zip(position, sizes, strict=True)
        ]
        cells = x[image, ..., channel][np.ix_(*taps)].ravel().tolist()
        marks = len(cells) + 11 * len(taps[0]) + (6 if channel == 2 else 0)
        marks += 7 if len(cells) == kernel**rank else 0
        wanted = (sum(n * cell for n, cell in enumerate(cells, 1)) + marks) % 100
        assert got[image, *position, channel] == wanted
    first = qpool.pool(np.moveaxis(x, -1, 1), config, layout=f"NC{axes}", runtime=npu)
    np.testing.assert_array_equal(np.moveaxis(first, 1, -1), got, strict=True)


@pytest.mark.parametrize(
    "config", [PoolConfig("avg", "global"), PoolConfig("avg", 3, activation="relu6")]
)
def test_a_large_input_is_taken_in_parts_with_the_same_result(config):
    x = np.random.default_rng(0).integers(-128, 128, (2, 90, 90, 20), np.int8)
    by_cells = runtime(CellFormula(lambda c: c.values.sum(axis=1) // c.divisor))
    by_total = runtime(Formula(lambda w: w.total // w.divisor))
    got, wanted = (qpool.pool(x, config, runtime=each) for each in (by_cells, by_total))
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_without_bounds_it_can_be_shown_different_and_never_equal():
    floors = runtime(Formula(lambda w: w.total // w.divisor), "floors")
    same = runtime(CellFormula(lambda c: c.values.sum(axis=1) // c.divisor))
    other = runtime(CellFormula(lambda c: (c.values // c.divisor).sum(axis=1)))
    assert qpool.equivalent(SRC, PoolConfig("avg", 3), floors, same).verdict == "unknown"
    assert qpool.equivalent(SRC, PoolConfig("avg", 3), floors, other).verdict == "different"


def test_bounds_prove_only_the_totals_that_they_pin_down():
    def floored(cells):
        return cells.values.sum(axis=1) // cells.divisor

    def tight(windows):
        return windows.total // windows.divisor, windows.total // windows.divisor

    def open_at_one_total(windows):
        low, high = tight(windows)
        return low, np.where(windows.total == 17, high + 1, high)

    floors = runtime(Formula(lambda w: w.total // w.divisor), "floors")
    for bounds, verdict in ((tight, "equal"), (open_at_one_total, "unknown")):
        npu = runtime(CellFormula(floored, bounds=bounds))
        assert qpool.equivalent(SRC, PoolConfig("avg", 3), floors, npu).verdict == verdict


@given(
    cells=arrays(np.int8, st.integers(1, 200)),
    scale=st.floats(2.0**-20, 2.0**10, width=32),
    zero_point=st.integers(-128, 127),
)
def test_a_float_sum_lies_within_its_range_in_any_order(cells, scale, zero_point):
    src = TensorInfo((1, len(cells), 1), "int8", "NWC", QuantParams(scale, zero_point))
    layer = Layer.of(src, PoolConfig("avg", "global"))
    total = np.array([cells.sum(dtype=np.int64)])
    [low], [high] = rounding.float_sum_range(layer, Windows(total, len(cells), len(cells), 0))
    terms = (cells.astype(np.float32) - np.float32(zero_point)) * np.float32(scale)
    for order in (terms, np.sort(terms), np.sort(terms)[::-1]):
        assert low <= sum(order, np.float32(0)) == rounding.sum_in_order(order) <= high
    assert low <= terms.sum() <= high  # pairwise
