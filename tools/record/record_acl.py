"""Records Arm Compute Library's NEPoolingLayer, NEPooling3dLayer and NEReduceMean.

    python record_acl.py RUNTIME FOLDER SEED NOTE -- COMMAND...

COMMAND starts acl_driver.cpp's program, and NOTE says how it ran. tools/record_acl.sh does it all.
"""

from __future__ import annotations

import argparse
import functools
import re
import resource
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from corpus import DEFAULTS, Case, Corpus
from drawing_acl import QUANTIZED, AclCases, axes_of, expected_shape
from geometry import spatial_axes

TYPES = {
    "uint8": "QASYMM8", "int8": "QASYMM8_SIGNED", "float16": "F16", "float32": "F32",
    "int16": "S16", "int32": "S32", "float64": "F64", "uint32": "U32",
}  # fmt: skip
OPS = ["max", "avg", "l2"]  # in the order of kOps in acl_driver.cpp
# Bytes put around the tensors. An output that depends on them is garbage.
FILLS = (0x00, 0x7B, 0xFB)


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

    def restart(self) -> None:
        self.process.stdin.close()
        self.process.wait()
        self.start()

    def ask(self, case: Case, x: np.ndarray, fill: int = FILLS[0]) -> Answer:
        self.process.stdin.write(request(case, fill, x.nbytes) + x.tobytes())
        self.process.stdin.flush()
        word, _, rest = self.line().partition(" ")
        if word == "rejected":
            return Answer(False, without_location(rest).strip())
        if word != "accepted":
            raise RuntimeError(f"validate() gave no verdict for {case}: {rest}")
        word, _, rest = self.line().partition(" ")
        if word == "failed":
            return Answer(True, without_location(rest).strip())
        if word != "ok":
            name = signal.Signals(-self.process.wait()).name
            self.start()
            return Answer(True, "hangs" if name == "SIGALRM" else f"crashes: {name}")
        overrun, y_bytes, index_bytes, *shape = map(int, rest.split())
        y, positions = self.process.stdout.read(y_bytes), self.process.stdout.read(index_bytes)
        if overrun:
            self.restart()
            return Answer(True, "garbage: writes outside the output")
        if not case.get("keep_dims", True):  # stored with its pooled axes
            shape = expected_shape(case)
        y = np.frombuffer(y, case.get("out_dtype", case["dtype"])).reshape(shape)
        if index_bytes != y.size * 4:
            return Answer(True, y=y)
        return Answer(True, y=y, indices=np.frombuffer(positions, np.uint32).reshape(shape))


def without_location(message: str) -> str:
    return re.sub(r"(ERROR )?in \S+ \S+:\d+: ", "", message)


def counted(values: Sequence[int]) -> list:
    return [len(values), *values]


def tensor_fields(dtype: str, layout: str, quant: list | None, shape: list[int]) -> list:
    scale, zero_point = quant or (0.0, 0)
    bits = int(np.float32(scale).view(np.uint32))
    return [TYPES[dtype], np.dtype(dtype).itemsize, layout, bits, zero_point, *counted(shape)]


def request(case: Case, fill: int, input_bytes: int) -> bytes:
    """One line, in the order of `Request` in acl_driver.cpp."""
    axes, is_mean = axes_of(case), case["op"] == "mean"
    fields = [
        "mean" if is_mean else "pool3d" if len(axes) == 3 else "pool",
        # Arm NN never sets the layout of a mean's tensors, so they keep the default.
        *tensor_fields(
            case["dtype"], "NCHW" if is_mean else case["layout"], case["quant"], case["shape"]
        ),
        *tensor_fields(
            case.get("out_dtype", case["dtype"]),
            "NCHW" if is_mean else case.get("out_layout", case["layout"]),
            case["out_quant"] or case["quant"],
            case.get("out_shape", []),
        ),
        0 if is_mean else OPS.index(case["op"]),
        int(case["kernel"] == "global"),
        int(case["ceil_mode"]),
        int(case["count_include_pad"]),
        int(case.get("keep_dims", True)),
        *counted([axis[1] for axis in axes]),
        *counted([axis[2] for axis in axes]),
        *counted([pad for axis in axes for pad in axis[3:]]),
        *counted(case.get("axes", spatial_axes(case))),
        TYPES[case.get("indices_dtype", "uint32")] if case.get("indices") else "-",
        fill,
        input_bytes,
    ]
    return " ".join(map(str, fields)).encode() + b"\n"


