#!/usr/bin/env bash
# run.sh [LAYER ...]
# Counts the instructions that qpool and XNNPACK execute on aarch64, for layers of published.py.
set -euo pipefail
cd "$(dirname "$0")/../.."
. tools/arm_wheels.sh
cross_build
unpack litert "$litert"

# Compiling Python's sources is slow under emulation, and moves the libraries: a first run does it.
unset PYTHONDONTWRITEBYTECODE
calls=(arm_python "$cpu" "$built:$wheels:benchmarks" -P benchmarks/arm/calls.py)
"${calls[@]}" --ranges >/dev/null
# Logging the interpreter too would take far longer, so a second run finds where the libraries lie.
ranges=$("${calls[@]}" --ranges)
QEMU_LOG=in_asm,exec,nochain QEMU_LOG_FILENAME=/dev/stdout QEMU_DFILTER=$ranges \
    "${calls[@]}" "$@" | .venv/bin/python benchmarks/arm/count.py
