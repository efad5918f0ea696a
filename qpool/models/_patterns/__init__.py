"""Finds the pools of a `Graph`, with one list of patterns for every format.

A *start* takes a node, and returns the `Match` that begins there, or None. Each *neighbour* then
gets that match in turn, and may grow it. One that applies in part raises `Mismatch` with the
reason, which becomes a note on the node.
"""

from __future__ import annotations

from qpool._core.graph import Graph, Node
from qpool.models._node import ModelSurvey
from qpool.models._patterns import neighbours, pools, quantization
from qpool.models._patterns.channels import channel_axes
from qpool.models._patterns.match import Match, Mismatch

STARTS = (pools.pool_operator, pools.reductions, pools.gathered_windows, pools.opaque_operator)
# A pad may stand on either side of a transpose, and the transposes outside the quantization.
NEIGHBOURS = (
    *(neighbours.flattening, neighbours.pad, neighbours.transposes, neighbours.pad),
    *(quantization.dequantize_and_quantize, neighbours.transposes, quantization.other_quantization),
)


def find_pools(graph: Graph) -> ModelSurvey:
    """The pooling nodes of a graph, in the file's order."""
    channels = channel_axes(graph)
    matches, other_reductions = [], 0
    taken: set[Node] = set()
    for node in graph.nodes:
        if node in taken:
            continue
        match = next(filter(None, (start(graph, node, channels) for start in STARTS)), None)
        if match is None:
            other_reductions += node.kind == "reduce"
            continue
        taken.update(match.nodes)
        _grow(match)
        matches.append(match)
    matches.sort(key=lambda match: match.anchor.place[0])
    nodes = tuple(match.described() for match in matches)
    return ModelSurvey(graph.format, nodes, other_reductions, graph)


def _grow(match: Match) -> None:
    reasons = []
    for neighbour in NEIGHBOURS:
        try:
            neighbour(match)
        except Mismatch as reason:
            reasons.append(str(reason))
    match.notes += dict.fromkeys(reasons)
