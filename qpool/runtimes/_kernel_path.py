"""One of the kernels that a library chooses among."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from qpool._core.arithmetic import Arithmetic, Exact
from qpool._core.geometry import Axis
from qpool._core.layer import Layer
from qpool._core.plan import Outside
from qpool._core.status import Problems

if TYPE_CHECKING:
    from qpool.runtimes._runtime import Runtime


class KernelPath:
    """One of a library's kernels, at work on one layer.

    A library picks a kernel by the layer's dtype, layout and window, and each kernel has rounding
    and faults of its own. Give each a subclass, and make the choice once, in
    `Runtime.choose_path`. The defaults are those of `exact`.

    Parameters
    ----------
    runtime : Runtime
        The runtime that chose it. Messages take their name from it.
    layer : Layer
        The layer that it runs.

    Examples
    --------
    >>> from qpool.runtimes import Formula, KernelPath, Runtime, defects
    >>> class ShiftedAverage(KernelPath):
    ...     def arithmetic(self):
    ...         return Formula(lambda w: w.total >> 2)
    ...     def defects(self):
    ...         yield defects.biased_mean(self.runtime, "rounds down", "Use another kernel.")
    >>> class Npu(Runtime):
    ...     def choose_path(self, layer):
    ...         is_2x2 = layer.op == "avg" and layer.kernel == (2, 2) and not layer.is_padded
    ...         return ShiftedAverage(self, layer) if is_2x2 else KernelPath(self, layer)
    >>> qpool.avg_pool(np.uint8([2, 3, 3, 3]).reshape(1, 2, 2, 1), 2, runtime=Npu()).item()
    2
    """

    def __init__(self, runtime: Runtime, layer: Layer) -> None:
        self.runtime = runtime
        self.layer = layer

    def refusals(self) -> Problems:
        """List what this kernel rejects, beyond what the runtime rejects for all its kernels."""
        return ()

    def defects(self) -> Problems:
        """List what this kernel gets wrong: errors for crashes and garbage, and else warnings."""
        return ()

    def divisors(self, axis: Axis) -> ArrayLike:
        """Give an average's divisor along one axis: one for each of `axis.starts`, or one for all.

        Parameters
        ----------
        axis : Axis
            One of `layer.axes`.
        """
        return self.layer.standard_divisors(axis)

    def arithmetic(self) -> Arithmetic:
        """Say how a window of integers becomes an output. A layer of floats does not ask."""
        return Exact(self.layer.src.quant, self.layer.dst.quant)

    def stored_bound(self, bound: float, scale: float, zero_point: int) -> float:
        """Turn a bound of the fused activation into a stored integer. qpool saturates it.

        Parameters
        ----------
        bound : float
            The real bound, which is finite.
        scale, zero_point : float, int
            The output's quantization.
        """
        return round(Fraction(bound) / Fraction(scale)) + zero_point

    def outside_taps(self) -> Outside:
        """Say what a max reads for a tap outside the input.

        Returns
        -------
        {"skip", "edge", "zero"}
            Nothing, the nearest cell of the input, or a stored 0.
        """
        return "skip"

    def reads_bytes_as(self) -> np.dtype[Any]:
        """Give the dtype as which it reads and writes the stored bytes.

        It is the layer's own, but for a kernel that takes uint8 for int8, or the reverse.
        """
        return self.layer.dtype
