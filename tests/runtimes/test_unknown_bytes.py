"""Bytes that are not known are refused, and never handed out under a runtime's name."""

import numpy as np
import pytest
import torch
from commands import qpool_run

import qpool
from qpool import NotModelledError, PoolConfig, QuantParams, TensorInfo
from qpool.runtimes import FloatPool, Runtime


def test_a_known_defect_that_is_not_imitated():
    x, config = np.full((1, 1, 5, 5), 10, np.float32), PoolConfig("l2", 2, ceil_mode=True)
    with pytest.raises(NotModelledError, match="scales up the l2"):
        qpool.pool(x, config, layout="NCHW", runtime="openvino")
    found = qpool.identify(x, qpool.pool(x, config, layout="NCHW"), config, layout="NCHW")
    assert "openvino" in found.unknown
    assert qpool.compare(x, config, layout="NCHW")["openvino"].output is None
    assert qpool.explain(x, config, (0, 0, 2, 2), layout="NCHW").results["openvino"].value is None


def test_no_vectors_are_written(tmp_path):
    layer = "--op avg -k 2 --shape 1x4x4x4 --layout NCHW --dtype int16 --scale 0.1"
    qpool_run(f"vectors {layer} -r openvino -o {tmp_path / 'v.h'}", 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("row", qpool.implementations())
def test_nan_and_infinities_are_refused_by_every_kernel(row, layout):
    rng = np.random.default_rng(0)
    for runtime, op in (("onnxruntime", "max"), ("tflite-xnnpack", "avg")):
        for kernel, stride in ((1, 1), (2, 2), (3, 1), (3, 2), (9, 1), (20, 20)):
            for channels in (1, 3, 35):
                shape = (2, 20, 20, channels) if layout == "NHWC" else (2, channels, 20, 20)
                src, config = (
                    TensorInfo(shape, "float32", layout),
                    PoolConfig(op, kernel, stride=stride),
                )
                try:
                    layer = qpool.PoolingLayer(src, config, runtime=runtime, implementation=row)
                except ValueError:
                    continue
                x = rng.uniform(-1, 1, shape).astype(np.float32)
                np.testing.assert_allclose(
                    layer(x), qpool.pool(x, config, layout=layout), atol=1e-6
                )
                for value in (np.nan, np.inf, -np.inf):
                    spoiled = x.copy()
                    plane = np.moveaxis(spoiled, layout.index("C"), -1)[1, ..., -1]
                    plane[... if value == -np.inf else (4, 4)] = value
                    with pytest.raises(NotModelledError, match="NaN or an infinity"):
                        layer(spoiled)


def test_a_runtime_that_passes_nan_on_gives_it():
    x = np.float32([1, np.nan, 2, 0]).reshape(1, 2, 2, 1)
    assert np.isnan(qpool.max_pool(x, 2, runtime="torch")).all()
    assert np.isnan(
        qpool.avg_pool(x.reshape(1, 1, 2, 2), 2, layout="NCHW", runtime="onnxruntime")
    ).all()


def test_an_unknown_order_is_refused_only_where_it_matters():
    class AnyOrder(Runtime):
        def arithmetic(self, layer):
            return FloatPool(add=None)

    def pooled(*values):
        x = np.int8(values).reshape(1, 2, 2, 1)
        return qpool.avg_pool(x, 2, quant=QuantParams(0.1), runtime=AnyOrder()).item()

    assert pooled(1, 2, 3, 7) == 3
    with pytest.raises(NotModelledError, match="order of addition"):
        pooled(1, 2, 3, 8)


@pytest.mark.parametrize("width", [4, 12, 40])
@pytest.mark.parametrize("whole_plane", [False, True])
def test_a_mean_on_pt2e_has_pytorchs_bytes(width, whole_plane):
    x = np.random.default_rng(0).integers(-128, 127, (1, 64, 10, width), np.int8)
    scale, zero_point = np.float32(0.0731), -7
    config = PoolConfig("mean", "global" if whole_plane else (1, width))
    src = TensorInfo(x.shape, "int8", "NCHW", QuantParams(scale, zero_point))
    deployed = qpool.Deployment(qpool.LayerSpec(src, config), "torch-pt2e", convert=True)
    real = (torch.from_numpy(x).float() - zero_point) * scale
    mean = real.mean((2, 3) if whole_plane else 3, keepdim=True)
    wanted = torch.round(mean * (1 / scale)) + zero_point
    assert not deployed.translations
    np.testing.assert_array_equal(deployed.run(x), wanted.numpy())
