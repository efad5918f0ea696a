import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import qpool
from qpool.calibration import calibrate_pooling
from qpool.torch import capture, config_of, pool


class Network(nn.Module):
    """It calls one pool twice, and overwrites both its own input and the pool's."""

    def __init__(self):
        super().__init__()
        self.norm, self.pool = nn.BatchNorm2d(3), nn.MaxPool2d(2)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1))

    def forward(self, image, gain=1):
        normalized = self.norm(image.mul_(2 * gain))
        pooled = self.pool(normalized)
        normalized.zero_()
        return self.head(self.pool(input=pooled))


def is_untouched(model):
    hooked = any(each._forward_pre_hooks or each._forward_hooks for each in model.modules())
    hooked = hooked or torch._C._len_torch_function_stack()
    return not hooked and model.training and model.norm.num_batches_tracked == 0


def test_every_call_is_kept_as_the_pool_read_it():
    model, x = Network(), torch.randn(2, 3, 8, 8)
    original = x.clone()
    (inputs,) = capture(model, x)
    assert list(inputs) == ["pool", "pool#2", "head.0"]
    assert torch.equal(x, original)
    torch.testing.assert_close(inputs["pool"], 2 * x, rtol=1e-4, atol=0)
    assert torch.equal(inputs["pool#2"], model.pool(inputs["pool"]))
    assert not inputs["pool"].requires_grad


def test_the_model_is_left_as_it_was_whatever_happens():
    model = Network()
    model.head.eval()
    captured = capture(model, [torch.randn(2, 3, 8, 8), torch.randn(2, 5, 8, 8)])
    next(captured)
    assert is_untouched(model)
    assert torch.is_grad_enabled()
    with pytest.raises(RuntimeError, match="running_mean"):
        next(captured)
    assert is_untouched(model)
    assert not model.head.training


@pytest.mark.parametrize(
    "batched",
    [
        lambda x: DataLoader(TensorDataset(x, torch.arange(4)), batch_size=2),
        lambda x: DataLoader([{"label": 1, "image": each} for each in x], batch_size=2),
        lambda x: DataLoader([{"label": 1.0, "pixels": each} for each in x], batch_size=2),
        lambda x: iter(x.numpy().reshape(2, 2, 3, 8, 8)),
    ],
)
def test_a_loaders_batches_feed_calibration(batched):
    model, x = Network(), torch.randn(4, 3, 8, 8)
    config = config_of(model.head[0])
    got, expected = (
        calibrate_pooling((each["head.0"] for each in capture(model, data)), config, layout="NCHW")
        for data in (batched(x), x.split(2))
    )
    assert got == expected


def test_a_quantized_input_is_dequantized_on_request():
    x = torch.quantize_per_tensor(torch.randn(1, 2, 4, 4), 0.1, 3, torch.qint8)
    model = nn.Sequential(nn.MaxPool2d(2))
    assert torch.equal(next(capture(model, x))["0"], x)
    assert torch.equal(next(capture(model, x, dequantize=True))["0"], x.dequantize())


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (nn.ReLU(), torch.ones(1, 3, 8, 8), "no pooling module, and called no pool"),
        ("model.pt", [], "must be a Module"),
        (Network(), "photos/", "tensor or an iterable"),
        (Network(), [()], "0 parts"),
        (Network(), [dict.fromkeys("ab", torch.ones(1, 3, 8, 8))], "keys 'a', 'b'"),
    ],
)
def test_bad_arguments_are_named(model, batches, message):
    with pytest.raises(qpool.InputError, match=message):
        list(capture(model, batches))


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, *self.parts.values())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("max_pool2d", lambda x: functional.max_pool2d(x, 2)),
        ("max_pool2d", lambda x: torch.max_pool2d(x, [3], [2], 1, 2, True)),
        ("max_pool1d", lambda x: functional.max_pool1d(x.flatten(2), 3, ceil_mode=True)),
        ("max_pool2d_with_indices", lambda x: functional.max_pool2d(x, 2, return_indices=True)[0]),
        ("avg_pool2d", lambda x: functional.avg_pool2d(input=x, kernel_size=3, padding=1)),
        ("avg_pool2d", lambda x: functional.avg_pool2d(x, 3, 2, 1, True, False)),
        ("avg_pool3d", lambda x: functional.avg_pool3d(x[None], 2, divisor_override=3)),
        ("avg_pool2d", lambda x: torch.ops.aten.avg_pool2d.default(x, [2, 3])),
        ("lp_pool2d", lambda x: functional.lp_pool2d(x, 2, 3, 1)),
        ("adaptive_avg_pool2d", lambda x: functional.adaptive_avg_pool2d(x, (1, 1))),
        ("adaptive_max_pool2d", lambda x: functional.adaptive_max_pool2d(x, (3, None))),
        ("mean", lambda x: x.mean((2, 3), keepdim=True)),
        ("mean", lambda x: torch.mean(x, dim=[-1, -2])),
        ("mean", lambda x: x.mean(axis=3, keepdims=True)),
        ("mean", lambda x: x.permute(0, 2, 3, 1).mean((1, 2))),
        ("mean", lambda x: x.flatten(2).mean(-1)),
        ("amax", lambda x: x.amax((2, 3), True)),
    ],
)
def test_a_functions_input_and_configuration_give_its_result(name, call):
    x = torch.randn(2, 3, 7, 8)
    (inputs,) = capture(Calls(call), x)
    key = f"{name}()"
    assert (list(inputs), inputs.problems) == ([key], {})
    torch.testing.assert_close(pool(inputs[key], inputs.configs[key]), call(x))


def test_a_call_is_named_for_its_caller_and_other_means_are_left_out():
    def block(x, inner):
        x = functional.avg_pool2d(inner(functional.avg_pool2d(x, 2)), 2)
        return x - x.mean() - x.mean(1, keepdim=True) - x.mean((0, 2, 3), keepdim=True)

    model = Calls(lambda x, b: b(x).mean((2, 3)), b=Calls(block, inner=nn.MaxPool2d(1)))
    names = ["parts.b.avg_pool2d()", "parts.b.parts.inner", "parts.b.avg_pool2d()#2", "mean()"]
    assert [list(each) for each in capture(model, [torch.ones(1, 3, 8, 8)] * 2)] == [names] * 2


def test_an_exported_model_is_seen():
    x = torch.randn(2, 3, 8, 8)
    model = nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    (inputs,) = capture(torch.export.export(model, (x,)).module(), x)
    assert list(inputs) == list(inputs.configs) == ["max_pool2d()", "adaptive_avg_pool2d()"]
    assert torch.equal(inputs["adaptive_avg_pool2d()"], model[0](x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_qpool_cannot_express_or_see_is_reported():
    scripted = torch.jit.script(nn.Sequential(nn.MaxPool2d(2)))
    model = nn.Sequential(nn.FractionalMaxPool2d(2, output_size=6), nn.LPPool2d(3, 2), scripted)
    (inputs,) = capture(model, torch.rand(1, 3, 8, 8))
    assert (list(inputs), inputs.configs) == (["0.fractional_max_pool2d()", "1"], {})
    assert inputs.problems.keys() == {*inputs, "2"}
    assert inputs.problems["0.fractional_max_pool2d()"] == "qpool lacks fractional_max_pool2d"
    with pytest.raises(qpool.InputError, match="TorchScript hides"):
        capture(scripted, [])
