"""The defects of PyTorch's, MNN's and ACL's variants, and the bounds of their float sums."""

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool._execution.planning import plan_for
from qpool.runtimes import CellFormula, Cells, Formula, Layer, Windows

UNIT, Q, OTHER = QuantParams(1, 0), QuantParams(0.1, 7), QuantParams(0.05, 2)
MAX, AVG, GLOBAL = PoolConfig("max", 2), PoolConfig("avg", 2), PoolConfig("avg", "global")


def planned(runtime, layer):
    return plan_for(layer, qpool.runtimes.get(runtime)).arithmetic


def codes(runtime, dtype, config, layout="NHWC", quant=UNIT):
    shape = [{"N": 1, "C": 2}.get(letter, 8) for letter in layout]
    status = qpool.validate(TensorInfo(shape, dtype, layout, quant), config, runtime=runtime)
    assert status.accepted
    return {problem.code for problem in status.problems}


@pytest.mark.parametrize(
    ("runtime", "dtype", "config", "cells", "output", "expected"),
    [
        ("mnn-arm", "int8", MAX, [1, -2, -5, 6], 6, set()),
        ("mnn-arm", "uint8", MAX, [1, 200, 5, 6], 6, {"max-wrong-sign"}),
        ("mnn-arm", "int8", AVG, [2, 3, 3, 3], 2, {"mean-biased"}),
        ("mnn-arm", "uint8", AVG, [127, 127, 129, 129], 0, {"mean-biased", "sum-wrong-sign"}),
        ("acl-sve2", "uint8", AVG, [1, 0, 0, 0], 1, {"mean-biased"}),
        ("acl-sve2", "uint8", MAX, [1, 0, 0, 0], 1, set()),
        ("torch-pt2e", "int32", MAX, [2**31 - 1, 0, 0, 0], -(2**31), {"float32-precision"}),
        ("torch-pt2e", "int16", AVG, [2, 3, 3, 3], 3, set()),
    ],
)
def test_an_output_and_its_warnings(runtime, dtype, config, cells, output, expected):
    x = np.array(cells, dtype).reshape(1, 2, 2, 1)
    assert qpool.pool(x, config, quant=UNIT, runtime=runtime).item() == output
    assert codes(runtime, dtype, config) == expected


def test_sve2_is_biased_in_small_nhwc_windows_only():
    assert codes("acl-sve2", "uint8", PoolConfig("avg", (1, 3))) == {"mean-biased"}
    assert codes("acl-sve2", "uint8", PoolConfig("avg", 3)) == set()
    assert codes("acl-sve2", "float32", AVG, quant=None) == set()


def test_what_crashes_mnn_on_x86_is_another_error_on_arm():
    no_stride, misses = PoolConfig("max", 2, stride=0), PoolConfig("max", 2, padding=3)
    assert "crash" in codes("mnn", "int8", no_stride) & codes("mnn", "int8", misses)
    assert codes("mnn-arm", "int8", no_stride) == {"stride-not-positive"}
    assert codes("mnn-arm", "int8", misses) == {"garbage"}


@pytest.mark.parametrize("runtime", ["torch", "torch-avx2", "torch-qnnpack", "torch-arm"])
@pytest.mark.parametrize(
    ("layout", "config", "wraps"),
    [("NCHW", GLOBAL, False), ("NHWC", GLOBAL, True), ("NCHW", AVG, True)],
)
def test_only_a_32_bit_total_wraps(runtime, layout, config, wraps):
    x = np.full((1, 2, 2, 2), 2**30, np.int32)
    y = qpool.pool(x, config, layout=layout, quant=UNIT, runtime=runtime)
    assert y.ravel().tolist() == ([0, 0] if wraps else [2**30, 2**30])
    assert ("sum-wraps" in codes(runtime, "int32", config, layout)) == wraps


def test_a_3d_global_average_is_modelled_where_it_was_measured():
    assert codes("torch", "uint8", GLOBAL, "NDHWC") == set()
    assert codes("torch-arm", "uint8", GLOBAL, "NDHWC") == {"not-modelled"}


@pytest.mark.parametrize(
    ("runtime", "layout", "shape", "config", "out_quant"),
    [
        ("mnn-arm", "NHWC", (1, 6, 6, 1), AVG, OTHER),
        ("mnn-arm", "NHWC", (1, 6, 6, 1), PoolConfig("avg", (3, 4)), OTHER),
        ("torch-pt2e", "NHWC", (1, 6, 6, 1), AVG, None),
        ("torch-pt2e", "NCHW", (1, 2, 6, 6), GLOBAL, OTHER),
        ("torch-pt2e", "NHWC", (1, 6, 6, 33), GLOBAL, None),
        ("torch", "NDHWC", (1, 2, 3, 4, 33), GLOBAL, None),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_the_bounds_hold_the_function(runtime, layout, shape, config, out_quant, dtype):
    layer = Layer.of(TensorInfo(shape, dtype, layout, Q), config, out_quant)
    formula = planned(runtime, layer)
    assert isinstance(formula, CellFormula)
    limits, divisor = np.iinfo(dtype), layer.kernel_cells
    rng = np.random.default_rng(0)
    for channel in {0, *formula.bands}:
        for cells in (divisor, divisor // 2):  # the latter at a border, with counted padding
            values = rng.integers(limits.min, limits.max, (5000, cells), endpoint=True)
            low, high = formula.bounds(Windows(values.sum(axis=1), cells, divisor, channel))
            got = formula.function(Cells(values, (cells,), divisor, channel, cells == divisor))
            assert ((low <= got) & (got <= high)).all()
            assert (high - low).max() <= 1


@pytest.mark.parametrize("runtime", ["torch-pt2e", "mnn-arm"])
@pytest.mark.parametrize(("kernel", "scale"), [(3, 0.1), (2, 0.5)])
def test_a_sum_whose_order_cannot_matter_is_a_formula(runtime, kernel, scale):
    src = TensorInfo((1, 6, 6, 4), "int8", quant=QuantParams(scale, 3))
    layer = Layer.of(src, PoolConfig("avg", kernel), QuantParams(scale, 4))
    assert isinstance(planned(runtime, layer), Formula)
