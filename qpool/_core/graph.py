"""A model's graph in no particular format: what an importer makes, and what patterns match."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from qpool._core.config import PoolConfig
from qpool._core.tensor import QuantParams

Shape = tuple[int | None, ...]
Kind = Literal[
    "pool", "reduce", "opaque", "quantize", "dequantize",
    "identity", "reshape", "transpose", "select", "gather", "pad", "clamp",
    "add", "subtract", "multiply", "divide", "square", "abs", "round", "math", "activation",
    "layer", "other",
]  # fmt: skip


@dataclass(eq=False)
class Tensor:
    """A tensor of a `Graph`.

    Attributes
    ----------
    name : str
        Its name in the file.
    shape : tuple of int or None, or None
        Its sizes, with None for a dynamic one. It is None if even the rank is unknown.
    dtype : numpy.dtype or None
        None if it is unknown, or is no NumPy number.
    quant : QuantParams or None
        What its integers stand for, where the file says so.
    problem : str or None
        Why `dtype` or `quant` could not be read.
    number : int or None
        Its place in its graph, in a format whose names may repeat.
    strides : tuple of int or None, or None
        How many elements apart its neighbours on each axis lie, in a format that records that.
        With dynamic sizes they are those of the example that the model was exported with.
    """

    name: str
    shape: Shape | None = None
    dtype: np.dtype[Any] | None = None
    quant: QuantParams | None = None
    problem: str | None = None
    number: int | None = None
    strides: Shape | None = None

    @property
    def rank(self) -> int:
        """The number of axes, or 0 if that is unknown."""
        return len(self.shape or ())

    @property
    def is_float(self) -> bool:
        """Whether it is known to hold floats."""
        return self.dtype is not None and self.dtype.kind == "f"

    @property
    def is_channels_last(self) -> bool:
        """Whether its strides put axis 1 innermost, in another order than its shape's."""
        if not (self.shape and self.strides) or self.rank < 3 or self.shape[1] == 1:
            return False
        return self.strides[1] == 1 and any(size != 1 for size in self.shape[2:])


@dataclass(eq=False)
class Node:
    """An operator of a `Graph`, with its constant operands decoded.

    Attributes
    ----------
    kind : str
        What it does, in every format's terms.

        - "pool" and "reduce" have a `config`; a reduction's kernel is "global", and it has `axes`.
        - "opaque" may pool in a way that qpool cannot see, and has a `problem`.
        - "quantize" and "dequantize" go between floats and the integers that `quant` describes.
        - "identity", "reshape", "transpose" (by `axes`), "select" (as a slice does) and "gather"
          (by several axes at once) only move values.
        - "pad" adds `widths` of the stored value `constant`, and "clamp" has `bounds`.
        - "add", "subtract", "multiply" and "divide" have a `constant` if their second operand is
          one number. "square", "abs", "math" and "activation" are elementwise too.
        - "round" quantizes or dequantizes in some other way, such as a cast or a threshold.
        - "layer" is known to compute new values, as a convolution does. "other" is not known.
    operator : str
        The format's name for it.
    name : str
        Its name, or else its output's.
    inputs, outputs : tuple of Tensor
        The tensors that it reads and writes. The one that it works on comes first.
    index : int
        Its position in its own graph.
    place : tuple of int and str
        The way to that graph in the file, as in `NodeLocation`, and then its position there.
    scope : int
        Equal for the nodes of one graph.
    config : PoolConfig or None
        A pool's or a reduction's own options.
    axes : tuple of int, or None
        See `kind`. None if they are not known.
    widths : tuple of (int, int)
        What a pad adds before and after each axis.
    constant : float or None
        See `kind`, as it is stored.
    constant_quant : QuantParams or None
        What `constant` stands for.
    bounds : (float, float) or None
        What a clamp lets through.
    quant, out_quant : QuantParams or None
        The quantization with which it reads and writes integers.
    channel_axis : int or None
        Where its output has its channels, if the operator decides that: 1 or -1.
    is_channel_axis_likely : bool
        Whether that is only usual, as for a matrix product.
    is_unbatched : bool
        Whether a pool's tensors lack the batch axis. Its layer then has a batch of 1.
    problem : str or None
        Why some of this could not be decoded.
    attributes : mapping
        What else the format says of it, such as its version. A .pt2 file has the "overload", and
        the arguments other than tensors by ATen's names, as the call wrote them: one that was left
        out is absent, and one that is computed at run time is `...`.
    """

    kind: Kind
    operator: str
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    index: int = 0
    place: tuple[int | str, ...] = (0,)
    scope: int = 0
    config: PoolConfig | None = None
    axes: tuple[int, ...] | None = None
    widths: tuple[tuple[int, int], ...] = ()
    constant: float | None = None
    constant_quant: QuantParams | None = None
    bounds: tuple[float, float] | None = None
    quant: QuantParams | None = None
    out_quant: QuantParams | None = None
    channel_axis: int | None = None
    is_channel_axis_likely: bool = False
    is_unbatched: bool = False
    problem: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Node {self.operator} {self.name!r}>"

    @property
    def x(self) -> Tensor:
        """The first input."""
        return self.inputs[0]

    @property
    def y(self) -> Tensor:
        """The first output."""
        return self.outputs[0]


