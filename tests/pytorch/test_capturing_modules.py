import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qpool
from qpool.calibration import calibrate_pooling
from qpool.torch import capture, config_of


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
    hooked = any(module._forward_pre_hooks for module in model.modules())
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
        (nn.ReLU(), [], "no pooling module"),
        ("model.pt", [], "must be a Module"),
        (Network(), "photos/", "tensor or an iterable"),
        (Network(), [()], "0 parts"),
        (Network(), [dict.fromkeys("ab", torch.ones(1, 3, 8, 8))], "keys 'a', 'b'"),
    ],
)
def test_bad_arguments_are_named(model, batches, message):
    with pytest.raises(qpool.InputError, match=message):
        list(capture(model, batches))
