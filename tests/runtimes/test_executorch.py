"""What ExecuTorch does with calls that the drawn networks lack, and its limits on Arm devices."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed
import torch.nn.functional as F

import qpool

IMAGE = (1, 4, 20, 20)
STORAGE = (0.1, 3, -128, 127, torch.int8)


def node_of(pool, shape=IMAGE, *, channels_last=False, quantized=True):
    class Module(torch.nn.Module):
        def forward(self, x):
            if not quantized:
                return pool(x)
            operators = torch.ops.quantized_decomposed
            y = pool(operators.dequantize_per_tensor(x, *STORAGE))
            return operators.quantize_per_tensor(y, *STORAGE)

    x = torch.zeros(shape, dtype=torch.int8 if quantized else torch.float32)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    (node,) = qpool.models.read(torch.export.export(Module(), (x,)))
    return node


def codes(node, runtime):
    return [problem.code for problem in qpool.Deployment(node, runtime).status.problems]


def uncounted(x, kernel, stride, padding=0, **options):
    return F.avg_pool2d(x, kernel, stride, padding, count_include_pad=False, **options)


@pytest.mark.parametrize(
    ("pool", "options", "expected"),
    [
        (lambda x: F.max_pool2d(x, 2, 2), {"shape": IMAGE[1:]}, ["does-not-lower"]),
        (lambda x: uncounted(x, 2, 2), {"shape": IMAGE[1:]}, ["does-not-lower"]),
        (lambda x: F.avg_pool2d(x, 2, 2), {"shape": IMAGE[1:]}, []),
        (lambda x: F.avg_pool2d(x, 2), {}, []),
        (lambda x: uncounted(x, 2, 2, 1, divisor_override=4), {}, ["divisor-ignored"]),
        (lambda x: uncounted(x, 7, 2, 3), {"shape": (1, 4, 5, 9)}, ["garbage"]),
        (lambda x: x.amax((2, 3)), {"channels_last": True}, ["does-not-load"]),
        (lambda x: x.contiguous().amax((2, 3)), {"channels_last": True}, []),
        (lambda x: F.adaptive_avg_pool2d(x, 2), {"channels_last": True, "quantized": False}, []),
    ],
)
def test_the_faults_with_xnnpack(pool, options, expected):
    assert codes(node_of(pool, **options), "executorch") == expected


CPU, FLOAT, FAILS = ["cpu-fallback"], ["float-fallback"], ["does-not-lower"]


@pytest.mark.parametrize(
    ("pool", "options", "expected"),
    [
        (lambda x: F.max_pool2d(x, 2, 2), {}, ([], [], [])),
        (lambda x: F.max_pool2d(x, 2, 2), {"channels_last": False}, ([], [], FLOAT)),
        (lambda x: F.max_pool2d(x, 2, 2), {"quantized": False}, (CPU, CPU, FLOAT)),
        (lambda x: F.max_pool2d(x, 2), {}, (FAILS, FAILS, [])),
        (lambda x: F.avg_pool2d(x, 2), {}, (FAILS, [], [])),
        (lambda x: F.max_pool2d(x, 4, 4), {}, (CPU, [], [])),
        (lambda x: F.max_pool2d(x, 2, 2, dilation=2), {}, (CPU, CPU, FLOAT)),
        (lambda x: F.max_pool2d(x, 2, 1, dilation=2), {}, ([], [], FLOAT)),
        (lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True), {}, ([], [], FLOAT)),
        (lambda x: F.avg_pool2d(x, 2, 2), {"shape": (2, 4, 8, 8)}, (CPU, [], [])),
        (lambda x: F.avg_pool2d(x, (1, 257), 1), {"shape": (1, 4, 2, 300)}, (CPU, [], [])),
        (lambda x: uncounted(x, 9, 1, 4), {}, (CPU, [], [])),
        (lambda x: F.avg_pool2d(x, 9, 1, 4), {}, ([], [], [])),
        (lambda x: F.adaptive_avg_pool2d(x, 1), {}, ([], [], [])),
        (lambda x: x.mean((2, 3), keepdim=True), {}, ([], [], FLOAT)),
    ],
)
def test_the_limits_on_arm_devices(pool, options, expected):
    node, names = (
        node_of(pool, **{"channels_last": True, **options}),
        ("ethos-u55", "ethos-u85", "cmsis-nn"),
    )
    assert tuple(codes(node, name) for name in names) == expected
    for name in names:
        assert "from its source and not from a device" in qpool.Deployment(node, name).notes[0]


def test_a_cortex_m_pads_with_the_zero_point_and_rounds_as_cmsis_nn():
    node = node_of(lambda x: F.avg_pool2d(x, 2, 2, 1), channels_last=True)
    x = np.random.default_rng(0).integers(-128, 128, IMAGE, np.int8)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=STORAGE[1])
    expected = qpool.avg_pool(padded.transpose(0, 2, 3, 1), 2, runtime="cmsis-nn")
    y = qpool.Deployment(node, "cmsis-nn").run(x)
    np.testing.assert_array_equal(y, expected.transpose(0, 3, 1, 2))
