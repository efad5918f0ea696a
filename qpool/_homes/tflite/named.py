"""What every runtime of this package has in common."""

from __future__ import annotations

from qpool.runtimes import Problem, Runtime, defects
from qpool.runtimes._builtin.litert import LiteRtXnnpack

_IDENTITY = (
    *("name", "version", "processor", "measured_on", "device_groups"),
    *("checks_quantization", "verdicts_only", "likely_bytes"),
)


class StandIn(Runtime):
    """Goes by the name of a real runtime, and has the rules of one node on it."""

    def __init__(self, real: Runtime) -> None:
        self.real = real
        for attribute in _IDENTITY:
            setattr(self, attribute, getattr(real, attribute))


def has_xnnpack(runtime: Runtime) -> bool:
    return isinstance(runtime, LiteRtXnnpack)


def is_micro(runtime: Runtime) -> bool:
    return runtime.name == "tflite-micro"


def is_x86(runtime: Runtime) -> bool:
    return runtime.processor == "x86-64"


def not_modelled(runtime: Runtime, what: str) -> Problem:
    message = f"qpool does not know {what} on {runtime.name}"
    return defects.warning("not-modelled", message, "Check it on the real one.", imitated=False)
