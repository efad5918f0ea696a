"""The libraries that qpool reproduces, a file or a folder each. The manual has their rules.

They import the public names of `qpool.runtimes` and `qpool.models` alone, as a plug-in would.
"""

from importlib import import_module

from qpool.runtimes import Runtime


class ExactRuntime(Runtime):
    """Real arithmetic rounded once, with the shapes of PyTorch and ONNX: `Runtime`'s defaults."""

    name = "exact"
    version = "qpool's own"
    takes_pad_value = True
    takes_adaptive = True
    takes_divisor_override = True
    is_converted = False


# Each name, with its module in this folder and its class. A module loads when it is first needed.
RUNTIMES = {
    "exact": ":ExactRuntime",
    "acl": "acl:Acl",
    "acl-sve2": "acl:AclSve2",
    "acl-52.6-sve2": "acl:Acl526Sve2",
    "acl-25.02": "acl:Acl2502",
    "acl-20.08": "acl:Acl2008",
    "tflite": "litert:LiteRt",
    "tflite-xnnpack": "litert:LiteRtXnnpack",
    "tflite-arm": "litert:LiteRtArm",
    "tflite-xnnpack-arm": "litert:LiteRtXnnpackArm",
    "tflite-micro": "litert:LiteRtMicro",
    "onnxruntime": "onnxruntime:OnnxRuntime",
    "onnxruntime-arm": "onnxruntime:OnnxRuntimeArm",
    "onnxruntime-qdq": "onnxruntime:OnnxRuntimeQdq",
    "torch": "pytorch:Torch",
    "torch-avx2": "pytorch:TorchAvx2",
    "torch-qnnpack": "pytorch:TorchQnnpack",
    "torch-arm": "pytorch:TorchArm",
    "torch-pt2e": "pytorch:TorchPt2e",
    "executorch": "executorch:ExecuTorch",
    "cmsis-nn": "cmsis_nn:CmsisNn",
    "ethos-u55": "ethos_u:EthosU55",
    "ethos-u85": "ethos_u:EthosU85",
    "tosa": "tosa:Tosa",
    "mnn": "mnn:Mnn",
    "mnn-arm": "mnn:MnnArm",
    "mxnet": "mxnet:MxNet",
    "onednn": "onednn:OneDnn",
    "openvino": "openvino:OpenVino",
}


def new_runtime(name: str) -> Runtime:
    module, _, kind = RUNTIMES[name].partition(":")
    runtime: Runtime = getattr(import_module(f".{module}", __name__), kind)()
    return runtime
