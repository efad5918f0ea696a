"""Programs of `torch.export`: what is read from them, and that `torch-pt2e` has their bytes."""

import importlib

import numpy as np
import pytest

import qpool
from qpool import PoolConfig

torch = pytest.importorskip("torch")
importlib.import_module("torch.ao.quantization.fx._decomposed")  # registers the operators
F, OPS = torch.nn.functional, torch.ops.quantized_decomposed
DYNAMIC = torch.export.Dim.DYNAMIC
IMAGE, LINE, VOLUME = (2, 11, 8, 10), (2, 11, 12), (1, 3, 4, 6, 6)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def quantized(pool, out_scale=0.125, low=-128):
    def function(x):
        real = OPS.dequantize_per_tensor(x, 0.125, 3, -128, 127, torch.int8)
        return OPS.quantize_per_tensor(pool(real), out_scale, 3, low, 127, torch.int8)

    return function


def integers(shape=IMAGE):
    return torch.from_numpy(np.random.default_rng(0).integers(-128, 128, shape, np.int8))


def export(function, x=None, dynamic=None):
    example = (integers() if x is None else x,)
    return torch.export.export(Calling(function), example, dynamic_shapes=dynamic and (dynamic,))


def average(x):
    return F.avg_pool2d(x, 2)


def assert_has_pytorchs_bytes(program, x):
    (node,) = qpool.models.read(program)
    expected = program.module()(x).numpy()
    deployed = qpool.Deployment(node, "torch-pt2e")
    assert deployed.is_native
    result = deployed.run(x.numpy().reshape(node.src.shape))
    np.testing.assert_array_equal(result.reshape(expected.shape), expected)


CALLS = {
    "max": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "max dilated": (lambda x: F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True), IMAGE),
    "max of one entry": (lambda x: F.max_pool2d(x, [3], [2]), IMAGE),
    "max with indices": (lambda x: F.max_pool2d(x, 2, return_indices=True)[0], IMAGE),
    "max 1-D": (lambda x: F.max_pool1d(x, 3, 2), LINE),
    "max 3-D": (lambda x: F.max_pool3d(x, 2), VOLUME),
    "avg": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "avg uncounted": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), IMAGE),
    "avg overridden": (lambda x: F.avg_pool2d(x, 2, divisor_override=6), IMAGE),
    "avg unbatched": (average, LINE),
    "avg 1-D": (lambda x: F.avg_pool1d(x, 2), LINE),
    "avg 3-D": (lambda x: F.avg_pool3d(x, 2), VOLUME),
    "avg padded": (lambda x: average(F.pad(x, (0, 1, 1, 0))), IMAGE),
    "max padded": (lambda x: F.max_pool2d(F.pad(x, (1, 1), value=-np.inf), 2), IMAGE),
    "avg relu6": (lambda x: F.relu6(average(x)), IMAGE),
    "global": (lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1), IMAGE),
    "global 1-D": (lambda x: F.adaptive_avg_pool1d(x, 1), LINE),
    "global 3-D": (lambda x: F.adaptive_avg_pool3d(x, 1), VOLUME),
    "adaptive avg": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGE),
    "adaptive max": (lambda x: F.adaptive_max_pool2d(x, (3, None)), IMAGE),
    "global max": (lambda x: F.adaptive_max_pool2d(x, 1), IMAGE),
    "mean": (lambda x: x.mean((-1, -2)), IMAGE),
    "mean flattened": (lambda x: x.flatten(2).mean(-1), IMAGE),
    "amax": (lambda x: x.amax((2, 3), keepdim=True), IMAGE),
    "max.dim": (lambda x: x.max(3)[0].max(2)[0], IMAGE),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_has_pytorchs_bytes_before_and_after_decomposition(name):
    pool, shape = CALLS[name]
    program = export(quantized(pool), integers(shape))
    assert_has_pytorchs_bytes(program, integers(shape))
    assert_has_pytorchs_bytes(program.run_decompositions(), integers(shape))


@pytest.mark.parametrize("name", ["avg", "global", "adaptive avg", "mean", "avg padded"])
def test_channels_last_strides_choose_the_kernel(name):
    x = integers((8, 43, 6, 6)).contiguous(memory_format=torch.channels_last)
    program = export(quantized(CALLS[name][0], float(np.float32(0.0417))), x)
    (node,) = qpool.models.read(program)
    assert node.src.layout == "NCHW"
    assert node.steps[0].operator.x.is_channels_last
    assert_has_pytorchs_bytes(program, x)


def test_a_node_keeps_the_call_as_it_was_written():
    (node,) = qpool.models.read(export(quantized(lambda x: F.max_pool2d(x, [2]))))
    dequantize, pool, _ = node.operators
    assert (node.operator, node.notes) == ("aten.max_pool2d", ())
    assert node.config == PoolConfig("max", (2, 2), stride=(2, 2))
    assert pool.attributes["kernel_size"] == (2,)
    assert not pool.attributes.get("stride")
    assert (dequantize.attributes["quant_min"], dequantize.attributes["quant_max"]) == (-128, 127)
