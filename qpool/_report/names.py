"""Short names for a model's layers, which stay distinct."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from qpool._io.text import printable
from qpool.models import PoolingNode

_LONGEST = 24
_GAP = ".."
# What an exporter puts last, after the names that the model's author chose.
_OPERATOR = re.compile(r"(Global)?(Average|Avg|Max|Lp)Pool|(Reduce)?(Mean|Max|Sum)")


def short_names(nodes: Sequence[PoolingNode]) -> list[str]:
    """A name for each node. They are the file's own, unless one of those is long."""
    names = [printable(node.name) or node.operator for node in nodes]
    if any(len(name) > _LONGEST for name in names):
        paths = [_path(name) for name in names]
        users = Counter(part for path in paths for part in set(path))
        names = [_shortened(path, users) for path in paths]
    names = _numbered_where_alike(names, [node.index for node in nodes])
    # Nodes of different subgraphs can share an index too.
    return _numbered_where_alike(names, range(len(nodes)))


def _path(name: str) -> list[str]:
    """The scopes of a name. TensorFlow joins the names of fused operators with semicolons."""
    parts = [part for part in name.partition(";")[0].split("/") if part] or [name]
    if len(parts) > 1 and _OPERATOR.fullmatch(parts[-1]):
        return parts[:-1]
    return parts


def _shortened(path: list[str], users: Counter[str]) -> str:
    """Leaves out the scopes that most layers share, until the name fits."""
    kept = list(range(len(path)))
    while len(kept) > 1 and len(_joined(path, kept)) > _LONGEST:
        kept.remove(max(kept, key=lambda position: users[path[position]]))
    name = _joined(path, kept)
    if len(name) <= _LONGEST:
        return name
    end = (_LONGEST - len(_GAP)) // 2
    return name[:end] + _GAP + name[-end:]


def _joined(path: list[str], kept: list[int]) -> str:
    name = path[kept[0]]
    for position in kept[1:]:
        name += "/" if position - 1 in kept else f"/{_GAP}/"
        name += path[position]
    return name


def _numbered_where_alike(names: list[str], numbers: Sequence[int]) -> list[str]:
    counts = Counter(names)
    return [
        f"{name}#{number}" if counts[name] > 1 else name
        for name, number in zip(names, numbers, strict=True)
    ]
