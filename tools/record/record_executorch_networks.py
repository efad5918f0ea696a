"""Quantizes, lowers and runs small drawn networks: python record_executorch_networks.py [COUNT].

Each network is one pool between convolutions that keep their input, so that the network's output
shows the pool's own bytes. A record holds the graph of the .pt2 file, and what ExecuTorch did.
"""

from __future__ import annotations

import gzip
import io
import json
import sys
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from corpus import Case, destinations
from drawing import Rng, between, chance, pick
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from isolation import Rejected, in_child
from record_executorch import executed, lowered, prepare
from recording import SEED, tidy
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

NETWORKS = 200
IMAGES = 3
FUNCTIONS = {
    1: ["max_pool1d", "avg_pool1d", "avg_pool1d", "adaptive_avg_pool1d", "mean"],
    2: ["max_pool2d", "avg_pool2d"] * 6
    + ["adaptive_avg_pool2d", "mean"] * 3
    + ["amax", "adaptive_max_pool2d"],
    3: ["max_pool3d", "avg_pool3d", "adaptive_avg_pool3d"],
}
RANGES = {
    "int8": (torch.int8, -128, 127),
    "narrow": (torch.int8, -127, 127),
    "uint8": (torch.uint8, 0, 255),
    "int16": (torch.int16, -32768, 32767),
}


def draw(rng: Rng) -> Case:
    rank = pick(rng, [1] * 2 + [2] * 17 + [3])
    sizes = [between(rng, 4, {1: 20, 2: 9, 3: 5}[rank]) for _ in range(rank)]
    function = pick(rng, FUNCTIONS[rank])
    is_windowed = function.startswith(("max_", "avg_"))
    case = {
        "shape": [pick(rng, [1, 1, 2]), pick(rng, [1, 3, 4, 9]), *sizes],
        "function": function,
        "options": draw_window(rng, function, rank)
        if is_windowed
        else draw_axes(rng, function, rank),
        "pad": pick(rng, ["0", "0", "-inf"][: 2 + ("max" in function)])
        if is_windowed and chance(rng, 0.12)
        else None,
        "before": chance(rng, 0.85),
        "after": pick(rng, ["conv"] * 6 + ["relu", None]),
        "quantization": pick(rng, ["int8"] * 20 + ["narrow", "uint8", "int16", None, None]),
        "channels_last": rank == 2 and chance(rng, 0.15),
        "decomposed": chance(rng, 0.25),
        "range": [-pick(rng, [0.0, 1.0, rng.uniform(0.1, 4)]), rng.uniform(0.5, 6)],
    }
    if rank == 3:  # ExecuTorch has no 3-D convolution
        case.update(before=False, after=None)
    if case["quantization"] == "uint8":  # its layers mix the channels
        case["shape"][1] = max(case["shape"][1], 3)
    options = case["options"]
    if case["pad"] and min(options["kernel_size"]) <= 1 + max(options.get("padding", [0])):
        case["pad"] = "0"  # a window of -inf alone cannot be calibrated
    return case


