"""Plots of results. It is imported on demand, as matplotlib is an extra."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._io.writing import StrPath, replacing

_DPI = 120


class Plot(Figure):
    """A figure that shows in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=_DPI)
        return image.getvalue()

    def saved(self, path: StrPath | None) -> Plot:
        if path is not None:
            kind, kinds = Path(path).suffix[1:].lower(), self.canvas.get_supported_filetypes()
            if kind not in kinds:
                raise InputValueError(f"{path} would hold a plot: end its name in .png or .svg")
            with replacing(path) as file:
                self.savefig(file, format=kind, dpi=_DPI)
        return self


def ranges_plot(
    ranges: Mapping[str, tuple[float, float]], data: tuple[Array, Array] | None, label: str
) -> Plot:
    """Real ranges, under a histogram if there is `data`: its edges and its counts."""
    figure = Plot(figsize=(8, 5 if data else 2), layout="constrained")
    heights = (3, 1) if data else (1,)
    *above, bars = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[
        :, 0
    ]
    if data:
        above[0].stairs(data[1], data[0], fill=True, color="0.7")
        above[0].set(yscale="log", ylabel="values", ylim=(0.5, None))
    for row, (name, (low, high)) in enumerate(ranges.items()):
        bars.barh(name, high - low, 0.5, low, color=f"C{row}")
        for end in (low, high) if data else ():
            above[0].axvline(end, color=f"C{row}", linewidth=1)
    bars.invert_yaxis()
    bars.use_sticky_edges = False
    bars.set_xlabel(label)
    return figure


def bars_plot(names: list[str], columns: Mapping[str, list[float]]) -> Plot:
    """A panel for each column, with a bar for each name."""
    height = 1 + 0.4 * len(names)
    figure = Plot(figsize=(9, height), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for panel, (title, values) in zip(panels, columns.items(), strict=True):
        bars = panel.barh(range(len(names)), np.nan_to_num(values, posinf=0, neginf=0), 0.6)
        panel.bar_label(bars, [f"{value:.3g}" for value in values], padding=2)
        panel.set_xlabel(title)
        panel.margins(x=0.25)
    panels[0].set_yticks(range(len(names)), names, parse_math=False)
    panels[0].invert_yaxis()
    return figure
