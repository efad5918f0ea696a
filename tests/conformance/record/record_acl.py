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
from typing import Any

import numpy as np
from corpus import DEFAULTS, Case, Corpus
from drawing import between, chance, pick

# In the order of kTypes and kOps in acl_driver.cpp.
DTYPES = ["uint8", "int8", "float16", "float32", "int16", "int32", "float64", "uint32"]
OPS = ["max", "avg", "l2"]
QUANTIZED = ("uint8", "int8")
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 41, 63, 64, 65, 83]
# Bytes put around the tensors. An output that depends on them is garbage.
FILLS = (0x00, 0x7B, 0xFB)
VALUE_CASES, VERDICT_CASES = 350, 500
MAX_INPUT_BYTES = 6000


@dataclass
class Answer:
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
        if index_bytes != 4 * y.size:
            return Answer(True, y=y)
        return Answer(True, y=y, indices=np.frombuffer(positions, np.uint32).reshape(shape))


def without_location(message: str) -> str:
    return re.sub(r"(ERROR )?in \S+ \S+:\d+: ", "", message)


def described(dtype: str, layout: str, quant: list | None, shape: Sequence[int]) -> list[int]:
    scale, zero_point = quant or (0.0, 0)
    bits = int(np.float32(scale).view(np.uint32))
    return [DTYPES.index(dtype), layout == "NHWC", bits, zero_point, *shape]


