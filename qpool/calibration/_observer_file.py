"""The `qpool-observer` file: a .npz archive of integer arrays, with no pickle."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._io.arrays import reading
from qpool._io.writing import StrPath, replacing
from qpool.calibration._histogram import INFINITY_BITS, MAX_CHANNELS, Histogram

_FORMAT, _VERSION = "qpool-observer", 2
_KIND = "a saved Observer"
# An observer that has seen no values stores these fields alone.
_HEADER = {"format", "version", "axis", "batches", "omits_nan", "power_of_two"}


class ObserverState(NamedTuple):
    axis: int | None
    batches: int
    histogram: Histogram | None
    omits_nan: bool
    power_of_two: bool


class _Damaged(Exception):
    """The archive opens, but holds what no observer writes."""


def write_observer(path: StrPath, state: ObserverState) -> None:
    fields = state.histogram.state() if state.histogram else {}
    fields["axis"] = np.array([] if state.axis is None else [state.axis], np.int64)
    # An observer that needs nothing of version 2 is saved so that every release opens it.
    if state.omits_nan or state.power_of_two or np.any(fields.get("omitted", 0)):
        version = 2
        fields["omits_nan"] = np.int64(state.omits_nan)
        fields["power_of_two"] = np.int64(state.power_of_two)
    else:
        version = 1
        fields.pop("omitted", None)
    with replacing(path) as file:
        np.savez_compressed(file, format=_FORMAT, version=version, batches=state.batches, **fields)


def read_observer(path: StrPath) -> ObserverState:
    with open(path, "rb") as file, reading(path, _KIND):
        archive = np.lib.npyio.NpzFile(file)
        # Another .npz file may be large, and is left unread.
        names = archive.files if "format" in archive.files else []
        fields = {name: np.asarray(archive[name]) for name in names}
    try:
        if str(fields.get("format")) != _FORMAT:
            raise _Damaged("it lacks the format's name")
        version = _integer(fields, "version", least=1)
        if version > _VERSION:
            raise InputValueError(
                f"{path} has format version {version}, from a newer qpool: upgrade qpool"
            )
        return _state(fields, version)
    except _Damaged as error:
        raise InputValueError(f"{path} is damaged, or is not {_KIND}: {error}") from error


def _state(fields: dict[str, Array], version: int) -> ObserverState:
    axes = _integers(fields, "axis", ndim=1).tolist()
    if len(axes) > 1:
        raise _Damaged(f"it has {len(axes)} channel axes")
    axis = axes[0] if axes else None
    is_empty = set(fields) <= _HEADER
    histogram = None if is_empty else _histogram(fields, axis is not None, version)
    omits_nan = version > 1 and _integer(fields, "omits_nan", least=0) > 0
    power_of_two = version > 1 and _integer(fields, "power_of_two", least=0) > 0
    batches = _integer(fields, "batches", least=0)
    return ObserverState(axis, batches, histogram, omits_nan, power_of_two)


def _histogram(fields: dict[str, Array], per_channel: bool, version: int) -> Histogram:
    """The stored histogram, if counting some finite values could have given it."""
    total = _integer(fields, "total", least=1)
    extents = _integers(fields, "extents", ndim=2)
    paddings = _integers(fields, "paddings", ndim=1)
    places = _integers(fields, "places", ndim=1)
    counts = _integers(fields, "counts", ndim=1)
    omitted = _integers(fields, "omitted", ndim=1) if version > 1 else np.zeros_like(paddings)

    channels = len(paddings)
    most_channels = MAX_CHANNELS if per_channel else 1
    if not 0 < channels <= most_channels:
        raise _Damaged(f"it has {channels} channels")
    if extents.shape != (channels, 2) or len(omitted) != channels or len(places) != len(counts):
        raise _Damaged("the shapes of its arrays contradict each other")
    if any((array < 0).any() for array in (extents, paddings, omitted, places, counts)):
        raise _Damaged("it has a negative count or position")
    if extents.max() >= INFINITY_BITS:
        raise _Damaged("an extreme is not finite")
    if (places >= channels * 2 * Histogram.bins_per_side(per_channel)).any():
        raise _Damaged("it counts values in a bin that does not exist")
    histogram = Histogram.from_state({**fields, "omitted": omitted}, per_channel)
    if not histogram.is_consistent():
        raise _Damaged(f"its counts contradict its extremes, or its total of {total}")
    return histogram


def _integers(fields: dict[str, Array], name: str, ndim: int) -> Array:
    if name not in fields:
        raise _Damaged(f"it lacks the field {name!r}")
    array = fields[name]
    if array.dtype.kind != "i" or array.ndim != ndim:
        raise _Damaged(f"its field {name!r} has dtype {array.dtype} and shape {array.shape}")
    return array


def _integer(fields: dict[str, Array], name: str, least: int) -> int:
    value = int(_integers(fields, name, ndim=0))
    if value < least:
        raise _Damaged(f"it has {name} {value}")
    return value
