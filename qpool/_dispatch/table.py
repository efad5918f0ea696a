"""The ordered table of implementations. The first row that supports a plan runs it.

Rows differ in speed, never in result (floats: within the documented bound).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from qpool._core.arguments import as_name
from qpool._core.arithmetic import CellFormula
from qpool._core.errors import InputValueError
from qpool._core.plan import Plan
from qpool._dispatch.buffered import buffered_bfloat16_kernel, buffered_kernel, has_buffered
from qpool._dispatch.formulas import CellKernel
from qpool._dispatch.geometry import geometry_of, with_unit_axes_first
from qpool._dispatch.isa import enabled_isas
from qpool._dispatch.lines import memoryview_kernel
from qpool._dispatch.loops import LOOPS, NARROW_PIXEL_LOOPS, in_order
from qpool._dispatch.settling import SettlingKernel
from qpool._dispatch.transposed import swapped_kernel, transposed_kernel, transposing_loop
from qpool._dispatch.vectors import is_compiled, vector_kernel
from qpool._dispatch.walks import walk_kernel
from qpool._native import calls


@dataclass(frozen=True)
class Implementation:
    """A row of the table."""

    name: str
    isa: str
    takes: str
    prepare: Callable[[Plan], calls.Kernel | None]  # None for a plan that it does not support


def _prepare_copy(plan: Plan) -> calls.Kernel | None:
    copies = (
        plan.keeps_values
        and plan.reduction != "squares"
        and plan.is_regular
        and plan.max_divisor == 1
        and not (plan.bounds or plan.numbering)
        and all((a.kernel, a.stride, a.before, a.count) == (1, 1, 0, a.size) for a in plan.axes)
    )
    return calls.CopyKernel(geometry_of(plan)) if copies else None


def unfitted_kernel(plan: Plan) -> calls.Kernel:
    """The kernel that is quickest to prepare, and slowest to run."""
    return CellKernel(plan) if isinstance(plan.arithmetic, CellFormula) else walk_kernel(plan)


def bfloat16_kernel(plan: Plan, fallback: calls.Kernel) -> calls.Kernel | None:
    """A kernel for a float32 plan whose arrays hold bfloat16. No row serves that dtype."""
    kernels = (buffered_bfloat16_kernel(build, plan, fallback) for build in _enabled_builds())
    return next(filter(None, kernels), None)


def _enabled_builds() -> list[str]:
    return [build for build, isa in calls.ISA_OF_BUILD.items() if isa in enabled_isas()]


def _prepare_settled(plan: Plan) -> calls.Kernel | None:
    is_supported = SettlingKernel.supports(plan)
    return SettlingKernel(plan, lambda bound: select(bound, None)[1]) if is_supported else None


def _prepare_generic(plan: Plan) -> calls.Kernel:
    return CellKernel(plan) if isinstance(plan.arithmetic, CellFormula) else memoryview_kernel(plan)


TABLE = (
    Implementation("copy", "baseline", "1x1 windows that change no value", _prepare_copy),
    *(
        Implementation(
            f"transposed_{build}",
            isa,
            "planes or narrow pixels, where it pays to move their channels into vectors",
            partial(transposed_kernel, build),
        )
        for build, isa in calls.ISA_OF_BUILD.items()
        if transposing_loop(build)
    ),
    *(
        Implementation(
            f"{loop.name}_{build}",
            calls.ISA_OF_BUILD[build],
            loop.takes,
            partial(vector_kernel, build, loop),
        )
        for build, loop in in_order(list(calls.ISA_OF_BUILD))
        if is_compiled(build, loop)
    ),
    *(
        Implementation(
            f"buffered_{build}",
            isa,
            "squares, float64, and any output dtype or scales, by way of accumulators in doubles",
            partial(buffered_kernel, build),
        )
        for build, isa in calls.ISA_OF_BUILD.items()
        if has_buffered(build)
    ),
    Implementation("settled", "baseline", "8-bit float sums in any known order", _prepare_settled),
    Implementation("generic", "baseline", "every plan", _prepare_generic),
)


def enabled_rows() -> tuple[Implementation, ...]:
    return _rows_for(enabled_isas())


@cache
def _rows_for(isas: tuple[str, ...]) -> tuple[Implementation, ...]:
    return tuple(row for row in TABLE if row.isa in isas)


def implementations() -> tuple[str, ...]:
    """Name the implementations that can run here, in the order that they are tried.

    A layer runs on the first that supports it, unless `implementation=` forces another. The list
    depends on the processor and on `QPOOL_MAX_ISA`; `build_info` says more about each entry.

    Returns
    -------
    tuple of str
        The names. The last is always "generic", which supports every layer.

    Examples
    --------
    >>> qpool.implementations()[-1]
    'generic'
    """
    return tuple(row.name for row in enabled_rows())


def find_row(name: str) -> Implementation:
    rows = {row.name: row for row in enabled_rows()}
    return rows[as_name(name, rows, "implementation")]


def select(plan: Plan, forced: Implementation | None) -> tuple[str, calls.Kernel]:
    """The name and the kernel of the forced row, or else of the first that supports the plan."""
    turned = with_unit_axes_first(plan)
    for row in [forced] if forced else enabled_rows():
        # A forced row may take the layer only as it is written.
        if kernel := row.prepare(turned) or (row.prepare(plan) if forced else None):
            return row.name, kernel
    raise InputValueError(
        f"implementation {row.name!r} does not support this layer: it takes {row.takes}. "
        f"This layer would run on {select(plan, None)[0]!r}"
    )


def select_swapped(
    plan: Plan, name: str, kernel: calls.Kernel, is_forced: bool
) -> calls.Kernel | None:
    """What stands in for a selected kernel when the input's memory is in the other layout."""
    builds = _enabled_builds()
    loops = {loop.name: loop for loop in (*LOOPS, *NARROW_PIXEL_LOOPS)}
    loop = loops.get(name.partition("_")[0])
    plan = with_unit_axes_first(plan)
    return swapped_kernel(builds[0], plan, kernel, loop, is_forced) if builds else None
