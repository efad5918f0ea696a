"""The layer that a model's node stands for."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

from qpool import runtimes
from qpool._core.arguments import as_instance
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._homes import onnx, tflite
from qpool._homes.result import HomeRun
from qpool.models import PoolingNode
from qpool.runtimes import Runtime

_HOMES = {"onnx": onnx, "tflite": tflite}


@dataclass(frozen=True)
class NodeLayer:
    """The pooling that a model's node stands for, as `layer_of` gives it.

    Attributes
    ----------
    spec : LayerSpec
        The layer.
    notes : tuple of str
        What the node does besides, which the layer leaves out.
    node : PoolingNode or None
        The node.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "float32")
    >>> dst = qpool.TensorInfo((1, 2, 2, 8), "int8", quant=qpool.QuantParams(0.5))
    >>> node = qpool.models.PoolingNode("pool", src, dst, qpool.PoolConfig("max", 2), is_qdq=True)
    >>> qpool.layer_of(node).notes
    ('It is pooled as floats, and quantized afterwards.',)
    """

    spec: LayerSpec
    notes: tuple[str, ...] = ()
    node: PoolingNode | None = field(default=None, compare=False, repr=False)

    @in_standard_floats
    def runtime_for(self, runtime: str | Runtime) -> Runtime:
        """Give the runtime to use for this node, in any function that takes one.

        A runtime that reads the file's format runs the node with its neighbours, and has no
        converter. For it, this gives a runtime of the same name that does so. Any other runtime
        is given back as it is, to be used with `convert=True`.

        Parameters
        ----------
        runtime : str or Runtime
            Any runtime.
        """
        run = self._as_run_by(runtime)
        if run is None:
            return runtimes.get(runtime)
        as_written = copy.copy(run.runtime)
        as_written.is_converted = False
        return as_written

    @in_standard_floats
    def notes_for(self, runtime: str | Runtime) -> tuple[str, ...]:
        """Say in plain words what a runtime that reads the file's format does with this node.

        Parameters
        ----------
        runtime : str or Runtime
            Any runtime. One that does not read the format has no notes.
        """
        run = self._as_run_by(runtime)
        return run.notes if run else ()

    def _as_run_by(self, runtime: str | Runtime) -> HomeRun | None:
        if self.node is None:
            return None
        home = _HOMES[_format_of(self.node)]
        run: HomeRun | None = home.as_run_by(self.node, self.spec, runtimes.get(runtime))
        return run


@in_standard_floats
def layer_of(node: PoolingNode) -> NodeLayer:
    """Give the layer that a model's node stands for, as `audit` and `--model` take it.

    Where only one end of a QDQ node is quantized, the layer is the pooling alone, since a
    converter leaves a lone quantize or dequantize as a step of its own.

    Parameters
    ----------
    node : PoolingNode
        One of those that `qpool.models.read` lists. It must have no `problem`.

    Returns
    -------
    NodeLayer

    Examples
    --------
    >>> src, dst = (qpool.TensorInfo((1, size, size, 8), "float32") for size in (4, 2))
    >>> node = qpool.models.PoolingNode("pool", src, dst, qpool.PoolConfig("max", 2))
    >>> qpool.layer_of(node).spec.config
    PoolConfig('max', 2)
    """
    as_instance(node, PoolingNode, "node")
    if node.problem or not (node.src and node.dst and node.config):
        raise InputValueError(f"node {node.name!r} cannot be read: {node.problem}")
    spec, notes = _HOMES[_format_of(node)].layer_for(node)
    return NodeLayer(spec, (*node.notes, *notes), node)


def _format_of(node: PoolingNode) -> str:
    """A TFLite node's graph is one number. An ONNX node's is a path, with two entries a step."""
    return "tflite" if len(node.location.graph) == 1 else "onnx"
