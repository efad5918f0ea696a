"""Records ExecuTorch with the XNNPACK partitioner: python record_executorch.py."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from importlib.metadata import version

import executorch.kernels.quantized  # noqa: F401  (registers the portable conversions)
import numpy as np
import torch
import torch.nn.functional as F
from corpus import Arrays, Case, Corpus
from drawing import (
    Rng,
    between,
    chance,
    draw_base,
    draw_input,
    draw_out_quant,
    draw_quant,
    draw_torch_padding,
    overhang,
    pick,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from geometry import is_integer, spatial, window
from host import architecture
from isolation import Rejected, in_child
from record_torch_adaptive import draw_output_size
from recording import tidy, write_corpus

CASES = 400
POOLS = ("pool", "mean", "amax", "aten.max.")


def lowered(program: torch.export.ExportedProgram) -> tuple[bytes, bool]:
    """The .pte file, and whether XNNPACK took every pool."""
    try:
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        left = [str(node.target).partition(">")[0] for node in edge.exported_program().graph.nodes]
        return edge.to_executorch().buffer, not any(p in name for p in POOLS for name in left)
    except Exception as error:
        raise Rejected(f"lowering: {type(error).__name__}: {error}") from None


def executed(file: bytes, inputs: Sequence[torch.Tensor]) -> list[list[np.ndarray]]:
    """The outputs of a .pte file for each input, on one thread."""
    portable_lib._unsafe_reset_threadpool(1)
    try:
        module = portable_lib._load_for_executorch_from_buffer(file)
        return [[y.numpy().copy() for y in module.forward([x])] for x in inputs]
    except RuntimeError as error:
        raise Rejected(f"running: {error}") from None


class Layer(torch.nn.Module):
    """A case's float pool, with a dequantize before it and a quantize after it for integers."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        case, operators = self.case, torch.ops.quantized_decomposed
        if not is_integer(case):
            return self.pool(x)
        storage = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, x.dtype)
        y = self.pool(operators.dequantize_per_tensor(x, *case["quant"], *storage))
        return operators.quantize_per_tensor(y, *(case["out_quant"] or case["quant"]), *storage)

    def pool(self, x: torch.Tensor) -> torch.Tensor:
        case, rank = self.case, x.dim() - 2
        name = f"{case['op']}_pool{rank}d"
        if case["kernel"] == "adaptive" or (case["kernel"], case["op"]) == ("global", "avg"):
            return getattr(F, f"adaptive_{name}")(x, case.get("output_size", 1))
        kernel, stride, dilation = window(case)
        padding = [0] * rank if case["padding"] == "valid" else [p for p, _ in case["padding"]]
        if case["op"] == "max":
            return getattr(F, name)(x, kernel, stride, padding, dilation, case["ceil_mode"])
        options = case["ceil_mode"], case["count_include_pad"]
        return getattr(F, name)(x, kernel, stride, padding, *options)


def draw(rng: Rng) -> Case:
    op, dtype = pick(rng, ["avg", "avg", "max"]), pick(rng, ["int8"] * 9 + ["uint8", "int16"])
    dtype = "float32" if chance(rng, 0.08) else dtype
    case = draw_base(rng, op, dtype, pick(rng, [1] * 3 + [2] * 14 + [3]), last=False)
    if is_integer(case):
        case["quant"] = draw_quant(rng, dtype)
        if chance(rng, 0.5 if op == "avg" else 0.2):
            case["out_quant"] = draw_out_quant(rng, case)
    if chance(rng, 0.1):
        size = draw_output_size(rng, spatial(case))
        case.update(kernel="adaptive", stride=None, output_size=size)
    elif case["kernel"] != "global":
        draw_torch_padding(rng, case)
        case["count_include_pad"] = op == "avg" and chance(rng, 0.3)
        if chance(rng, 0.05):
            overhang(rng, case)
        elif chance(rng, 0.12) and len(case["kernel"]) < 3:  # a kernel longer than the input
            kernel = case["kernel"] = [size + between(rng, 0, 4) for size in spatial(case)]
            case["padding"] = [[k // 2] * 2 for k in kernel]
            case["stride"] = [between(rng, 1, 3) for _ in kernel]
        elif op == "max" and chance(rng, 0.25):
            fits = zip(case["kernel"], spatial(case), strict=True)
            case["dilation"] = [2 if 2 * kernel - 1 <= size else 1 for kernel, size in fits]
    return case


def is_far_off(case: Case, y: np.ndarray, expected: np.ndarray) -> bool:
    allowed = 1 if is_integer(case) else 1e-4
    return not (np.abs(y.astype(np.float64) - expected) <= allowed).all()


def observe(case: Case, x: np.ndarray) -> tuple[Case, Arrays]:
    """The case with the verdict added, and its arrays. Only running needs a child process."""
    layer, tensor = Layer(case), torch.from_numpy(x)
    try:
        file, is_delegated = lowered(torch.export.export(layer, (tensor,)))
    except Rejected as refusal:
        return {**case, "accepted": False, "error": tidy(str(refusal))}, {}
    case = {**case, "delegated": is_delegated}
    outcome = in_child(lambda: executed(file, [tensor])[0][0])
    if outcome.state == "rejected":
        return {**case, "accepted": False, "error": tidy(outcome.value)}, {}
    if outcome.state == "crashed":
        return {**case, "accepted": True, "undefined": f"crash: {outcome.value}"}, {}
    case.update(accepted=True, result_shape=list(outcome.value.shape))
    if is_far_off(case, outcome.value, layer(tensor).numpy()):
        return {**case, "undefined": "garbage: far from PyTorch's own result"}, {}
    return case, {"x": x, "y": outcome.value}


def prepare() -> str:
    """Quiets the libraries, and names them for a recording's header."""
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    names = ", ".join(f"{name} {version(name)}" for name in ("executorch", "torchao", "torch"))
    cpu = f"{architecture()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{names}, {cpu}, one thread, XnnpackPartitioner"


def fill(corpus: Corpus, rng: Rng) -> None:
    for _ in range(CASES):
        case = draw(rng)
        case, arrays = observe(case, draw_input(rng, case))
        corpus.add(case, **arrays)


if __name__ == "__main__":
    write_corpus("executorch", prepare(), fill)
