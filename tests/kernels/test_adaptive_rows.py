"""Every row of the implementation table that takes a table of windows."""

import cases
import numpy as np
import pytest
from guarded import beside_a_hole
from hypothesis import given, settings
from hypothesis import strategies as st

import qpool

ROWS = [
    row
    for row in qpool.implementations()
    if row.partition("_")[0] in cases.ADAPTIVE_LAYERS_FOR_LOOP
]


@pytest.mark.parametrize("row", ROWS)
@settings(max_examples=12)
@given(data=st.data(), at_end=st.booleans())
def test_row_matches_the_oracle_within_its_arrays(row, data, at_end):
    case = data.draw(cases.cases_for_row(row, adaptive=True))
    layer = case.layer(implementation=row)
    out = beside_a_hole(np.ones(layer.dst.shape, layer.dst.dtype), at_end)
    case.check(layer(beside_a_hole(case.x, at_end), out))


@pytest.mark.parametrize("row", ROWS)
@settings(max_examples=4)
@given(data=st.data(), threads=st.integers(2, 7))
def test_threads_give_each_image_what_it_gets_alone(row, data, threads):
    case = data.draw(cases.cases_for_row(row, adaptive=True))
    alone = case.layer(implementation=row, threads=1)
    copies = min(1_000_000 // case.x.nbytes, 3_000_000 // alone.operations) + 1
    shared = case.layer(implementation=row, threads=threads)
    got, wanted = shared(np.concatenate([case.x] * copies)), alone(case.x)
    pairs = zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]
    for batch, single in pairs:
        np.testing.assert_array_equal(batch, np.concatenate([single] * copies))


@pytest.mark.parametrize("row", ROWS)
@settings(max_examples=4)
@given(data=st.data(), special=st.sampled_from([np.nan, np.inf, -np.inf]))
def test_a_special_float_reaches_only_its_windows(row, data, special):
    case = data.draw(cases.cases_for_row(row, cases.FLOATS, converts=False, adaptive=True))
    x = case.x.copy()
    x.flat[data.draw(st.integers(0, x.size - 1))] = special
    result = case.layer(implementation=row)(x)
    got = result[0] if isinstance(result, tuple) else result
    wanted = qpool.reference.pool(x, case.config, layout=case.src.layout)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
    np.testing.assert_array_equal(got[np.isinf(wanted)], wanted[np.isinf(wanted)])


@pytest.mark.parametrize("row", sorted(set(qpool.implementations()) - set(ROWS)))
@pytest.mark.parametrize(("size", "count"), [(2, 4), (10, 7), (10, 4), (18, 4), (50, 30)])
@pytest.mark.parametrize("channels", [1, 64])
def test_the_other_rows_turn_a_table_down(row, size, count, channels):
    src = qpool.TensorInfo((1, size, size, channels), "float32")
    config = qpool.PoolConfig("max", "adaptive", output_size=count)
    with pytest.raises(qpool.InputError, match="does not support"):
        qpool.PoolingLayer(src, config, implementation=row)
