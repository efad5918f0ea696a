"""Decodes a program that `torch.export` saved into a `Graph`.

A node's `operator` is ATen's name without its overload, such as "aten.max_pool2d". Its `attributes`
are its "overload", and the arguments other than tensors as the call wrote them: one that was left
out is absent, a list is a tuple, and a size that is computed at run time is `...`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from qpool._core.graph import Graph, Node, Shape, Tensor
from qpool.models._errors import Damaged, decoding
from qpool.models._pt2.archive import DTYPES, Archive, field, opened, variant
from qpool.models._pt2.operators import decode
from qpool.models._pt2.sizes import Sizes

_MAX_DEPTH = 32  # of graphs within graphs
_MAX_RANK = 64
_LARGEST = 2**63
_STORED = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
_QUANTIZATION = ("scale", "scales", "zero_point", "zero_points")
_COPIES = ("aten.lift_fresh_copy", "aten.clone", "aten.detach", "aten.detach_", "aten.alias")


def import_graph(source: Path | bytes, label: str, input_shapes: Mapping[str, Shape]) -> Graph:
    """The operators of the program and of its subgraphs. Errors call the model `label`."""
    with opened(source, label) as archive:
        module = field(archive.program, "graph_module", dict)
        graph, signature = field(module, "graph", dict), field(module, "signature", dict)
        sizes = Sizes(field(archive.program, "range_constraints", dict, {}))
        for name, shape in input_shapes.items():
            sizes.bind(name, graph["tensor_values"][name]["sizes"], shape)
        main = _Scope(archive, sizes, graph, (), count())
        inputs, outputs = [], []
        for tag, spec in map(variant, field(signature, "input_specs", list)):
            if tag in _STORED:
                main.stored[main.tensor(field(spec, "arg", dict))] = field(spec, _STORED[tag], str)
            elif tag == "user_input":
                inputs += main.tensors_in(field(spec, "arg", dict))
        for tag, spec in map(variant, field(signature, "output_specs", list)):
            if tag == "user_output":
                outputs += main.tensors_in(field(spec, "arg", dict))
        nodes = list(main.nodes())
    return Graph(
        "pt2",
        nodes,
        inputs,
        outputs,
        subgraph_outputs=main.inner_outputs,
        channels_last=False,
        has_integer_pools=False,
        attributes={"torch_version": field(archive.program, "torch_version", str, "")},
    )


class _Scope:
    """Decodes one graph. `stored` has the module's name for each of its weights and constants."""

    def __init__(
        self,
        archive: Archive,
        sizes: Sizes,
        graph: dict[str, Any],
        way: tuple[int | str, ...],
        numbers: Iterator[int],
    ) -> None:
        if len(way) > 2 * _MAX_DEPTH:
            raise Damaged(f"its graphs are nested over {_MAX_DEPTH} deep")
        self._archive, self._sizes, self._graph, self._way = archive, sizes, graph, way
        self._numbers, self._number = numbers, next(numbers)
        self._metas = field(graph, "tensor_values", dict)
        self._tensors = {name: self._described(name, meta) for name, meta in self._metas.items()}
        self.stored: dict[Tensor, str] = {}
        self.inner_outputs: list[Tensor] = []

    def _described(self, name: str, meta: object) -> Tensor:
        shape, strides = (
            tuple(map(self._sizes.of, field(meta, key, list))) for key in ("sizes", "strides")
        )
        if not len(strides) == len(shape) <= _MAX_RANK or any((n or 0) < 0 for n in shape):
            raise Damaged(f"tensor {name!r} has an impossible shape")
        tensor, code = Tensor(name, shape), field(meta, "dtype", int)
        # The sizes of the example that was exported show the order of dynamic strides.
        steps = [self._sizes.in_example(each) for each in field(meta, "strides", list)]
        tensor.strides = strides if None not in strides else tuple(steps)
        if code in DTYPES:
            tensor.dtype = np.dtype(DTYPES[code])
        else:
            kind = "bfloat16" if code == 13 else f"number {code}"
            tensor.problem = f"tensor {name!r} has type {kind}, which qpool lacks"
        return tensor

    def tensor(self, reference: object) -> Tensor:
        name = field(reference, "name", str)
        if name not in self._tensors:
            raise Damaged(f"tensor {name!r} is used, and is not described")
        return self._tensors[name]

    def tensors_in(self, argument: object) -> list[Tensor]:
        tag, value = variant(argument)
        if tag == "as_tensor":
            return [self.tensor(value)]
        if tag == "as_tensors":
            return list(map(self.tensor, field(argument, tag, list)))
        if tag == "as_optional_tensors":
            present = (variant(each) for each in field(argument, tag, list))
            return [self.tensor(each) for kind, each in present if kind == "as_tensor"]
        return []

    def nodes(self) -> Iterator[Node]:
        for position, record in enumerate(field(self._graph, "nodes", list)):
            arguments = [
                (field(each, "name", str), field(each, "arg", dict))
                for each in field(record, "inputs", list)
            ]
            yield self._node(position, record, arguments)
            for _, argument in arguments:
                if "as_graph" in argument:
                    yield from self._inner_nodes(position, argument["as_graph"])

    def _inner_nodes(self, position: int, record: object) -> Iterator[Node]:
        graph, way = field(record, "graph", dict), (position, field(record, "name", str))
        inner = _Scope(self._archive, self._sizes, graph, self._way + way, self._numbers)
        yield from inner.nodes()
        self.inner_outputs += inner.inner_outputs
        for output in field(graph, "outputs", list):
            self.inner_outputs += inner.tensors_in(output)

    def _node(self, position: int, record: Any, arguments: list[tuple[str, Any]]) -> Node:
        space, _, rest = field(record, "target", str).removeprefix("torch.ops.").partition(".")
        name, _, overload = rest.partition(".")
        inputs = tuple(x for _, argument in arguments for x in self.tensors_in(argument))
        outputs = tuple(y for each in field(record, "outputs", list) for y in self.tensors_in(each))
        node = Node("other", f"{space}.{name}", "", inputs, outputs, position)
        node.place, node.scope = (*self._way, position), self._number
        if not (inputs and outputs):
            return node
        node.name = node.y.name if len(outputs) == 1 else str(record.get("name") or node.y.name)
        values = {key: self._value(each) for key, each in arguments if not self.tensors_in(each)}
        values["overload"] = overload
        values["keeps_state"] = name.endswith("_") and name != "detach_" and node.x in self.stored
        node.attributes = values
        if node.operator in _COPIES and node.x in self.stored:
            self.stored[node.y] = self.stored[node.x]
        if "adaptive" in name:
            self._keep_dynamic_sizes(node, dict(arguments).get("output_size", {}), values)
        with decoding(node):
            for key, argument in arguments:
                # The scales of weights are never needed.
                if key in _QUANTIZATION and key not in values and node.x not in self.stored:
                    source = self.stored.get(self.tensors_in(argument)[0])
                    values[key] = tuple(self._archive.numbers(source)) if source else ...
        with decoding(node):
            decode(node)
        return node

    def _value(self, argument: object) -> Any:
        tag, value = variant(argument)
        if tag in ("as_ints", "as_floats", "as_sym_ints"):
            return tuple(self._value({tag[:-1]: each}) for each in field(argument, tag, list))
        if tag == "as_sym_int":
            size = self._sizes.of(self._symbolic(value))
            return ... if size is None else size
        if tag == "as_float" and value in ("Infinity", "-Infinity", "NaN"):
            return float(value)
        if tag in ("as_int", "as_float", "as_bool", "as_scalar_type", "as_memory_format"):
            if not isinstance(value, int | float) or (type(value) is int and abs(value) > _LARGEST):
                raise Damaged(f"an argument {tag!r} is not a 64-bit number")
            return value
        return (
            field(argument, tag, str) if tag == "as_string" else None if tag == "as_none" else ...
        )

    def _symbolic(self, reference: object) -> object:
        if variant(reference)[0] != "as_name":
            return reference
        values = field(self._graph, "sym_int_values", dict)
        return field(values, field(reference, "as_name", str), dict)

    def _keep_dynamic_sizes(self, node: Node, argument: Any, values: dict[str, Any]) -> None:
        """Restore the None in an `output_size`, which PyTorch exports as the input's own size."""
        listed, own = argument.get("as_sym_ints", ()), self._metas[node.x.name]["sizes"]
        if 0 < len(listed) <= len(own):
            sizes = zip(values["output_size"], listed, own[-len(listed) :], strict=True)
            values["output_size"] = tuple(
                None if size is ... and self._symbolic(written) == kept else size
                for size, written, kept in sizes
            )
