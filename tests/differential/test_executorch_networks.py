"""The audit of drawn networks, against what the real ExecuTorch was recorded to do with them."""

import pytest
from executorch_networks import LEAST_DECIDED, RECORDING, judge, read, tally

RECORDS = read(RECORDING)


def test_no_grade_is_contradicted_or_worse_than_the_truth():
    counts, faults = tally(RECORDS)
    assert faults == []
    assert counts.total() >= 200
    assert counts["undecided"] <= (1 - LEAST_DECIDED) * counts.total()
    assert {"same", "rounding", "wrong", "refused"} <= set(counts)


@pytest.mark.parametrize(
    ("grade", "change", "outcome"),
    [
        ("same", lambda record: {"error": "it crashes"}, "contradicted"),
        ("same", lambda record: {"delegated": not record["delegated"]}, "contradicted"),
        ("rounding", lambda record: {"expected": [1e3]}, "contradicted"),
        ("wrong", lambda record: {"y": record["expected"]}, "worse"),
    ],
)
def test_the_judge_notices_another_truth(grade, change, outcome):
    record = next(each for each in RECORDS if judge(each)[0] == grade)
    assert judge(record | change(record))[0] == outcome
