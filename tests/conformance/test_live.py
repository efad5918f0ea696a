"""Seeded differential tests against the installed PyTorch, ONNX Runtime and LiteRT."""

import json
import os
import subprocess
import sys
from pathlib import Path

import host
import pytest

LIVE = Path(__file__).with_name("live.py")
RECORDERS = Path(host.__file__).parent
CASES = 300
SEED = 7
# Whether the processor has it, whatever qpool was compiled for.
PROCESSOR_HAS = {"avx2": host.has_avx2(), "avx512": host.has_avx512()}


@pytest.mark.parametrize(
    ("runtime", "isa"),
    [
        ("torch", "avx512"),
        ("torch-avx2", "avx2"),
        ("torch-qnnpack", "avx512"),
        ("torch-qnnpack", "avx2"),
        ("onnxruntime", "avx2"),
        ("tflite", "avx2"),
        ("tflite-xnnpack", "avx2"),
    ],
)
def test_the_model_matches_the_library(runtime, isa):
    check_live(runtime, isa)


@pytest.mark.parametrize(
    ("runtime", "isa"),
    [
        ("torch", "avx512"),
        ("torch-avx2", "avx2"),
        ("torch-qnnpack", "avx2"),
        ("torch-pt2e", "avx2"),
    ],
)
def test_adaptive_pools_match_pytorch(runtime, isa):
    check_live(runtime, isa, "--adaptive", cases=120)


def check_live(runtime, isa, *flags, cases=CASES):
    if not PROCESSOR_HAS[isa]:
        pytest.skip(f"this needs x86-64 Linux, on a processor with {isa}")
    # PyTorch fixes its vector width when it is imported, so each run gets a process of its own.
    paths = filter(None, [str(RECORDERS), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, LIVE, runtime, str(cases), str(SEED), *flags],
        env={**os.environ, "ATEN_CPU_CAPABILITY": isa, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    tally = json.loads(result.stdout)
    assert tally["accepted"] > cases / 2
    assert tally["rejected"] > cases / 20
