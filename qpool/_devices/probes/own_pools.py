"""The cases of a model's probe: its own pools, copied out, with inputs that sweep their sums."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qpool._core.graph import Tensor
from qpool._core.tensor import TensorInfo
from qpool._core.text import shape_text
from qpool._devices.probes import aiming
from qpool._devices.probes.cases import Port, ProbeCase, case_spec, layer_of
from qpool._execution.chain import Chain
from qpool._io.documents import to_json
from qpool._io.layers import fields_of
from qpool._io.memory import require_memory
from qpool.models import ModelSurvey, PoolingNode
from qpool.models._errors import Inexpressible
from qpool.models._read import path_or_content

MOST_BYTES, MOST_RUNS = 16_000_000, 1024
_MOST_SHARERS = 20  # of those bytes. With less each, pools would need a slow search for their rule.
_WORKING_BYTES = 40  # for each element, while inputs are drawn


def own_pools(
    model: Any, survey: ModelSurvey, ends: str | None
) -> tuple[list[ProbeCase], dict[str, bytes], dict[str, str]]:
    """Give the cases, the content of their files, and why each other pool is left out."""
    skipped, alike = {}, defaultdict[Hashable, dict[str, PoolingNode]](dict)
    for name, node in survey.nodes_by_name.items():
        if reason := _obstacle(node):
            skipped[name] = reason
        else:
            alike[node.spec, node.details][name] = node
    cases, files, copier = list[ProbeCase](), {}, _copier(model, survey)
    for nodes in alike.values():
        node = next(iter(nodes.values()))
        spec = case_spec(node.spec)
        name, own_ends = f"{spec.config.op}_{len(cases)}", copier.own_ends(node)
        sides, file = (ends, ends) if ends else own_ends, f"{name}.{survey.format}"
        assert node.src
        assert node.dst
        try:
            src, src_port = _one_image(node.operators[0].x, node.src)
            dst, dst_port = _one_image(node.operators[-1].y, node.dst)
            files[file] = copier.copy(node, name, src, dst, sides)
        except Inexpressible as error:
            skipped |= dict.fromkeys(nodes, str(error))
            continue
        operators, ports = tuple(each.operator for each in node.operators), (src_port, dst_port)
        cases.append(ProbeCase(name, spec, np.empty(0), operators, (*nodes,), file, sides, ports))
    for number, runs in _runs_of(cases).items():
        case = cases[number]
        # Each layer gets inputs of its own, so that outputs for other scales do not pass as its.
        rng = np.random.default_rng(zlib.crc32(to_json(fields_of(case.spec)).encode()))
        require_memory(_WORKING_BYTES * runs * math.prod(case.port(0).shape), case.nodes[0])
        cases[number] = replace(case, inputs=aiming.swept_inputs(case.layer, runs, rng))
    return cases, files, skipped


def _obstacle(node: PoolingNode) -> str | None:
    if node.problem or node.unmodelled:
        return node.problem or node.unmodelled
    spec = node.spec
    if not spec.is_integer or any(end and end.dtype.kind == "f" for end in (node.src, node.dst)):
        return "it reads or writes floats"
    if None in spec.src.shape[1:]:
        return (
            f"its input, {shape_text(spec.src.shape)}, has open sizes: give the model's input "
            "shape, with --input-shape or input_shapes"
        )
    if node.has_indices:
        return "it gives indices, which a probe does not measure"
    if node.has_merged_pairs:
        return "it is quantized several times in a row, so no tensor holds its integers"
    one = replace(spec, src=replace(spec.src, shape=(1, *spec.src.shape[1:])))
    if refusal := Chain(one, "exact").refusal:
        return refusal
    return None if layer_of(one).has_outputs else "its output is empty"


def _copier(model: Any, survey: ModelSurvey) -> Any:
    if survey.format == "tflite":
        from qpool.models._tflite import copying

        source: Any = path_or_content(model)
        return copying.Copier(source)
    from qpool.models._onnx.copying import Copier

    assert survey.graph
    return Copier(survey.graph)


def _one_image(tensor: Tensor, end: TensorInfo) -> tuple[Tensor, Port]:
    """Describe an end of a node for a batch of 1. The file may give it another rank."""
    sizes = end.shape if tensor.rank in (0, len(end.shape)) else tensor.shape or ()
    shape = (1, *(size or 0 for size in sizes[1:]))
    if math.prod(shape) != math.prod(size or 0 for size in end.shape[1:]):
        raise Inexpressible(f"{tensor.name!r} does not have the batch as its first axis")
    return replace(tensor, shape=shape, dtype=end.dtype, quant=end.quant), Port(shape, end.dtype)


def _runs_of(cases: Sequence[ProbeCase]) -> Mapping[int, int]:
    """Share out the bytes evenly. What a small pool does not need goes to the larger ones."""
    sizes = [math.prod(case.port(0).shape) * case.port(0).dtype.itemsize for case in cases]
    needs = [aiming.sweep_runs(case.layer) for case in cases]
    runs = {number: least for number, (least, _) in enumerate(needs)}
    more = [max(min(most, MOST_RUNS) - least, 0) for least, most in needs]
    budget = MOST_BYTES * max(len(cases), _MOST_SHARERS) // _MOST_SHARERS
    left = max(budget - sum(sizes[number] * runs[number] for number in runs), 0)
    for done, number in enumerate(sorted(runs, key=lambda at: more[at] * sizes[at])):
        added = min(more[number], left // (len(cases) - done) // sizes[number])
        runs[number] += added
        left -= added * sizes[number]
    return runs
