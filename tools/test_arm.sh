#!/usr/bin/env bash
# Cross-builds qpool for aarch64, and runs pytest with these arguments in Debian's arm64 Python,
# under qemu-user. Needs Debian or a derivative whose archive has arm64. With CLANG=1, clang compiles.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/arm_root.sh
install_for aarch64-linux-gnu-g++ g++-aarch64-linux-gnu

compiler=aarch64-linux-gnu-g++
if [ "${CLANG:-}" = 1 ]; then
    install_for clang++ clang
    compiler="clang++ --target=aarch64-linux-gnu"
    work=$work/clang
fi
headers=("$root"/usr/include/python3.*)
_PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.so \
    CC=$compiler CXX=$compiler LDSHARED="$compiler -shared" LDCXXSHARED="$compiler -shared" \
    CPPFLAGS="-I${headers[0]} -idirafter $root/usr/include" \
    .venv/bin/python setup.py -q build --build-lib "$work/lib" --build-temp "$work/temp"

python=(arm_python cortex-a72 "$work/lib" -P)
"${python[@]}" -c 'import qpool; assert "fixed_neon" in qpool.implementations(), "no NEON loops"'
"${python[@]}" -m pytest -q -p no:cacheprovider "$@"
