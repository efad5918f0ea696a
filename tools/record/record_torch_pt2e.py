"""Records the reference form of PyTorch's PT2E quantization: python record_torch_pt2e.py."""

from __future__ import annotations

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed
from corpus import Arrays, Case
from drawing_qdq import draw_for_torch
from host import architecture, corpus_name
from record_torch import as_array, channels_second, pool_or_reject
from recording import record_unspoiled


def run(case: Case, x: np.ndarray) -> Arrays:
    operators = torch.ops.quantized_decomposed
    tensor = channels_second(case, torch.from_numpy(x))
    limits = np.iinfo(x.dtype)
    storage = (limits.min, limits.max, tensor.dtype)
    real = operators.dequantize_per_tensor(tensor, *case["quant"], *storage)
    (pooled,) = pool_or_reject(case, real)
    out_quant = case["out_quant"] or case["quant"]
    return {"y": as_array(case, operators.quantize_per_tensor(pooled, *out_quant, *storage))}


def main() -> None:
    torch.set_num_threads(1)
    how = (
        f"torch {torch.__version__}, {architecture()} {torch.backends.cpu.get_cpu_capability()}, "
        "one thread, quantized_decomposed operators round the float32 operator"
    )
    record_unspoiled(corpus_name("torch-pt2e"), how, run, draw_for_torch)


if __name__ == "__main__":
    main()
