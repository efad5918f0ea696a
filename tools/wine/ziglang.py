"""`python -m ziglang` for a Windows Python under Wine: it runs the Linux build of the same zig.

The Windows build locks its cache with a call that fails under Wine 8. QPOOL_LINUX_ZIG is the path
of the Linux one.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def for_linux(argument: object) -> str:
    """Wine shows Linux's root as the drive Z."""
    return str(argument).replace("Z:\\", "/").replace("\\", "/")


with tempfile.TemporaryDirectory(dir=Path("build").absolute(), ignore_cleanup_errors=True) as job:
    script, output, status = (Path(job, name) for name in ("script", "output", "status"))
    command = shlex.join([os.environ["QPOOL_LINUX_ZIG"], *map(for_linux, sys.argv[1:])])
    here, there = shlex.quote(for_linux(Path.cwd())), shlex.quote(for_linux(job))
    lines = f"cd {here}\n{command} >{there}/output 2>&1\necho $? >{there}/status\n"
    script.write_bytes(lines.encode())
    # Wine can start a Linux program, but cannot wait for it.
    subprocess.run(["start.exe", "/unix", "/bin/sh", for_linux(script)], check=True)
    while not (status.exists() and status.read_text()):
        time.sleep(0.1)
    sys.stderr.buffer.write(output.read_bytes())
    sys.exit(int(status.read_text()))
