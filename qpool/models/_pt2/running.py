"""Runs an `ExportedProgram`, or any part of it, one operator after another."""

from __future__ import annotations

import io
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from qpool._core.errors import InputValueError
from qpool._core.graph import Graph
from qpool.models._network import Key, Network, Operator, Part, calling


def is_program(model: object) -> bool:
    """Say whether this is an `ExportedProgram`. Whoever holds one has imported PyTorch."""
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(model, export.ExportedProgram)


def saved(program: Any) -> bytes:
    """Give a program's archive, so that it is read just as its file would be."""
    file = io.BytesIO()
    try:
        sys.modules["torch.export"].save(program, file)
    except MemoryError:
        raise
    except Exception as error:  # PyTorch's errors have no closer base
        cause = " ".join(str(error).split())
        raise InputValueError(f"PyTorch cannot save the program: {cause}") from error
    return file.getvalue()


class Pt2Network(Network):
    """A program on the PyTorch that made it. Its tensors have the names of its FX nodes."""

    def __init__(self, program: Any, graph: Graph) -> None:
        super().__init__(graph)
        self._torch, self._module = sys.modules["torch"], program.graph_module
        self.library = f"PyTorch {self._torch.__version__}"
        self._nodes = [n for n in program.graph.nodes if n.op in ("call_function", "get_attr")]
        self.operators = [
            Operator(
                tuple(each.name for each in node.all_input_nodes),
                (node.name,),
                "dequantize" in str(node.target),
            )
            for node in self._nodes
        ]
        stored = {**program.constants, **program.state_dict}
        self._constants = {
            spec.arg.name: stored.get(spec.target, getattr(spec.arg, "value", None))
            for spec in program.graph_signature.input_specs
        }
        tensors = (y for node in graph.nodes if not node.scope for y in (node.x, *node.outputs))
        self._channels_last = {each.name for each in tensors if each.is_channels_last}

    def whole(self) -> Part:
        return self.part(range(len(self._nodes)), [each.key for each in self.inputs], self.outputs)

    def part(self, positions: Sequence[int], reads: Sequence[Key], writes: Sequence[Key]) -> Part:
        torch, nodes = self._torch, [self._nodes[position] for position in positions]
        last_reader = {x.name: node for node in nodes for x in node.all_input_nodes}

        def run(arrays: Sequence[Any]) -> Sequence[Any]:
            values = dict(self._constants)
            values.update(zip(reads, map(self._as_tensor, reads, arrays), strict=True))
            with calling(self.library), torch.no_grad():
                for node in nodes:
                    values[node.name] = self._result(node, values)
                    for x in node.all_input_nodes:
                        if last_reader[x.name] is node and x.name not in writes:
                            del values[x.name]
            return [self._as_array(values[key]) for key in writes]

        return run

    def _result(self, node: Any, values: dict[Key, Any]) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        given = node.args, node.kwargs
        args, kwargs = self._torch.fx.node.map_arg(given, lambda x: values[x.name])
        return node.target(*args, **kwargs)

    def _as_tensor(self, key: Key, value: Any) -> Any:
        """Copy an array, as an operator may work in place, into the program's memory order."""
        if not isinstance(value, np.ndarray):
            return value  # a size, or the results of an operator that has several
        if key not in self._channels_last:
            return self._torch.from_numpy(np.array(value, order="C"))
        return self._torch.from_numpy(np.array(np.moveaxis(value, 1, -1), order="C")).movedim(-1, 1)

    def _as_array(self, value: Any) -> Any:
        with calling(self.library):
            return value.detach().numpy() if isinstance(value, self._torch.Tensor) else value
