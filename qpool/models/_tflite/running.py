"""A TFLite model on LiteRT."""

from __future__ import annotations

import struct
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ai_edge_litert  # type: ignore[import-untyped]
import numpy as np
import tflite  # type: ignore[import-untyped]
from ai_edge_litert.interpreter import Interpreter, OpResolverType  # type: ignore[import-untyped]

from qpool._core.arguments import Array
from qpool._core.errors import InputValueError
from qpool._core.graph import Graph, Shape, Tensor
from qpool.models._network import Key, Network, Operator, Part, calling
from qpool.models._tflite.file import NO_TENSOR, OFFSET_BYTES, TfliteFile

_LIBRARY = "LiteRT"
_LEAST_HOLE_BYTES = 2**14
# Where SubGraph's vtable keeps three of its fields.
_INPUTS_SLOT, _OUTPUTS_SLOT, _OPERATORS_SLOT = 6, 8, 10


class TfliteNetwork(Network):
    """With `delegates`, the default interpreter, and else the builtin kernels alone."""

    library = f"{_LIBRARY} {ai_edge_litert.__version__}"

    def __init__(self, source: Path | bytes, graph: Graph, *, delegates: bool) -> None:
        super().__init__(graph)
        self.inputs = [replace(each, shape=each.shape or ()) for each in self.inputs]
        self._content = source.read_bytes() if isinstance(source, Path) else source
        builtin = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._resolver = OpResolverType.AUTO if delegates else builtin
        file = TfliteFile(source, "the model")
        main = file.subgraphs[0]
        self._weights = {
            number: extent
            for number, table in enumerate(main.tables("Tensors"))
            if len(file.subgraphs) == 1
            and len(extent := file.extent_of(table)) >= _LEAST_HOLE_BYTES
        }
        if (main.length("Inputs"), main.length("Outputs")) != (
            len(graph.inputs),
            len(graph.outputs),
        ):
            raise InputValueError("the model is damaged: an input or an output is not there")
        self.operators = [
            Operator(_present(table.numbers("Inputs")), _present(table.numbers("Outputs")))
            for table in main.tables("Operators")
        ]

    def whole(self) -> Part:
        reads = [each.key for each in self.inputs]
        return _Interpreted(self._content, self._resolver, reads, self.outputs)

    def part(self, positions: Sequence[int], reads: Sequence[Key], writes: Sequence[Key]) -> Part:
        content = _with_main_graph(self._content, positions, reads, writes)
        read = {self._weights.get(int(key)) for at in positions for key in self.operators[at].reads}
        unread = sorted(set(self._weights.values()) - read, key=lambda extent: extent.start)
        return _Interpreted(content, self._resolver, reads, writes, unread)


def resize(source: Path | bytes, tensors: list[Tensor], input_shapes: Mapping[str, Shape]) -> None:
    """Give the main graph's tensors the shapes that LiteRT works out from those of its inputs."""
    content = source.read_bytes() if isinstance(source, Path) else source
    interpreter = _interpreter_of(content, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    inputs = [tensors[each["index"]] for each in interpreter.get_input_details()]
    if open_ones := [
        each.name
        for each in inputs
        if each.name not in input_shapes and None in (each.shape or ())[1:]
    ]:
        raise InputValueError(f"input {open_ones[0]!r} has open sizes too: give its shape")
    with calling(_LIBRARY):
        for each in inputs:
            if each.name in input_shapes:
                interpreter.resize_tensor_input(each.number, input_shapes[each.name])
        interpreter.allocate_tensors()
        details = interpreter.get_tensor_details()
    for each in details:
        if each["index"] < len(tensors) and None in (tensors[each["index"]].shape or ()):
            tensors[each["index"]].shape = tuple(each["shape"].tolist())


def _interpreter_of(content: bytes, resolver: Any, unread: Sequence[range] = ()) -> Any:
    if sys.platform == "win32":  # which cannot delete a file that is in use
        with calling(_LIBRARY):
            return Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    # The file is mapped and has holes, so a part takes room only for the weights that it reads.
    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        for hole in (*unread, range(len(content), len(content))):
            file.write(memoryview(content)[file.tell() : hole.start])
            file.seek(hole.stop)
        file.truncate()
        file.flush()
        with calling(_LIBRARY):
            return Interpreter(file.name, experimental_op_resolver_type=resolver)


class _Interpreted:
    """An interpreter that follows the shapes that it is given."""

    def __init__(
        self,
        content: bytes,
        resolver: Any,
        reads: Sequence[Key],
        writes: Sequence[Key],
        unread: Sequence[range] = (),
    ) -> None:
        self._reads, self._writes = reads, writes
        self._shapes: list[tuple[int, ...]] | None = None
        self._interpreter = _interpreter_of(content, resolver, unread)

    def __call__(self, values: Sequence[Array]) -> list[Array]:
        interpreter, shapes = self._interpreter, [value.shape for value in values]
        with calling(_LIBRARY):
            if shapes != self._shapes:
                for number, shape in zip(self._reads, shapes, strict=True):
                    interpreter.resize_tensor_input(number, np.array(shape, np.int32))
                interpreter.allocate_tensors()
                self._shapes = shapes
            for number, value in zip(self._reads, values, strict=True):
                interpreter.set_tensor(number, value)
            interpreter.invoke()
            return [interpreter.get_tensor(number) for number in self._writes]


def _present(numbers: list[int]) -> tuple[int, ...]:
    return tuple(number for number in numbers if number != NO_TENSOR)


def _with_main_graph(
    content: bytes, positions: Sequence[int], inputs: Sequence[Key], outputs: Sequence[Key]
) -> bytes:
    """A copy of a file whose main graph has only some of its operators, and other ends.

    The bytes are patched, since packing a large flatbuffer in Python takes seconds. An offset
    counts forward from its own place. So the operators' list, which only shrinks, stays ahead of
    its tables, and the two other lists, which may grow, go to the end of the file.
    """
    graph = tflite.Model.GetRootAs(content).Subgraphs(0)
    table, patched = graph._tab, bytearray(content)

    def point(place: int, to: int) -> None:
        struct.pack_into("<I", patched, place, to - place)

    first_entry = table.Vector(table.Offset(_OPERATORS_SLOT))
    struct.pack_into("<I", patched, first_entry - OFFSET_BYTES, len(positions))  # the length
    for entry, position in enumerate(positions):
        point(first_entry + entry * OFFSET_BYTES, graph.Operators(position)._tab.Pos)
    patched += bytes(-len(patched) % OFFSET_BYTES)
    for slot, numbers in ((_INPUTS_SLOT, inputs), (_OUTPUTS_SLOT, outputs)):
        point(table.Pos + table.Offset(slot), len(patched))
        patched += struct.pack(f"<I{len(numbers)}i", len(numbers), *numbers)
    return bytes(patched)
