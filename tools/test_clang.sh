#!/usr/bin/env bash
# Builds qpool with clang, and runs pytest with these arguments on that build.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/install_for.sh
install_for clang++ clang
work=$PWD/.cache/clang

CC=clang CXX=clang++ LDSHARED="clang -shared" LDCXXSHARED="clang++ -shared" \
    .venv/bin/python setup.py -q build --build-lib "$work/lib" --build-temp "$work/temp"

export PYTHONPATH=$work/lib PYTHONSAFEPATH=1
.venv/bin/python -c 'import qpool; assert ".cache" in qpool.__file__, "not the build by clang"'
.venv/bin/python -m pytest -q "$@"
