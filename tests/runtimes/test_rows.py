"""A runtime's bytes do not depend on the row of the table that computes them."""

import cases
import numpy as np
import pytest
from guarded import beside_a_hole
from hypothesis import given, reject
from hypothesis import strategies as st

import qpool
from qpool._execution.layer import UnfittedLayer


@pytest.mark.parametrize("runtime", cases.POOLING_RUNTIMES[1:])
@given(data=st.data(), at_end=st.booleans())
def test_every_row_gives_what_the_formula_gives(runtime, data, at_end):
    case = data.draw(
        cases.cases_for_runtime(
            runtime, dtypes=["uint8", "int8", "uint8", "int8", "int16", "int32"]
        )
    )
    try:
        case.layer(runtime=runtime)(case.x)
    except qpool.NotModelledError:
        reject()
    want = UnfittedLayer(case.src, case.config, **case.options, runtime=runtime)(case.x)
    x = beside_a_hole(case.x, at_end)
    for row in qpool.implementations():
        try:
            layer = case.layer(runtime=runtime, implementation=row)
        except ValueError as error:
            if "does not support" not in str(error):
                raise
        else:
            np.testing.assert_array_equal(layer(x), want, strict=True, err_msg=row)
