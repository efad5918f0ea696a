"""Writes the manual's tables and figures from the code: `python docs/generate.py`.

A table stands in its page after a line `<!-- generated: NAME -->`, so that the page reads whole in
the repository too. A test checks that the tables are current.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import qpool
from qpool import PoolConfig, QuantParams, TensorInfo
from qpool._core import codes

DOCS = Path(__file__).parent
PAGES = [DOCS / "reference/runtimes.md", DOCS / "reference/problems.md"]
LIBRARIES = sorted(DOCS.glob("reference/libraries/*.md"))
OPS = ("max", "avg", "mean", "sum", "l2", "rms")
Rows = Iterator[Sequence[str]]  # the first is the header


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page_of(runtime: str) -> Path:
    """The library's page whose name is the longest start of the runtime's."""
    return max((p for p in LIBRARIES if runtime.startswith(p.stem)), key=lambda p: len(p.stem))


def built_in() -> list[qpool.runtimes.Runtime]:
    return [each for each in qpool.runtimes.select("all") if each.name != "exact"]


def devices() -> Rows:
    yield "if you have", "use", "note"
    for device in qpool.runtimes.devices():
        yield device.description, quoted(device.runtimes) or "none", device.note


def runtimes() -> Rows:
    yield "name", "version", "processor", "group"
    yield "[`exact`](../explanation/semantics.md)", "qpool's own", "any", ""
    for each in built_in():
        link = f"[`{each.name}`](libraries/{page_of(each.name).name})"
        yield link, each.version, each.processor, quoted(each.device_groups)


def runs(name: str, op: str, dtype: str, layout: str) -> bool:
    """Whether some small layer of this kind is free of errors."""
    kernels = ["global"] if op == "mean" else [2, "global"]
    quants = [None] if dtype.startswith("float") else [None, QuantParams(1, 0)]
    sources = (TensorInfo((2,) * len(layout), dtype, layout, quant) for quant in quants)
    layers = itertools.product(sources, (PoolConfig(op, kernel) for kernel in kernels))
    return any(qpool.validate(*layer, runtime=name) for layer in layers)


def capabilities() -> Rows:
    yield "runtimes", "ops and dtypes", "layouts", "indices", "lacks"
    exact, alike = qpool.runtimes.get("exact"), defaultdict(list)
    for each in built_in():
        kinds = itertools.product(OPS, exact.dtypes, exact.layouts)
        working = [kind for kind in kinds if runs(each.name, *kind)]
        ops_by_dtypes = defaultdict(list)
        for op, own in itertools.groupby(working, lambda kind: kind[0]):
            ops_by_dtypes[", ".join(dict.fromkeys(dtype for _, dtype, _ in own))].append(op)
        takes = ". ".join(f"{quoted(ops)}: {dtypes}" for dtypes, ops in ops_by_dtypes.items())
        layouts = ", ".join(sorted({layout for _, _, layout in working}))
        indices = "none" if "indices" in each.lacks else each.index_dtype
        lacks = ", ".join(feature for feature in each.lacks if feature != "indices")
        alike[takes, layouts, indices, lacks].append(each.name)
    yield from ((quoted(names), *facts) for facts, names in alike.items())


def meanings(of_codes: dict[str, str]) -> Rows:
    yield "code", "meaning"
    yield from ((f"`{code}`", meaning) for code, meaning in of_codes.items())


def defects() -> Rows:
    yield "code", "what happens", "in"
    # The tests hold each page's defects to the codes that its runtimes report.
    listed = {p: p.read_text().split("\n## Defects\n")[1].split("\n## ")[0] for p in LIBRARIES}
    for code, meaning in codes.DEFECTS.items():
        pages = (p for p, text in listed.items() if re.search(rf"^\|[^|]*`{code}`", text, re.M))
        links = ", ".join(f"[{p.stem}](libraries/{p.name}#defects)" for p in pages)
        yield f"`{code}`", meaning, links


TABLES = {
    **{table.__name__: table for table in (devices, runtimes, capabilities, defects)},
    "in_the_request": lambda: meanings(codes.IN_THE_REQUEST),
    "refusals": lambda: meanings(codes.REFUSALS),
}


def with_current_tables(text: str) -> str:
    def table(found: re.Match[str]) -> str:
        header, *rows = TABLES[found[2]]()
        lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        return f"{found[1]}\n{''.join(lines)}\n{found[3]}"

    return re.sub(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", table, text, flags=re.S)


def draw_windows() -> Figure:
    x = np.uint8([10, 20, 30, 40, 50])
    figure = Figure((7, 2.2), layout="constrained")
    axes = figure.subplots()
    for place, value in enumerate(["pad", *x, "pad"]):
        colour = "0.93" if value == "pad" else "#cfe2f7"
        axes.add_patch(Rectangle((place, 0), 1, 1, facecolor=colour, edgecolor="0.4"))
        axes.text(place + 0.5, 0.5, value, ha="center", va="center")
    for row in (1, 2, 3):
        axes.plot([2 * row - 1.9, 2 * row + 0.9], [-0.6 * row] * 2, linewidth=5, color="C0")
    for column, counted in ((8.3, False), (10.6, True)):
        config = PoolConfig("avg", 3, stride=2, padding=1, count_include_pad=counted)
        title = "with padding\ncounted" if counted else "average"
        axes.text(column, 0.5, title, ha="center", va="center")
        for row, y in enumerate(qpool.pool(x.reshape(1, -1, 1), config, layout="NWC").flat, 1):
            axes.text(column, -0.6 * row, y, ha="center", va="center")
    axes.set(xlim=(-0.1, 11.8), ylim=(-2.2, 1.2))
    axes.set_axis_off()
    return figure


def draw_rounding() -> Figure:
    sums = np.arange(-10, 11)
    x = np.zeros((1, 2, 2, len(sums)), np.int8)
    x[0, 0, 0] = sums
    figure = Figure((7, 4), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, name in zip(panels.flat, ("exact", "tflite", "acl", "mnn"), strict=True):
        y = qpool.avg_pool(x, 2, quant=QuantParams(1.0), runtime=name).ravel()
        axes.bar(sums, y - sums / 4, color=np.where(sums % 4 == 2, "C1", "C0"))
        axes.axhline(0, color="0.4", linewidth=0.8)
        axes.set_title(name, fontfamily="monospace")
    figure.supxlabel("window sum (ties in orange)", fontsize="medium")
    figure.supylabel("output less the real average, in LSBs", fontsize="medium")
    return figure


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text()))
    draw_windows().savefig(DOCS / "explanation/windows.png", dpi=130)
    draw_rounding().savefig(DOCS / "explanation/rounding.png", dpi=130)
