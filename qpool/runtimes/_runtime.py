"""What a runtime is. The defaults are those of `exact`, so a subclass states only what differs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from qpool._core.arithmetic import Exact
from qpool._core.config import OPS
from qpool._core.geometry import Axis, Ints
from qpool._core.layer import Layer, LayerSpec
from qpool._core.ops import Lowering, Reduce
from qpool._core.plan import Numbering, Outside
from qpool._core.status import Problems, not_modelled
from qpool._core.tensor import DTYPES, POOLED_LAYOUTS
from qpool.runtimes import checks
from qpool.runtimes._float_pool import Arithmetic, FloatPool

if TYPE_CHECKING:
    from qpool.models import PoolingNode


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

    Attributes
    ----------
    depends_on_batch : bool
        As `Runtime.depends_on_batch`, for a path that a `Reduce` names.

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

    depends_on_batch: bool = False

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

    def reductions(self) -> Sequence[Reduce]:
        """List the reductions, for a kernel that runs several in a row and rounds after each.

        Each takes whole axes, and has a `path`. With none, the default, `arithmetic` is asked.
        """
        return ()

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
            Nothing, the nearest element of the input, or a stored 0.
        """
        return "skip"

    def reads_bytes_as(self) -> np.dtype[Any]:
        """Give the dtype as which it reads and writes the stored bytes.

        It is the layer's own, but for a kernel that takes uint8 for int8, or the reverse.
        """
        return self.layer.dtype


