"""A build is chosen only if the processor has all that it uses. QEMU plays the processors."""

import os
import shutil
import subprocess
import sys

import pytest

import qpool

pytestmark = pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or "avx2" not in qpool.build_info().available_isas,
    reason="needs qemu-x86_64, and the AVX2 build",
)

PROGRAM = """
import numpy as np, qpool
for dtype in ("float16", "float32", "int8"):
    assert (qpool.avg_pool(np.full((1, 6, 6, 64), 3, dtype), 3) == 3).all()
print(*qpool.build_info().available_isas)
"""


@pytest.mark.parametrize(
    ("processor", "isas"),
    [
        ("Haswell", "baseline avx2"),
        ("Haswell,-f16c", "baseline"),
        ("Haswell,-fma", "baseline"),
        ("Haswell,-xsave", "baseline"),  # as under a system that does not save the wide registers
    ],
)
def test_a_missing_part_rules_a_build_out(processor, isas):
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", PROGRAM]
    environment = os.environ | {
        "OPENBLAS_CORETYPE": "Nehalem"
    }  # its own check misses some of these
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, isas), done.stderr
