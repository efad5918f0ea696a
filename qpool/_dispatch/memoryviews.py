"""Chooses between the two memoryview kernels."""

from __future__ import annotations

from qpool import _kernels
from qpool._descriptions.plan import Plan
from qpool._dispatch.lines import line_kernel
from qpool._dispatch.walks import walk_kernel


def memoryview_kernel(plan: Plan, expects_special_floats: bool = False) -> _kernels.Kernel:
    """`expects_special_floats` skips a first try that NaN or an overflow would spoil."""
    return line_kernel(plan, expects_special_floats) or walk_kernel(plan)
