#!/usr/bin/env bash
# Cross-builds qpool for aarch64, and runs pytest with these arguments in Debian's arm64 Python,
# under qemu-user. Needs Debian or a derivative whose archive has arm64.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/.cache/arm
root=$work/root

if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-g++ >/dev/null; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root apt-get install -y -qq --no-install-recommends qemu-user g++-aarch64-linux-gnu >/dev/null
fi

# The arm64 packages are unpacked here, and never installed.
if [ ! -e "$root/complete" ]; then
    mkdir -p "$work"/apt/{lists,archives}/partial "$root"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
         -o APT::Sandbox::User="$(id -un)" -o Dir::State="$work/apt" -o Dir::State::status=/dev/null
         -o Dir::Cache="$work/apt")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends \
        libpython3-dev libstdc++6 python3-{numpy,pytest,hypothesis}
    for package in "$work"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    rm "$root"/usr/include/python3.*/numpy  # like a wheel, the build uses NumPy 2's headers
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
    touch "$root/complete"
fi

compiler=aarch64-linux-gnu-g++
headers=("$root"/usr/include/python3.*)
_PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.so \
    CC=$compiler CXX=$compiler LDSHARED="$compiler -shared" LDCXXSHARED="$compiler -shared" \
    CPPFLAGS="-I${headers[0]} -idirafter $root/usr/include" \
    .venv/bin/python setup.py -q build --build-lib "$work/lib" --build-temp "$work/temp"

libraries=$root/usr/lib/aarch64-linux-gnu
python=(qemu-aarch64 -cpu cortex-a72 -L "$root" -E "PYTHONHOME=$root/usr" -E "PYTHONPATH=$work/lib"
        -E "LD_LIBRARY_PATH=$libraries:$libraries/blas:$libraries/lapack" "$root/usr/bin/python3" -P)
"${python[@]}" -c 'import qpool; assert "fixed_neon" in qpool.implementations(), "no NEON loops"'
"${python[@]}" -m pytest -q -p no:cacheprovider "$@"
