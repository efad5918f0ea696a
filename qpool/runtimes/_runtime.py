"""What a runtime is. The defaults are those of `exact`, so a subclass states only what differs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Literal

from numpy.typing import ArrayLike

from qpool._core.arithmetic import Arithmetic
from qpool._core.config import OPS
from qpool._core.geometry import Axis, Ints
from qpool._core.layer import Layer
from qpool._core.plan import Numbering
from qpool._core.status import Problems
from qpool._core.tensor import DTYPES, POOLED_LAYOUTS
from qpool.runtimes import checks
from qpool.runtimes._kernel_path import KernelPath


class Runtime:
    """One implementation of pooling, at one version on one processor.

    Subclass it, and state what differs from `exact`. An instance works wherever a runtime's name
    does, and `register` gives it a name. A runtime with one kernel overrides `divisors`,
    `arithmetic` and `defects`. One with several overrides `choose_path`, which those three ask.

    Attributes
    ----------
    name, version, processor : str
        What it stands for.
    measured_on : str
        Where the real library ran when it was modelled, such as "a real processor".
    device_groups : collection of str
        The groups that select it, out of "arm", "x86" and "micro".
    ops, dtypes, layouts : collection of str
        What it takes. A `mean` counts as `avg` here.
    lacks : collection of str
        The options that it has no way to express, out of `qpool.runtimes.FEATURES`.
    can_rescale : bool
        False if the output may have another zero point than the input, but no other scale.
    mean_kernel : {"own", "average", "none"}
        Whether the op `mean` has a kernel of its own, runs as an `avg`, or is refused. For
        the last two, a converter writes `avg`.
    takes_pad_value : bool
        Whether it takes a configuration with a `pad_value`. qpool then pads the input, and the
        hooks are asked about the padded input, with no padding.
    takes_adaptive : bool
        Whether it takes the kernel "adaptive". If not, no hook is asked about such a layer.
    is_converted : bool
        False if no converter stands before it, so that it gets every layer as written.
    converted_as : str
        The name of another runtime, if it gets whatever a converter writes for that one.
    index_dtype : str
        The dtype of a max's indices.
    checks_quantization : bool
        Whether its own check looks at scales and zero points. If not, it accepts a scale of 0,
        which qpool then reports as an error in an accepted layer.
    prefers_channels_last : bool
        Which layout a converter tries first.
    verdicts_only : bool
        True if only its verdicts and shapes are known. It then pools nothing.
    likely_bytes : str
        With `verdicts_only`: the name of the runtime that is the best guess for its bytes.

    Examples
    --------
    >>> class Npu(qpool.runtimes.Runtime):
    ...     name = "npu"
    ...     dtypes = ("int8",)
    ...     lacks = ("dilation",)
    >>> src = qpool.TensorInfo((1, 8, 8, 4), "uint8")
    >>> print(qpool.validate(src, qpool.PoolConfig("max", 2), runtime=Npu()))
    error [dtype-unsupported]: npu does not take uint8. Convert the input to int8.
    """

    name: str = "custom"
    version: str = ""
    processor: str = "any"
    measured_on: str = ""
    device_groups: Collection[str] = ()

    ops: Collection[str] = OPS
    dtypes: Collection[str] = DTYPES
    layouts: Collection[str] = POOLED_LAYOUTS
    lacks: Collection[str] = ()
    can_rescale: bool = True
    mean_kernel: Literal["own", "average", "none"] = "own"
    takes_pad_value: bool = False
    takes_adaptive: bool = False
    is_converted: bool = True
    converted_as: str = ""
    index_dtype: str = "int64"

    checks_quantization: bool = True
    prefers_channels_last: bool = True
    verdicts_only: bool = False
    likely_bytes: str = ""

    def __repr__(self) -> str:
        return f"<Runtime {self.name!r}>"

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """Place the windows: return the axis with its padding resolved and its outputs counted.

        It is not asked about a global window, or a stride of 0.

        Parameters
        ----------
        layer : Layer
            With its axes as the configuration spells them.
        axis : Axis
            One of `layer.axes`. Set its `before`, `after` and `count` with `dataclasses.replace`.
            For an average, a smaller `size` leaves the end of the input unread.
            An adaptive layer's come placed and counted; `Axis.with_windows` moves their ends.
        """
        return axis.with_standard_shape(layer.config)

    def choose_path(self, layer: Layer) -> KernelPath:
        """Choose the kernel that runs a layer.

        Parameters
        ----------
        layer : Layer
            With its windows placed. It may yet be refused.
        """
        return KernelPath(self, layer)

    def depends_on_batch(self, layer: Layer) -> bool:
        """Say whether another batch size could give the layer other bytes for the same image.

        If so, qpool plans the layer for each batch size that it meets.

        Parameters
        ----------
        layer : Layer
            A valid one.
        """
        return False

    def refusals(self, layer: Layer) -> Problems:
        """List what its own check rejects, beyond what the attributes above declare.

        The default makes the checks of `exact`, and asks the kernel path. An override keeps both
        by starting with `yield from super().refusals(layer)`.

        Parameters
        ----------
        layer : Layer
            With its windows placed, however malformed they are.
        """
        yield from checks.standard_refusals(layer)
        yield from self.choose_path(layer).refusals()

    def destination_faults(self, layer: Layer) -> Problems:
        """List what its own check rejects in the output that the caller described.

        Parameters
        ----------
        layer : Layer
            Its `dst` is that description.
        """
        return checks.destination_matches(layer)

    def defects(self, layer: Layer) -> Problems:
        """List what it gets wrong: errors for crashes and garbage, and else warnings.

        Parameters
        ----------
        layer : Layer
            One that it accepts.
        """
        return self.choose_path(layer).defects()

    def divisors(self, layer: Layer, axis: Axis) -> ArrayLike:
        """Give an average's divisor along one axis: one for each of `axis.starts`, or one for all.

        A window's divisor is the product of those along its axes.

        Parameters
        ----------
        layer : Layer
            One that it accepts.
        axis : Axis
            One of `layer.axes`.
        """
        return self.choose_path(layer).divisors(axis)

    def arithmetic(self, layer: Layer) -> Arithmetic:
        """Say how a window of integers becomes an output. A layer of floats does not ask.

        Parameters
        ----------
        layer : Layer
            A valid one.

        Returns
        -------
        Exact, Formula, OrderedSum or CellFormula
        """
        return self.choose_path(layer).arithmetic()

    def requantize(self, layer: Layer, values: Ints) -> Sequence[ArrayLike]:
        """Say what the requantize step gives, which a converter adds if the pool cannot rescale.

        Parameters
        ----------
        layer : Layer
            The step goes from the quantization and dtype of its `src` to those of its `dst`.
        values : array of int64
            Stored outputs of the pool, as a flat tensor. The function may change it.

        Returns
        -------
        list of arrays
            One array, with a whole number for each value, which qpool saturates. If an element's
            place chooses among several kernels, add what each kernel would give for all. The
            default is an empty list: the step is not known, and may round either up or down.
        """
        return []

    def numbering(self, layer: Layer) -> Numbering:
        """Say how it numbers the positions of maxima. The default counts within a plane.

        Parameters
        ----------
        layer : Layer
            A valid max with indices.
        """
        return Numbering(self.index_dtype)

    def count_operations(self, layer: Layer) -> int:
        """Count the layer's operations as the library does, for `PoolingLayer.operations`.

        Parameters
        ----------
        layer : Layer
            A valid one.
        """
        if layer.is_adaptive:
            taps = (axis.count if axis.is_regular else int(axis.taps.sum()) for axis in layer.axes)
            return layer.batch * layer.channels * math.prod(taps)
        outputs = math.prod(axis.count for axis in layer.axes)
        return layer.batch * layer.channels * outputs * layer.kernel_cells
