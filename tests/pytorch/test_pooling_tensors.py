"""`qpool.torch.pool` against PyTorch's own modules."""

import contextlib
import math
import subprocess
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import qpool
from qpool.torch import config_of, pool

THIS_TORCH = {"AVX512": "torch", "AVX2": "torch-avx2"}.get(torch.backends.cpu.get_cpu_capability())
on_x86 = pytest.mark.skipif(THIS_TORCH is None, reason="no runtime stands for this processor")
RANKS = (1, 2, 3)
PLANE = (4, 6, 10)


def in_each_rank(name, *args, **options):
    return [getattr(nn, f"{name}{rank}d")(*args, **options) for rank in RANKS]


def rank_of(module):
    return int(type(module).__name__[-2])


QUANTIZABLE = [
    *in_each_rank("MaxPool", 2),
    *in_each_rank("MaxPool", 3, 2, 1, ceil_mode=True),
    *in_each_rank("AvgPool", 2),
    *in_each_rank("AvgPool", 2, 1, 1),
    *in_each_rank("AvgPool", 3, 2, 1, ceil_mode=True, count_include_pad=False),
    *in_each_rank("AdaptiveAvgPool", 1),
    *in_each_rank("AdaptiveAvgPool", 4),
    nn.AdaptiveAvgPool2d((None, 7)),
    nn.AvgPool2d([2], []),
    nn.AvgPool2d((2, 3), padding=1, count_include_pad=False, divisor_override=6),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=14),
    nn.AvgPool3d(2, divisor_override=3),
]
FLOAT_ONLY = [
    *in_each_rank("MaxPool", 2, 1, dilation=2, return_indices=True),
    *in_each_rank("AdaptiveMaxPool", 3),
    *in_each_rank("AdaptiveMaxPool", 4, return_indices=True),
    *in_each_rank("LPPool", 2, 2),
    *in_each_rank("LPPool", 1, 3, 2),
    nn.AvgPool3d(3, 2, 1, ceil_mode=True, divisor_override=1),
]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def memory_orders(x):
    last = channels_last(x)
    return {
        "channels first": x,
        "channels last": last,
        "unbatched": x[1],
        "unbatched, channels last": last[1],
        "with gaps": x[..., ::2],
        "channels last, with gaps": last[:, 1:],
    }


def batch_for(module, plane=PLANE):
    return torch.randn(3, 19, *plane[-rank_of(module) :])


def quantized(x, dtype=torch.quint8):
    return torch.quantize_per_tensor(x, 0.1, 101, dtype)  # an odd zero point tells kernels apart


@on_x86
@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32], ids=str)
@pytest.mark.parametrize("module", QUANTIZABLE, ids=repr)
def test_quantized_results_are_the_modules_bit_for_bit(module, dtype):
    compared = 0
    for order, x in memory_orders(quantized(batch_for(module), dtype)).items():
        try:
            expected = module(x)
        except RuntimeError:
            assert order.startswith("unbatched")
            assert rank_of(module) == 3
            continue
        got = pool(x, module, runtime=THIS_TORCH)
        assert (got.dtype, got.q_scale(), got.q_zero_point()) == (dtype, 0.1, 101)
        assert torch.equal(got.int_repr(), expected.int_repr()), order
        compared += 1
    assert compared >= 4


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("module", QUANTIZABLE + FLOAT_ONLY, ids=repr)
def test_float_results_are_the_modules_to_rounding_error(module, dtype):
    for order, x in memory_orders(batch_for(module).to(dtype).requires_grad_()).items():
        # In float64, since PyTorch lacks some narrow kernels, and its LPPool rounds at each step.
        got, expected = pool(x, module), module(x.detach().double())
        if getattr(module, "return_indices", False):
            (got, indices), (expected, expected_indices) = got, expected
            assert torch.equal(indices, expected_indices), order
        is_max = "Max" in type(module).__name__
        tolerances = {"rtol": 0, "atol": 0} if is_max else {}
        torch.testing.assert_close(got, expected.to(dtype), **tolerances)


@on_x86
def test_memory_order_chooses_the_kernel():
    x, module = quantized(torch.randn(1, 32, 16, 16)), nn.AvgPool2d(2)
    first, last = (pool(each, module, runtime=THIS_TORCH) for each in (x, channels_last(x)))
    assert 0.2 < (first.int_repr() != last.int_repr()).float().mean() < 0.3


