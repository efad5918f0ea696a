"""What a pooling layer is asked to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from qpool._core.arguments import as_bool, as_float, as_int, as_name, is_sequence
from qpool._core.errors import InputValueError

OPS = ("max", "avg", "sum", "l2", "rms", "mean")
PADDINGS = ("valid", "same", "same_lower")
ACTIVATIONS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0), "relu_n1_to_1": (-1.0, 1.0)}

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
OutputSize = int | Sequence[int | None]
Activation = str | Sequence[float] | None


@dataclass(frozen=True, init=False, repr=False)
class PoolConfig:
    """A pooling operation and its window. It is frozen and hashable.

    Only a malformed argument raises here. A value that a model file can hold, such as a stride of
    0, is taken, and `validate` reports it. Each parameter is also an attribute.

    Parameters
    ----------
    op : {"max", "avg", "sum", "l2", "rms", "mean"}
        "l2" is the root of the sum of squares, and "rms" the root of their average. "mean" is the
        average of a reduce-mean node, which some runtimes round in another way than "avg". It
        reduces whole axes: its kernel is "global", or 1 or the input's size along each axis.
    kernel : int, sequence of int, "global" or "adaptive"
        The window's size: one for all spatial axes, or one for each. "global" is the whole input.
        "adaptive" fits the windows to `output_size`, and takes no stride, padding or dilation.
    stride : int or sequence of int, optional
        How far apart the windows start. The default is the kernel's size.
    padding : int, sequence, or {"valid", "same", "same_lower"}, default 0
        Cells added at both ends of each axis. A sequence has an int or a `(before, after)` for each
        axis. "valid" is none. "same" pads to give `ceil(size / stride)` outputs, with an odd
        element at the end; "same_lower" puts that element at the start.
    dilation : int or sequence of int, default 1
        How far apart the taps of one window are.
    ceil_mode : bool, default False
        Whether to keep a last window that reaches past the padded input.
    count_include_pad : bool, default False
        Whether an average's divisor counts padding as well as input elements.
    activation : {"relu", "relu6", "relu_n1_to_1"} or (low, high), optional
        Real bounds to clamp the result to.
    keep_dims : bool, default True
        With False, a global pool drops its spatial axes, and the output's layout is "NC".
    pad_value : float, optional
        Makes the padding elements of this real value, which a window reads like any others, as
        after a Pad operator. An integer input stores it as its nearest integer, so `-inf` is the
        lowest. Only "exact" takes it as it is; converting gives the other runtimes a pad step.
    output_size : int, or sequence of int or None, optional
        For an adaptive kernel, the number of outputs: one for all spatial axes, or one for each,
        where None keeps the input's size. Of `m` outputs from `L` elements, output `i` pools the
        elements from `floor(i * L / m)` up to, but not including, `ceil((i + 1) * L / m)`.
    divisor_override : int, optional
        What an "avg" divides every window's sum by, whatever `count_include_pad` says. It is
        positive, and needs the kernel's size. Only "exact" and PyTorch's runtimes take it.

    Examples
    --------
    >>> config = qpool.PoolConfig("avg", 3, stride=2, padding=[(0, 1), (0, 1)])
    >>> config
    PoolConfig('avg', 3, stride=2, padding=((0, 1), (0, 1)))
    >>> qpool.pool(np.zeros((1, 8, 8, 16), np.uint8), config).shape
    (1, 4, 4, 16)
    """

    op: str
    kernel: int | tuple[int, ...] | str
    stride: int | tuple[int, ...] | None
    padding: int | str | tuple[int | tuple[int, int], ...]
    dilation: int | tuple[int, ...]
    ceil_mode: bool
    count_include_pad: bool
    activation: str | tuple[float, float] | None
    keep_dims: bool
    pad_value: float | None = None
    output_size: int | tuple[int | None, ...] | None = None
    divisor_override: int | None = None

    def __init__(
        self,
        op: str,
        kernel: Sizes | str,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        activation: Activation = None,
        keep_dims: bool = True,
        pad_value: float | None = None,
        output_size: OutputSize | None = None,
        divisor_override: int | None = None,
    ) -> None:
        # The class is frozen, so its fields are set through its dictionary.
        vars(self).update(
            op=as_name(op, OPS, "op"),
            kernel=_kernel(kernel),
            stride=None if stride is None else _sizes(stride, "stride"),
            padding=_padding(padding),
            dilation=_sizes(dilation, "dilation"),
            ceil_mode=as_bool(ceil_mode, "ceil_mode"),
            count_include_pad=as_bool(count_include_pad, "count_include_pad"),
            activation=_activation(activation),
            keep_dims=as_bool(keep_dims, "keep_dims"),
            pad_value=None if pad_value is None else _pad_value(pad_value),
            output_size=None if output_size is None else _output_size(output_size),
            divisor_override=(
                None if divisor_override is None else as_int(divisor_override, "divisor_override")
            ),
        )

    def __repr__(self) -> str:
        defaults = PoolConfig(self.op, self.kernel)
        options = "".join(
            f", {field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if getattr(self, field.name) != getattr(defaults, field.name)
        )
        return f"PoolConfig({self.op!r}, {self.kernel!r}{options})"


def activation_bounds(config: PoolConfig) -> tuple[float, float]:
    """The real interval that the fused activation clamps to."""
    if config.activation is None:
        return -math.inf, math.inf
    if isinstance(config.activation, str):
        return ACTIVATIONS[config.activation]
    return config.activation


def _kernel(value: Any) -> int | tuple[int, ...] | str:
    if isinstance(value, str):
        return as_name(value, ["global", "adaptive"], "kernel")
    return _sizes(value, "kernel")


def _sizes(value: Any, what: str) -> int | tuple[int, ...]:
    if type(value) is int:
        return value
    if is_sequence(value):
        return tuple(as_int(size, f"each {what}") for size in value)
    return as_int(value, what)


def _output_size(value: Any) -> int | tuple[int | None, ...]:
    if not is_sequence(value):
        return as_int(value, "output_size")
    return tuple(None if size is None else as_int(size, "each output_size") for size in value)


def _padding(value: Any) -> int | str | tuple[int | tuple[int, ...], ...]:
    if isinstance(value, str):
        return as_name(value, PADDINGS, "padding")
    if not is_sequence(value):
        return as_int(value, "padding")
    entries = tuple(_sizes(entry, "padding") for entry in value)
    if any(isinstance(entry, tuple) and len(entry) != 2 for entry in entries):
        raise InputValueError(
            f"padding {entries} must hold one int or one (before, after) per axis"
        )
    return entries


def _pad_value(value: Any) -> float:
    number = as_float(value, "pad_value")
    if math.isnan(number):
        raise InputValueError("pad_value must be a number or an infinity, not NaN")
    return number


def _activation(value: Any) -> str | tuple[float, ...] | None:
    if value is None:
        return None
    if not is_sequence(value):
        return as_name(value, ACTIVATIONS, "activation")
    if len(value) != 2:
        raise InputValueError(f"activation bounds must be (low, high), not {value!r}")
    return tuple(as_float(bound, "an activation bound") for bound in value)
