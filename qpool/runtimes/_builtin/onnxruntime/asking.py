"""Asks the installed ONNX Runtime what its optimizer makes of a model's pools.

A copy of the model, with a tag on each pool and zeros for its weights, is loaded in a child
process, since a load can abort. The tags are then looked up in the graphs that the sessions save.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from qpool import models
from qpool.models import Graph, Node, PoolingNode

_SESSIONS = ("unoptimized", "x86", "arm")  # `child.py` has their options
_MOST_SECONDS = 120
_ADDED_CAST = "InsertedPrecisionFreeCast_"  # round a float16 operator that runs in float32
_TAG = re.compile(r"qpool(\d+)tag")

Place = tuple[int | str, ...]


class Answer(NamedTuple):
    """What one kind of session makes of a model. Nodes go by their places in the model's file."""

    version: str
    pools: Mapping[Place, PoolingNode]  # as the optimized graph has them, if it has them at all
    error: str | None = None  # why it does not load the model
    blamed: frozenset[Place] = frozenset()  # the nodes that the error names


class NotAsked(Exception):
    """ONNX Runtime gave no answer. The message says why."""


def ask(graph: Graph) -> Mapping[str, Answer]:
    """An answer for each kind of session."""
    if importlib.util.find_spec("onnxruntime") is None:
        raise NotAsked("it is not installed")
    answers = _answers(_Question(graph), tuple(sys.path))
    if isinstance(answers, str):
        raise NotAsked(answers)
    return answers


class _Question:
    """A graph, which equals another of the same file."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.content = graph, graph.attributes["weightless"]

    def __hash__(self) -> int:
        return hash(self.content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Question) and self.content == other.content


@lru_cache(maxsize=4)  # every pool and every build asks about the same model
def _answers(question: _Question, import_path: tuple[str, ...]) -> dict[str, Answer] | str:
    graph, answers = question.graph, {}
    pools_in = cache(partial(_pools_in, graph=graph))  # two sessions often make the same model
    with tempfile.TemporaryDirectory(prefix="qpool-") as name:
        folder = Path(name)
        (folder / "model.onnx").write_bytes(_tagged(graph))
        with (folder / "zeros").open("wb") as zeros:
            zeros.truncate(graph.attributes["zeros_size"])
        while sessions := [session for session in _SESSIONS if session not in answers]:
            try:
                version, errors = _load_in_child(folder, sessions, import_path)
            except NotAsked as why:
                return str(why)
            for session, error in zip(sessions, errors, strict=False):
                if error is None:
                    optimized = (folder / f"{session}.onnx").read_bytes()
                    answers[session] = Answer(version, pools_in(optimized))
                else:
                    answers[session] = _failure(version, error.replace(str(folder), "."), graph)
    return answers


def _load_in_child(
    folder: Path, sessions: list[str], import_path: tuple[str, ...]
) -> tuple[str, list[str | None]]:
    """The version, and each session's error or None, as far as the one that kills the process."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("child.py")), *sessions]
    path = os.pathsep.join(map(os.path.abspath, import_path))
    try:
        child = subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_MOST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        is_slow = isinstance(error, subprocess.TimeoutExpired)
        raise NotAsked(f"it took over {_MOST_SECONDS} s" if is_slow else str(error)) from error
    log = folder / "answers.jsonl"
    if not log.exists():
        raise NotAsked("it cannot be imported")
    version, *errors = map(json.loads, log.read_text("utf-8").splitlines())
    log.unlink()
    if len(errors) < len(sessions):
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        errors.append(
            f"the process dies while it loads the model ({last_words or child.returncode})"
        )
    return version, errors