@on_x86
def test_one_cell_planes_are_right_or_refused():
    x, module = quantized(torch.randn(2, 64, 1, 1)), nn.AvgPool2d(2, 1, 1)
    for same in (x[0], x[:, ::2], x.as_strided(x.shape, (64, 1, 64, 64))):
        with contextlib.suppress(qpool.NotModelledError):
            assert torch.equal(pool(same, module, runtime=THIS_TORCH), module(same))
    with pytest.raises(qpool.NotModelledError, match="mixes them up"):
        pool(x, module, runtime=THIS_TORCH)


@pytest.mark.parametrize("convert", [torch.Tensor.float, torch.Tensor.bfloat16, quantized])
@pytest.mark.parametrize("module", in_each_rank("AvgPool", 2), ids=repr)
def test_the_result_has_the_inputs_memory_order(module, convert):
    x = convert(batch_for(module))
    assert pool(x, module).is_contiguous()
    assert pool(channels_last(x), module).movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("convert", [torch.Tensor.float, quantized])
def test_channels_last_memory_is_not_copied(convert):
    x, module = channels_last(convert(torch.randn(1, 64, 128, 128))), nn.MaxPool2d(32)
    pool(x, module)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        pool(x, module)
        by_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    by_torch = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert by_numpy + by_torch < x.numel() / 10


@pytest.mark.parametrize("cells", [2, 3, 6, 7])
def test_bfloat16_is_rounded_once(cells):
    # From 1 to 2, bfloat16 has steps of 1/128. Many of these means are ties.
    steps = torch.randint(128, 256, (500, cells))
    expected = [round(Fraction(sum(row), cells)) / 128 for row in steps.tolist()]
    assert pool((steps / 128).bfloat16(), nn.AvgPool1d(cells)).flatten().tolist() == expected


@pytest.mark.parametrize("special", [0, 3e38, 1e-30, -math.inf, math.nan])
@pytest.mark.parametrize(
    "module",
    [
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 1, 1),
        nn.MaxPool2d(3, 2, 1),
        nn.AdaptiveAvgPool2d((3, 5)),
        nn.LPPool2d(2, 2),
    ],
    ids=repr,
)
def test_bfloat16_with_the_channels_last_is_float32_rounded(module, special):
    # Sums of these are exact, and many of their means are ties.
    x = channels_last(torch.randint(-255, 256, (2, 37, 8, 9)) / 128).bfloat16()
    x[1, 36, 2:4, 2:4] = special
    for each in (x, x[:, :, 1:, ::2]):
        expected = pool(each.double(), module).float().bfloat16()
        torch.testing.assert_close(pool(each, module), expected, rtol=0, atol=0, equal_nan=True)


def test_a_mean_of_huge_bfloat16_values_is_finite():
    x = torch.full((1, 4), 3e38, dtype=torch.bfloat16)
    assert pool(x, nn.AvgPool1d(4)).item() == x[0, 0].item()


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("is_batched", [True, False])
def test_per_channel_scales_are_kept(rank, is_batched):
    module = in_each_rank("AvgPool", 2)[rank - 1]
    real = batch_for(module) if is_batched else batch_for(module)[0]
    scales, zero_points = torch.rand(19).double() / 10 + 0.05, torch.arange(19)
    x = torch.quantize_per_channel(real, scales, zero_points, int(is_batched), torch.qint8)
    inputs = [x]
    if is_batched and rank == 2:
        inputs.append(x.contiguous(memory_format=torch.channels_last))
    for each in inputs:
        y = pool(each, module)
        assert torch.equal(y.q_per_channel_scales(), scales)
        assert torch.equal(y.q_per_channel_zero_points(), zero_points)
        steps = (y.dequantize() - module(x.dequantize())).movedim(int(is_batched), -1) / scales
        assert steps.abs().max() < 0.501


