"""An audit as one self-contained page."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import qpool
from qpool import AuditReport, LayerAudit
from qpool._files.text import printable
from qpool._report import wording


class _Bar(NamedTuple):
    """The shares of a target's outputs that lie below and above the baseline's."""

    target: str
    far_low: float
    low: float
    high: float
    far_high: float


def _bar(target: str, differences: Mapping[int, float]) -> _Bar:
    far_low = sum(share for steps, share in differences.items() if steps < -1)
    far_high = sum(share for steps, share in differences.items() if steps > 1)
    return _Bar(target, far_low, differences.get(-1, 0), differences.get(1, 0), far_high)


def render(audit: AuditReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("audit.html")
    return template.render(audit=audit, words=wording, plot=_plot, version=qpool.__version__)


def _plot(layer: LayerAudit) -> str | None:
    findings = layer.findings.values()
    bars = tuple(_bar(each.target, each.differences) for each in findings if each.differing)
    return _drawn(bars, layer.baseline) if bars else None


@cache
def _drawn(bars: tuple[_Bar, ...], baseline: str) -> str:
    """A data URL. Lower outputs go left of zero and higher ones right, so a bias shows."""
    targets, far_low, low, high, far_high = zip(*bars, strict=True)
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    zeros = [0] * len(bars)
    # Each part: its label, its colour, its side of zero, its shares, and those that lie within it.
    parts = (
        ("2 or more lower", "#08519c", -1, far_low, low),
        ("1 lower", "#6baed6", -1, low, zeros),
        ("1 higher", "#fd9e4d", 1, high, zeros),
        ("2 or more higher", "#b43c02", 1, far_high, high),
    )
    for label, colour, side, shares, inner in parts:
        if any(shares):
            widths = [side * share for share in shares]
            starts = [side * share for share in inner]
            axes.barh(targets, widths, height=0.65, left=starts, color=colour, label=label)
    reach = 1.05 * max(map(abs, axes.get_xlim()))
    percent = PercentFormatter(1)
    percent.set_axis(axes.xaxis)
    axes.xaxis.set_major_formatter(lambda share, _: percent.format_pct(abs(share), 2 * reach))
    axes.set(xlim=(-reach, reach), xlabel=f"share of outputs, against {baseline}")
    axes.axvline(0, color="0.2", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(parts), frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
