"""Leads from what a user has to the names that stand for it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from qpool._core.arguments import as_instance


@dataclass(frozen=True)
class Device:
    """A kind of device with its software, and the runtimes that come nearest to it.

    Attributes
    ----------
    description : str
        What the user has.
    runtimes : tuple of str
        The names to use, the likeliest first. It is empty where qpool has no model.
    note : str
        How to choose among them, and what was not measured.

    Examples
    --------
    >>> qpool.runtimes.devices("raspberry pi onnx")[0].runtimes
    ('onnxruntime-arm',)
    """

    description: str
    runtimes: tuple[str, ...]
    note: str


_NO_MODEL = Device(
    "a Qualcomm (Hexagon, QNN), Rockchip, Edge TPU, TensorRT, Core ML or any other device",
    (),
    "qpool has no model of that library. To measure it, run the files of qpool probe there, and "
    "give the outputs to qpool learn.",
)
_DEVICES = (
    Device(
        "an Android phone or an iPhone with LiteRT (TensorFlow Lite)",
        ("tflite-xnnpack-arm", "tflite-arm"),
        "The second is without the XNNPACK delegate. The Linux build was measured, and no "
        "Android or iOS build, GPU or NPU delegate.",
    ),
    Device(
        "a Raspberry Pi, Jetson or Graviton with LiteRT (TensorFlow Lite)",
        ("tflite-xnnpack-arm", "tflite-arm"),
        "The second is without the XNNPACK delegate. 32-bit systems were not measured.",
    ),
    Device(
        "a Raspberry Pi, Graviton, Android phone or iPhone with ONNX Runtime",
        ("onnxruntime-arm",),
        "The CPU provider of the 64-bit Linux build was measured, and no other.",
    ),
    Device(
        "a Raspberry Pi or Graviton with PyTorch",
        ("torch-arm",),
        "It stands for the qnnpack engine, which is not the wheel's default.",
    ),
    Device("an Android phone or an iPhone with MNN", ("mnn-arm",), "The Linux build was measured."),
    Device(
        "an Arm Cortex-A or Neoverse core with Arm Compute Library or Arm NN",
        ("acl", "acl-sve2", "acl-52.6-sve2", "acl-25.02", "acl-20.08"),
        "The second is for cores with SVE2, as most Armv9 ones are. The last three are older "
        "versions. Arm NN 23.08 had the same bytes.",
    ),
    Device(
        "an Arm Cortex-M microcontroller, such as an M0, M4, M7, M33, M55 or M85, or CMSIS-NN",
        ("tflite-micro", "cmsis-nn"),
        "The first is for a .tflite model, and the second for calls to the kernels. Their pools "
        "round alike.",
    ),
    Device(
        "an STM32, ESP32, nRF52, RP2040 or another microcontroller with TFLite Micro",
        ("tflite-micro",),
        "The reference kernels were measured, and not the ESP32-S3's or ESP32-P4's own.",
    ),
    Device(
        "an Arm Ethos-U55, Ethos-U65 or Ethos-U85 NPU, through Vela",
        ("ethos-u55", "ethos-u85"),
        "The first serves the U65 too. They say whether a layer stays on the NPU; its bytes are "
        "not known.",
    ),
    Device(
        "ExecuTorch, or PyTorch's PT2E quantization",
        ("executorch", "torch-pt2e", "ethos-u55", "ethos-u85", "cmsis-nn"),
        "executorch is the XNNPACK partitioner, measured on x86-64 alone, and torch-pt2e the "
        "program before it is lowered. For a .pt2 file, the others answer by the source of "
        "ExecuTorch's Ethos-U and Cortex-M back ends.",
    ),
    Device("a compiler that follows TOSA", ("tosa",), "The reference model was measured."),
    Device(
        "an x86 PC or server with LiteRT (TensorFlow Lite)",
        ("tflite-xnnpack", "tflite"),
        "The second is without the XNNPACK delegate.",
    ),
    Device(
        "an x86 PC or server with ONNX Runtime",
        ("onnxruntime", "onnxruntime-qdq"),
        "The first is its integer operators, and the second a QDQ pool that is left in float.",
    ),
    Device(
        "an x86 PC or server with PyTorch",
        ("torch", "torch-avx2", "torch-qnnpack"),
        "The first needs AVX-512. The third is the qnnpack engine.",
    ),
    Device(
        "an Intel or AMD x86 PC or server with OpenVINO, oneDNN, MNN or MXNet",
        ("openvino", "onednn", "mnn", "mxnet"),
        "Each has the name of its library. OpenVINO's GPU and NPU plug-ins were not measured.",
    ),
    _NO_MODEL,
)
_FILLERS = {
    "a",
    "an",
    "and",
    "my",
    "on",
    "or",
    "the",
    "with",
    "board",
    "chip",
    "cpu",
    "for",
    "using",
}


def devices(words: str = "") -> tuple[Device, ...]:
    """Find which runtimes stand for the device that you have.

    Parameters
    ----------
    words : str, optional
        Such as "android litert", "Cortex-M55" or "ExecuTorch". Without any, all are listed.

    Returns
    -------
    tuple of Device
        Those whose description has the most of the words. A word that is in none, such as
        the name of another library, leads to the last entry, which has no runtimes.

    Examples
    --------
    >>> [device.runtimes for device in qpool.runtimes.devices("a Cortex-M55")]
    [('tflite-micro', 'cmsis-nn')]
    """
    wanted = _words_of(as_instance(words, str, "words"))
    if not wanted:
        return _DEVICES
    known = set().union(*(_words_of(device.description) for device in _DEVICES))
    if any(not re.fullmatch(r"[a-z]?\d+[a-z]?", word) for word in wanted - known):  # as in "Pi 4B"
        return (_NO_MODEL,)
    hits = {device: len(wanted & _words_of(device.description)) for device in _DEVICES}
    most = max(hits.values())
    return tuple(device for device in _DEVICES if 0 < hits[device] == most) or (_NO_MODEL,)


def _words_of(text: str) -> set[str]:
    written_out = text.lower().replace("tflite", "litert").replace("onnxruntime", "onnx")
    families = re.sub(r"\b(stm32|esp32|nrf5)[a-z0-9]*", r"\1", written_out)
    families = re.sub(r"\bcortex[- ]?([am])\d*", r"cortex cortex\1", families)
    families = re.sub(r"\bethos[- ]?u\b", "ethos", families)
    return set(re.findall(r"[a-z0-9]+", families)) - _FILLERS
