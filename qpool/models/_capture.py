"""The real inputs of a model's pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qpool._core.arguments import Array, as_bool
from qpool._core.errors import InputValueError, needing
from qpool._core.floats import drawn_in_floats, in_standard_floats
from qpool._core.graph import Graph, Tensor
from qpool._core.tensor import QuantParams, along_axis, flip_sign
from qpool._io.memory import require_memory
from qpool._io.writing import StrPath
from qpool.models._network import Cutter, Key, Network, key_of
from qpool.models._node import MAIN_GRAPH, PoolingNode
from qpool.models._pt2.running import Pt2Network, is_program
from qpool.models._read import path_or_content, survey
from qpool.models._samples import Inputs, Progress, Samples

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

# For each format, the runtimes whose library can be called. The first is the default.
RUNNABLE = {
    "onnx": ("onnxruntime", "onnxruntime-qdq", "onnxruntime-arm"),
    "tflite": ("tflite-xnnpack", "tflite", "tflite-xnnpack-arm", "tflite-arm"),
    "pt2": ("torch-pt2e",),
}


def open_network(
    model: StrPath | bytes | ModelProto | ExportedProgram, graph: Graph, library: str
) -> Network:
    """A model that has been read, on this machine's build of a runtime's library."""
    if library not in RUNNABLE[graph.format]:
        raise InputValueError(
            f"qpool cannot run a whole .{graph.format} model on {library}: with inputs, the "
            f"reference runtime must be one of {', '.join(RUNNABLE[graph.format])}"
        )
    if graph.format == "pt2" and not is_program(model):
        raise InputValueError(
            "qpool cannot run a .pt2 file on inputs, since loading one unpickles it: in Python, "
            "pass the ExportedProgram itself in place of the file"
        )
    require_memory(_least_memory(graph), "running the model")
    if graph.format == "pt2":
        return Pt2Network(model, graph)
    source = path_or_content(model)
    if graph.format == "onnx":
        with needing("onnxruntime"):
            from qpool.models._onnx.running import OnnxNetwork
        return OnnxNetwork(source, graph, optimizes=library != "onnxruntime-qdq")
    with needing("litert"):
        from qpool.models._tflite.running import TfliteNetwork
    assert isinstance(source, Path | bytes)
    return TfliteNetwork(source, graph, delegates="xnnpack" in library)


def _least_memory(graph: Graph) -> int:
    """The bytes of the weights and the inputs, and of the largest operator's output."""

    def size(tensor: Tensor) -> int:
        itemsize = 1 if tensor.dtype is None else tensor.dtype.itemsize
        return math.prod(each or 1 for each in tensor.shape or ()) * itemsize

    given = {x for node in graph.nodes for x in node.inputs if not graph.producer(x)}
    return sum(map(size, given)) + max((size(node.y) for node in graph.nodes), default=0)


def reachable_ends(node: PoolingNode, cutter: Cutter) -> tuple[Key, Key] | str:
    """The tensors that a node reads and writes, or else why data cannot be followed to it."""
    if node.problem:
        return "it could not be read"
    if node.has_merged_pairs:
        return "ONNX Runtime merges its QDQ pairs, and no tensor holds the integers"
    if any(each.place[:-1] not in MAIN_GRAPH for each in node.operators):
        return "it is in a subgraph or a function"
    ends = key_of(node.operators[0].x), key_of(node.operators[-1].y)
    return ends if cutter.varies(ends[0]) else "it does not depend on the model's inputs"


def as_source(tensor: Array, node: PoolingNode) -> Array:
    """A node's input tensor, in the shape and the dtype of its `src`.

    They differ where the reader looked past a reshape, or past a float step for the quantization.
    """
    assert node.src
    wanted = node.src.shape
    fits = len(wanted) == tensor.ndim and all(
        size in (None, seen) for size, seen in zip(wanted[1:], tensor.shape[1:], strict=True)
    )
    if not fits:
        sizes = [size for size in wanted[1:] if size is not None]
        if len(sizes) == len(wanted) - 1 and tensor.size % math.prod(sizes) == 0:
            tensor = tensor.reshape(-1, *sizes)
        elif len(sizes) == len(wanted) - 2 and tensor.size % math.prod(sizes) == 0:
            tensor = tensor.reshape(wanted[0] or 1, *(size or -1 for size in wanted[1:]))
        else:
            raise InputValueError(
                f"the input of {node.name!r} has shape {tensor.shape} when the model runs, and "
                f"{wanted} by the file"
            )
    return stored_as(tensor, node.src.dtype, node.src.quant)


