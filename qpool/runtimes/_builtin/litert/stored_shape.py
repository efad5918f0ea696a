"""For kernels that take the output's shape from their caller, and do not check it."""

from __future__ import annotations

from dataclasses import replace

from qpool.runtimes import Axis, Layer, Problems, Runtime, checks, defects

_LETTERS = {"height": "H", "width": "W"}


def natural_shape(layer: Layer, axis: Axis) -> Axis:
    """The windows that a converter would count: none, if they make no sense or do not fit."""
    if min(axis.kernel, axis.stride) < 1:
        return replace(axis, count=0)
    placed = axis.with_standard_shape(layer.config)
    return replace(placed, count=max(placed.count, 0))


def trusted_shape(layer: Layer, axis: Axis) -> Axis:
    """As many windows as the output was described with. The padding is the natural shape's."""
    placed, stored = natural_shape(layer, axis), stored_size(layer, axis)
    if stored is None or min(axis.kernel, axis.stride) < 1:
        return placed
    return replace(placed, count=max(stored, 0))


def stored_size(layer: Layer, axis: Axis) -> int | None:
    """The size that the output was described with along an axis, if any."""
    sizes = dict(zip(layer.dst.layout, layer.dst.shape, strict=False))
    return sizes.get(_LETTERS.get(axis.name, ""))


def trusted_shape_defects(runtime: Runtime, layer: Layer) -> Problems:
    """What goes wrong when nothing checks the window or the described output."""
    malformed = list(checks.at_least_one(layer, "kernel", "stride"))
    if malformed:
        yield from malformed
        return
    yield from checks.destination_matches(layer)  # another batch, or other channels
    outcome = f"{runtime.name} leaves it unwritten, or writes the lowest value"
    yield from defects.empty_windows(layer, outcome)
    if layer.is_global:
        return
    for axis, requested in zip(layer.axes, layer.requested_axes, strict=True):
        natural = natural_shape(layer, requested).count
        if axis.count != natural:
            yield defects.warning(
                "shape-trusted",
                f"{runtime.name} computes {axis.count} outputs along the {axis.name}, as dst "
                f"says, where the layer gives {natural}",
                "Use the shape from qpool.output_info().",
            )
