import cases
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qpool


@st.composite
def torch_layers(draw):
    """An op, its kernel, its other keywords and an input with the channels first."""
    rng = cases.HypothesisChoices(draw)
    rank, op = cases.pick(rng, [1, 2, 2, 3]), cases.pick(rng, ["max", "avg"])
    kernel = rng.integers(1, 5, rank)
    window = {
        "stride": rng.integers(1, 4, rank).tolist(),
        "padding": [rng.integers(0, size // 2 + 1) for size in kernel],
        "ceil_mode": bool(rng.integers(2)),
    }
    if op == "max":
        window.update(dilation=rng.integers(1, 3, rank).tolist(), return_indices=True)
    else:
        window.update(count_include_pad=bool(rng.integers(2)))
    shape = (2, cases.pick(rng, [1, 3, 17, 40]), *(2 * kernel + rng.integers(0, 5, rank)))
    x = torch.from_numpy(cases.draw_values(rng, shape, cases.pick(rng, ["float32", "float64"])))
    return op, kernel, window, x


@settings(max_examples=300)
@given(layer=torch_layers())
def test_floats_and_indices_agree_with_pytorch(layer):
    op, kernel, window, x = layer
    rank = len(kernel)
    want = getattr(torch.nn.functional, f"{op}_pool{rank}d")(x, kernel.tolist(), **window)
    letters = "DHW"[-rank:]
    for layout, axis in ((f"NC{letters}", 1), (f"N{letters}C", -1)):
        got = getattr(qpool, f"{op}_pool")(x.movedim(1, axis), kernel, layout=layout, **window)
        if op == "max":
            for ours, theirs in zip(got, want, strict=True):
                np.testing.assert_array_equal(ours, theirs.movedim(1, axis).numpy(), strict=True)
        else:
            np.testing.assert_allclose(got, want.movedim(1, axis).numpy(), rtol=1e-5, atol=1e-5)


def test_a_tensor_that_cannot_be_read_says_why():
    with pytest.raises(TypeError, match="detach"):
        qpool.max_pool(torch.ones(1, 2, 2, 1, requires_grad=True), 2)
