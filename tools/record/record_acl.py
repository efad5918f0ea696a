"""Records Arm Compute Library's NEPoolingLayer: its validate() verdicts and its outputs.

    python record_acl.py RUNTIME FOLDER SEED NOTE -- COMMAND...

COMMAND starts acl_driver.cpp's program (see docs/recording.md), and NOTE says how it ran.
"""

from __future__ import annotations

import argparse
import re
import resource
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from corpus import DEFAULTS, Case, Corpus
from drawing_acl import QUANTIZED, AclCases, axes_of, expected_shape, padding_of, plane_axes

# In the order of kTypes and kOps in acl_driver.cpp.
DTYPES = ["uint8", "int8", "float16", "float32", "int16", "int32", "float64", "uint32"]
OPS = ["max", "avg", "l2"]
NO_INDICES = -1
# Bytes put around the tensors. An output that depends on them is garbage.
FILLS = (0x00, 0x7B, 0xFB)
VALUE_CASES, VERDICT_CASES = 350, 500


@dataclass
class Answer:
    """The driver's reply. `problem` is why it refused, or what went wrong afterwards."""

    accepted: bool
    problem: str | None = None
    y: np.ndarray | None = None
    indices: np.ndarray | None = None

    def raw(self) -> list[bytes]:
        return [a.tobytes() for a in (self.y, self.indices) if a is not None]


class Driver:
    """The program that calls the library, started again whenever the library crashes it."""

    def __init__(self, command: Sequence[str]) -> None:
        self.command = command
        self.start()

    def start(self) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            self.command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        self.version = self.line().split()[0].removeprefix("arm_compute_version=")

    def line(self) -> str:
        return self.process.stdout.readline().decode().strip()

    def ask(self, case: Case, x: np.ndarray, fill: int = FILLS[0]) -> Answer:
        self.process.stdin.write(request(case, fill, x.nbytes) + x.tobytes())
        self.process.stdin.flush()
        word, _, rest = self.line().partition(" ")
        if word == "rejected":
            return Answer(False, without_location(rest))
        if word != "accepted":
            raise RuntimeError(f"validate() gave no verdict for {case}: {rest}")
        word, _, rest = self.line().partition(" ")
        if word == "failed":
            return Answer(True, without_location(rest))
        if word != "ok":
            name = signal.Signals(-self.process.wait()).name
            self.start()
            return Answer(True, "hangs" if name == "SIGALRM" else f"crashes: {name}")
        *shape, overrun, y_bytes, index_bytes = map(int, rest.split())
        y = np.frombuffer(self.process.stdout.read(y_bytes), case["dtype"]).reshape(shape)
        positions = self.process.stdout.read(index_bytes)
        if overrun:
            return Answer(True, "garbage: writes outside the output")
        if index_bytes != y.size * np.dtype(np.uint32).itemsize:
            return Answer(True, y=y)
        return Answer(True, y=y, indices=np.frombuffer(positions, np.uint32).reshape(shape))


def without_location(message: str) -> str:
    return re.sub(r"(ERROR )?in \S+ \S+:\d+: ", "", message)


def tensor_fields(dtype: str, layout: str, quant: list | None, shape: Sequence[int]) -> list[int]:
    scale, zero_point = quant or (0.0, 0)
    scale_bits = int(np.float32(scale).view(np.uint32))
    return [DTYPES.index(dtype), int(layout == "NHWC"), scale_bits, zero_point, *shape]


def request(case: Case, fill: int, input_bytes: int) -> bytes:
    """One line of integers, in the order of `Request` in acl_driver.cpp."""
    is_global = case["kernel"] == "global"
    kernel = [0, 0] if is_global else case["kernel"]
    fields = [
        *tensor_fields(case["dtype"], case["layout"], case["quant"], case["shape"]),
        *tensor_fields(
            case.get("out_dtype", case["dtype"]),
            case.get("out_layout", case["layout"]),
            case["out_quant"] or case["quant"],
            case.get("out_shape", [0, 0, 0, 0]),
        ),
        OPS.index(case["op"]),
        is_global,
        case["ceil_mode"],
        case["count_include_pad"],
        *kernel,
        *(case["stride"] or kernel),
        *np.ravel(padding_of(case)),
        DTYPES.index(case.get("indices_dtype", "uint32")) if case.get("indices") else NO_INDICES,
        fill,
        input_bytes,
    ]
    return " ".join(str(int(field)) for field in fields).encode() + b"\n"