def draw_window(rng: Rng, function: str, rank: int) -> Case:
    kernel = (
        [between(rng, 2, 4)] * rank
        if chance(rng, 0.7)
        else [between(rng, 1, 4) for _ in range(rank)]
    )
    options: Case = {"kernel_size": kernel[:1] if chance(rng, 0.04) else kernel}
    if chance(rng, 0.85):
        options["stride"] = [between(rng, 1, 3)] * rank
    if chance(rng, 0.5):
        options["padding"] = [min(kernel) // 2] * rank
    if chance(rng, 0.2):
        options["ceil_mode"] = True
    if "avg" in function and chance(rng, 0.6):
        options["count_include_pad"] = False
    if function == "avg_pool2d" and chance(rng, 0.12):
        options["divisor_override"] = pick(rng, [kernel[0] * kernel[1], 5])
    if "max" in function and max(kernel) == 2 and chance(rng, 0.4):
        options["dilation"] = [2] * rank
    if "max" in function and chance(rng, 0.08):
        options["return_indices"] = True
    return options


def draw_axes(rng: Rng, function: str, rank: int) -> Case:
    if function.startswith("adaptive"):
        return {"output_size": [pick(rng, [1, 1, 2, 3])] * rank}
    axes = pick(rng, [list(range(2, 2 + rank)), list(range(-1, -1 - rank, -1))])
    return {"dim": axes, "keepdim": chance(rng, 0.6)}


def keeping_convolution(rank: int, channels: int) -> torch.nn.Module:
    convolution = getattr(torch.nn, f"Conv{rank}d")(channels, channels, 1, bias=False)
    torch.nn.init.dirac_(convolution.weight)
    return convolution


class Network(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.rank, channels = case, len(case["shape"]) - 2, case["shape"][1]
        self.first = keeping_convolution(self.rank, channels) if case["before"] else None
        self.last = keeping_convolution(self.rank, channels)
        if not case["options"].get("keepdim", True):
            self.last = torch.nn.Linear(channels, channels, bias=False)
            torch.nn.init.eye_(self.last.weight)
        if case["quantization"] == "uint8":  # a layer that keeps bytes hides a misread sign
            for layer in filter(None, (self.first, self.last)):
                layer.weight.data.add_(0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        case = self.case
        x = self.first(x) if self.first else x
        if case["pad"]:
            x = F.pad(x, [1, 0] * self.rank, value=float(case["pad"]))
        function = getattr(F, case["function"], None) or getattr(torch, case["function"])
        y = function(x, **case["options"])
        y = y[0] if isinstance(y, tuple) else y
        y = F.relu(y) if case["after"] == "relu" else y
        return self.last(y) if case["after"] else y


def exported(case: Case, images: list[torch.Tensor]) -> torch.export.ExportedProgram:
    """The network as the stock XNNPACK quantizer leaves it, with the drawn activation range."""
    example = (images[0],)
    program = torch.export.export(Network(case).eval(), example)
    if case["quantization"]:
        config = xnnpack_quantizer.get_symmetric_quantization_config()
        dtype, least, most = RANGES[case["quantization"]]
        limits = {"dtype": dtype, "quant_min": least, "quant_max": most}
        spec = replace(config.input_activation, observer_or_fake_quant_ctr=MinMaxObserver, **limits)
        config = replace(config, input_activation=spec, output_activation=spec)
        quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
        prepared = prepare_pt2e(program.module(), quantizer)
        # An output that is always 0 would get a scale that XNNPACK refuses for the last layer.
        extremes = [torch.full_like(images[0], end) for end in case["range"]]
        for x in [*images, *(extremes if case["after"] == "relu" else [])]:
            prepared(x)
        program = torch.export.export(convert_pt2e(prepared), example)
    return program.run_decompositions() if case["decomposed"] else program


def text_files(program: torch.export.ExportedProgram) -> dict[str, str]:
    """The archive without its weights, its pickles, or the stack traces in its graph."""

    def bare(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: {} if key == "metadata" else value for key, value in entries.items()}

    torch.export.save(program, saved := io.BytesIO())
    files = {}
    with zipfile.ZipFile(saved) as archive:
        for name in archive.namelist():
            if name.endswith(".json"):
                content = json.loads(archive.read(name), object_hook=bare)
                files[name] = json.dumps(content, separators=(",", ":"))
            elif name.endswith(("archive_format", "archive_version", "byteorder")):
                files[name] = archive.read(name).decode()
    return files


def observe(seed: int, number: int) -> Case:
    """A network's record. `x`, `y` and `expected` hold a few images, as one batch."""
    rng = np.random.default_rng([seed, number])
    case = draw(rng)
    low, high = case["range"]
    # Whole steps between the two ends, which the observers then find as they are.
    x = rng.integers(0, 256, (IMAGES, *case["shape"]))
    x.flat[:2] = 0, 255
    order = torch.channels_last if case["channels_last"] else torch.contiguous_format
    real = torch.from_numpy(np.float32(low + x * (high - low) / 255))
    images = [image.contiguous(memory_format=order) for image in real]
    program = exported(case, images)
    record = {"number": number, "case": case, "files": text_files(program)}
    with torch.no_grad():
        expected = np.concatenate([program.module()(image).numpy() for image in images])
    try:
        file, record["delegated"] = lowered(program)
    except Rejected as refusal:
        return {**record, "error": tidy(str(refusal))}
    outcome = in_child(lambda: executed(file, images))
    if outcome.state != "ok":
        return {**record, "error": tidy(f"{outcome.value} {outcome.log}")}
    y = np.concatenate([outputs[0] for outputs in outcome.value])
    arrays = {"x": x.reshape(-1, *case["shape"][1:]), "y": y, "expected": expected}
    return {**record, **{name: array.tolist() for name, array in arrays.items()}}


def main(count: int) -> None:
    header = {"recorded_with": prepare()}
    for folder, seed in destinations(SEED):
        with gzip.open(folder / "executorch-networks.jsonl.gz", "wt") as file:
            print(json.dumps(header), file=file)
            for number in range(count):
                record = observe(seed, number)
                print(json.dumps(record, separators=(",", ":")), file=file, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else NETWORKS)
