"""What a runtime is. The defaults are those of `exact`, so a subclass states only what differs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from qpool._descriptions.config import OPS
from qpool._descriptions.geometry import Axis, Ints, standard_shape
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Arithmetic, Exact, Numbering, Outside
from qpool._descriptions.status import Problem
from qpool._descriptions.tensor import DTYPES, POOLED_LAYOUTS
from qpool.runtimes import _rules


class Runtime:
    """One implementation of pooling, at one version on one processor.

    An instance works wherever a runtime's name does. Plans are cached per instance, so its
    answers must not change.
    """

    name: str = "custom"
    version: str = ""
    processor: str = "any"

    ops: Collection[str] = OPS
    dtypes: Collection[str] = DTYPES
    layouts: Collection[str] = POOLED_LAYOUTS
    #: The options that it has no way to express, out of `qpool.runtimes.FEATURES`.
    lacks: Collection[str] = ()
    index_dtype: str = "int64"

    # Whether its own check looks at scales and zero points.
    checks_quantization = True
    # What a converter needs to know of it.
    prefers_channels_last = True
    mean_kernel: str = "own"
    can_rescale: bool = True
    verdicts_only: bool = False
    likely_bytes: str = ""

    def __repr__(self) -> str:
        return f"<Runtime {self.name!r}>"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """The axis with its padding resolved and its outputs counted.

        It is not asked about a global window, or a stride of 0.
        """
        return standard_shape(axis, layer.config)

    def refusals(self, layer: Layer) -> Iterable[Problem]:
        """What its own check rejects, beyond `ops`, `dtypes`, `layouts` and `lacks`."""
        yield from _rules.standard_refusals(layer)

    def defects(self, layer: Layer) -> Iterable[Problem]:
        """What it gets wrong in a layer that it accepts: errors for crashes, else warnings."""
        return ()

    def divisors(self, layer: Layer, axis: Axis) -> Ints:
        """An average's divisor along one axis, for each of `axis.starts`."""
        if layer.config.count_include_pad:
            return axis.taps_within(-axis.before, axis.size + axis.after)
        return axis.cells

    def arithmetic(self, layer: Layer) -> Arithmetic:
        """How a window of integers becomes an output. Floats do not ask."""
        return Exact(layer.src.quant, layer.dst.quant)

    def numbering(self, layer: Layer) -> Numbering:
        """How it numbers the positions of maxima."""
        return Numbering(self.index_dtype)

    def _global_shape(self, layer: Layer, axis: Axis) -> Axis:
        return replace(axis, count=1)

    def _clamp(self, layer: Layer, bound: float, scale: float, zero_point: int) -> float:
        """An activation's finite real bound, as a stored integer."""
        return round(Fraction(bound) / Fraction(scale)) + zero_point

    def _outside(self, layer: Layer) -> Outside:
        return "skip"

    def _compared_as(self, layer: Layer) -> np.dtype[Any]:
        """The dtype as which a max reads and writes the stored bytes."""
        return layer.dtype

    def destination_faults(self, layer: Layer) -> Iterable[Problem]:
        return _rules.destination_faults(layer)

    def count_operations(self, layer: Layer) -> int:
        outputs = math.prod(axis.count for axis in layer.axes)
        return layer.batch * layer.channels * outputs * layer.kernel_cells
