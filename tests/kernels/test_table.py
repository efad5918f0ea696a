"""Every row of the implementation table, against rational arithmetic."""

import cases
import numpy as np
import pytest
from cases import EXACT_ROWS
from guarded import beside_a_hole
from hypothesis import given
from hypothesis import strategies as st

import qpool


@pytest.mark.parametrize("row", EXACT_ROWS)
@given(data=st.data(), at_end=st.booleans())
def test_row_matches_the_oracle_within_its_arrays(row, data, at_end):
    case = data.draw(cases.cases_for_row(row))
    layer = case.layer(implementation=row)
    assert layer.implementation == row
    out = beside_a_hole(np.ones(layer.dst.shape, layer.dst.dtype), at_end)
    case.check(layer(beside_a_hole(case.x, at_end), out))


@pytest.mark.parametrize("isa", qpool.build_info().available_isas)
@pytest.mark.parametrize("dtype", cases.INTEGERS + cases.FLOATS)
@given(data=st.data())
def test_the_chosen_row_matches_the_oracle_under_every_cap(isa, dtype, data):
    case = data.draw(cases.cases(dtypes=[dtype]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QPOOL_MAX_ISA", isa)
        layer = case.layer()
        assert layer.implementation in qpool.implementations()
    case.check(layer(case.x))


@pytest.mark.parametrize(
    ("cap", "absent"),
    [("baseline", ("avx", "neon")), ("AVX2", ("avx512", "neon")), ("neon", ("avx",))],
)
def test_the_cap_removes_rows(monkeypatch, cap, absent):
    monkeypatch.setenv("QPOOL_MAX_ISA", cap)
    rows = qpool.implementations()
    assert (rows[0], rows[-1]) == ("copy", "generic")
    assert not [row for row in rows if any(isa in row for isa in absent)]


def test_an_unknown_cap_is_named(monkeypatch):
    monkeypatch.setenv("QPOOL_MAX_ISA", "avx3")
    with pytest.raises(ValueError, match="QPOOL_MAX_ISA 'avx3'"):
        qpool.implementations()


@pytest.mark.parametrize(("row", "message"), [("copy", "1x1 windows"), ("fastest", "unknown")])
def test_forcing_an_unsuitable_row_says_why(row, message):
    src = qpool.TensorInfo((1, 4, 4, 8), "uint8")
    with pytest.raises(ValueError, match=message):
        qpool.PoolingLayer(src, qpool.PoolConfig("max", 2), implementation=row)
