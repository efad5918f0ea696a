import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*quantized tensor creation")  # PyTorch deprecates them
        yield
