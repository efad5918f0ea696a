#!/usr/bin/env bash
# record_arm.sh FOLDER SEED [NAME ...]
# Records the makers' aarch64 wheels under qemu-user. An empty SEED is each recorder's own.
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1")
export CORPUS_OUT=$folder=$2
names=("${@:3}")
[ ${#names[@]} -gt 0 ] || names=(tflite-arm tflite-xnnpack-arm onnxruntime-arm)

cd "$(dirname "$0")/.."
. tools/arm_wheels.sh
qemu_version=$(qemu-aarch64 --version | awk 'NR == 1 { print $3 }')
export CORPUS_EMULATOR="qemu-aarch64 $qemu_version -cpu $cpu"

# record SCRIPT ARGUMENT...: runs a recorder with the wheels that were last unpacked.
record() {
    arm_python "$cpu" "$wheels" "tools/record/$1" "${@:2}"
}

for name in "${names[@]}"; do
    case $name in
    tflite-arm | tflite-xnnpack-arm)
        unpack litert "$litert"
        record record_tflite.py "${name%-arm}"
        ;;
    onnxruntime-arm)
        unpack onnxruntime onnxruntime==1.32.0 onnx
        record record_onnxruntime.py
        ;;
    mnn-arm)
        unpack mnn MNN==3.6.1 flatbuffers numpy
        record record_mnn.py
        ;;
    torch-arm)
        # The wheel is a CUDA build. It runs on the CPU, but links to 2.2 GB of CUDA's libraries.
        unpack torch --no-deps torch==2.13.0
        unpack torch numpy filelock fsspec jinja2 networkx sympy typing-extensions \
            "cuda-toolkit[cublas,cudart,cufft,cufile,cupti,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx]==13.0.3" \
            nvidia-cudnn-cu13==9.20.0.48 nvidia-cusparselt-cu13==0.8.1 nvidia-nvshmem-cu13==3.4.5 \
            nvidia-nccl-cu13==2.32.3
        record record_torch.py torch-qnnpack
        ;;
    *)
        echo "unknown name '$name': choose from {tflite,tflite-xnnpack,onnxruntime,mnn,torch}-arm" >&2
        exit 2
        ;;
    esac
done
