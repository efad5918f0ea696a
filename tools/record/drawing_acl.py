"""Random cases for Arm Compute Library, and their geometry by its shape rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from corpus import DEFAULTS, Case
from drawing import between, chance, pick
from geometry import arrange, ceil_div, spatial, spatial_axes

QUANTIZED = ("uint8", "int8")
OUTPUT_DTYPES = ("uint8", "int8", "float16", "float32", "int16", "int32")
# On both sides of multiples of 8 and 16, where the library changes its formula.
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 41, 63, 64, 65, 83]
MAX_INPUT_BYTES = 6000


def padding_of(case: Case) -> list[list[int]]:
    return [[0, 0] for _ in spatial(case)] if case["padding"] == "valid" else case["padding"]


def axes_of(case: Case) -> list[tuple[int, int, int, int, int]]:
    """(size, kernel, stride, padding before, padding after), outermost axis first."""
    sizes = spatial(case)
    if case["kernel"] == "global":
        return [(size, size, 1, 0, 0) for size in sizes]
    axes = zip(
        sizes, case["kernel"], case["stride"] or case["kernel"], padding_of(case), strict=True
    )
    return [(size, kernel, stride, *pads) for size, kernel, stride, pads in axes]


def expected_shape(case: Case) -> list[int]:
    shape = list(case["shape"])
    for at, axis in zip(spatial_axes(case), axes_of(case), strict=True):
        size, kernel, stride, before, after = axis
        room = size + before + after - kernel
        shape[at] = 1 + (ceil_div(room, stride) if case["ceil_mode"] else room // stride)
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

    def small(self, draw: Callable[[], Case], most: int = MAX_INPUT_BYTES // 2) -> Case:
        while True:
            case = draw()
            if np.prod(case["shape"]) * np.dtype(case["dtype"]).itemsize <= most:
                return case

    def requantizing(self, case: Case) -> Case:
        while case["out_quant"] in (None, case["quant"]):
            self.quantize(case)
        return case

    def requantizing_max(self) -> Case:
        case = self.small(lambda: self.draw(self.pick(QUANTIZED), "max", "NHWC", None))
        if case["kernel"] != "global" and self.chance(0.3):  # sizes with a kernel of their own
            side = self.pick([1, 2])
            case.update(kernel=[side, side], stride=[self.pick([1, 1, 2])] * 2)
            case["padding"] = self.padding_within(case["kernel"])
        return self.requantizing(case)

    def solid(self, dtype: str | None = None, op: str | None = None, whole: bool = True) -> Case:
        dtype = dtype or self.pick([*QUANTIZED * 4, *self.floats])
        op = op or self.pick(["max", "avg", "avg", "avg" if dtype in QUANTIZED else "l2"])
        is_global, channels = whole and self.chance(0.12), self.pick(CHANNELS[:18])
        channels = channels if dtype in QUANTIZED else min(channels, self.pick([9, 17]))

        def draw() -> Case:
            case = {**DEFAULTS, "op": op, "dtype": dtype, "layout": "NDHWC"}
            kernel = [self.between(1, 4) for _ in range(3)]
            if self.chance(0.45):
                kernel = [self.pick([2, 2, 3])] * 3
            sizes = [size + self.between(0, 3) for size in kernel]
            case["shape"] = arrange("NDHWC", self.pick([1, 1, 1, 2]), channels, sizes)
            if is_global:
                return {**case, "kernel": "global", "count_include_pad": self.chance(0.3)}
            stride = self.pick([[1] * 3, [2] * 3, *[[self.between(1, 3) for _ in kernel]] * 2])
            case.update(kernel=kernel, stride=stride, ceil_mode=self.chance(0.3))
            case["count_include_pad"] = self.chance(0.3)
            if self.chance(0.55):
                case["padding"] = self.padding_within(kernel)
            return case

        case = self.small(draw)
        if dtype in QUANTIZED:
            self.quantize(case)
        return case

    def solid_for_verdict(self) -> Case:
        fault = self.pick(
            [
                "dtype",
                "l2",
                "counted",
                "counted",
                "wide",
                "wide",
                "shape",
                "type",
                "empty",
                "kernel",
                "stride",
                "layout",
                "described",
            ]
        )
        if fault == "dtype":
            return self.solid(self.pick(["int16", "int32", "float64"]))
        if fault == "l2":
            return self.solid(self.pick(QUANTIZED), "l2")
        if fault == "counted":
            case = self.solid(self.pick(QUANTIZED), self.pick(["avg", "avg", "max"]), whole=False)
            padding = self.padding_within(case["kernel"]) if self.chance(0.7) else "valid"
            return {**case, "padding": padding, "count_include_pad": True}
        case, axis = self.solid(whole=False), self.between(0, 2)
        shape = expected_shape(case)
        if fault == "wide":
            case["padding"] = [list(each[3:]) for each in axes_of(case)]
            case["padding"][axis][self.between(0, 1)] = case["kernel"][axis] + self.pick([0, 0, 1])
        elif fault == "shape":
            at = self.between(0, 4)
            shape[at] += self.pick([1, -1]) if shape[at] > 1 else 1
            case["out_shape"] = shape
        elif fault == "type":
            others = [each for each in (*QUANTIZED, "float32") if each != case["dtype"]]
            case.update(out_shape=shape, out_dtype=self.pick(others))
        elif fault == "empty":
            size, _, _, before, after = axes_of(case)[axis]
            case["kernel"][axis] = size + before + after + self.between(1, 3)
        elif fault in ("kernel", "stride"):
            case[fault] = [0 if at == axis else size for at, size in enumerate(case[fault])]
        elif fault == "layout":
            batch, *sizes, channels = case["shape"]
            case.update(layout="NCDHW", shape=[batch, channels, *sizes])
        else:
            case["out_shape"] = shape
        return case

    def mean(self, dtype: str | None = None) -> Case:
        dtype = dtype or self.pick([*QUANTIZED * 6, *self.floats])
        layout = "NHWC" if self.chance(0.8) else "NCHW"
        channels = self.pick(CHANNELS[2:]) if layout == "NHWC" else self.between(3, 24)

        def draw() -> Case:
            sizes = [self.between(1, 14), self.between(1, 14 if layout == "NHWC" else 36)]
            if self.chance(0.3):
                sizes = [self.pick([2, 3, 4, 6, 7, 7, 8])] * 2
            shape = arrange(layout, self.pick([1, 1, 1, 2]), channels, sizes)
            return {**DEFAULTS, "op": "mean", "dtype": dtype, "layout": layout, "shape": shape}

        case = {**self.small(draw), "kernel": "global"}
        if dtype in QUANTIZED:
            self.quantize(case)
            if self.chance(0.25):
                self.requantizing(case)
        # The format stores a dropped shape as N x 1 x 1 x C.
        return {**case, "keep_dims": False} if layout == "NHWC" and self.chance(0.4) else case

    def mean_of_other_rank(self) -> Case:
        """A mean along one axis or three."""
        layout = self.pick(["NWC", "NCW", "NDHWC", "NCDHW", "NCDHW"])
        sizes = [self.between(1, 4) for _ in layout[3:]] + [self.between(1, 20)]
        shape = arrange(layout, 1, self.pick([3, 16, 19]), sizes)
        case = {**DEFAULTS, "op": "mean", "kernel": "global", "layout": layout, "shape": shape}
        case["dtype"] = self.pick(QUANTIZED)
        self.quantize(case)
        return self.requantizing(case) if self.chance(0.5) else case

    def mean_near_a_tie(self) -> tuple[Case, np.ndarray]:
        """A mean whose first step gives another byte if its multiply-add is fused."""
        while True:
            case = self.requantizing(self.mean(self.pick(QUANTIZED)))
            height, limits = spatial(case)[0], np.iinfo(case["dtype"])
            (scale, zero), (out_scale, out_zero) = np.float32([case["quant"], case["out_quant"]])
            factor = scale / (out_scale * np.float32(height))
            addend = out_zero - scale * zero / out_scale
            totals = np.arange(limits.min * height, limits.max * height + 1)
            apart = np.rint(np.float32(totals) * factor + addend)
            fused = np.rint(np.float32(totals * float(factor) + float(addend)))
            telling = totals[(apart != fused) & (fused > limits.min) & (fused < limits.max)]
            innermost = case["shape"][-1]
            if telling.size and innermost > 16 and innermost % 16:
                break
        at = spatial_axes(case)[0]
        total = self.rng.choice(telling, expected_shape(case))
        rows = np.indices(case["shape"])[at]
        return case, ((total + rows) // height).astype(case["dtype"])

    def mean_for_verdict(self) -> Case:
        if self.chance(0.5):
            return self.mean(self.pick(["int16", "int32", "float64"]))
        case = self.mean()
        case.pop("keep_dims", None)
        shape = expected_shape(case)
        if self.chance(0.8):
            shape[self.between(0, 3)] += 1
        return {**case, "out_shape": shape}

    def values(self, case: Case) -> np.ndarray:
        if case["op"] == "mean" and case["dtype"] in QUANTIZED and self.chance(0.5):
            # Levels that differ by channel, so that the means spread over the range.
            limits = np.iinfo(case["dtype"])
            levels = self.rng.integers(limits.min, limits.max + 1, expected_shape(case))
            noise = self.rng.integers(-60, 61, case["shape"]) // self.pick([1, 1, 20])
            return np.clip(levels + noise, limits.min, limits.max).astype(case["dtype"])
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