def empty_windows(case: Case, y: np.ndarray, count_padding: bool) -> np.ndarray:
    """For each output position, whether its window counts no cell."""
    empty, outputs = [], [y.shape[axis] for axis in spatial_axes(case)]
    for (size, kernel, stride, before, after), count in zip(axes_of(case), outputs, strict=True):
        starts = np.arange(count) * stride - before
        low, high = (-before, size + after) if count_padding else (0, size)
        empty.append(np.minimum(starts + kernel, high) <= np.maximum(starts, low))
    return functools.reduce(np.logical_or.outer, empty)


def reads_into_next_row(case: Case, y: np.ndarray) -> bool:
    """Whether 20.08's general NCHW kernel runs past its border, which no fill byte can show."""
    (_, height, *_), (size, width, stride, before, after) = axes_of(case)
    if case["dtype"] in QUANTIZED:
        specialized = height == width and width in (2, 3) and stride < 3
    else:
        specialized = height == width and width in (2, 3, 7)
    return not specialized and (y.shape[3] - 1) * stride - before + width > size + after


def reads_other_cells(driver: Driver, case: Case, x: np.ndarray, y: np.ndarray) -> bool:
    """Whether the maxima of empty windows vary. One input can hide that, so it tries two more."""
    outside = empty_windows(case, y, count_padding=False)
    if not outside.any():
        return False
    others = [driver.ask(case, np.full_like(x, value)).y for value in (1, 100)]
    return len(np.unique([each[:, outside] for each in (y, *others)])) > 1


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
        if case["op"] == "max" and reads_other_cells(driver, case, x, first.y):
            return "garbage: a window outside the input returns other cells' values"
    elif driver.version == "v20.08" and case["op"] != "mean" and reads_into_next_row(case, first.y):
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


def record(driver: Driver, corpus: Corpus, seed: int, times: int = 1) -> None:
    probe = {**DEFAULTS, "op": "max", "dtype": "float16", "shape": [1, 2, 2, 1], "kernel": [2, 2]}
    has_float16 = driver.ask(probe, np.zeros(4, np.float16)).accepted
    cases, is_recent = AclCases(seed, has_float16), driver.version != "v20.08"
    plan = [  # how to draw, how many, and whether those many have outputs
        (cases.for_values, 175, True),
        (cases.requantizing_max, 30, True),
        (cases.for_verdict, 185, False),
        (cases.solid, 65 * is_recent, True),
        (cases.solid_for_verdict, 40 * is_recent, False),
        (cases.mean, 84, is_recent),  # qpool has no model of the bytes of 20.08's
        (cases.mean_for_verdict, 12, False),
    ]
    for draw, count, keep_arrays in plan:
        done = 0
        while done < count * times:
            case = draw()
            stored = add_case(driver, corpus, case, cases.values(case), keep_arrays)
            done += stored or not keep_arrays
    for _ in range(6 * times * is_recent):
        add_case(driver, corpus, *cases.mean_near_a_tie(), keep_arrays=True)
    for _ in range(15 * times * is_recent):
        case = cases.mean_of_other_rank()
        add_case(driver, corpus, case, cases.values(case), keep_arrays=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=1, help="a corpus this many times as large")
    parser.add_argument("runtime")
    parser.add_argument("folder", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("note")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    driver = Driver(args.command)
    corpus = Corpus(args.runtime, f"Arm Compute Library {driver.version}, {args.note}", args.folder)
    record(driver, corpus, args.seed, args.times)
    corpus.save()


if __name__ == "__main__":
    main()
