#!/usr/bin/env bash
# Writes the sdist to dist/, and from it a wheel that runs on any Linux with glibc 2.28 or later.
set -euo pipefail
cd "$(dirname "$0")/.."
machine=$(uname -m)
platform=linux-${machine/x86_64/64}
toolchain=$PWD/.cache/manylinux
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The system's compiler would link to the system's glibc, which is newer.
[ -d "$toolchain" ] || micromamba create -y -q -p "$toolchain" -c conda-forge \
    "gxx_impl_$platform=12" "sysroot_$platform=2.28"
"${PYTHON:-python3}" -m venv "$work/venv"
PATH=$work/venv/bin:$PATH
pip install -q --disable-pip-version-check build auditwheel patchelf

export CC=$toolchain/bin/$machine-conda-linux-gnu-gcc CXX=$toolchain/bin/$machine-conda-linux-gnu-g++
# Python's own link command may name folders of this machine. Old systems also have an old C++
# library, so each module keeps a private copy of the little that it uses.
export LDSHARED="$CXX -shared" LDCXXSHARED="$CXX -shared"
export LDFLAGS="-s -static-libstdc++ -Wl,--exclude-libs,ALL -Wl,--gc-sections"
python -m build --outdir "$work/built" . >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
auditwheel repair --only-plat --plat "manylinux_2_28_$machine" --wheel-dir dist "$work"/built/*.whl
cp "$work"/built/*.tar.gz dist
