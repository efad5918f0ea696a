"""What the NumPy functions make of PyTorch's tensors and batches."""

import ml_dtypes
import numpy as np
import pytest
import torch

import qpool
from qpool.calibration import Observer, calibrate, calibrate_pooling

CONFIG = qpool.PoolConfig("avg", 2)
TAKING_FLOATS = [
    calibrate,
    lambda x: calibrate([x, x], method="mse"),
    lambda x: Observer(axis=-1).update(x).quant_params(),
    lambda x: calibrate_pooling(x, CONFIG),
    lambda x: qpool.quantize(x, qpool.QuantParams(0.02, 3), "int8").tolist(),
    lambda x: qpool.reference.pool(x, CONFIG).tolist(),
]


@pytest.mark.parametrize("function", TAKING_FLOATS)
def test_bfloat16_counts_as_its_values(function):
    tensor = torch.randn(4, 4, 4, 3).bfloat16()
    values = tensor.float().numpy()
    assert function(tensor) == function(values.astype(ml_dtypes.bfloat16)) == function(values)


@pytest.mark.parametrize("function", [*TAKING_FLOATS, lambda x: qpool.pool(x, CONFIG)])
def test_a_quantized_tensor_is_pointed_to_the_right_call(function):
    x = torch.quantize_per_tensor(torch.ones(1, 2, 2, 1), 0.1, 0, torch.quint8)
    with pytest.raises(qpool.InputError, match=r"qpool\.torch\.pool.*dequantize"):
        function(x)


@pytest.mark.parametrize("convert", [torch.Tensor.bfloat16, torch.Tensor.requires_grad_])
def test_pool_points_to_its_pytorch_twin(convert):
    with pytest.raises(qpool.InputError, match=r"qpool\.torch\.pool"):
        qpool.pool(convert(torch.ones(1, 2, 2, 1)), CONFIG)


IMAGES = torch.ones(2, 4, 4, 3)


@pytest.mark.parametrize(
    "batch",
    [
        [IMAGES, torch.arange(2)],
        [IMAGES, IMAGES],
        (IMAGES, ("cat", "dog")),
        (IMAGES.numpy(), IMAGES.long().numpy()),
        {"image": IMAGES, "label": torch.arange(2)},
    ],
)
def test_a_loaders_batch_is_not_calibrated_whole(batch):
    for function in (calibrate, lambda batches: calibrate_pooling(batches, CONFIG)):
        with pytest.raises(qpool.InputError, match=r"batch 0 .*DataLoader.*batch\[(0|'image')\]"):
            function([batch])


def test_a_list_of_rows_is_still_one_batch():
    rows = [np.array([0.0, 1.0]), np.array([2.0, 5.1])]
    assert calibrate([rows]) == calibrate(np.stack(rows))
