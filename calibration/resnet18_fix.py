"""Quantizes ResNet-18 with ONNX Runtime, audits it on photos, and fixes it for a target."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from network import Array, crops_of, photos, resnet18, weights_file
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from safetensors.torch import load_file
from torch import nn

FEATURES, CLASSES = 512, 1000


class Feeds(CalibrationDataReader):
    def __init__(self, crops: Array) -> None:
        self._crops = iter(crops)

    def get_next(self) -> dict[str, Array] | None:
        return next(({"image": crop[None]} for crop in self._crops), None)


def export_and_quantize(crops: Array, float_file: Path, int8_file: Path) -> None:
    """What a user has done before coming to qpool."""
    weights, head = load_file(weights_file()), nn.Linear(FEATURES, CLASSES)
    head.load_state_dict({"weight": weights["fc.weight"], "bias": weights["fc.bias"]})
    classifier = nn.Sequential(resnet18(), nn.Flatten(), head).eval()
    example = torch.from_numpy(crops[:1].copy())
    torch.onnx.export(
        classifier,
        (example,),
        float_file,
        input_names=["image"],
        verbose=False,
        external_data=False,
    )
    # Without VNNI, x86 kernels saturate on weights of the full 8 bits.
    quantize_static(float_file, int8_file, Feeds(crops), per_channel=True, reduce_range=True)


def logits(model: Path, crops: Array) -> Array:
    session = onnxruntime.InferenceSession(model)
    return np.concatenate([session.run(None, {"image": crop[None]})[0] for crop in crops])


def qpool(command: str, folder: Path) -> int:
    """Run a command as at a prompt. Its status is 1 for a finding, and above that for an error."""
    print(f"\n$ qpool {command}", flush=True)
    status = subprocess.call([sys.executable, "-m", "qpool", *command.split()], cwd=folder)
    if status not in (0, 1):
        sys.exit(status)
    return status


def show_agreement(float_file: Path, before: Path, after: Path, crops: Array) -> None:
    """The photos have no labels, so the float model's answers stand for the truth."""
    real, old, new = (logits(model, crops) for model in (float_file, before, after))
    print(f"\nOn ONNX Runtime, of {len(crops)} answers:")
    for model, output in ((before, old), (after, new)):
        agreeing = np.sum(output.argmax(1) == real.argmax(1))
        sqnr_db = 10 * np.log10(np.square(real).sum() / np.square(output - real).sum())
        print(f"  {model.name} has {agreeing} of the float model's, and logits at {sqnr_db:.1f} dB")
    print(f"  the two share {np.sum(old.argmax(1) == new.argmax(1))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the models and crops.npy")
    parser.add_argument("--photos", type=Path, help="a folder of JPEG or PNG photos")
    parser.add_argument("--target", default="acl", help="the runtime to fix the model for")
    options = parser.parse_args()
    onnxruntime.disable_telemetry_events()

    paths, folder = photos(options.photos), options.folder
    seen, unseen = (np.concatenate(list(map(crops_of, half))) for half in (paths[::2], paths[1::2]))
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "crops.npy", unseen)
    float_file, int8_file, fixed_file = (folder / f"{n}.onnx" for n in ("float", "int8", "fixed"))
    export_and_quantize(seen, float_file, int8_file)

    qpool(f"audit int8.onnx --inputs crops.npy --target {options.target} mnn tflite", folder)
    if qpool(f"fix int8.onnx --target {options.target} -o fixed.onnx", folder):
        sys.exit(f"Not every pool could be made equal on {options.target}.")
    qpool(f"audit fixed.onnx --inputs crops.npy --target {options.target}", folder)
    show_agreement(float_file, int8_file, fixed_file, unseen)


if __name__ == "__main__":
    main()
