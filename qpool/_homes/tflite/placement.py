"""Whether Vela keeps the operators of a node on an Ethos-U."""

from __future__ import annotations

from qpool._homes.tflite.operators import Operation
from qpool.models._tflite.steps import POOLS, Steps
from qpool.runtimes import Problem, Problems, Runtime

_IMAGE_RANK = len("NHWC")


def refusals(npu: Runtime, operation: Operation) -> Problems:
    """Only what is known to leave the NPU. `unmeasured` names the rest."""
    if operation.layer.is_float or _has_known_limits(operation):
        yield from npu.refusals(operation.layer)
    elif operation.operator == "DIV" and npu.name == "ethos-u55":
        yield _fallback(npu, "it has no DIV", "Use MEAN.")
    elif operation.operator == "MEAN" and len(operation.input_shape) >= _IMAGE_RANK:
        batch, *image = operation.input_shape[-_IMAGE_RANK:]
        reduces_depth = operation.step.layout[-1] in operation.step.reduced
        if batch > 1:
            limit = f"MEAN takes a size of 1 on the fourth axis from the end, and it is {batch}"
            yield _fallback(npu, limit, "Reshape to one image first.")
        elif reduces_depth and 1 not in image and len(operation.input_shape) == _IMAGE_RANK:
            limit = "MEAN reduces the last axis only if one of the last three has a size of 1"
            yield _fallback(npu, limit, "Convert the model with the channels last.")


def unmeasured(steps: Steps, operations: list[Operation]) -> list[str]:
    """The operators whose limits were not worked out, though small ones stayed on the NPU."""
    known = [operation.step for operation in operations if _has_known_limits(operation)]
    return list(dict.fromkeys(step.operator for step in steps if step not in known))


def _has_known_limits(operation: Operation) -> bool:
    step = operation.step
    if step.operator in (*POOLS, "REDUCE_MAX"):
        return True
    if step.operator != "MEAN" or not step.layout.endswith("C"):
        return False
    is_one_row = len(step.layout) < _IMAGE_RANK and operation.layer.batch == 1
    return is_one_row or len(step.layout) == _IMAGE_RANK


def _fallback(npu: Runtime, limit: str, hint: str) -> Problem:
    return Problem("cpu-fallback", f"{npu.name} leaves it on the CPU: {limit}", hint)
