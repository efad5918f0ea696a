"""A plan is simplified to reach a faster loop, which must not show in its results."""

import numpy as np
import pytest

import qpool
from qpool import PoolConfig, PoolingLayer, TensorInfo
from qpool._execution.layer import UnfittedLayer
from qpool.runtimes import Formula, Runtime


@pytest.mark.parametrize("op", ["max", "avg"])
@pytest.mark.parametrize("channels", [1, 4, 64])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(8, 8, 0), (3, 1, 1), (300, 200, 7)])
def test_a_width_of_one_runs_as_a_height_of_one(op, channels, layout, kernel, stride, padding):
    x = np.random.default_rng(0).integers(-128, 128, (2, 700, 1, channels), np.int8)
    x = x if layout == "NHWC" else x.transpose(0, 3, 1, 2)  # swapped memory
    height, width = layout.index("H"), layout.index("W")
    tall = PoolConfig(op, (kernel, 1), stride=(stride, 1), padding=((padding, padding), (0, 0)))
    wide = PoolConfig(op, (1, kernel), stride=(1, stride), padding=((0, 0), (padding, padding)))
    layer = PoolingLayer(TensorInfo(x.shape, x.dtype, layout), tall)
    turned = PoolingLayer(TensorInfo(x.swapaxes(height, width).shape, x.dtype, layout), wide)

    assert layer.implementation == turned.implementation
    want = UnfittedLayer(layer.src, tall)(x.copy())  # it takes the axes as they are written
    for each in (layer, PoolingLayer(layer.src, tall, implementation=layer.implementation)):
        np.testing.assert_array_equal(each(x), want, strict=True)
        np.testing.assert_array_equal(each(x.copy()), want, strict=True)


def test_a_formula_for_a_max_is_kept_if_it_changes_one_value_of_one_window():
    class LosesOneValue(Runtime):
        name = "loses-one-value"

        def arithmetic(self, layer):
            return Formula(lambda w: w.total - ((w.total == 7) & (w.cells == 2)))

    x = np.full((1, 4, 32), 7, np.uint8)
    y = qpool.pool(
        x, PoolConfig("max", 3, stride=1, padding=1), layout="NWC", runtime=LosesOneValue()
    )
    assert y[0, :, 0].tolist() == [6, 7, 7, 6]