class Runtime:
    """One implementation of pooling, at one version on one processor.

    Subclass it, and state what differs from `exact`. An instance works wherever a runtime's name
    does, and `register` gives it a name. A runtime with one kernel overrides `divisors`,
    `arithmetic` and `defects`. One with several overrides `choose_path`, which those three ask.

    Attributes
    ----------
    name, version, processor : str
        What it stands for.
    measured_versions : str
        The versions of the library that gave these bytes, if more than `version` were tried.
    measured_on : str
        Where the real library ran when it was modelled, such as "a real processor".
    device_groups : collection of str
        The groups that select it, out of "arm", "x86" and "micro".
    formats : collection of str
        The model formats that it reads by itself, such as "onnx" or "tflite". `lower` is asked
        about their nodes, and a node of any other is converted.
    runs_models_as : str
        For a runtime whose library can run a model on data, the built-in name for that library.
    ops, dtypes, layouts : collection of str
        What it takes. A `mean` counts as `avg` here.
    lacks : collection of str
        The options that it has no way to express, out of `qpool.runtimes.FEATURES`.
    can_rescale : bool
        False if the output may have another zero point than the input, but no other scale.
    mean_kernel : {"own", "average", "none"}
        Whether the op `mean` has a kernel of its own, runs as an `avg`, or is refused. For
        the last two, a converter writes `avg`.
    global_average : {"avg", "mean"}
        The op as which its converter writes a global average.
    operator_names : mapping of str to str
        Its format's names for the ops of `PoolConfig`, and for "pad", "requantize" and "clamp".
    takes_pad_value : bool
        Whether it takes a configuration with a `pad_value`. qpool then pads the input, and the
        hooks are asked about the padded input, with no padding.
    takes_adaptive : bool
        Whether it takes the kernel "adaptive". If not, no hook is asked about such a layer.
    takes_divisor_override : bool
        Whether it takes an average with a `divisor_override`, which `Layer.standard_divisors` and
        so the default `divisors` then give.
    own_nan_ops : collection of str
        The ops in which it treats NaN or an infinity otherwise than `exact`.
    is_converted : bool
        False if no converter stands before it, so that it gets every layer as written.
    converted_as : str
        The name of another runtime, if it gets whatever a converter writes for that one.
    index_dtype : str
        The dtype of a max's indices.
    checks_quantization : bool
        Whether its own check looks at scales and zero points. If not, it accepts a scale of 0,
        which qpool then reports as an error in an accepted layer.
    prefers_channels_last : bool or None
        Which layout a converter tries first. None leaves the layer's own.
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
    measured_versions: str = ""
    measured_on: str = ""
    device_groups: Collection[str] = ()

    formats: Collection[str] = ()
    runs_models_as: str = ""
    ops: Collection[str] = OPS
    dtypes: Collection[str] = DTYPES
    layouts: Collection[str] = POOLED_LAYOUTS
    lacks: Collection[str] = ()
    can_rescale: bool = True
    mean_kernel: Literal["own", "average", "none"] = "own"
    global_average: Literal["avg", "mean"] = "avg"
    operator_names: Mapping[str, str] = MappingProxyType({})
    takes_pad_value: bool = False
    takes_adaptive: bool = False
    takes_divisor_override: bool = False
    own_nan_ops: Collection[str] = ()
    is_converted: bool = True
    converted_as: str = ""
    index_dtype: str = "int64"

    checks_quantization: bool = True
    prefers_channels_last: bool | None = True
    verdicts_only: bool = False
    likely_bytes: str = ""

    def __repr__(self) -> str:
        return f"<Runtime {self.name!r}>"

    def lower(self, node: PoolingNode) -> Sequence[Lowering]:
        """Say which ops run a node of a file in one of its `formats`.

        The default takes the operators as they are, each by this runtime's own rules. Where they
        are floats between a dequantize and a quantize, it may fuse them or not.

        Parameters
        ----------
        node : PoolingNode
            One that was read in full. Its `graph` is the whole model.

        Returns
        -------
        list of Lowering
            Each way in which it may run the node. qpool claims only what holds for them all.
        """
        if node.gain:
            return [Lowering((), [not_modelled(self.name, "a factor after a float average")])]
        if node.is_qdq and node.spec.is_integer:
            paths = None, lambda layer: _InAnyFloatOrder(self, layer)
            return [Lowering(node.as_one_pool(path)) for path in paths]
        ops = node.as_steps()
        if ops is None:
            what = f"{', then '.join(step.operator.operator for step in node.steps)}"
            is_float = not node.spec.is_integer
            return [
                Lowering(node.as_one_pool(), () if is_float else [not_modelled(self.name, what)])
            ]
        return [Lowering(ops)]

    def fallback(self, spec: LayerSpec) -> Lowering | None:
        """Say what its converter writes for a layer that none of its pooling kernels takes.

        Parameters
        ----------
        spec : LayerSpec
            The layer.

        Returns
        -------
        Lowering or None
            None, the default, if the layer stays refused.
        """
        return None

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        """Place the windows: return the axis with its padding resolved and its outputs counted.

        It is not asked about a global window, or a stride of 0.

        Parameters
        ----------
        layer : Layer
            With its axes as the configuration states them.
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
        Exact, Formula, FloatPool, OrderedSum or CellFormula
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

    def lowest_known_float(self, layer: Layer) -> float | None:
        """Say which float results are its own: NaN and infinities too, or only those above a value.

        Parameters
        ----------
        layer : Layer
            A valid one, with a float input.

        Returns
        -------
        float or None
            None, the default, if it treats NaN and infinities as `exact` does. Otherwise a result
            that is not finite, or is below this value, raises `NotModelledError`.
        """
        is_clamped = bool(self.own_nan_ops) and layer.config.activation is not None
        return -math.inf if layer.op in self.own_nan_ops or is_clamped else None

    def evidence(self, layer: Layer) -> str:
        """Say what a layer's bytes rest on, such as "as measured by a probe", if that is no proof.

        qpool then never calls them equal to another runtime's. The default is empty.

        Parameters
        ----------
        layer : Layer
            A valid one.
        """
        return ""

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


class _InAnyFloatOrder(KernelPath):
    """Float operators between a dequantize and a quantize, which may round in any usual way."""

    def arithmetic(self) -> FloatPool:
        return FloatPool(None, quantize=("divide", "reciprocal", "ties-away"), is_exact=False)

    def defects(self) -> Problems:
        if self.layer.op not in ("max", "avg", "sum") or self.arithmetic().is_maximum_open(
            self.layer
        ):
            yield not_modelled(self.runtime.name, f"a float {self.layer.op} between integers")


# These say what a runtime stands for, and change none of its rules.
_LABELS = ("name", "version", "measured_versions", "measured_on", "device_groups")


def have_same_rules(a: Runtime, b: Runtime) -> bool:
    """Whether two runtimes are one, but for their names and other labels."""

    def beyond_labels(owner: object) -> dict[str, object]:
        entries = vars(owner).items()
        return {key: value for key, value in entries if key not in _LABELS and key[:2] != "__"}

    classes = [[kind for kind in type(each).__mro__ if beyond_labels(kind)] for each in (a, b)]
    ours, theirs = beyond_labels(a), beyond_labels(b)
    has_same_state = ours.keys() == theirs.keys() and all(
        ours[name] is theirs[name] for name in ours
    )
    return classes[0] == classes[1] and has_same_state
