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
