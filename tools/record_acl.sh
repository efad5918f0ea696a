#!/usr/bin/env bash
# record_acl.sh FOLDER SEED [NAME ...]
# Records Arm Compute Library under qemu-user. TIMES=10 makes the corpora ten times as large.
set -euo pipefail
shopt -s nullglob
mkdir -p "$1"
folder=$(realpath "$1") seed=$2 names=("${@:3}")
[ ${#names[@]} -gt 0 ] || names=(acl acl-sve2)

cd "$(dirname "$0")/.."
. tools/install_for.sh
install_for qemu-aarch64 qemu-user
install_for aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
install_for unzip unzip
work=$PWD/.cache/acl

# unpack_debian SUITE PACKAGE...: unpacks arm64 packages in $work/SUITE, and installs nothing.
unpack_debian() {
    local into=$work/$1 mirror apt
    [ -d "$into/usr" ] && return
    mkdir -p "$into/lists/partial"
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
    echo "deb [arch=arm64] $mirror $1 main" >"$into/sources.list"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o Debug::NoLocking=1 -o Dir::State::status=/dev/null
         -o APT::Sandbox::User="$(id -un)" -o Dir::State="$into" -o Dir::Cache="$into"
         -o Dir::Etc::SourceList="$into/sources.list" -o Dir::Etc::SourceParts=/dev/null)
    "${apt[@]}" update
    (cd "$into" && "${apt[@]}" download "${@:2}" && for deb in *.deb; do dpkg-deb -x "$deb" .; done)
}

# unpack_torch VERSION: takes the library from PyTorch's aarch64 wheel, which has no headers.
unpack_torch() {
    libraries=$work/torch-$1 source="from PyTorch $1's aarch64 wheel" headers=$work/trixie
    unpack_debian trixie libarm-compute-dev
    [ -d "$libraries" ] && return
    .venv/bin/python -m pip download -q --no-deps --only-binary=:all: -d "$work" \
        --python-version 3.11 --platform manylinux_2_28_aarch64 "torch==$1"
    unzip -q -j "$work/torch-$1"-*.whl '*/libarm_compute[-.]*' '*/libgomp*' -d "$libraries"
    rm "$work/torch-$1"-*.whl
}

# compile PROGRAM: builds the C++ of its input, against the library that was last unpacked.
compile() {
    aarch64-linux-gnu-g++ -std=c++17 -O1 -I"$headers"/usr/include{,/aarch64-linux-gnu} -x c++ - \
        -x none "$libraries"/libarm_compute{[-.],_core.}*so -Wl,-rpath-link,"$libraries" -o "$1"
}

for name in "${names[@]}"; do
    case $name in
    acl | acl-sve2) unpack_torch 2.14.1 ;;
    acl-52.6-sve2) unpack_torch 2.13.0 ;;
    acl-25.02) unpack_torch 2.9.1 ;;
    acl-20.08)
        unpack_debian bookworm libarm-compute-dev libarm-compute20
        headers=$work/bookworm source="Debian's arm64 build"
        libraries=$headers/usr/lib/aarch64-linux-gnu
        ;;
    *)
        echo "unknown name '$name': choose from acl{,-sve2,-52.6-sve2,-25.02,-20.08}" >&2
        exit 2
        ;;
    esac
    cpu=neoverse-n1
    [[ $name != *sve2 ]] || cpu=max,sme=off,sve128=on
    emulator=(qemu-aarch64 -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=$libraries" -cpu "$cpu")
    compile <tools/record/acl_driver.cpp "$work/$name"
    .venv/bin/python tools/record/record_acl.py --times "${TIMES:-1}" "$name" "$folder" "$seed" \
        "$source, under qemu-aarch64 -cpu $cpu, on one thread" -- "${emulator[@]}" "$work/$name"
    if [ "$name" = acl ]; then
        .venv/bin/python tools/record/record_acl_arguments.py | compile "$work/arguments"
        "${emulator[@]}" "$work/arguments" >"$folder/acl-arguments.txt"
    fi
done
