#!/usr/bin/env bash
# Installs the last commit in each way that users do, into clean environments outside the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH QPOOL_MAX_ISA

# try NAME HAS_VECTOR_LOOPS PIP_ARGUMENT...
try() {
    local name=$1 has_vector_loops=$2
    shift 2
    echo "== $name"
    rm -rf user && "$python" -m venv user
    user/bin/pip install -q --disable-pip-version-check --no-cache-dir "$@"
    user/bin/qpool demo
    user/bin/python - "$has_vector_loops" <<'PYTHON'
import sys
from importlib.resources import files

import qpool

rows = qpool.implementations()
assert any(row.startswith("fixed_") for row in rows) == (sys.argv[1] == "yes"), rows
for name in ("py.typed", "_kernels.pyi", "_audit/presentation/audit.html"):
    assert files("qpool").joinpath(name).is_file(), f"{name} was not installed"
PYTHON
}

git clone -q "$repository" source
PYTHON=$python source/tools/build_wheel.sh
mv source/dist .
oldest=$(sed -n 's/^dependencies = .*"numpy>=\([0-9.]*\)".*/\1/p' source/pyproject.toml)

CC=false CXX=false try "the manylinux wheel, with no compiler" yes --only-binary :all: dist/*.whl
try "the wheel, on NumPy $oldest" yes dist/*.whl "numpy==$oldest"
try "a git URL" yes "git+file://$repository"
QPOOL_VECTOR_LOOPS=0 try "the sdist, without the vector loops" no dist/*.tar.gz

micromamba create -y -q -p "$work/newest" -c conda-forge python
python=$work/newest/bin/python
try "the sdist, on conda-forge's newest: $("$python" --version)" yes dist/*.tar.gz
echo "== all five work"
