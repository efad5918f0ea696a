"""`validate` in Arm Compute Library's own terms: its names, its order of arguments, its defaults.

Two defaults are the opposite of `PoolConfig`'s: padding counts, and the stride is 1. Sizes list the
width first. Tensors are `qpool.TensorInfo`, whose shapes list the batch first.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, StrEnum
from typing import Any, TypeVar

from qpool import runtimes
from qpool._core.arguments import as_bool, as_instance, as_int
from qpool._core.config import PoolConfig
from qpool._core.errors import InputTypeError, InputValueError
from qpool._core.status import Problem, Status
from qpool._core.tensor import TensorInfo
from qpool._execution import validation
from qpool._execution.reviewing import ordered_status
from qpool.runtimes import Runtime

__all__ = [
    "DataLayout",
    "DataType",
    "DimensionRoundingType",
    "PadStrideInfo",
    "Padding3D",
    "Pooling3dLayerInfo",
    "PoolingLayerInfo",
    "PoolingType",
    "Size2D",
    "Size3D",
    "validate",
]


class PoolingType(StrEnum):
    """The operation. L2 is the root of the mean square, which qpool calls "rms"."""

    MAX = "max"
    AVG = "avg"
    L2 = "rms"


class DataLayout(StrEnum):
    """The order of a tensor's axes. All but UNKNOWN serve as the layout of a `TensorInfo`."""

    UNKNOWN = "UNKNOWN"
    NCHW = "NCHW"
    NHWC = "NHWC"
    NCDHW = "NCDHW"
    NDHWC = "NDHWC"


class DataType(StrEnum):
    """The data types that qpool has. Each serves wherever a dtype does."""

    QASYMM8 = "QASYMM8"
    QASYMM8_SIGNED = "QASYMM8_SIGNED"
    S16 = "S16"
    QSYMM16 = "QSYMM16"
    U32 = "U32"
    S32 = "S32"
    F16 = "F16"
    F32 = "F32"
    F64 = "F64"


class DimensionRoundingType(StrEnum):
    """How the number of outputs is rounded. CEIL is `ceil_mode`."""

    FLOOR = "floor"
    CEIL = "ceil"


@dataclass
class Size2D:
    """A window's size.

    Parameters
    ----------
    width, height : int, default 0
    """

    width: int = 0
    height: int = 0


@dataclass
class Size3D:
    """A window's size, or its strides.

    Parameters
    ----------
    width, height, depth : int, default 0
    """

    width: int = 0
    height: int = 0
    depth: int = 0


