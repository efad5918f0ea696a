"""Random cases for Arm Compute Library, and their geometry by its shape rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from corpus import DEFAULTS, Case
from drawing import between, chance, pick
from geometry import arrange, ceil_div

QUANTIZED = ("uint8", "int8")
OUTPUT_DTYPES = ("uint8", "int8", "float16", "float32", "int16", "int32")
# On both sides of multiples of 8 and 16, where the library changes its formula.
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 41, 63, 64, 65, 83]
MAX_INPUT_BYTES = 6000


def padding_of(case: Case) -> list[list[int]]:
    return [[0, 0], [0, 0]] if case["padding"] == "valid" else case["padding"]


def plane_axes(case: Case) -> slice:
    return slice(1, 3) if case["layout"] == "NHWC" else slice(2, 4)


def axes_of(case: Case) -> list[tuple[int, int, int, int, int]]:
    """(size, kernel, stride, padding before, padding after) for the height, then the width."""
    sizes = case["shape"][plane_axes(case)]
    if case["kernel"] == "global":
        return [(size, size, 1, 0, 0) for size in sizes]
    axes = zip(sizes, case["kernel"], case["stride"], padding_of(case), strict=True)
    return [(size, kernel, stride, *pads) for size, kernel, stride, pads in axes]


def expected_shape(case: Case) -> list[int]:
    shape, sizes = list(case["shape"]), []
    for size, kernel, stride, before, after in axes_of(case):
        room = size + before + after - kernel
        steps = ceil_div(room, stride) if case["ceil_mode"] else room // stride
        sizes.append(steps + 1)
    shape[plane_axes(case)] = sizes
    return shape


class AclCases:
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
            anywhere = self.between(limits.min, limits.max)
            return self.pick([0, middle, limits.min, anywhere, anywhere, anywhere])

        scale = self.pick([1.0, 0.5, 1 / 128, 1 / 255, *self.rng.uniform(0.003, 0.3, 4)])
        case["quant"] = [float(np.float32(scale)), zero_point()]
        if self.chance(0.45):
            ratios = [1.0, 2.0, 0.5, 4.0, 1.5, *np.exp(self.rng.uniform(-1.2, 1.4, 5))]
            ratio = self.pick([*ratios, *self.rng.uniform(1, 2, 3)])
            offset = case["quant"][1] if self.chance(0.3) else zero_point()
            case["out_quant"] = [float(np.float32(scale * ratio)), offset]

    def padding_within(self, kernel: list[int]) -> list[list[int]]:
        return [[self.between(0, size - 1), self.between(0, size - 1)] for size in kernel]

    def draw(self, dtype: str, op: str, layout: str, square: int | None) -> Case:
        """`square` fixes the side of the kernel."""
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
                case["padding"] = self.padding_within(kernel)
        batch = self.pick([1, 1, 1, 2])
        channels = self.pick(CHANNELS) if layout == "NHWC" else self.between(1, 5)
        case["shape"] = arrange(layout, batch, channels, sizes)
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
        while True:
            case = self.plain(dtype, op)
            if case["kernel"] != "global":
                return case

    def with_indices(self) -> Case:
        return {**self.plain(self.pick(self.floats), "max", square=2), "indices": True}

    def for_values(self) -> Case:
        return self.with_indices() if self.chance(0.06) else self.plain()

    def for_verdict(self) -> Case:
        """Mostly a case that breaks one of validate()'s rules, or all but does."""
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
        case["padding"] = self.padding_within(case["kernel"])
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
            others = [dtype for dtype in OUTPUT_DTYPES if dtype != case["dtype"]]
            return {**case, "out_shape": shape, "out_dtype": self.pick(others)}
        layout, order = ("NCHW", (0, 3, 1, 2))
        if case["layout"] == "NCHW":
            layout, order = ("NHWC", (0, 2, 3, 1))
        if self.chance(0.7):
            shape = [shape[axis] for axis in order]
        return {**case, "out_shape": shape, "out_layout": layout}

    def empty_output(self) -> Case:
        case, axis = self.windowed(), self.between(0, 1)
        size, _, _, before, after = axes_of(case)[axis]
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
