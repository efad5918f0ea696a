"""An audit as one self-contained page."""

from __future__ import annotations

import base64
import io
from functools import cache

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import qpool
from qpool._accuracy.audit import Audit, LayerAudit
from qpool._accuracy.tables import printable
from qpool._report import wording

# Each bar's parts: a label, the differences that it gathers, and a colour.
_PARTS = (
    ("2 or more lower", range(-(2**33), -1), "#08519c"),
    ("1 lower", range(-1, 0), "#6baed6"),
    ("1 higher", range(1, 2), "#fd9e4d"),
    ("2 or more higher", range(2, 2**33), "#b43c02"),
)


def render(audit: Audit) -> str:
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
    bars = tuple(
        (
            finding.target,
            *(sum(v for k, v in finding.errors.items() if k in r) for _, r, _ in _PARTS),
        )
        for finding in layer.findings
        if finding.differing
    )
    return _drawn(bars, layer.baseline) if bars else None


@cache
def _drawn(bars: tuple[tuple[str | float, ...], ...], baseline: str) -> str:
    """A data URL. Lower outputs go left of zero and higher ones right, so a bias shows."""
    targets, far_low, low, high, far_high = zip(*bars, strict=True)
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    zeros = [0] * len(bars)
    for (label, steps, colour), shares, inner in zip(
        _PARTS, (far_low, low, high, far_high), (low, zeros, zeros, high), strict=True
    ):
        side = 1 if steps.start > 0 else -1
        if any(shares):
            widths, starts = ([side * share for share in each] for each in (shares, inner))
            axes.barh(targets, widths, 0.65, starts, color=colour, label=label)
    reach = 1.05 * max(map(abs, axes.get_xlim()))
    percent = PercentFormatter(1)
    percent.set_axis(axes.xaxis)
    axes.xaxis.set_major_formatter(lambda share, _: percent.format_pct(abs(share), 2 * reach))
    axes.set(xlim=(-reach, reach), xlabel=f"share of outputs, against {baseline}")
    axes.axvline(0, color="0.2", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_PARTS), frameon=False)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
