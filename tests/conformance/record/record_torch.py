"""Records PyTorch's CPU pooling.

python record_torch.py [torch] [torch-qnnpack]
ATEN_CPU_CAPABILITY=avx2 python record_torch.py torch-avx2
"""

from __future__ import annotations

import functools
import sys
import warnings

import drawing as d
import numpy as np
import torch
from drawing import Arrays, Case, Rng
from torch.nn import functional

ENGINES = {"torch": "x86", "torch-qnnpack": "qnnpack"}
# The x86 engine's averages depend on the vector width, which is fixed for the whole process.
CAPABILITIES = {"torch": "AVX512", "torch-avx2": "AVX2"}


def pool(case: Case, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rank = tensor.dim() - 2
    if case["op"] == "avg" and case["kernel"] == "global":
        return (getattr(functional, f"adaptive_avg_pool{rank}d")(tensor, 1),)
    kernel, stride, dilation = d.window(case)
    function = getattr(functional, f"{case['op']}_pool{rank}d")
    common = (tensor, kernel, stride, padding(case))
    if case["op"] == "avg":
        return (function(*common, case["ceil_mode"], case["count_include_pad"]),)
    if case.get("indices"):
        return function(*common, dilation, ceil_mode=case["ceil_mode"], return_indices=True)
    return (function(*common, dilation, ceil_mode=case["ceil_mode"]),)


def padding(case: Case) -> list[int]:
    if case["padding"] == "valid":
        return [0] * len(d.spatial(case))
    assert all(before == after for before, after in case["padding"]), "padding is symmetric"
    return [before for before, _ in case["padding"]]


def run(case: Case, x: np.ndarray) -> Arrays:
    tensor = torch.from_numpy(x).clone()
    if case["quant"]:
        tensor = torch._make_per_tensor_quantized_tensor(tensor, *case["quant"])
    if d.channels_last(case):  # a view, so the memory stays channels-last
        tensor = tensor.permute(0, x.ndim - 1, *range(1, x.ndim - 1))
    try:
        outputs = pool(case, tensor)
    except (RuntimeError, ValueError, IndexError) as error:
        raise d.Rejected(str(error).split(". This could be because")[0]) from error
    arrays = [(t.int_repr() if t.is_quantized else t).numpy() for t in outputs]
    if d.channels_last(case):
        arrays = [np.moveaxis(a, 1, -1) for a in arrays]
    return {
        name: np.ascontiguousarray(a) for name, a in zip(["y", "indices"], arrays, strict=False)
    }


def draw(rng: Rng, large: bool, engine: str) -> Case:
    op = d.pick(rng, ["avg", "avg", "avg", "max", "max"])
    if engine == "qnnpack":  # the engine only matters to quantized tensors
        dtype = d.pick(rng, ["uint8"] * 10 + ["int8", "int8", "int32"])
    else:
        floats = ["float32"] * (5 if op == "max" else 2) + ["float16", "float64"]
        dtype = d.pick(rng, ["uint8", "int8"] * 5 + ["int32"] * 2 + floats)
    rank = d.pick(rng, [1, 2, 2, 2, 2, 2, 3])
    case = d.draw_base(rng, op, dtype, rank, d.chance(rng, 0.6), large)
    if d.is_integer(case) and not (engine == "x86" and op == "max" and d.chance(rng, 0.15)):
        case["quant"] = d.draw_quant(rng, dtype)
    if op == "max" and not case["quant"] and d.chance(rng, 0.65):
        case["indices"] = True
    if case["kernel"] == "global":
        if op == "avg" and rank == 3 and case["quant"]:  # would run the generic mean, not a pool
            case["kernel"] = d.spatial(case)
        return case
    if d.chance(rng, 0.6):
        case["padding"] = [[d.between(rng, min(k // 2, 1), k // 2)] * 2 for k in case["kernel"]]
    case["ceil_mode"] = d.chance(rng, 0.3)
    if op == "max" and d.chance(rng, 0.3):
        case["dilation"] = [d.between(rng, 1, 3) for _ in range(rank)]
    if d.chance(rng, 0.08):
        d.overhang(rng, case)
    case["count_include_pad"] = op == "avg" and d.chance(rng, 0.5)
    return case


def spoil(rng: Rng, case: Case) -> None:
    kind = d.pick(rng, ["geometry"] * 8 + ["dtype", "indices"])
    if kind == "geometry":
        kinds = ["kernel", "stride", "unit kernel", "empty"] + ["big kernel", "padding"] * 2
        d.spoil_geometry(rng, case, kinds + ["dilation"] * 2 * (case["op"] == "max"))
    elif kind == "dtype":
        case.update(dtype=d.pick(rng, d.DTYPES), quant=None)
    elif case["op"] == "max":
        case["indices"] = True


def undefined(case: Case, result_shape: list[int]) -> str | None:
    if min(d.window(case)[1]) < 0:
        return "garbage: a negative stride goes unchecked"
    if 0 not in result_shape and (
        0 in d.spatial(case) or d.has_empty_window(case, result_shape, padding(case))
    ):
        return "garbage: a window holds no input cell"
    return None


def main(runtimes: list[str]) -> None:
    engines = {**ENGINES, "torch-avx2": ENGINES["torch"]}
    capability = torch.backends.cpu.get_cpu_capability()
    for runtime in runtimes:
        if runtime not in engines:
            sys.exit(f"unknown runtime {runtime!r}: choose from {', '.join(engines)}")
        needed = CAPABILITIES.get(runtime, capability)
        if capability != needed:
            sys.exit(
                f"{runtime} needs PyTorch's {needed} kernels, but this process runs {capability}: "
                f"set ATEN_CPU_CAPABILITY={needed.lower()}, on a processor that has {needed}"
            )
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for runtime in runtimes:
        engine = torch.backends.quantized.engine = engines[runtime]
        recorded_with = f"torch {torch.__version__}, x86-64 {capability}, quantized engine {engine}"
        drawer = functools.partial(draw, engine=engine)
        d.record(runtime, recorded_with, run, drawer, spoil, undefined)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ENGINES))
