"""The plot of `qpool calibrate`. It is imported on demand, as matplotlib is an extra."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from qpool._io.writing import replacing
from qpool.calibration import MethodScore, Observer

_BINS = 200


def plot_ranges(path: Path, observer: Observer, results: Mapping[str, MethodScore]) -> None:
    low = min(result.low for result in results.values())
    high = max(result.high for result in results.values())
    edges = np.linspace(low, high, _BINS + 1)
    counts = observer.histogram(edges)

    figure = Figure(figsize=(8, 5), layout="constrained")
    histogram, ranges = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    histogram.stairs(counts, edges, fill=True, color="0.7")
    histogram.set(yscale="log", ylabel="values", ylim=(0.5, None))
    for row, (method, result) in enumerate(results.items()):
        label = f"{method}, {result.sqnr_db:.1f} dB"
        ranges.barh(label, result.high - result.low, 0.5, result.low, color=f"C{row}")
        for end in (result.low, result.high):
            histogram.axvline(end, color=f"C{row}", linewidth=1)
    ranges.invert_yaxis()
    ranges.use_sticky_edges = False
    is_per_channel = observer.axis is not None
    ranges.set_xlabel("real value (the widest channel's range)" if is_per_channel else "real value")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
