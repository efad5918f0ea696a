"""Records OpenVINO's CPU plugin on QDQ ONNX models: python record_openvino.py.

Uninstall `openvino-telemetry` first: with it, importing OpenVINO sends usage data.
"""

from __future__ import annotations

import functools
import os
import sys

import numpy as np
import openvino
from corpus import Arrays, Case
from drawing import Rng, between, chance
from drawing_qdq import draw_for_onnx
from host import has_avx2
from isolation import Rejected
from models_onnx import QDQ_OPSET, build_qdq
from recording import record_unspoiled

# The name stands for AVX2. With AVX-512, small averages go to other kernels.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
CORE = openvino.Core()


@functools.lru_cache(1)  # each case runs more than once
def compiled(model: bytes) -> openvino.CompiledModel:
    return CORE.compile_model(CORE.read_model(model), "CPU", {"INFERENCE_NUM_THREADS": 1})


def run(case: Case, x: np.ndarray) -> Arrays:
    model = build_qdq(case)
    try:
        return {"y": compiled(model).create_infer_request().infer(x)[0]}
    except RuntimeError as error:  # the last line holds the reason
        raise Rejected(str(error).strip().splitlines()[-1]) from error


def draw(rng: Rng) -> Case:
    case = draw_for_onnx(rng)
    if chance(rng, 0.12):  # tiny tensors go to other kernels
        case["shape"][:2] = [1, between(rng, 1, 5)]
    return case


def main() -> None:
    if not has_avx2():
        sys.exit("openvino needs an x86-64 processor with AVX2")
    release = openvino.get_version().partition("-")[0]
    capabilities = ", ".join(CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES"))
    how = (
        f"openvino {release}, CPU plugin ({capabilities}), x86-64 AVX2, one thread, "
        f"a QDQ ONNX model at opset {QDQ_OPSET}, default transformations"
    )
    record_unspoiled("openvino", how, run, draw)


if __name__ == "__main__":
    main()
