"""The real inputs of a model's pools."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from qpool import runtimes
from qpool._core.arguments import Array, as_bool
from qpool._core.floats import drawn_in_floats, in_standard_floats
from qpool._io.writing import StrPath
from qpool.models._inference.ends import as_source, reachable_ends, stored_as
from qpool.models._inference.homes import RUNNABLE, open_network
from qpool.models._inference.network import Key
from qpool.models._inference.samples import Inputs, Progress, Samples
from qpool.models._inference.stages import Cutter
from qpool.models._node import PoolingNode
from qpool.models._read import survey
from qpool.runtimes import Runtime

if TYPE_CHECKING:
    from onnx import ModelProto


@in_standard_floats
def capture(
    model: StrPath | bytes | ModelProto,
    inputs: Inputs,
    *,
    home: str | Runtime | None = None,
    dequantize: bool = False,
    progress: Progress | None = None,
) -> Iterator[dict[str, Array]]:
    """Run a model on its home runtime, and yield what each of its pools reads.

    This needs the extra `onnxruntime` or `litert`. A pool that is in a subgraph, or that has a
    `problem`, is left out.

    Parameters
    ----------
    model : str, path, bytes or onnx.ModelProto
        A TFLite or an ONNX model.
    inputs : array, iterable, mapping, str or path
        An array whose first axis counts samples, an iterable of samples, or a mapping of those by
        input name. Or a .npy or .npz file, or a folder of them.
    home : str or Runtime, optional
        "onnxruntime" or "onnxruntime-qdq" for ONNX, and "tflite-xnnpack" or "tflite" for TFLite.
        The default is the first of each.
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
    home_name = RUNNABLE[found.format][0] if home is None else runtimes.get(home).name
    network = open_network(model, found.format, home_name)
    samples, cutter = Samples(inputs, network.inputs, found.nodes, progress), Cutter(network)
    nodes = found.nodes_by_name
    sources: dict[str, Key] = {}
    for name, node in nodes.items():
        ends = reachable_ends(node, network, cutter)
        if not isinstance(ends, str):
            sources[name] = ends[0]
    # In stages, since a second reader of a tensor would change what the runtime fuses.
    goals = sorted(dict.fromkeys(sources.values()), key=cutter.turn_of)
    stages = cutter.stages(goals)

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
