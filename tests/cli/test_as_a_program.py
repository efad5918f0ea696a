"""What differs between systems: the streams of a real process, and paths."""

import json
import os
import subprocess
import sys
from pathlib import Path

LAYER = ["--shape", "1,4,4,1", "--dtype", "uint8", "--op", "max", "--kernel", "2"]
RUNTIME = "import qpool\nclass Npu(qpool.runtimes.Runtime): name = 'npu-\\u6c60'"


def run(*arguments, stdout=subprocess.PIPE):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-m", "qpool", *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment)


def test_a_runtime_at_an_absolute_path_with_a_name_outside_the_code_page():
    Path("npu.py").write_text(RUNTIME)
    arguments = ["validate", *LAYER, "--runtime", f"{Path('npu.py').absolute()}:Npu"]
    shown = run(*arguments)
    assert shown.returncode == 0, shown.stderr
    assert b"npu-\\u6c60" in shown.stdout
    assert "npu-\u6c60" in str(json.loads(run(*arguments, "--json").stdout))


def test_a_closed_pipe_is_neither_a_finding_nor_a_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        ended = run("info", stdout=pipe)
    assert ended.returncode not in (0, 1)
    assert b"Traceback" not in ended.stderr
