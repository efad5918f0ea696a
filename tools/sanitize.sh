#!/usr/bin/env bash
# Runs the kernel tests under AddressSanitizer and UndefinedBehaviorSanitizer, with bounds checks on.
# The tests take every instruction set that can run here.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/.cache/sanitize
compiler=${CXX:-g++}
mkdir -p "$work"

# Python builds extensions with -fwrapv, which would hide signed overflow.
flags="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-wrapv"
flags+=" -fno-sanitize-address-use-after-scope"  # it forces every tile out of registers
QPOOL_BOUNDS_CHECKS=1 CPPFLAGS=$flags LDFLAGS=$flags \
    .venv/bin/python setup.py -q build --build-lib "$work/lib" --build-temp "$work/temp"

export PYTHONPATH=$work/lib PYTHONSAFEPATH=1
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)"
export LD_PRELOAD
.venv/bin/python -c 'import qpool; assert ".cache" in qpool.__file__, "not the instrumented build"'
.venv/bin/python -m pytest -q -n auto --capture=sys "$@"
