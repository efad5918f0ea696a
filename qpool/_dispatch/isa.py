"""Which instruction sets this process may use."""

from __future__ import annotations

import os

from qpool import _kernels
from qpool._descriptions.arguments import as_name

# Each build of the vector loops, widest first, with the instruction set that it needs.
BUILDS = {"avx512": "avx512", "avx2": "avx2", "avx2_128": "avx2", "neon": "neon"}
_ALLOWED_BY_CAP = {
    "baseline": (),
    "avx2": ("avx2",),
    "avx512": ("avx2", "avx512"),
    "neon": ("neon",),
}


def available_isas() -> tuple[str, ...]:
    """What this installation was built with and this processor runs."""
    return tuple(isa for isa in _ALLOWED_BY_CAP if isa == "baseline" or _kernels.has_build(isa))


def enabled_isas() -> tuple[str, ...]:
    """The available ones that QPOOL_MAX_ISA allows."""
    cap = os.environ.get("QPOOL_MAX_ISA", "").strip()
    if not cap:
        return available_isas()
    allowed = ("baseline", *_ALLOWED_BY_CAP[as_name(cap, _ALLOWED_BY_CAP, "QPOOL_MAX_ISA")])
    return tuple(isa for isa in available_isas() if isa in allowed)