def empty_windows(case: Case, y: np.ndarray, count_padding: bool) -> np.ndarray:
    """For each output row and column, whether its window counts no cell."""
    empty, outputs = [], y.shape[plane_axes(case)]
    for (size, kernel, stride, before, after), count in zip(axes_of(case), outputs, strict=True):
        starts = np.arange(count) * stride - before
        low, high = (-before, size + after) if count_padding else (0, size)
        empty.append(np.minimum(starts + kernel, high) <= np.maximum(starts, low))
    return np.logical_or.outer(*empty)


def reads_into_next_row(case: Case, y: np.ndarray) -> bool:
    """Whether 20.08's general NCHW kernel runs past its border, which no fill byte can show."""
    (_, height, *_), (size, width, stride, before, after) = axes_of(case)
    if case["dtype"] in QUANTIZED:
        specialized = height == width and width in (2, 3) and stride < 3
    else:
        specialized = height == width and width in (2, 3, 7)
    return not specialized and (y.shape[3] - 1) * stride - before + width > size + after


def misses_the_maxima(x: np.ndarray, answer: Answer) -> bool:
    images, positions = x.reshape(len(x), -1), answer.indices.reshape(len(x), -1)
    if positions.max() >= images.shape[1]:
        return True
    found = np.take_along_axis(images, positions.astype(np.intp), axis=1)
    return not np.array_equal(found.ravel(), answer.y.ravel())


def why_undefined(driver: Driver, case: Case, x: np.ndarray, first: Answer) -> str | None:
    if first.problem:
        return first.problem
    if case["kernel"] != "global" and 0 in case["kernel"]:
        return "garbage: the kernel has no cell"
    if "out_shape" in case and case["out_shape"] != [max(n, 1) for n in expected_shape(case)]:
        return "garbage: the destination does not have the result's shape"
    if case["op"] != "max" and empty_windows(case, first.y, case["count_include_pad"]).any():
        return "divides by zero or less: a window counts no cell"
    for fill in FILLS[1:]:
        again = driver.ask(case, x, fill)
        if again.problem or again.raw() != first.raw():
            return again.problem or "garbage: depends on memory outside the input"
    if case["layout"] == "NHWC":
        outside = first.y[:, empty_windows(case, first.y, count_padding=False)]
        if case["op"] == "max" and len(np.unique(outside)) > 1:
            return "garbage: a window outside the input returns other cells' values"
    elif driver.version == "v20.08" and reads_into_next_row(case, first.y):
        return "garbage: the last window of a row reads past the row's border"
    if np.isnan(first.y).any():
        return "garbage: NaN from a finite input"
    if first.indices is not None and misses_the_maxima(x, first):
        return "garbage: the indices do not point at the maxima"
    return None


def add_case(driver: Driver, corpus: Corpus, case: Case, x: np.ndarray, keep_arrays: bool) -> bool:
    """Adds the case, and says whether an output was stored."""
    answer = driver.ask(case, x)
    if not answer.accepted:
        corpus.add({**case, "accepted": False, "error": answer.problem})
        return False
    settings = {**case, "accepted": True}
    undefined = why_undefined(driver, case, x, answer)
    if answer.y is not None:
        settings["result_shape"] = list(answer.y.shape)
    if undefined:
        corpus.add({**settings, "undefined": undefined})
        return False
    arrays = {"x": x, "y": answer.y} if keep_arrays else {}
    if keep_arrays and answer.indices is not None:
        arrays["indices"] = answer.indices
    corpus.add(settings, **arrays)
    return keep_arrays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime")
    parser.add_argument("folder", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("note")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    driver = Driver(args.command)
    probe = {**DEFAULTS, "op": "max", "dtype": "float16", "shape": [1, 2, 2, 1], "kernel": [2, 2]}
    has_float16 = driver.ask(probe, np.zeros(4, np.float16)).accepted
    cases = AclCases(args.seed, has_float16)
    corpus = Corpus(args.runtime, f"Arm Compute Library {driver.version}, {args.note}", args.folder)
    stored = 0
    while stored < VALUE_CASES:
        case = cases.for_values()
        if add_case(driver, corpus, case, cases.values(case), keep_arrays=True):
            stored += 1
    for _ in range(VERDICT_CASES):
        case = cases.for_verdict()
        add_case(driver, corpus, case, cases.values(case), keep_arrays=False)
    corpus.save()


if __name__ == "__main__":
    main()
