"""A pooling node, whichever format it came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError
from qpool._core.graph import Graph, Node
from qpool._core.layer import Layer, LayerSpec, in_layout
from qpool._core.ops import Map, Op, Pad, Reduce, Transpose
from qpool._core.tensor import QuantParams, TensorInfo, spatial_axes, with_other_sign

MAIN_GRAPH = ((), (0,))  # as a `NodeLocation.graph`, in each format


@dataclass(frozen=True)
class NodeLocation:
    """Where a pooling node is in its file.

    Attributes
    ----------
    graph : tuple of int and str
        The way to the graph that holds it. In a TFLite file this is the subgraph's number. In the
        others it is empty for the main graph, and each level inward adds two entries: the
        position of a node, and then the name of its attribute that holds a graph, or the name of
        the local function that it calls.
    positions : tuple of int
        The positions, in that graph's list of operators, of all that lie between the node's
        `input` and its `output`, in rising order.
    """

    graph: tuple[int | str, ...] = ()
    positions: tuple[int, ...] = ()


class Step(NamedTuple):
    """One of a node's operators that compute: a pool, a reduction, or the factor after a sum.

    Attributes
    ----------
    operator : Node
        The operator.
    layout : str
        The axes that its input still has, such as "NHWC", or "NHC" once the width is dropped.
    reduced : str
        Those that it reduces. A pool and a factor have none.
    earlier : str
        Those that the steps before it have reduced.
    dtype, out_dtype : numpy.dtype
        Its input's and its output's.
    quant, out_quant : QuantParams or None
        Theirs too.
    """

    operator: Node
    layout: str
    reduced: str = ""
    earlier: str = ""
    dtype: np.dtype[Any] = np.dtype("float32")
    out_dtype: np.dtype[Any] = np.dtype("float32")
    quant: QuantParams | None = None
    out_quant: QuantParams | None = None

    def sizes(self, layer: Layer) -> dict[str, int]:
        """Give the size of each axis of its input, by its letter.

        Parameters
        ----------
        layer : Layer
            That of the whole node, or of this step.
        """
        sizes = dict(zip(layer.src.layout, layer.src.shape, strict=True))
        return {at: 1 if at in self.earlier else sizes[at] or 0 for at in self.layout}

    def axes(self, layer: Layer) -> tuple[int, ...]:
        """Give the spatial axes that it reduces, counted from 0.

        Parameters
        ----------
        layer : Layer
            That of the whole node, or of this step.
        """
        letters = [layer.src.layout[axis] for axis in spatial_axes(layer.src.layout)]
        return tuple(map(letters.index, self.reduced))


@dataclass(frozen=True)
class PoolingNode:
    """One pool of a model file, as `read` lists it.

    `qpool.Deployment(node, runtime)` says how a runtime runs it. Reading does not judge whether the
    layer is valid.

    Attributes
    ----------
    name : str
        The node's name, or else that of its output.
    src, dst : TensorInfo or None
        Its input and its output, in the file's layout. A dynamic size is None.
    config : PoolConfig or None
        Its operation and its window.
    problem : str or None
        None if the node was read in full. Otherwise it says why not, and `src`, `dst` and `config`
        are filled as far as they are known.
    index : int
        Its position in its own graph's list of operators.
    operator : str
        The format's name for it, such as "MaxPool" or "MAX_POOL_2D".
    input, output : str
        The names of the tensors that `src` and `dst` describe.
    is_qdq : bool
        Whether the file pools floats, after a dequantize or before a quantize operator. `src` and
        `dst` then describe the integer tensors beyond those.
    has_indices : bool
        Whether the model uses the indices of a max.
    notes : tuple of str
        What the reader made of its operators and their neighbours, in sentences.
    location : NodeLocation
        Where it is in its file.
    graph : Graph or None
        The whole model.
    operators : tuple of Node
        All that lie between `input` and `output`, in running order.
    steps : tuple of Step
        Those of them that compute.
    pad : Pad or None
        A pad operator before the pool, which `config` has as its padding.
    gain : Node or None
        A constant factor between an average and its quantize. `spec` has it in its output scale,
        and `dst` has the file's scale.
    has_merged_pairs : bool
        Whether the quantization of an end is that of several quantize-dequantize pairs in a row,
        taken as one. No tensor then holds those integers.
    unmodelled : str or None
        What keeps the layer from standing for the operators exactly, so that no bytes are known.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (float[1, 8, 7, 7] x) => (y) { y = GlobalLpPool <p = 3> (x) }'''
    >>> (node,) = qpool.models.read(onnx.parser.parse_model(text))
    >>> node.operator, node.src.shape, node.config
    ('GlobalLpPool', (1, 8, 7, 7), None)
    >>> node.problem
    'it takes the norm with p=3, and qpool has only p=2'
    """

    name: str
    src: TensorInfo | None = None
    dst: TensorInfo | None = None
    config: PoolConfig | None = None
    problem: str | None = None
    index: int = 0
    operator: str = ""
    input: str = ""
    output: str = ""
    is_qdq: bool = False
    has_indices: bool = False
    notes: tuple[str, ...] = ()
    location: NodeLocation = field(default=NodeLocation(), compare=False)
    graph: Graph | None = field(default=None, compare=False, repr=False)
    operators: tuple[Node, ...] = field(default=(), compare=False, repr=False)
    steps: tuple[Step, ...] = field(default=(), compare=False, repr=False)
    pad: Pad | None = field(default=None, compare=False, repr=False)
    gain: Node | None = field(default=None, compare=False, repr=False)
    has_merged_pairs: bool = field(default=False, compare=False, repr=False)
    unmodelled: str | None = field(default=None, compare=False, repr=False)
    _spec: LayerSpec | None = field(default=None, repr=False)

    @property
    def spec(self) -> LayerSpec:
        """The layer that it stands for. A node with a `problem` raises `InputError`.

        Where only one end is quantized, the layer is the pooling alone. Quantized uint16, which
        qpool lacks, is given as int16 with values and zero points 32768 lower.
        """
        if self._spec:
            return self._spec
        if self.problem or not (self.src and self.dst and self.config):
            raise InputValueError(f"node {self.name!r} cannot be read: {self.problem}")
        src, dst = (
            with_other_sign(end) if end.quant and end.dtype == "uint16" else end
            for end in (self.src, self.dst)
        )
        bare = LayerSpec(src, self.config, return_indices=self.has_indices)
        reads_floats, writes_floats = src.dtype.kind == "f", dst.dtype.kind == "f"
        if self.gain and self.gain.constant and dst.quant:
            factor = self.gain.constant ** (1 if self.gain.kind == "divide" else -1)
            scale = np.multiply(dst.quant.scale, factor).tolist()
            dst = replace(dst, quant=replace(dst.quant, scale=scale))
        if not self.is_qdq or reads_floats == writes_floats:
            return replace(bare, out_quant=dst.quant, out_dtype=dst.dtype)
        if reads_floats or self.config.op == "max":
            return bare
        return replace(bare, src=TensorInfo(src.shape, dst.dtype, src.layout))

    @property
    def details(self) -> Hashable:
        """Its operators and their options, without names. They can be compared and hashed."""
        steps = (
            (*step[1:], step.operator.config, step.operator.constant, step.operator.constant_quant)
            for step in self.steps
        )
        operators = (each.operator for each in self.operators)
        return (
            *operators,
            *steps,
            self.pad,
            self.gain and self.gain.constant,
            self.has_merged_pairs,
            self.unmodelled,
        )

    def with_spec(self, spec: LayerSpec) -> PoolingNode:
        """Give the same node with another layer, such as one with other sizes or scales.

        If its operators cannot compute that layer, the result has none, and is converted for each
        runtime like any other layer.

        Parameters
        ----------
        spec : LayerSpec
            The new layer.
        """
        own = self.spec
        if own.out_quant and spec.result_dtype == spec.src.dtype:
            spec = replace(spec, out_quant=spec.out_quant or spec.src.quant)
        if not self._can_compute(spec) or (self.gain and spec.out_quant != own.out_quant):
            return replace(
                self, _spec=spec, operators=(), steps=(), pad=None, gain=None, unmodelled=None
            )
        # A scale that has changed changes wherever it was, as between two reductions.
        changed = {own.out_quant: spec.out_quant, own.src.quant: spec.src.quant, None: None}
        steps = [
            step._replace(
                quant=changed.get(step.quant, step.quant),
                out_quant=changed.get(step.out_quant, step.out_quant),
            )
            for step in self.steps
        ]
        if steps and not self.is_qdq:
            steps[-1] = steps[-1]._replace(out_quant=spec.out_quant or spec.src.quant)
        return replace(self, _spec=spec, steps=tuple(steps))

    def _can_compute(self, spec: LayerSpec) -> bool:
        own = self.spec
        kinds = [
            (each.config, each.src.dtype, each.src.layout, each.result_dtype, each.return_indices)
            for each in (own, spec)
        ]
        if kinds[0] != kinds[1] or len(own.src.shape) != len(spec.src.shape):
            return False
        is_tied_to_sizes = any(
            step.operator.constant is not None or (step.reduced and own.config.kernel != "global")
            for step in self.steps
        )
        sizes = ((own.src.shape[a], spec.src.shape[a]) for a in spatial_axes(own.src.layout))
        return not is_tied_to_sizes or all(was in (None, now) for was, now in sizes)

    def as_one_pool(self, path: Callable[[Layer], Any] | None = None) -> list[Op]:
        """Give ops for `Runtime.lower`: the file's transpose and pad, and a reduce for the rest.

        Parameters
        ----------
        path : callable, optional
            As for `Reduce`.
        """
        spec, first = self.spec, self.steps[0]
        ops: list[Op] = []
        if first.layout != spec.src.layout:
            ops.append(Transpose(first.layout))
            spec = in_layout(spec, first.layout)
        if self.pad and first.operator.config:
            ops.append(self.pad)
            own = replace(first.operator.config, activation=spec.config.activation)
            spec = replace(spec, config=own)
        return [*ops, Reduce.of(spec, path)]

    def as_steps(
        self,
        path: Callable[[Step, Layer], Any] | None = None,
        factor: Callable[[Step, Layer, Any], Any] | None = None,
    ) -> list[Op] | None:
        """Give ops for `Runtime.lower`, with one for each of `steps`, so that each one rounds.

        Parameters
        ----------
        path : callable, optional
            Takes a step and its layer, and returns its `KernelPath`, as for `Reduce`.
        factor : callable, optional
            Takes a step, a layer and values, and gives a factor's results, as for `Map`.

        Returns
        -------
        list of ops, or None
            None for several steps that have no ops of their own: of floats, of dynamic sizes, or
            with a factor that is not given.
        """
        spec, steps = self.spec, self.steps
        *ops, last = self.as_one_pool(path and partial(path, steps[0]))
        if len(steps) == 1:
            return [*ops, last]
        layout, sizes = steps[0].layout, dict(zip(spec.src.layout, spec.src.shape, strict=True))
        letters = [layout[axis] for axis in spatial_axes(layout)]
        has_factor = not all(step.reduced for step in steps)
        if self.is_qdq or not spec.is_integer or None in map(sizes.get, letters):
            return None
        if has_factor and (factor is None or spec.src.dtype.itemsize > 2):
            return None
        final = [step for step in steps if step.reduced][-1]
        for step in steps:
            if factor and not step.reduced:
                ops.append(Map("factor", partial(factor, step), step.out_dtype, step.out_quant))
                continue
            assert step.operator.config
            op = step.operator.config.op
            config = PoolConfig(op, [sizes[at] or 0 if at in step.reduced else 1 for at in letters])
            if step is final and spec.config.kernel == "global":
                config = replace(spec.config, op=op)
            ops.append(
                Reduce(config, step.out_dtype, step.out_quant, path=path and partial(path, step))
            )
        return ops


@dataclass(frozen=True)
class ModelSurvey:
    """A model's pooling nodes, and a count of the reductions that were passed over.

    Attributes
    ----------
    format : {"onnx", "tflite", "pt2"}
        The model's format.
    nodes : tuple of PoolingNode
        What `read` lists.
    other_reductions : int
        How many means, maxima and sums are not pools, such as a layer normalization's.
    graph : Graph or None
        The whole model.
    """

    format: str
    nodes: tuple[PoolingNode, ...]
    other_reductions: int = 0
    graph: Graph | None = field(default=None, compare=False, repr=False)

    @property
    def nodes_by_name(self) -> dict[str, PoolingNode]:
        """The nodes by name. Those that share a name have "#" and their `index` after it."""
        uses = Counter(node.name for node in self.nodes)
        # A subgraph's node may share both with one of the main graph, which is the one to keep.
        by_name: dict[str, PoolingNode] = {}
        for node in self.nodes:
            name = node.name if uses[node.name] == 1 else f"{node.name}#{node.index}"
            if name not in by_name or node.location.graph in MAIN_GRAPH:
                by_name[name] = node
        return by_name
