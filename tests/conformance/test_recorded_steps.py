"""The operators that a converter puts round a pool give the bytes that were recorded."""

import checker
import numpy as np
import pytest

import qpool

FOLDER = checker.CORPUS / "steps"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jsonl")))
def test_the_recorded_steps_hold(name):
    for case, arrays in checker.read_corpus(name, FOLDER):
        out_quant = checker.quant_of(case["out_quant"])
        spec = qpool.LayerSpec(
            checker.source_of(case), checker.config_of(case), out_quant=out_quant
        )
        ours = qpool.Deployment(spec, name, convert=True).run(arrays["x"])
        np.testing.assert_array_equal(ours, arrays["y"], str(case), strict=True)
