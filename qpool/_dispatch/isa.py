"""Which instruction sets this process may use."""

from __future__ import annotations

import os
from functools import cache

from qpool._core.arguments import as_name
from qpool._native.calls import ISA_OF_BUILD

# What each value of QPOOL_MAX_ISA allows. All are valid on any processor and in any build.
_ALLOWED_BY_CAP = {
    "baseline": ("baseline",),
    "avx2": ("baseline", "avx2"),
    "avx512": ("baseline", "avx2", "avx512"),
    "neon": ("baseline", "neon"),
}


@cache
def available_isas() -> tuple[str, ...]:
    """What this installation was built with and this processor runs, narrowest first."""
    return ("baseline", *dict.fromkeys(reversed(ISA_OF_BUILD.values())))


def enabled_isas() -> tuple[str, ...]:
    """The available ones that QPOOL_MAX_ISA allows."""
    cap = os.environ.get("QPOOL_MAX_ISA", "").strip()
    if not cap:
        return available_isas()
    allowed = _ALLOWED_BY_CAP[as_name(cap, _ALLOWED_BY_CAP, "QPOOL_MAX_ISA")]
    return tuple(isa for isa in available_isas() if isa in allowed)
