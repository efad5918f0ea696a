"""PyTorch's adaptive averages, on layers that are too large for a corpus."""

import host
import numpy as np
import pytest

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.skipif(not host.has_avx2(), reason="this needs x86-64 Linux with AVX2"),
    pytest.mark.filterwarnings("ignore:.*quantized"),
]
QUANT = QuantParams(0.5, 3)


def codes(size, outputs, layout, dtype="uint8"):
    shape = (1, 2, size) if layout == "NCW" else (1, size, 2)
    src = TensorInfo(shape, dtype, layout, QUANT if dtype == "uint8" else None)
    config = PoolConfig("avg", "adaptive", output_size=(outputs,))
    return [problem.code for problem in qpool.validate(src, config, runtime="torch").problems]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("size", "outputs"), [(5000, 4999), (48000, 1001), (6001, None)])
def test_window_ends_are_found_in_float32(size, outputs, layout, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "x86")
    x = np.random.default_rng(0).integers(0, 256, (1, 9, 1, size), np.uint8)
    order = (0, 1, 2, 3) if layout == "NCHW" else (0, 2, 3, 1)
    x = np.ascontiguousarray(x.transpose(order))
    tensor = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x), 0.5, 3)
    pooled = torch.nn.AdaptiveAvgPool2d((1, outputs))(tensor.permute(*np.argsort(order)))
    want = pooled.int_repr().numpy().transpose(order)

    config = PoolConfig("avg", "adaptive", output_size=(1, outputs))
    got = qpool.pool(x, config, layout=layout, quant=QUANT, runtime="torch-avx2")
    np.testing.assert_array_equal(got, want, strict=True)
    src = TensorInfo(x.shape, x.dtype, layout, QUANT)
    is_moved = (
        np.abs(qpool.pool(x, config, layout=layout, quant=QUANT) - want.astype(int)) > 1
    ).any()
    warned = [each.code for each in qpool.validate(src, config, runtime="torch-avx2").problems]
    assert is_moved
    assert warned == ["window-ends-rounded"]
    assert qpool.equivalent(src, config, "exact", "torch-avx2").verdict != "equal"


def test_floats_and_short_axes_keep_their_windows():
    assert codes(5000, 4999, "NCW", "float32") == []
    assert codes(4096, 4095, "NCW") == []


def test_a_last_window_that_ends_past_the_input_is_an_error():
    size, outputs = 16_777_219, 1  # float32 rounds the size up
    assert int(np.float32(size)) > size
    assert codes(size, outputs, "NCW") == ["garbage"]


def test_only_the_channels_first_kernel_overflows_int32():
    assert codes(2**20, 2**11, "NCW") == ["garbage"]
    assert codes(2**20, 2**11, "NWC") == []


@pytest.mark.parametrize(
    "config", [PoolConfig("avg", "global"), PoolConfig("avg", "adaptive", output_size=1)], ids=repr
)
def test_a_quantized_3d_mean_takes_an_empty_axis(config):
    shape = (1, 3, 2, 0, 2)
    tensor = torch.quantize_per_tensor(torch.zeros(shape), 0.5, 3, torch.quint8)
    assert torch.nn.AdaptiveAvgPool3d(1)(tensor).shape == (1, 3, 1, 1, 1)
    status = qpool.validate(TensorInfo(shape, "uint8", "NCDHW", QUANT), config, runtime="torch")
    assert status.accepted
    assert [problem.code for problem in status.problems] == ["window-empty"]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("module", "config"),
    [
        (torch.nn.AdaptiveAvgPool2d(2), PoolConfig("avg", "adaptive", output_size=2)),
        (
            torch.nn.AvgPool2d(2, 1, 1, count_include_pad=False),
            PoolConfig("avg", 2, stride=1, padding=1),
        ),
    ],
    ids=["adaptive", "padded"],
)
def test_one_cell_planes_are_mixed_up_with_the_channels_first(layout, module, config, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "x86")
    shape = (1, 3, 1, 1) if layout == "NCHW" else (1, 1, 1, 3)
    x = torch.tensor([10, 20, 30], dtype=torch.uint8).reshape(shape)
    tensor = torch._make_per_tensor_quantized_tensor(x, 0.5, 3)
    pooled = module(tensor.permute(*map(layout.index, "NCHW")))
    is_mixed = bool((pooled.int_repr()[0, 0] != 10).any())
    assert is_mixed == (layout == "NCHW")
    src = TensorInfo(shape, "uint8", layout, QUANT)
    warned = [each.code for each in qpool.validate(src, config, runtime="torch").problems]
    assert warned == (["channels-mixed"] if is_mixed else [])
    assert bool(qpool.equivalent(src, config, "exact", "torch")) != is_mixed
