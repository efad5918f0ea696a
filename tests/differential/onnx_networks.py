"""Draws small PyTorch networks, exports them, and quantizes them with ONNX Runtime's tool.

Their convolutions only move channels about, and calibration shows every layer the same extremes.
So all but the pools keep their values, however they are fused.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from drawn_models import Choices, real_values, tied_inputs
from onnx_graphs import DrawnOnnx
from onnxruntime import quantization
from torch import nn

CHANNELS, SIDE = 8, 16
# The ReLU then keeps a third of the range. Each step becomes three whole ones, so no tie arises.
ZERO_POINT_BEFORE_RELU = 170
QUANTIZERS = {
    "defaults": {},
    "uint8": {"activation_type": quantization.QuantType.QUInt8},
    "QOperator": {
        "activation_type": quantization.QuantType.QUInt8,
        "quant_format": quantization.QuantFormat.QOperator,
    },
}


class Branches(nn.Module):
    """A pool beside a convolution, as in Inception: the pool's input has a second reader."""

    def __init__(self, pool, convolution):
        super().__init__()
        self.pool, self.convolution = pool, convolution

    def forward(self, x):
        return torch.cat([self.pool(x), self.convolution(x)], dim=1)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean((2, 3))


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


def _shuffling(layer, rng):
    """The layer, with weights that give each output channel one input channel."""
    channels = layer.weight.shape[0]
    weights = np.eye(channels, dtype=np.float32)[rng.permutation(channels)]
    layer.weight.data = torch.from_numpy(weights).reshape(layer.weight.shape)
    return layer


def _convolution(rng, channels=CHANNELS, stride=1):
    return _shuffling(nn.Conv2d(channels, channels, 1, stride, bias=False), rng)


def _network(choose):
    """A network, and the number of its pools."""
    rng, channels = choose.rng, CHANNELS
    layers, pools = [_convolution(rng)], 1
    if choose.one_of("relu", [True, False]):
        layers.append(nn.ReLU())
    if choose.one_of("stem", [None, "max"]):
        layers += [nn.MaxPool2d(3, 2, 1), _convolution(rng)]
        pools += 1
    body = choose.one_of("body", ["average", "padded", "branches", "head", "head", "mean"])
    if body == "average":
        layers.append(nn.AvgPool2d(2, ceil_mode=choose.one_of("ceil_mode", [False, True])))
    elif body == "padded":
        layers.append(nn.AvgPool2d(3, 2, 1, count_include_pad=choose.one_of("pad", [False, True])))
    elif body == "branches":
        layers.append(Branches(nn.AvgPool2d(2), _convolution(rng, stride=2)))
        channels *= 2
    else:
        layers += [Mean()] if body == "mean" else [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    if body in ("head", "mean"):
        layers.append(_shuffling(nn.Linear(channels, channels, bias=False), rng))
    else:
        layers.append(_convolution(rng, channels))
    return nn.Sequential(*layers).eval(), pools


def draw_onnx_network(seed):
    choose = Choices(seed)
    network, pools = _network(choose)
    scale, zero_point = choose.quant("quant", "uint8")
    if choose.made["relu"]:
        zero_point = ZERO_POINT_BEFORE_RELU
    integers = tied_inputs(choose.rng, (1, CHANNELS, SIDE, SIDE), "uint8", channel_axis=1)
    inputs = [real_values(x, scale, zero_point) for x in integers]
    extremes = np.zeros_like(integers[0])
    extremes[:, 0::2, SIDE // 2 :] = 255
    extremes[:, 1] = 255 * choose.one_of("a plane at the top", [0, 1])

    # The newer exporter takes a second for a network.
    uses_dynamo = choose.one_of("exporter", {"dynamo": 1, "TorchScript": 2}) == "dynamo"
    options = QUANTIZERS[choose.one_of("quantizer", {"defaults": 2, "uint8": 1, "QOperator": 1})]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the older exporter says that it is the older one
        exported, quantized = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        names = {"input_names": ["x"], "output_names": ["y"]}
        example = (torch.from_numpy(inputs[0]),)
        torch.onnx.export(network, example, exported, dynamo=uses_dynamo, verbose=False, **names)
        calibration = OneBatch(real_values(extremes, scale, zero_point))
        quantization.quantize_static(onnx.load(exported), quantized, calibration, **options)
        return DrawnOnnx(quantized.read_bytes(), inputs, choose.made, pools)
