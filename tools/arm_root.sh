# shellcheck shell=bash
# Sourced from the repository's root by the scripts that run aarch64 code. Unpacks Debian's arm64
# Python in $root, and defines arm_python. Needs Debian or a derivative whose archive has arm64.
. tools/install_for.sh
work=$PWD/.cache/arm
root=$work/root

# arm_python CPU MODULES ARGUMENT...: Python on that emulated processor, with PYTHONPATH=MODULES.
arm_python() {
    local libraries=$root/usr/lib/aarch64-linux-gnu
    qemu-aarch64 -cpu "$1" -L "$root" -E "PYTHONHOME=$root/usr" -E "PYTHONPATH=$2" \
        -E "LD_LIBRARY_PATH=$libraries:$libraries/blas:$libraries/lapack" \
        "$root/usr/bin/python3" "${@:3}"
}

install_for qemu-aarch64 qemu-user

# The arm64 packages are unpacked here, and never installed.
packages=(libpython3-dev libstdc++6 libgomp1 python3-{numpy,pytest,hypothesis})
if ! grep -qsxF "${packages[*]}" "$root/complete"; then
    mkdir -p "$work"/apt/{lists,archives}/partial "$root"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
         -o APT::Sandbox::User="$(id -un)" -o Dir::State="$work/apt" -o Dir::State::status=/dev/null
         -o Dir::Cache="$work/apt")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends "${packages[@]}"
    for package in "$work"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    rm "$root"/usr/include/python3.*/numpy  # like a wheel, the build uses NumPy 2's headers
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
    echo "${packages[*]}" >"$root/complete"
fi

# cross_build: builds qpool for aarch64 in $built. With CLANG=1, clang compiles.
cross_build() {
    local compiler=aarch64-linux-gnu-g++ folder=$work headers=("$root"/usr/include/python3.*)
    install_for "$compiler" g++-aarch64-linux-gnu
    if [ "${CLANG:-}" = 1 ]; then
        install_for clang++ clang
        compiler="clang++ --target=aarch64-linux-gnu"
        folder=$work/clang
    fi
    built=$folder/lib
    _PYTHON_HOST_PLATFORM=linux-aarch64 SETUPTOOLS_EXT_SUFFIX=.so \
        CC=$compiler CXX=$compiler LDSHARED="$compiler -shared" LDCXXSHARED="$compiler -shared" \
        CPPFLAGS="-I${headers[0]} -idirafter $root/usr/include" \
        .venv/bin/python setup.py -q build --build-lib "$built" --build-temp "$folder/temp"
}