@dataclass(init=False)
class Padding3D:
    """The padding of a 3-D pool.

    Parameters
    ----------
    *sizes, **named : int
        None; `pad_x, pad_y, pad_z`; or `left, right, top, bottom, front, back`.
    """

    left: int
    right: int
    top: int
    bottom: int
    front: int
    back: int

    def __init__(self, *sizes: int, **named: int) -> None:
        sides = ("left", "right", "top", "bottom", "front", "back")
        if len(sizes) + len(named) == len(sides):
            vars(self).update(_arguments("Padding3D", sides, sizes, named))
            return
        names = ("pad_x", "pad_y", "pad_z")
        given = _arguments("Padding3D", names, sizes if sizes or named else (0, 0, 0), named)
        vars(self).update({side: given[names[at // 2]] for at, side in enumerate(sides)})


@dataclass(init=False, repr=False, unsafe_hash=True)
class PadStrideInfo:
    """The strides, the padding and the rounding of a 2-D pool.

    Parameters
    ----------
    *arguments, **named
        `stride_x=1, stride_y=1, pad_x=0, pad_y=0, round=FLOOR`; or all of `stride_x, stride_y,
        pad_left, pad_right, pad_top, pad_bottom, round`.
    """

    _strides: tuple[int, ...]
    _sides: tuple[int, ...]
    _round: DimensionRoundingType

    def __init__(self, *arguments: Any, **named: Any) -> None:
        short = {"stride_x": 1, "stride_y": 1, "pad_x": 0, "pad_y": 0}
        sides = ("pad_left", "pad_right", "pad_top", "pad_bottom")
        if len(arguments) > len(short) + 1 or named.keys() & set(sides):
            names = ("stride_x", "stride_y", *sides, "round")
            given = _arguments("PadStrideInfo", names, arguments, named)
        else:
            defaults = {**short, "round": DimensionRoundingType.FLOOR}
            given = _arguments("PadStrideInfo", tuple(defaults), arguments, named, defaults)
            given |= {side: given[f"pad_{'xxyy'[at]}"] for at, side in enumerate(sides)}
        self._strides = _unsigned(given["stride_x"], given["stride_y"])
        self._sides = _unsigned(*(given[side] for side in sides))
        self._round = _member(given["round"], DimensionRoundingType, "round")

    def __repr__(self) -> str:
        return f"PadStrideInfo{(*self._strides, *self._sides, self._round)}"

    def stride(self) -> tuple[int, ...]:
        """The strides along the width and the height."""
        return self._strides

    def pad_left(self) -> int:
        """The padding before the width."""
        return self._sides[0]

    def pad_right(self) -> int:
        """The padding after the width."""
        return self._sides[1]

    def pad_top(self) -> int:
        """The padding before the height."""
        return self._sides[2]

    def pad_bottom(self) -> int:
        """The padding after the height."""
        return self._sides[3]

    def round(self) -> DimensionRoundingType:
        """How the number of outputs is rounded."""
        return self._round


@dataclass(init=False)
class PoolingLayerInfo:
    """The description of a `NEPoolingLayer`. Each parameter is a field, which may be set.

    `PoolingLayerInfo(pool_type, data_layout)` is a global pool, and sets `is_global_pooling`.

    Parameters
    ----------
    pool_type : PoolingType
    pool_size : int or Size2D
    data_layout : DataLayout
        The input's own, or UNKNOWN.
    pad_stride_info : PadStrideInfo, optional
        The default has strides of 1 and no padding.
    exclude_padding : bool, default False
    fp_mixed_precision : bool, default False
    use_inf_as_limit : bool, default True
    use_kernel_indices : bool, default False
        Of the last three, only this one changes a verdict. `config` has none of them.

    Examples
    --------
    >>> from qpool import acl
    >>> steps = acl.PadStrideInfo(2, 1, 1, 0)
    >>> size, layout = acl.Size2D(3, 2), acl.DataLayout.NHWC
    >>> acl.PoolingLayerInfo(acl.PoolingType.AVG, size, layout, steps).config
    PoolConfig('avg', (2, 3), stride=(1, 2), padding=((0, 0), (1, 1)), count_include_pad=True)
    """

    pool_type: PoolingType
    pool_size: Size2D
    data_layout: DataLayout
    pad_stride_info: PadStrideInfo
    exclude_padding: bool
    is_global_pooling: bool
    fp_mixed_precision: bool
    use_inf_as_limit: bool
    use_kernel_indices: bool

    def __init__(
        self,
        pool_type: PoolingType | None = None,
        pool_size: int | Size2D | DataLayout | None = None,
        data_layout: DataLayout | None = None,
        pad_stride_info: PadStrideInfo | None = None,
        exclude_padding: bool = False,
        fp_mixed_precision: bool = False,
        use_inf_as_limit: bool = True,
        use_kernel_indices: bool = False,
    ) -> None:
        if isinstance(pool_size, DataLayout) and data_layout is None:
            pool_size, data_layout = None, pool_size
        if pool_type is not None and data_layout is None:
            raise InputTypeError("PoolingLayerInfo needs a data_layout")
        self.is_global_pooling = pool_type is not None and pool_size is None
        self.pool_type = _member(pool_type or PoolingType.MAX, PoolingType, "pool_type")
        self.pool_size = _size(pool_size, Size2D, 2)
        self.data_layout = _member(data_layout or DataLayout.UNKNOWN, DataLayout, "data_layout")
        self.pad_stride_info = PadStrideInfo() if pad_stride_info is None else pad_stride_info
        self.exclude_padding, self.fp_mixed_precision = exclude_padding, fp_mixed_precision
        self.use_inf_as_limit, self.use_kernel_indices = use_inf_as_limit, use_kernel_indices

    @property
    def config(self) -> PoolConfig:
        """The same pool, for `qpool.pool` and all other functions."""
        steps = as_instance(self.pad_stride_info, PadStrideInfo, "pad_stride_info")
        size = as_instance(self.pool_size, Size2D, "pool_size")
        sides = steps.pad_top(), steps.pad_bottom(), steps.pad_left(), steps.pad_right()
        return _config(self, (size.height, size.width), steps.stride()[::-1], sides, steps.round())


@dataclass(init=False)
class Pooling3dLayerInfo:
    """The description of a `NEPooling3dLayer`. Each parameter is a field, which may be set.

    `Pooling3dLayerInfo(pool_type)` is a global pool, and sets `is_global_pooling`.

    Parameters
    ----------
    pool_type : PoolingType
    pool_size : int or Size3D
    stride : Size3D, default Size3D(1, 1, 1)
    padding : Padding3D, optional
    exclude_padding : bool, default False
    fp_mixed_precision : bool, default False
    round_type : DimensionRoundingType, default FLOOR

    Examples
    --------
    >>> from qpool import acl
    >>> acl.Pooling3dLayerInfo(acl.PoolingType.MAX, acl.Size3D(3, 2, 1)).config.kernel
    (1, 2, 3)
    """

    pool_type: PoolingType
    pool_size: Size3D
    stride: Size3D
    padding: Padding3D
    exclude_padding: bool
    is_global_pooling: bool
    fp_mixed_precision: bool
    round_type: DimensionRoundingType

    def __init__(
        self,
        pool_type: PoolingType | None = None,
        pool_size: int | Size3D | None = None,
        stride: Size3D | None = None,
        padding: Padding3D | None = None,
        exclude_padding: bool = False,
        fp_mixed_precision: bool = False,
        round_type: DimensionRoundingType = DimensionRoundingType.FLOOR,
    ) -> None:
        self.is_global_pooling = pool_type is not None and pool_size is None
        self.pool_type = _member(pool_type or PoolingType.MAX, PoolingType, "pool_type")
        self.pool_size = _size(pool_size, Size3D, 3)
        self.stride = _size(1 if stride is None and pool_type else stride, Size3D, 3)
        self.padding = Padding3D() if padding is None else padding
        self.exclude_padding, self.fp_mixed_precision = exclude_padding, fp_mixed_precision
        self.round_type = round_type

    @property
    def config(self) -> PoolConfig:
        """The same pool, for `qpool.pool` and all other functions."""
        size, stride = (
            as_instance(each, Size3D, "a size") for each in (self.pool_size, self.stride)
        )
        pad = as_instance(self.padding, Padding3D, "padding")
        return _config(
            self,
            (size.depth, size.height, size.width),
            (stride.depth, stride.height, stride.width),
            (pad.front, pad.back, pad.top, pad.bottom, pad.left, pad.right),
            self.round_type,
        )


def validate(
    input: TensorInfo,
    output: TensorInfo | None,
    pool_info: PoolingLayerInfo | Pooling3dLayerInfo,
    indices: TensorInfo | None = None,
    runtime: str | Runtime = "acl",
) -> Status:
    """Answer as `NEPoolingLayer::validate` or `NEPooling3dLayer::validate` does, with every fault.

    Parameters
    ----------
    input : TensorInfo
    output : TensorInfo or None
        None stands for the output that the library would infer.
    pool_info : PoolingLayerInfo or Pooling3dLayerInfo
    indices : TensorInfo, optional
        The positions of the maxima.
    runtime : str or Runtime, default "acl"
        The library's version and processor, such as "acl-sve2" or "acl-25.02".

    Returns
    -------
    Status
        Its `accepted` is the library's verdict. It is false, too, for a layer that then crashes.

    Examples
    --------
    >>> from qpool import acl
    >>> src = qpool.TensorInfo((1, 56, 56, 64), "QASYMM8", quant=qpool.QuantParams(0.1, 128))
    >>> steps = acl.PadStrideInfo(1, 1, 1, 1)
    >>> info = acl.PoolingLayerInfo(acl.PoolingType.AVG, 3, acl.DataLayout.NHWC, steps)
    >>> [problem.code for problem in acl.validate(src, None, info).problems]
    ['counted-padding']
    >>> info.exclude_padding = True
    >>> bool(acl.validate(src, None, info))
    True
    """
    layout = as_instance(input, TensorInfo, "input").layout
    if isinstance(pool_info, Pooling3dLayerInfo):
        is_suited = len(layout) == len("NDHWC")
    else:
        stated = as_instance(pool_info, PoolingLayerInfo, "pool_info").data_layout
        is_suited = len(layout) == len("NHWC") and stated in (layout, DataLayout.UNKNOWN)
    if not is_suited:
        raise InputValueError(f"pool_info is not for the layout {layout}, which the input has")
    status = validation.validate(
        input, pool_info.config, dst=output, indices=indices, runtime=runtime
    )
    if indices and isinstance(pool_info, PoolingLayerInfo) and pool_info.use_kernel_indices:
        return _with_kernel_indices(status, layout, runtimes.get(runtime))
    return status


def _with_kernel_indices(status: Status, layout: str, runtime: Runtime) -> Status:
    """Indices within the window need NHWC, and no 2x2 kernel."""
    if layout != "NHWC" or runtime.name == "acl-20.08":
        message = f"{runtime.name} has no use_kernel_indices for {layout}"
        refusal = Problem("not-expressible", message, "Use NHWC, and a recent version.")
        return ordered_status([refusal, *status.problems], accepted=False)
    lifted = ("indices-kernel", "indices-wrong")
    rest = replace(status, problems=tuple(p for p in status.problems if p.code not in lifted))
    return replace(rest, accepted=status.accepted or bool(rest))


def _config(
    info: PoolingLayerInfo | Pooling3dLayerInfo,
    kernel: tuple[int, ...],
    stride: tuple[int, ...],
    sides: tuple[int, ...],
    rounding: DimensionRoundingType,
) -> PoolConfig:
    op = _member(info.pool_type, PoolingType, "pool_type").value
    is_counted = not as_bool(info.exclude_padding, "exclude_padding")
    if info.is_global_pooling:
        if any(sides):
            raise InputValueError("qpool has no global pool with padding: give its size")
        return PoolConfig(op, "global", count_include_pad=is_counted)
    sides = _unsigned(*sides)
    return PoolConfig(
        op,
        _unsigned(*kernel),
        stride=_unsigned(*stride),
        padding=tuple(zip(sides[::2], sides[1::2], strict=True)),
        ceil_mode=_member(rounding, DimensionRoundingType, "round") is DimensionRoundingType.CEIL,
        count_include_pad=is_counted,
    )


_Enum = TypeVar("_Enum", bound=Enum)
_Size = TypeVar("_Size", Size2D, Size3D)


def _member(value: object, kind: type[_Enum], what: str) -> _Enum:
    if value not in list(kind):
        raise InputTypeError(f"{what} must be a {kind.__name__}, not {value!r}")
    return kind(value)


def _size(value: Any, kind: type[_Size], rank: int) -> _Size:
    return (
        value if isinstance(value, kind) else kind(*_unsigned(0 if value is None else value) * rank)
    )


def _unsigned(*values: Any) -> tuple[int, ...]:
    sizes = tuple(as_int(value, "a size") for value in values)
    if min(sizes) < 0:
        raise InputValueError(f"the library's sizes are unsigned, and one is {min(sizes)}")
    return sizes


def _arguments(
    kind: str,
    names: tuple[str, ...],
    positional: tuple[Any, ...],
    named: dict[str, Any],
    defaults: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The arguments of one of a constructor's overloads, by name."""
    given = {**(defaults or {}), **dict(zip(names, positional, strict=False)), **named}
    is_repeated = not named.keys().isdisjoint(names[: len(positional)])
    if given.keys() != set(names) or len(positional) > len(names) or is_repeated:
        raise InputTypeError(f"this form of {kind} takes {', '.join(names)}")
    return given