def test_a_configuration_and_the_options():
    x = channels_last(quantized(torch.randn(2, 5, 6, 6)))
    config, out_quant = qpool.PoolConfig("max", (2, 3)), qpool.QuantParams(0.25, 7)
    y, indices = pool(x, config, out_quant=out_quant, return_indices=True)
    expected = qpool.pool(
        x.int_repr().numpy(),
        config,
        layout="NCHW",
        quant=qpool.QuantParams(0.1, 101),
        out_quant=out_quant,
        return_indices=True,
    )
    assert (y.q_scale(), y.q_zero_point()) == (0.25, 7)
    np.testing.assert_array_equal(y.int_repr(), expected[0])
    np.testing.assert_array_equal(indices, expected[1])
    assert pool(x[0], config).shape == (5, 3, 2)
    assert pool(x[:0], config).shape == (0, 5, 3, 2)
    assert pool(x, qpool.PoolConfig("avg", "global", keep_dims=False)).shape == (2, 5)


def test_a_changed_module_or_scale_is_never_served_from_the_cache():
    x, module = torch.randn(1, 2, 12, 12), nn.AvgPool2d(2)
    sizes, size = [3, 3], torch.tensor(3)
    changes = [
        lambda: None,
        lambda: setattr(module, "kernel_size", sizes),
        lambda: sizes.__setitem__(1, 4),
        lambda: setattr(module, "padding", 1),
        lambda: setattr(module, "count_include_pad", False),
        lambda: setattr(module, "ceil_mode", True),
        lambda: setattr(module, "stride", size),
        lambda: size.add_(1),
        lambda: setattr(module, "divisor_override", 1),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(pool(x, module), module(x))
    for scale in (0.1, 0.2):
        assert pool(torch.quantize_per_tensor(x, scale, 0, torch.qint8), module).q_scale() == scale


def test_config_of_has_pytorchs_defaults():
    assert config_of(nn.MaxPool2d(3, 2, 1)) == qpool.PoolConfig("max", 3, stride=2, padding=1)
    assert config_of(nn.AvgPool1d(2)).count_include_pad
    assert config_of(nn.AdaptiveAvgPool2d((1, 1))) == qpool.PoolConfig("avg", "global")


class PadsFirst(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (0, 1, 0, 1)))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.AvgPool2d(2, divisor_override=-3), "divisor_override is -3"),
        (nn.LPPool2d(3, 2), "norm_type=3"),
        (nn.LPPool2d(2, 2, ceil_mode=True), "ceil_mode"),
        (nn.FractionalMaxPool2d(2, output_size=2), "FractionalMaxPool2d is not a pooling module"),
        (PadsFirst(2), "PadsFirst has a forward of its own"),
        ([2, 2], "list is not a pooling module"),
    ],
)
def test_what_qpool_lacks_is_refused_by_name(module, message):
    with pytest.raises(qpool.InputError, match=message):
        pool(torch.ones(1, 1, 4, 4), module)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.to("meta"), "device meta"),
        (torch.Tensor.numpy, "not ndarray"),
        (lambda x: [x, x], "DataLoader"),
        (torch.Tensor.to_sparse, "to_dense"),
        (torch.Tensor.long, "torch.int64"),
        (lambda x: x[0, 0], r"4 axes.*\(4, 4\)"),
        (
            lambda x: torch.quantize_per_channel(x, torch.ones(4), torch.arange(4), 2, torch.qint8),
            "along axis 2",
        ),
    ],
)
def test_a_tensor_that_cannot_be_pooled_is_told_why(spoil, message):
    x, module = torch.ones(1, 4, 4, 4), nn.MaxPool2d(2)
    pool(x, module)  # so that a layer for the sound tensor is in the cache
    with pytest.raises(qpool.InputError, match=message):
        pool(spoil(x), module)


def test_only_qpool_torch_needs_pytorch():
    script = """
import sys, qpool
assert "torch" not in sys.modules and "torch" not in qpool.__all__
sys.modules["torch"] = None
import qpool.torch
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.endswith("torch is missing: install it with pip install 'qpool-toolkit[torch]'\n")


def test_a_backward_pass_cannot_skip_the_pool():
    w = torch.ones(1, 1, 2, 2, requires_grad=True)
    loss = w.sum() + pool(w, nn.AvgPool2d(2)).sum()
    with pytest.raises(qpool.InputError, match="no gradient"):
        loss.backward()
    with torch.no_grad():
        assert pool(w, nn.AvgPool2d(2)).numpy().item() == 1


def test_floats_work_without_the_quantized_dtypes():
    script = """if True:
        import torch
        del torch.quint8, torch.qint8, torch.qint32
        import qpool.torch
        print(qpool.torch.pool(torch.ones(1, 1, 2, 2), torch.nn.MaxPool2d(2)).item())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1.0\n"