def stored_as(values: Array, dtype: np.dtype[Any], quant: QuantParams | None) -> Array:
    """The same real values in another dtype. `quant` belongs to the side that has integers."""
    if values.dtype == dtype:
        return values
    if {values.dtype.name, dtype.name} == {"uint16", "int16"}:  # as int16 they are 32768 lower
        return flip_sign(values)
    if quant is None or values.dtype.kind == dtype.kind:
        return values.astype(dtype)
    # As QuantizeLinear and DequantizeLinear do it, in float32.
    scale, zero_point = along_axis(quant, values.ndim)
    if dtype.kind == "f":
        return np.asarray(np.float32(values - zero_point) * np.float32(scale), dtype)
    steps = np.rint(values / np.float32(scale)) + zero_point
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(np.nan_to_num(steps), limits.min, limits.max), dtype)


@in_standard_floats
def capture(
    model: StrPath | bytes | ModelProto | ExportedProgram,
    inputs: Inputs,
    *,
    home: object = None,
    dequantize: bool = False,
    progress: Progress | None = None,
) -> Iterator[dict[str, Array]]:
    """Run a model on its reference runtime, and yield what each of its pools reads.

    This needs the extra `onnxruntime` or `litert`. A pool that is in a subgraph, or that has a
    `problem`, is left out.

    Parameters
    ----------
    model : str, path, bytes, onnx.ModelProto or torch.export.ExportedProgram
        A TFLite or an ONNX model, or an exported PyTorch program.
    inputs : array, iterable, mapping, str or path
        An array whose first axis counts samples, an iterable of samples, or a mapping of those by
        input name. Or a .npy or .npz file, or a folder of them.
    home : str or Runtime, optional
        "onnxruntime" or "onnxruntime-qdq" for ONNX, and "tflite-xnnpack" or "tflite" for TFLite.
        The default is the first of each. An `ExportedProgram` runs on "torch-pt2e".
    dequantize : bool, default False
        Whether to give quantized inputs as real values in float32, which calibration needs.
    progress : callable, optional
        Called after each batch with the number of samples done, and their total or None.

    Returns
    -------
    iterator of dict of str to ndarray
        For each batch, the input of each pool as its node's `src` describes it, by its name in
        `ModelSurvey.nodes_by_name`.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (float[N, 8, 7, 7] x) => (float[] y) { r = Relu (x) y = GlobalMaxPool (r) }'''
    >>> model, images = onnx.parser.parse_model(text), np.ones((3, 8, 7, 7), np.float32)
    >>> [batch["y"].shape for batch in qpool.models.capture(model, images)]
    [(1, 8, 7, 7), (1, 8, 7, 7), (1, 8, 7, 7)]
    """
    dequantize, found = as_bool(dequantize, "dequantize"), survey(model)
    library = getattr(home, "runs_models_as", None) or getattr(home, "name", home)
    assert found.graph
    network = open_network(model, found.graph, str(library or RUNNABLE[found.format][0]).lower())
    samples, cutter = Samples(inputs, network.inputs, found.nodes, progress), Cutter(network)
    nodes = found.nodes_by_name
    sources: dict[str, Key] = {}
    for name, node in nodes.items():
        ends = reachable_ends(node, cutter)
        if not isinstance(ends, str):
            sources[name] = ends[0]
    # In stages, since a second reader of a tensor would change what the runtime fuses.
    goals = sorted(dict.fromkeys(sources.values()), key=cutter.turn_of)
    stages = cutter.stages([[goal] for goal in goals])

    def values_for(node: PoolingNode, tensor: Array) -> Array:
        values = as_source(tensor, node)
        if dequantize and node.src and node.src.quant:
            return stored_as(values, np.dtype(np.float32), node.src.quant)
        return values

    def batches() -> Iterator[dict[str, Array]]:
        for batch in samples.batches():
            tensors, reached = batch.tensors, {}
            for goal, stage in zip(goals, stages, strict=True):
                tensors = stage.run(tensors)
                reached[goal] = tensors[goal]
            yield {
                name: batch.without_filling(values_for(nodes[name], reached[key]))
                for name, key in sources.items()
            }

    return drawn_in_floats(batches(), standard=True)
