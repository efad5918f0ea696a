"""A layer as a runtime's rules see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import as_bool, as_dtype, as_instance
from qpool._core.caching import cached_property
from qpool._core.config import PoolConfig, activation_bounds
from qpool._core.errors import InputValueError
from qpool._core.geometry import Axis, Ints, requested_axes
from qpool._core.tensor import (
    QuantParams,
    TensorInfo,
    moved_to,
    on_channels_of,
    scales_of,
    spatial_axes,
    zero_points_of,
)

# A window that leaves an axis as it is.
_IDENTITY_WINDOW = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0, "output_size": 1}


@dataclass(frozen=True, init=False)
class LayerSpec:
    """All that describes a pooling layer, with no data and no runtime.

    Parameters
    ----------
    src : TensorInfo
        The input.
    config : PoolConfig
        The operation and its window.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype_like, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether a max also gives the positions of its maxima.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 7, 7, 512), "int8", quant=qpool.QuantParams(0.1, -128))
    >>> spec = qpool.LayerSpec(src, qpool.PoolConfig("avg", "global"))
    >>> spec.is_integer
    True
    """

    src: TensorInfo
    config: PoolConfig
    out_quant: QuantParams | None
    out_dtype: np.dtype[Any] | None
    return_indices: bool

    def __init__(
        self,
        src: TensorInfo,
        config: PoolConfig,
        *,
        out_quant: QuantParams | None = None,
        out_dtype: DTypeLike | None = None,
        return_indices: bool = False,
    ) -> None:
        if out_quant is not None:
            as_instance(out_quant, QuantParams, "out_quant")
        vars(self).update(
            src=as_instance(src, TensorInfo, "src"),
            config=as_instance(config, PoolConfig, "config"),
            out_quant=out_quant,
            out_dtype=None if out_dtype is None else as_dtype(out_dtype),
            return_indices=as_bool(return_indices, "return_indices"),
        )

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """The output's dtype: `out_dtype`, or else the input's."""
        return self.src.dtype if self.out_dtype is None else self.out_dtype

    @property
    def is_integer(self) -> bool:
        """Whether the layer reads integers and writes integers."""
        return self.src.dtype.kind != "f" and self.result_dtype.kind != "f"


@dataclass(frozen=True)
class Layer:
    """A configuration with its tensors and its windows, every size known: what a hook is given.

    qpool makes these. To try out a rule by hand, make one with `Layer.of`.

    Parameters
    ----------
    src : TensorInfo
        The input.
    config : PoolConfig
        The operation and its window.
    dst : TensorInfo
        The output as the caller described it, with the default quantization filled in.
    indices : TensorInfo or None
        The indices as the caller described them, if any were asked for.
    axes : tuple of Axis
        The windows along each spatial axis, outermost first.
    batch, channels : int
        The sizes of the other two axes.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 5, 5, 8), "int8")
    >>> layer = qpool.runtimes.Layer.of(src, qpool.PoolConfig("avg", 2))
    >>> layer.kernel_cells, layer.output_shape()
    (4, (1, 2, 2, 8))
    """

    src: TensorInfo
    config: PoolConfig
    dst: TensorInfo
    indices: TensorInfo | None
    axes: tuple[Axis, ...]
    batch: int
    channels: int

    @classmethod
    def of(cls, src: TensorInfo, config: PoolConfig, out_quant: QuantParams | None = None) -> Layer:
        """Make a layer with its windows placed as `exact` places them. It is not validated.

        Parameters
        ----------
        src : TensorInfo
            The input, with every size known.
        config : PoolConfig
            The operation and its window.
        out_quant : QuantParams, optional
            The output's scale and zero point. The default is the input's.
        """
        sizes = [size for size in src.shape if size is not None]
        if len(sizes) != len(src.layout):
            raise InputValueError(f"a {src.layout} layer needs all its sizes, not {src.shape}")
        asked = requested_axes(config, tuple(sizes[axis] for axis in spatial_axes(src.layout)))
        axes = tuple(axis.with_standard_shape(config) if axis.stride else axis for axis in asked)
        layout = output_layout(src, config)
        dst = TensorInfo((None,) * len(layout), src.dtype, layout, out_quant or src.quant)
        return cls(src, config, dst, None, axes, sizes[0], sizes[src.layout.index("C")])

    @property
    def op(self) -> str:
        """The operation, with `mean` read as `avg`. `config.op` tells those two apart."""
        return "avg" if self.config.op == "mean" else self.config.op

    @property
    def dtype(self) -> np.dtype[Any]:
        """The input's dtype."""
        return self.src.dtype

    @property
    def is_float(self) -> bool:
        """Whether the input holds floats."""
        return self.dtype.kind == "f"

    @property
    def is_global(self) -> bool:
        """Whether the kernel was given as "global"."""
        return self.config.kernel == "global"

    @property
    def is_adaptive(self) -> bool:
        """Whether the kernel was given as "adaptive"."""
        return self.config.kernel == "adaptive"

    @property
    def plain_config(self) -> PoolConfig | None:
        """The plain pool that has an adaptive layer's windows, or None if no plain pool has.

        A layer that is not adaptive gives its own configuration.
        """
        if not self.is_adaptive:
            return self.config
        axes = [regular for axis in self.axes if (regular := axis.as_regular())]
        if len(axes) < len(self.axes):
            return None
        paddings = tuple(axis.before for axis in axes)
        return PoolConfig(
            self.config.op,
            tuple(axis.kernel for axis in axes),
            stride=tuple(axis.stride for axis in axes),
            padding=paddings if any(paddings) else 0,
            activation=self.config.activation,
        )

    @property
    def channels_last(self) -> bool:
        """Whether the layout ends in C, as NHWC does."""
        return self.src.layout.endswith("C")

    @property
    def kernel(self) -> tuple[int, ...]:
        """The kernel's size along each spatial axis. An adaptive one gives its largest."""
        return tuple(axis.kernel for axis in self.axes)

    @property
    def kernel_cells(self) -> int:
        """The number of taps in a window, those in the padding included."""
        return math.prod(self.kernel)

    @cached_property
    def largest_window(self) -> int:
        """The most input elements that any window holds."""
        return math.prod([max(axis.cells.tolist(), default=0) for axis in self.axes])

    @property
    def plane_cells(self) -> int:
        """The number of input elements in one channel of one image."""
        return math.prod(axis.size for axis in self.axes)

    @property
    def is_padded(self) -> bool:
        """Whether any axis has padding."""
        return any(axis.before or axis.after for axis in self.axes)

    @property
    def has_outputs(self) -> bool:
        """Whether the output has at least one element."""
        return min(self.batch, self.channels, *(axis.count for axis in self.axes)) > 0

    @property
    def requested_axes(self) -> tuple[Axis, ...]:
        """The axes as the configuration states them, before any shape rule."""
        sizes = (self.src.shape[axis] for axis in spatial_axes(self.src.layout))
        return requested_axes(self.config, cast("tuple[int, ...]", tuple(sizes)))

    @property
    def activation_bounds(self) -> tuple[float, float]:
        """The real interval that the fused activation clamps to. An open end is infinite."""
        return activation_bounds(self.config)

    @property
    def scale(self) -> float:
        """The input's scale: the first channel's, or 1 without quantization."""
        return scales_of(self.src.quant)[0]

    @property
    def zero_point(self) -> int:
        """The input's zero point: the first channel's, or 0 without quantization."""
        return zero_points_of(self.src.quant)[0]

    @property
    def out_scale(self) -> float:
        """The output's scale: the first channel's, or 1 without quantization."""
        return scales_of(self.dst.quant)[0]

    @property
    def out_zero_point(self) -> int:
        """The output's zero point: the first channel's, or 0 without quantization."""
        return zero_points_of(self.dst.quant)[0]

    @property
    def rescales(self) -> bool:
        """Whether the output's scale differs from the input's."""
        return scales_of(self.src.quant) != scales_of(self.dst.quant)

    @property
    def requantizes(self) -> bool:
        """Whether the output's scale or zero point differs from the input's."""
        return self.rescales or zero_points_of(self.src.quant) != zero_points_of(self.dst.quant)

    def standard_divisors(self, axis: Axis) -> Ints:
        """Give the divisors that the configuration asks for, one for each of `axis.starts`.

        They count the input elements, and with `count_include_pad` the padding too, but never what
        hangs past the padding. With a `divisor_override`, their product over the axes is that.

        Parameters
        ----------
        axis : Axis
            One of `axes`.
        """
        if (override := self.config.divisor_override) is not None:
            if override == self.kernel_cells:  # as a plain average has them, to compare with one
                return np.full_like(axis.cells, axis.kernel)
            return np.full_like(axis.cells, override if axis.name == self.axes[-1].name else 1)
        if self.config.count_include_pad:
            return axis.taps_within(-axis.before, axis.size + axis.after)
        return axis.cells

    def output_shape(self, layout: str | None = None) -> tuple[int, ...]:
        """Give the output's shape, as the axes count it.

        Parameters
        ----------
        layout : str, optional
            Another order of the axes than the output's own.
        """
        if not layout:
            return self._own_output_shape
        counts = iter([axis.count for axis in self.axes])
        outer = {"N": self.batch, "C": self.channels}
        return tuple([outer[letter] if letter in outer else next(counts) for letter in layout])

    @cached_property
    def _own_output_shape(self) -> tuple[int, ...]:
        return self.output_shape(output_layout(self.src, self.config))


def output_layout(src: TensorInfo, config: PoolConfig) -> str:
    """The input's layout, or NC where the spatial axes are dropped."""
    return src.layout if config.keep_dims else "NC"


def in_layout(spec: LayerSpec, layout: str) -> LayerSpec:
    """The same layer on tensors in another layout, which may make a 1-D one an image of one row."""
    config = spec.config
    if len(layout) > len(spec.src.layout) and config.kernel != "global":
        changes: dict[str, Any] = {}
        for name, identity in _IDENTITY_WINDOW.items():
            value = getattr(config, name)
            if isinstance(value, int | tuple):
                changes[name] = (identity, value) if isinstance(value, int) else (identity, *value)
        config = replace(config, **changes)
    out_quant = on_channels_of(layout, spec.out_quant)
    return replace(spec, src=moved_to(spec.src, layout), config=config, out_quant=out_quant)
