"""How time and peak memory grow with the job, through Python and through the command line.

Each figure is of a new process, with its start and its children, on one thread. A usual model has
20 pools and a large one 200. It exits with 1 if ten times the job costs over twelve times as much.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators
from audit import onnx_network, pools
from racing import usage

import qpool

USUAL_POOLS, MOST_GROWTH = 20, 12
# Each job as Python and as a command. It runs in the folder of its size, which `prepare` fills.
JOBS = {
    "a model's probe": ("qpool.probe('m.onnx').save('p1')", "probe m.onnx -o p2"),
    "learning from it": ("qpool.learn('own', 'own.npz')", "learn own own.npz -o own.json"),
    "the general probe, which has one size": ("qpool.probe().save('p3')", "probe -o p4"),
    "learning from a tenth of it, and from all": (
        "qpool.learn('../general', 'general.npz')",
        "learn ../general general.npz -o general.json",
    ),
    "`check_kernel` on 1 dtype and op, and on 10": ("import kernel", None),
    "reading a .pt2 program": ("qpool.models.read('m.pt2')", "audit m.pt2 --target torch-pt2e"),
    "an audit that asks ONNX Runtime": (
        "qpool.audit('m.onnx', 'onnxruntime')",
        "audit m.onnx --target onnxruntime",
    ),
    "`fix`": ("qpool.fix_model('m.onnx', 'acl')", "fix m.onnx --target acl -o fixed.onnx"),
}
KERNEL = """
import qpool.testing
def kernel(x, spec):
    return qpool.pool(x, spec.config, quant=spec.src.quant, out_quant=spec.out_quant)
qpool.testing.check_kernel(kernel, dtypes={}, ops={})
"""
CHECKED = {
    1: (["int8"], ["avg"]),
    10: (["uint8", "int8", "int16", "int32", "float32"], ["max", "avg"]),
}


class Program(torch.nn.Module):
    """A chain of quantized averages that keep the input's size."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.quants = [pool.quant for pool in pools(count + 1)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        operators, codes = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        for quant, out_quant in zip(self.quants, self.quants[1:], strict=False):
            real = operators.dequantize_per_tensor(x, *quant, *codes)
            pooled = torch.nn.functional.avg_pool2d(real, 3, 1, 1)
            x = operators.quantize_per_tensor(pooled, *out_quant, *codes)
        return x


def save_outputs(path: str, cases: Sequence) -> None:
    """As a device that pools exactly would give them."""
    outputs = {}
    for case in cases:
        src, config, out_quant = case.spec.src, case.spec.config, case.spec.out_quant
        outputs[case.name] = qpool.pool(
            case.inputs, config, layout=src.layout, quant=src.quant, out_quant=out_quant
        )
    np.savez(path, **outputs)


def prepare(size: int, general: qpool.Probe) -> None:
    Path("m.onnx").write_bytes(onnx_network(size * USUAL_POOLS))
    (own := qpool.probe("m.onnx")).save("own")
    save_outputs("own.npz", own.cases)
    save_outputs("general.npz", general.cases[: len(general.cases) * size // 10])
    Path("kernel.py").write_text(KERNEL.format(*CHECKED[size]))
    example = torch.zeros((1, 64, 28, 28), dtype=torch.int8)
    torch.export.save(torch.export.export(Program(size * USUAL_POOLS), (example,)), "m.pt2")


def row(job: str, door: str, *arguments: str) -> bool:
    """Print the job's figures, and return whether it grows too fast."""
    used = []
    for size in CHECKED:
        with contextlib.chdir(str(size)):
            used.append(usage(*arguments))
    usual, large = used
    slower, larger = large.seconds / usual.seconds, large.megabytes / usual.megabytes
    print(
        f"| {job} | {door} | {usual.seconds:.2f} | {large.seconds:.2f} | {slower:.1f} "
        f"| {usual.megabytes:.0f} | {large.megabytes:.0f} | {larger:.1f} |",
        flush=True,
    )
    return max(slower, larger) > MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="keep the jobs whose name contains this")
    only = parser.parse_args().only
    warnings.simplefilter("ignore")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", QPOOL_NUM_THREADS="1")
    print("| job | through | usual, s | tenfold, s | growth | usual, MB | tenfold, MB | growth |")
    print("| --- | --- |" + " ---: |" * 6)
    is_over = False
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        (general := qpool.probe()).save("general")
        for size in CHECKED:
            os.mkdir(str(size))
            with contextlib.chdir(str(size)):
                prepare(size, general)
        for job, (code, command) in JOBS.items():
            if only in job:
                is_over |= row(job, "Python", "-c", f"import qpool; {code}")
                if command:
                    is_over |= row(job, "the command", "-m", "qpool", *command.split())
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
