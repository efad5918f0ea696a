# shellcheck shell=bash
# Sourced from the repository's root by the scripts that run the makers' aarch64 wheels, on $cpu.
. tools/arm_root.sh
cpu=neoverse-n1
litert=ai-edge-litert==2.4.1
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

# Without this file the guest reads the host's, and XNNPACK and ONNX Runtime crash.
describe_processor() {
    local features="fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
    for core in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %d\nFeatures\t: %s\n' "$core" "$features"
        printf 'CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n'
        printf 'CPU part\t: 0xd0c\nCPU revision\t: 1\n\n'
    done
}
mkdir -p "$root/proc"
describe_processor >"$root/proc/cpuinfo"

# unpack LIBRARY PIP_ARGUMENT...: adds aarch64 wheels to that library's folder, once.
unpack() {
    wheels=$work/wheels/$1
    grep -qsxF -- "${*:2}" "$wheels/unpacked" && return
    local python_version
    python_version=$(basename "$root"/usr/include/python3.*)
    .venv/bin/python -m pip install -q --no-warn-conflicts --upgrade --target "$wheels" \
        --python-version "${python_version#python}" --only-binary=:all: \
        --platform=manylinux{_2_28,_2_27,_2_25,_2_18,2014}_aarch64 "${@:2}"
    echo "${*:2}" >>"$wheels/unpacked"
}