class Graph:
    """All the operators of a model, those of its subgraphs too, with each before its readers.

    Attributes
    ----------
    format : str
        The file's format, "onnx", "tflite" or "pt2".
    nodes : list of Node
        Each has an input and an output.
    inputs, outputs : list of Tensor
        The model's own.
    subgraph_outputs : set of Tensor
        Those of its subgraphs.
    channels_last : bool
        The format's usual layout, for a tensor of which nothing else is known.
    is_optimized_on_load : bool
        Whether the format's runtime fuses and merges quantize and dequantize operators. If not,
        the converter has made those choices already.
    has_integer_pools : bool
        Whether the format can pool integers. If not, a quantized pool is always one of floats
        between a dequantize and a quantize.
    attributes : mapping
        What else the format says of the model. ONNX has its "opset", and as "weightless" a copy of
        the file whose large weights all lie in an external file "zeros" of "zeros_size" bytes.
    """

    def __init__(
        self,
        format: str,
        nodes: Iterable[Node],
        inputs: Iterable[Tensor],
        outputs: Iterable[Tensor],
        *,
        subgraph_outputs: Iterable[Tensor] = (),
        channels_last: bool,
        is_optimized_on_load: bool = False,
        has_integer_pools: bool = True,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        self.format, self.channels_last = format, channels_last
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.subgraph_outputs = set(subgraph_outputs)
        self._all_outputs = self.subgraph_outputs.union(self.outputs)
        self.is_optimized_on_load, self.attributes = is_optimized_on_load, attributes or {}
        self.has_integer_pools = has_integer_pools
        self.nodes: list[Node] = []
        self._producers: dict[Tensor, Node] = {}
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in nodes:
            for tensor in node.inputs:
                self._readers[tensor].append(node)
            if node.inputs and node.outputs:
                self.nodes.append(node)
                # A damaged file may have a loop, which no walk upstream must follow.
                self._producers.update((y, node) for y in node.outputs if y not in self._readers)

    def __deepcopy__(self, _memo: object) -> Graph:
        return self  # nothing changes it, and the nodes that were found in it share it

    def producer(self, tensor: Tensor, *kinds: Kind) -> Node | None:
        """Find the node that writes a tensor.

        Parameters
        ----------
        tensor : Tensor
            One of this graph's.
        *kinds : str
            If any are given, a node of another kind counts as none.
        """
        node = self._producers.get(tensor)
        return node if node and (not kinds or node.kind in kinds) else None

    def readers(self, tensor: Tensor) -> list[Node]:
        """List the nodes that read a tensor, each as often as it does.

        Parameters
        ----------
        tensor : Tensor
            One of this graph's.
        """
        return self._readers.get(tensor, [])

    def is_output(self, tensor: Tensor) -> bool:
        """Say whether a tensor is an output of the model or of a subgraph.

        Parameters
        ----------
        tensor : Tensor
            One of this graph's.
        """
        return tensor in self._all_outputs

    def is_used(self, tensor: Tensor) -> bool:
        """Say whether a tensor is read, or is an output.

        Parameters
        ----------
        tensor : Tensor
            One of this graph's.
        """
        return self.is_output(tensor) or bool(self.readers(tensor))

    def only_reader(self, tensor: Tensor, *kinds: Kind) -> Node | None:
        """Find the node that alone uses a tensor, as its first input and in its own graph.

        Parameters
        ----------
        tensor : Tensor
            One of this graph's.
        *kinds : str
            If any are given, a node of another kind counts as none.
        """
        readers, producer = self.readers(tensor), self.producer(tensor)
        if len(readers) != 1 or self.is_output(tensor) or producer is None:
            return None
        (node,) = readers
        is_next = node.x is tensor and node.outputs and node.scope == producer.scope
        return node if is_next and (not kinds or node.kind in kinds) else None
