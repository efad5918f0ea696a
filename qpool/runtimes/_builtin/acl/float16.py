"""The faults of the kernels that add in float16."""

from __future__ import annotations

from qpool.runtimes import Problem, Problems, Runtime, defects

# float16 has 11 bits, so a sum of more elements than this can be off by over 1%.
_SAFE_ELEMENTS = 49


def drifting_sum(runtime: Runtime, elements: int) -> Problems:
    if elements > _SAFE_ELEMENTS:
        yield _fault(
            f"{runtime.name} adds {elements} elements in float16, which drifts or overflows"
        )


def nan_for_zeros(runtime: Runtime) -> Problem:
    return _fault(f"{runtime.name}'s float16 NHWC rms can return NaN for a window of zeros")


def _fault(message: str) -> Problem:
    return defects.warning("float16-sum", message, "Use float32 for this layer.", imitated=False)