def request(case: Case, fill: int, input_bytes: int) -> bytes:
    is_global = case["kernel"] == "global"
    kernel = [0, 0] if is_global else case["kernel"]
    fields = [
        *described(case["dtype"], case["layout"], case["quant"], case["shape"]),
        *described(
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
        DTYPES.index(case.get("indices_dtype", "uint32")) if case.get("indices") else -1,
        fill,
        input_bytes,
    ]
    return " ".join(str(int(field)) for field in fields).encode() + b"\n"


def padding_of(case: Case) -> list[list[int]]:
    return [[0, 0], [0, 0]] if case["padding"] == "valid" else case["padding"]


def spatial_axes(case: Case) -> slice:
    return slice(1, 3) if case["layout"] == "NHWC" else slice(2, 4)


def geometry(case: Case) -> list[tuple[int, int, int, int, int]]:
    """(size, kernel, stride, padding before, padding after) for the height, then the width."""
    sizes = case["shape"][spatial_axes(case)]
    if case["kernel"] == "global":
        return [(size, size, 1, 0, 0) for size in sizes]
    axes = zip(sizes, case["kernel"], case["stride"], padding_of(case), strict=True)
    return [(size, kernel, stride, *pads) for size, kernel, stride, pads in axes]


def expected_shape(case: Case) -> list[int]:
    shape, sizes = list(case["shape"]), []
    for size, kernel, stride, before, after in geometry(case):
        room = size + before + after - kernel
        sizes.append((-(-room // stride) if case["ceil_mode"] else room // stride) + 1)
    shape[spatial_axes(case)] = sizes
    return shape


def empty_windows(case: Case, y: np.ndarray, count_padding: bool) -> np.ndarray:
    """For each output row and column, whether its window counts no cell."""
    empty, outputs = [], y.shape[spatial_axes(case)]
    for (size, kernel, stride, before, after), count in zip(geometry(case), outputs, strict=True):
        starts = np.arange(count) * stride - before
        low, high = (-before, size + after) if count_padding else (0, size)
        empty.append(np.minimum(starts + kernel, high) <= np.maximum(starts, low))
    return np.logical_or.outer(*empty)


def reads_into_next_row(case: Case, y: np.ndarray) -> bool:
    """Whether 20.08's general NCHW kernel runs past its border, which no fill byte can show."""
    (_, height, *_), (size, width, stride, before, after) = geometry(case)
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


class Generator:
    """Random configurations and inputs."""

    def __init__(self, seed: int, has_float16: bool) -> None:
        self.rng = np.random.default_rng(seed)
        self.floats = ["float32", "float32", "float16" if has_float16 else "float32"]

    def pick(self, options: Sequence[Any]) -> Any:
        return pick(self.rng, options)

    def chance(self, probability: float) -> bool:
        return chance(self.rng, probability)

    def between(self, low: int, high: int) -> int:
        return between(self.rng, low, high)

    def quantize(self, case: Case) -> None:
        limits = np.iinfo(case["dtype"])

        def zero_point() -> int:
            middle = (limits.min + limits.max + 1) // 2
            return self.pick([0, middle, limits.min, *[self.between(limits.min, limits.max)] * 3])

        scale = self.pick([1.0, 0.5, 1 / 128, 1 / 255, *self.rng.uniform(0.003, 0.3, 4)])
        case["quant"] = [float(np.float32(scale)), zero_point()]
        if self.chance(0.45):
            ratios = [1.0, 2.0, 0.5, 4.0, 1.5, *np.exp(self.rng.uniform(-1.2, 1.4, 5))]
            ratio = self.pick([*ratios, *self.rng.uniform(1, 2, 3)])
            offset = case["quant"][1] if self.chance(0.3) else zero_point()
            case["out_quant"] = [float(np.float32(scale * ratio)), offset]

    def draw(self, dtype: str, op: str, layout: str, square: int | None) -> Case:
        if square or self.chance(0.55):
            kernel = [square or self.pick([1, 2, 2, 2, 3, 3, 3, 3, 4, 5, 7])] * 2
        else:
            kernel = [self.between(1, 6), self.pick([1, 2, 3, 4, 5, 6, 7, 9, 11])]
        stride = [self.pick([1, 1, 2, 2, 3]), self.pick([1, 1, 2, 2, 3, 4])]
        if self.chance(0.5):
            stride[1] = stride[0]
        sizes = [kernel[0] + self.between(0, 6), kernel[1] + self.between(0, 7)]
        if layout == "NCHW" and self.chance(0.4):
            sizes[1] += self.between(8, 26)
        case = {**DEFAULTS, "op": op, "dtype": dtype, "layout": layout}
        whole = not square and self.chance(0.12)
        if whole:
            sizes = [self.between(1, 14), self.between(1, 14)]
        if whole and self.chance(0.4):
            case["kernel"] = "global"
        elif whole:
            case.update(kernel=list(sizes), stride=[1, 1])
        else:
            case.update(kernel=kernel, stride=stride, ceil_mode=self.chance(0.3))
            case["count_include_pad"] = self.chance(0.4)
            if self.chance(0.2 if square else 0.55):
                case["padding"] = [[self.between(0, k - 1) for _ in "ba"] for k in kernel]
        batch = self.pick([1, 1, 1, 2])
        channels = self.pick(CHANNELS) if layout == "NHWC" else self.between(1, 5)
        case["shape"] = [batch, *sizes, channels] if layout == "NHWC" else [batch, channels, *sizes]
        if dtype in QUANTIZED:
            self.quantize(case)
        return case

    def plain(
        self, dtype: str | None = None, op: str | None = None, square: int | None = None
    ) -> Case:
        """A small configuration that is likely to be accepted."""
        dtype = dtype or self.pick([*QUANTIZED * 4, *self.floats])
        op = op or self.pick(["max", "avg", "avg", "avg" if dtype in QUANTIZED else "l2"])
        layout = "NHWC" if self.chance(0.68) else "NCHW"
        while True:
            case = self.draw(dtype, op, layout, square)
            if np.prod(case["shape"]) * np.dtype(dtype).itemsize <= MAX_INPUT_BYTES:
                return case

    def windowed(self, dtype: str | None = None, op: str | None = None) -> Case:
        while (case := self.plain(dtype, op))["kernel"] == "global":
            pass
        return case

    def with_indices(self) -> Case:
        return {**self.plain(self.pick(self.floats), "max", square=2), "indices": True}

    def for_values(self) -> Case:
        return self.with_indices() if self.chance(0.06) else self.plain()

    def for_verdict(self) -> Case:
        faults = [
            self.other_dtype,
            self.quantized_l2,
            self.bad_indices,
            self.bad_indices,
            self.counted_padding,
            self.counted_padding,
            self.other_out_shape,
            self.other_out_type,
            self.empty_output,
            self.wide_padding,
            self.wide_padding,
            self.empty_kernel,
        ]
        if self.chance(0.75):
            return self.pick(faults)()
        case = self.for_values()
        return {**case, "out_shape": expected_shape(case)} if self.chance(0.5) else case

    def other_dtype(self) -> Case:
        return self.plain(self.pick(["int16", "int32", "float64", "float16"]))

    def quantized_l2(self) -> Case:
        return self.plain(self.pick(QUANTIZED), "l2")

    def bad_indices(self) -> Case:
        case = self.pick(
            [
                self.plain(self.pick(QUANTIZED), "max", square=2),
                self.plain("float32", self.pick(["avg", "l2"]), square=2),
                self.plain("float32", "max"),
                {**self.with_indices(), "indices_dtype": self.pick(["int32", "uint8", "uint32"])},
            ]
        )
        return {**case, "indices": True}

    def counted_padding(self) -> Case:
        case = self.windowed(self.pick(QUANTIZED), self.pick(["avg", "avg", "avg", "max"]))
        case["padding"] = [[self.between(0, k - 1) for _ in "ba"] for k in case["kernel"]]
        return {**case, "count_include_pad": True}

    def other_out_shape(self) -> Case:
        case = self.plain()
        shape, axis = expected_shape(case), self.between(0, 3)
        shape[axis] += self.pick([1, -1]) if shape[axis] > 1 else 1
        return {**case, "out_shape": shape}

    def other_out_type(self) -> Case:
        case = self.plain()
        shape = expected_shape(case)
        if self.chance(0.5):
            others = [dtype for dtype in DTYPES[:6] if dtype != case["dtype"]]
            return {**case, "out_shape": shape, "out_dtype": self.pick(others)}
        layout, order = ("NCHW", (0, 3, 1, 2))
        if case["layout"] == "NCHW":
            layout, order = ("NHWC", (0, 2, 3, 1))
        if self.chance(0.7):
            shape = [shape[axis] for axis in order]
        return {**case, "out_shape": shape, "out_layout": layout}

    def empty_output(self) -> Case:
        case, axis = self.windowed(), self.between(0, 1)
        size, _, _, before, after = geometry(case)[axis]
        case["kernel"][axis] = size + before + after + self.between(1, 3)
        if self.chance(0.6):
            case["out_shape"] = [max(n, 1) for n in expected_shape(case)]
        return case

    def wide_padding(self) -> Case:
        case, axis = self.windowed(), self.between(0, 1)
        case["padding"] = padding_of(case)
        case["padding"][axis][self.between(0, 1)] = case["kernel"][axis] + self.pick([0, 0, 1, 2])
        return {**case, "count_include_pad": self.chance(0.7)}

    def empty_kernel(self) -> Case:
        case = self.windowed()
        case["kernel"][self.between(0, 1)] = 0
        return case

    def values(self, case: Case) -> np.ndarray:
        dtype, shape = np.dtype(case["dtype"]), case["shape"]
        if dtype.kind == "f":
            if self.chance(0.5 if case.get("indices") else 0.2):
                return self.rng.integers(-3, 4, shape).astype(dtype)
            return self.rng.normal(self.pick([0, 0, -8]), 3, shape).astype(dtype)
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        if self.chance(0.1):
            return self.rng.choice([low, low + 1, high - 1, high, high], shape).astype(dtype)
        if self.chance(0.25):
            low = self.pick([low, high - 3, self.between(low, high - 3), max(low, -2)])
            high = low + 3
        return self.rng.integers(low, high + 1, shape).astype(dtype)


def record(driver: Driver, corpus: Corpus, case: Case, x: np.ndarray, keep_arrays: bool) -> bool:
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
    generator = Generator(args.seed, driver.ask(probe, np.zeros(4, np.float16)).accepted)
    corpus = Corpus(args.runtime, f"Arm Compute Library {driver.version}, {args.note}", args.folder)
    stored = 0
    while stored < VALUE_CASES:
        case = generator.for_values()
        stored += record(driver, corpus, case, generator.values(case), keep_arrays=True)
    for _ in range(VERDICT_CASES):
        case = generator.for_verdict()
        record(driver, corpus, case, generator.values(case), keep_arrays=False)
    corpus.save()


if __name__ == "__main__":
    main()
