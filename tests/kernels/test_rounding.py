"""Output stages on every reachable sum, and on sums that defeat floating point."""

import math
from fractions import Fraction

import cases
import numpy as np
import oracle
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig, QuantParams


@pytest.mark.parametrize("cells", [*range(1, 19), 25, 28, 49, 64, 169, 256, 257, 258, 300])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_every_sum_of_a_window(cells, dtype):
    rng = np.random.default_rng(cells)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    sums = np.arange(low * cells, high * cells + 1)
    x = ((sums + np.arange(cells)[:, None]) // cells).astype(dtype)[None]
    other = cases.draw_quant(rng, dtype)
    for quant, out_quant in [
        (QuantParams(0.1, 3),) * 2,
        (QuantParams(0.1, 4),) * 2,
        (QuantParams(0.3, 7), other),
    ]:
        ratio = Fraction(quant.scale) / Fraction(out_quant.scale) / cells
        levels = [round((total - cells * quant.zero_point) * ratio) for total in sums.tolist()]
        want = [min(max(level + out_quant.zero_point, low), high) for level in levels]
        got = qpool.global_avg_pool(x, layout="NWC", quant=quant, out_quant=out_quant)
        assert got.ravel().tolist() == want


ODD_24_BIT_NUMBERS = st.integers(2**22, 2**23 - 1).map(lambda half: 2 * half + 1)


@given(up=ODD_24_BIT_NUMBERS, down=ODD_24_BIT_NUMBERS)
def test_wide_outputs_a_hair_from_a_tie(up, down):
    # With sum * 2 * up == odd * down + miss, the quotient is within 2**-25 of a half near 2**30.
    assume(math.gcd(up, down) == 1)
    sums = [miss * pow(2 * up, -1, down) % down + 60 * down for miss in (1, -1, 3, -3)]
    x = np.array([sums + [-total for total in sums]], np.int32)[None]
    quants = {"quant": QuantParams(up), "out_quant": QuantParams(down), "layout": "NWC"}
    config = PoolConfig("avg", 1)
    np.testing.assert_array_equal(
        qpool.pool(x, config, **quants), oracle.pool(x, config, **quants)[0]
    )


def test_roots_on_a_tie_go_to_even():
    x = np.array([[3, 4], [9, 12], [15, 20], [21, 28]], np.int16).T[None]
    y = qpool.pool(x, PoolConfig("l2", 2), layout="NWC", out_quant=QuantParams(2))
    assert y.ravel().tolist() == [2, 8, 12, 18]


def test_every_float16_survives_a_round_trip():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 1, -1)
    wide = qpool.max_pool(x, 1, layout="NWC", out_dtype="float64")
    np.testing.assert_array_equal(wide, x)
    finite = np.unique(wide[np.isfinite(wide)])
    halfway = np.concatenate([(finite[1:] + finite[:-1]) / 2, [65519.9, 65520, 1e300]])
    near = np.concatenate(
        [finite, halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf)]
    )
    got = qpool.max_pool(near[None, None], 1, layout="NWC", out_dtype="float16")
    with np.errstate(over="ignore"):
        assert got.tobytes() == near.astype(np.float16).tobytes()
