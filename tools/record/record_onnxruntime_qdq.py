"""Records ONNX Runtime on QDQ models that it does not fuse: python record_onnxruntime_qdq.py."""

from __future__ import annotations

import numpy as np
import onnxruntime
from corpus import Arrays, Case
from drawing_qdq import draw_for_onnx
from host import corpus_name, processor
from models_onnx import QDQ_OPSET, build_qdq
from record_onnxruntime import invoke
from recording import record_unspoiled


def run(case: Case, x: np.ndarray) -> Arrays:
    return invoke(build_qdq(case), x)


def main() -> None:
    how = (
        f"onnxruntime {onnxruntime.__version__}, CPU provider, {processor()}, opset {QDQ_OPSET}, "
        "DequantizeLinear, one pool and QuantizeLinear, graph optimisation off"
    )
    record_unspoiled(corpus_name("onnxruntime-qdq"), how, run, draw_for_onnx)


if __name__ == "__main__":
    main()
