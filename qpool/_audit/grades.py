"""The grades, and their order."""

from __future__ import annotations

from typing import Literal, get_args

Verdict = Literal["equal", "close", "different", "unknown", "refused", "fails"]
Grade = Literal["same", "unknown", "rounding", "bias", "wrong", "refused"]
FailOn = Literal["any", "bias", "wrong", "refused"]

GRADES: tuple[Grade, ...] = get_args(Grade)  # from best to worst
# "different" is the one verdict whose grade has to be worked out.
GRADE_OF_VERDICT: dict[Verdict, Grade] = {
    "equal": "same",
    "close": "same",
    "unknown": "unknown",
    "refused": "refused",
    "fails": "refused",
}
ROUNDING_STEPS, BIAS_STEPS = 1, 2  # the furthest apart that each of these grades may be


def is_worse(grade: Grade, than: Grade) -> bool:
    return GRADES.index(grade) > GRADES.index(than)


def grade_of_distance(steps: float, *, is_biased: bool) -> Grade:
    """The grade of integers that differ, by `steps` at the most."""
    if steps > BIAS_STEPS:
        return "wrong"
    return "bias" if is_biased or steps > ROUNDING_STEPS else "rounding"
