import cases
import numpy as np
import pytest
from cases import EXACT_ROWS
from hypothesis import given, settings
from hypothesis import strategies as st

import qpool
from qpool import PoolConfig

FLOAT_ROWS = [row for row in EXACT_ROWS if not row.startswith("running_")]
FLOAT_MAX_ROWS = [row for row in FLOAT_ROWS if not row.startswith(("box_", "separable64_"))]


@pytest.mark.parametrize("row", FLOAT_ROWS)
@settings(max_examples=10)
@given(data=st.data())
def test_nan_and_infinities_reach_only_their_windows(row, data):
    case = data.draw(cases.cases_for_row(row, dtypes=cases.FLOATS, converts=False))
    layer = case.layer(implementation=row)
    x = case.x.copy()
    places, specials = st.integers(0, x.size - 1), st.sampled_from([np.nan, np.inf, -np.inf])
    for place, value in data.draw(st.lists(st.tuples(places, specials), min_size=1, max_size=4)):
        x.flat[place] = value
    got = layer(x)[0] if case.options.get("return_indices") else layer(x)
    want = qpool.reference.pool(x, case.config, layout=case.src.layout)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    np.testing.assert_array_equal(got[np.isinf(want)], want[np.isinf(want)])


@pytest.mark.parametrize("dtype", cases.FLOATS)
@pytest.mark.parametrize("op", ["avg", "rms"])
@pytest.mark.parametrize("size", [2, 20])
def test_a_mean_survives_at_the_ends_of_the_range(dtype, op, size):
    for value in (np.finfo(dtype).max / 2, np.finfo(dtype).smallest_normal):
        y = qpool.pool(np.full((1, size, size, 33), value, dtype), PoolConfig(op, size))
        np.testing.assert_allclose(y, value, rtol=cases.FLOAT_BOUNDS[dtype])


@pytest.mark.parametrize("dtype", cases.FLOATS)
@pytest.mark.parametrize("channels", [1, 33])
@pytest.mark.parametrize("value", [-0.0, -np.inf])
def test_a_max_returns_one_of_its_inputs(dtype, channels, value):
    x = np.full((1, 5, 5, channels), value, dtype)
    y, indices = qpool.max_pool(x, 3, stride=1, padding=1, return_indices=True)
    assert qpool.max_pool(x, 3, stride=1, padding=1).tobytes() == y.tobytes() == x.tobytes()
    assert indices[0, 2, :, 0].tolist() == [5, 5, 6, 7, 8]


def test_the_first_nan_has_the_index():
    x = np.array([1, np.nan, np.inf, np.nan], np.float32).reshape(1, 4, 1)
    y, indices = qpool.max_pool(x, 4, layout="NWC", return_indices=True)
    assert np.isnan(y.item())
    assert indices.item() == 1


def test_nan_cannot_become_an_integer():
    with pytest.raises(ValueError, match="NaN"):
        qpool.avg_pool(np.full((1, 2, 2, 1), np.nan), 2, out_dtype="int8")


def test_a_float64_sum_loses_nothing_to_its_length():
    x = np.full((1, 2_000_000, 1), 0.1)
    assert abs(qpool.global_avg_pool(x, layout="NWC").item() - 0.1) <= 1e-16


@pytest.mark.parametrize("row", FLOAT_MAX_ROWS)
@settings(max_examples=4)
@given(data=st.data())
def test_a_max_sees_a_lone_nan_in_every_lane(row, data):
    """A second special value could raise the flag that this one fails to."""
    maxima = cases.cases_for_row(row, dtypes=cases.FLOATS, converts=False)
    case = data.draw(maxima.filter(lambda case: case.config.op == "max"))
    layer, generic = case.layer(implementation=row), case.layer(implementation="generic")
    for place in {*range(case.x.size)[:40], *range(case.x.size)[-40:]}:
        x = case.x.copy()
        x.flat[place] = np.nan
        np.testing.assert_equal(layer(x), generic(x))
