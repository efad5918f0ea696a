"""Layouts and output shapes, for both formats."""

from __future__ import annotations

from collections.abc import Collection

from qpool._core.config import PoolConfig
from qpool._core.geometry import requested_axes
from qpool._core.tensor import CHANNELS_FIRST, CHANNELS_LAST, spatial_axes
from qpool.models._problems import Unreadable

Shape = tuple[int | None, ...]


def layout_of(shape: Shape | None, channels_last: bool) -> str:
    """The layout that has this shape's rank."""
    if shape is None:
        raise Unreadable("the rank of its input is not in the file, and cannot be inferred")
    for layout in CHANNELS_LAST if channels_last else CHANNELS_FIRST:
        if len(layout) == len(shape):
            return layout
    raise Unreadable(f"it has a tensor of rank {len(shape)}, and qpool pools ranks 3 to 5")


def layouts_pooled_by(
    axes: Collection[int] | None, shape: Shape | None, layouts: Collection[str]
) -> list[str]:
    """Those of `layouts` in which a reduction may be over exactly the spatial axes.

    Axes or a shape that are unknown (None) rule out no layout.
    """

    def fits(layout: str) -> bool:
        rank = len(layout)
        if shape is not None and len(shape) != rank:
            return False
        if axes is None:
            return True
        return {axis + rank if axis < 0 else axis for axis in axes} == set(spatial_axes(layout))

    return list(filter(fits, layouts))


def pooled_shape(shape: Shape, layout: str, config: PoolConfig) -> tuple[Shape, str]:
    """The output's shape and layout. A size that an invalid window leaves undefined is None."""
    if not config.keep_dims:
        return (shape[0], shape[layout.index("C")]), "NC"
    positions = spatial_axes(layout)
    plane = _pooled_plane(tuple(shape[axis] for axis in positions), config)
    return shape[: positions[0]] + plane + shape[positions[-1] + 1 :], layout


def recorded_shape(shape: Shape, layout: str, recorded: Shape | None) -> tuple[Shape, str]:
    """The output's shape and layout where the window is unknown, and only the file can say."""
    if not recorded:
        pooled = spatial_axes(layout)
        return tuple(None if axis in pooled else size for axis, size in enumerate(shape)), layout
    return recorded, "NC" if len(recorded) == 2 else layout


def has_rank(config: PoolConfig, rank: int) -> bool:
    """Whether every setting that is given per axis has `rank` entries."""
    per_axis = (config.kernel, config.stride, config.padding, config.dilation)
    return all(len(each) == rank for each in per_axis if isinstance(each, tuple))


def _pooled_plane(sizes: Shape, config: PoolConfig) -> Shape:
    if config.kernel == "global":
        return (1,) * len(sizes)
    if not has_rank(config, len(sizes)):
        return (None,) * len(sizes)
    axes = requested_axes(config, tuple(size or 0 for size in sizes))
    plane: list[int | None] = []
    for size, axis in zip(sizes, axes, strict=True):
        if size is None or min(axis.kernel, axis.stride, axis.dilation) < 1:
            plane.append(None)
        else:
            plane.append(max(axis.with_standard_shape(config).count, 0))
    return tuple(plane)
