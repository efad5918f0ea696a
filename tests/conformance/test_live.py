"""Seeded differential tests against the installed PyTorch, ONNX Runtime and LiteRT."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from qpool._dispatch.isa import available_isas

CASES = 300
# PyTorch fixes its vector width when it is imported, so each runtime gets a process of its own.
RUNTIMES = {
    "torch": "avx512",
    "torch-avx2": "avx2",
    "torch-qnnpack": "avx2",
    "onnxruntime": "avx2",
    "tflite": "avx2",
    "tflite-xnnpack": "avx2",
}


@pytest.mark.parametrize(("runtime", "isa"), RUNTIMES.items())
def test_the_model_matches_the_library(runtime, isa):
    if isa not in available_isas():
        pytest.skip(f"{runtime} stands for a processor with {isa}")
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("live.py"), runtime, str(CASES), "7"],
        env={**os.environ, "ATEN_CPU_CAPABILITY": isa},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    tally = json.loads(result.stdout)
    assert tally["ran"] > CASES / 2
    assert tally["rejected"] > CASES / 20
