"""Where each node stood in the file, which inlining and sorting would otherwise lose."""

from __future__ import annotations

import json
from collections.abc import Iterable

import onnx_ir as ir

from qpool.models._node import NodeLocation
from qpool.models._onnx.graph import subgraphs_of

Place = tuple[int | str, ...]

# The inliner copies a call's metadata to the nodes that replace it, ahead of their own. With a key
# for each function, a node so collects the places of all the calls that led to it.
PLACE_KEY = "qpool.place."
INDEX_KEY = "qpool.index"
TURN_KEY = "qpool.turn"


def mark_places(model: ir.Model) -> None:
    """Record each node's place in the main graph or in its function. This precedes inlining."""
    _mark(model.graph, f"{PLACE_KEY}main", ())
    for number, function in enumerate(model.functions.values()):
        _mark(function, f"{PLACE_KEY}{number}", (function.name,))


def mark_indices(model: ir.Model) -> None:
    """Record the order of the nodes. This follows inlining, and precedes sorting."""
    for turn, node in enumerate(model.graph.all_nodes()):
        node.meta[TURN_KEY] = turn
    for graph in model.graphs():
        for index, node in enumerate(graph):
            node.meta[INDEX_KEY] = index


def index_of(node: ir.Node) -> int:
    """A node's position in its own graph, once local functions are inlined."""
    return int(node.meta[INDEX_KEY])


def turn_of(node: ir.Node) -> int:
    """A node's position among those of all graphs, where a subgraph's follow the node it is in."""
    return int(node.meta[TURN_KEY])


def place_of(node: ir.Node) -> Place:
    """The way to a node's graph or function in the file, and then its position there."""
    parts = (part for key, part in node.metadata_props.items() if key.startswith(PLACE_KEY))
    return tuple(step for part in parts for step in json.loads(part))


def location_of(nodes: Iterable[ir.Node]) -> NodeLocation:
    """The innermost graph that holds all the nodes, and the operators there that hold them."""
    places = [place_of(node) for node in nodes]
    graph = places[0][:-1]
    while not all(place[:-1][: len(graph)] == graph for place in places):
        graph = graph[:-2]  # a step inward is a position and a name
    return NodeLocation(graph, tuple(sorted({int(place[len(graph)]) for place in places})))


def _mark(nodes: Iterable[ir.Node], key: str, way: Place) -> None:
    for position, node in enumerate(nodes):
        node.metadata_props.clear()
        node.metadata_props[key] = json.dumps([*way, position])
        for attribute, subgraph in subgraphs_of(node):
            _mark(subgraph, key, (*way, position, attribute))
