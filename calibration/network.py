"""ResNet-18 and ResNet-50 with timm's pretrained weights, and photos to feed them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import skimage
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn

import qpool.torch
from qpool import PoolConfig

Array = NDArray[Any]

MODEL, DEEPER_MODEL = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
# Each pool's module, with the name of the tensor that enters it.
POOLS = {
    "maxpool": ("stem_relu", PoolConfig("max", 3, stride=2, padding=1)),
    "global_pool": ("last_relu", PoolConfig("avg", "global")),
}
SAMPLE_PHOTOS = (
    *("astronaut.png", "chelsea.png", "rocket.jpg", "camera.png", "brick.png"),
    *("hubble_deep_field.jpg", "coins.png", "grass.png", "coffee.png", "motorcycle_left.png"),
    *("gravel.png", "ihc.png", "retina.jpg", "moon.png", "clock_motion.png", "text.png"),
)
# The network was trained on pixels normalized by ImageNet's statistics.
RGB_MEAN, RGB_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTO_SIZE, CROP_SIZE = 256, 224
CORNERS = ((0, 0), (0, 32), (32, 0), (32, 32))


class Block(nn.Module):
    """A residual block. One that doubles the channels also halves the height and the width."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(before, after, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(after))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (residual + self.downsample(x)).relu()


class Bottleneck(nn.Module):
    """A residual block that works on a quarter of its output's channels."""

    def __init__(self, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        width = after // 4
        self.conv1, self.bn1 = nn.Conv2d(before, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, after, 1, bias=False), nn.BatchNorm2d(after)
        self.downsample: nn.Module = nn.Identity()
        if before != after:
            shortcut = nn.Conv2d(before, after, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(after))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        narrow = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(narrow)) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    stages = [
        nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
        for width in (64, 128, 256, 512)
    ]
    return pretrained(MODEL, stages)


def resnet50() -> nn.Module:
    stages, before = [], 64
    for width, blocks, stride in ((256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2)):
        rest = [Bottleneck(width, width) for _ in range(blocks - 1)]
        stages.append(nn.Sequential(Bottleneck(before, width, stride), *rest))
        before = width
    return pretrained(DEEPER_MODEL, stages)


NETWORKS = {"resnet18": resnet18, "resnet50": resnet50}


def pretrained(name: str, stages: list[nn.Sequential]) -> nn.Module:
    """A ResNet up to its last pool. The weights come from the Hugging Face Hub."""
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.act1, model.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for number, stage in enumerate(stages, 1):
        model.add_module(f"layer{number}", stage)
    model.global_pool = nn.AdaptiveAvgPool2d(1)
    weights = load_file(weights_file(name))
    model.load_state_dict({key: w for key, w in weights.items() if not key.startswith("fc.")})
    return model.eval()


@cache
def weights_file(name: str = MODEL) -> str:
    return hf_hub_download(name, "model.safetensors")


def photos(folder: Path | None) -> list[Path]:
    """The JPEG and PNG files in a folder, or else scikit-image's sample photos."""
    if folder is None:
        return [Path(skimage.__file__).with_name("data") / name for name in SAMPLE_PHOTOS]
    found = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(found) < 2:
        raise SystemExit(f"{folder} needs at least two JPEG or PNG photos")
    return found


def pool_inputs(paths: list[Path], network: str = "resnet18") -> Iterator[dict[str, Array]]:
    """For each photo, what enters each pool for four crops of it, in NHWC."""
    for inputs in qpool.torch.capture(NETWORKS[network](), map(crops_of, paths)):
        yield {name: tensor.permute(0, 2, 3, 1).numpy() for name, tensor in inputs.items()}


def crops_of(path: Path) -> Array:
    """Four crops of a photo, as the network takes them, in NCHW."""
    with Image.open(path) as photo:
        upright = ImageOps.exif_transpose(photo).convert("RGB")
        pixels = np.asarray(ImageOps.fit(upright, (PHOTO_SIZE, PHOTO_SIZE)))
    pixels = (pixels / 255 - RGB_MEAN) / RGB_STD
    crops = [pixels[top : top + CROP_SIZE, left : left + CROP_SIZE] for top, left in CORNERS]
    return np.stack(crops).astype(np.float32).transpose(0, 3, 1, 2)