def _failure(version: str, error: str, graph: Graph) -> Answer:
    def node_of(tag: re.Match[str]) -> Node:
        return graph.nodes[int(tag[1]) % len(graph.nodes)]

    blamed = frozenset(node_of(tag).place for tag in _TAG.finditer(error))
    message = " ".join(_TAG.sub(lambda tag: node_of(tag).name, error).split())
    return Answer(version, {}, re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", message), blamed)


def _tagged(graph: Graph) -> bytes:
    """The model with each node's number as its name, and a pool's also wherever a rewrite looks."""
    import onnx

    model = onnx.ModelProto.FromString(graph.attributes["weightless"])
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    own_copies = set()
    new_names: dict[Place, tuple[Any, dict[str, str]]] = {}
    for number, node in enumerate(graph.nodes):
        is_pool = node.kind in ("pool", "reduce")
        if not is_pool and len(node.place) > 1:
            continue
        body = model.graph
        for position, way in zip(node.place[:-1:2], node.place[1::2], strict=True):
            holder = body.node[position]
            called = functions.get((holder.domain, holder.op_type, holder.overload))
            if called is None:
                body = dict(_subgraphs(holder))[str(way)]
                continue
            if (
                called.name not in own_copies
            ):  # two calls of one function can be optimized differently
                copy = model.functions.add()
                copy.CopyFrom(called)
                copy.name = holder.op_type = f"{called.name}_{len(model.functions)}"
                own_copies.add(copy.name)
                called = functions[copy.domain, copy.name, copy.overload] = copy
            body = called
        proto = body.node[node.place[-1]]
        proto.name = f"qpool{number}tag"
        if is_pool:  # an inlined If keeps only the first, and the blocked layout only the second
            proto.doc_string = proto.name
            new_names.setdefault(node.place[:-1], (body, {}))[1][proto.output[0]] = (
                f"{proto.name}_y"
            )
    for body, names in new_names.values():
        _rename(body, names)
    return bytes(model.SerializeToString())


def _subgraphs(node: Any) -> Iterator[tuple[str, Any]]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.name, attribute.g
        yield from ((f"{attribute.name}[{n}]", graph) for n, graph in enumerate(attribute.graphs))


def _nodes_in(body: Any) -> Iterator[Any]:
    for node in body.node:
        yield node
        for _, graph in _subgraphs(node):
            yield from _nodes_in(graph)


def _rename(body: Any, names: dict[str, str]) -> None:
    """Rename tensors in a graph or a function, and in the graphs within it."""
    lists = [each for node in body.node for each in (node.input, node.output)]
    if hasattr(body, "initializer"):
        for value in (*body.output, *body.value_info):
            if value.name in names:
                value.name = names[value.name]
    else:
        lists.append(body.output)
    for tensors in lists:
        for position, name in enumerate(tensors):
            if name in names:
                tensors[position] = names[name]
    for node in body.node:
        for _, graph in _subgraphs(node):
            _rename(graph, names)


def _pools_in(content: bytes, graph: Graph) -> dict[Place, PoolingNode]:
    """The pools of an optimized model. One that has merged with another, or vanished, is absent."""
    import onnx

    model = onnx.ModelProto.FromString(content)
    for value in model.graph.value_info:
        if value.name.startswith(_ADDED_CAST):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for node in _nodes_in(model.graph):
        if node.name.startswith(_ADDED_CAST):
            node.op_type = "Identity"
            node.ClearField("attribute")
        texts = f"{node.name} {node.doc_string} {' '.join(node.output)}"
        tags = (tag for tag in _TAG.finditer(texts) if int(tag[1]) < len(graph.nodes))
        of_pools = (tag[0] for tag in tags if graph.nodes[int(tag[1])].kind in ("pool", "reduce"))
        node.name = next(of_pools, "untagged")
    found = defaultdict(list)
    with suppress(ValueError):  # what qpool cannot read tells it nothing
        for pool in models.read(model):
            if tag := _TAG.fullmatch(pool.name):
                found[graph.nodes[int(tag[1])].place].append(pool)
    return {place: pools[0] for place, pools in found.items() if len(pools) == 1}
