"""CMSIS-NN 7.0's int8 and int16 pools, on which its plain C, DSP and Helium paths agree."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qpool.models import PoolingNode
from qpool.runtimes import (
    Axis,
    KernelPath,
    Layer,
    Lowering,
    Problem,
    Problems,
    Runtime,
    checks,
    defects,
)

from .executorch.arm import on_cortex_m
from .litert.micro import trusted_shape, trusted_shape_defects
from .litert.pool import StoredPool, fits


class CmsisNn(Runtime):
    name = "cmsis-nn"
    version = "CMSIS-NN 7.0.0"
    processor = "Arm Cortex-M0, M4 and M55"
    measured_on = "qemu emulating a Cortex-M55"
    device_groups = ("micro",)
    formats = ("pt2",)
    ops = ("max", "avg")
    dtypes = ("int8", "int16")
    layouts = ("NHWC",)
    lacks = (
        *("dilation", "count_include_pad", "indices"),
        *("requantization", "per-channel quantization", "dtype conversion"),
    )
    mean_kernel = "average"
    checks_quantization = False

    def lower(self, node: PoolingNode) -> list[Lowering]:
        return [on_cortex_m(self, node)]

    def shape(self, layer: Layer, axis: Axis) -> Axis:
        return trusted_shape(layer, axis)

    def choose_path(self, layer: Layer) -> KernelPath:
        return _Pool(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        if layer.batch == 0:
            yield Problem("input-empty", "the batch is 0", "Give one image or more.")
        if layer.op == "avg":
            yield from defects.empty_windows(layer, f"{self.name} returns an error")

    def destination_faults(self, layer: Layer) -> Problems:
        return checks.layout_matches(layer)


class _Pool(StoredPool):
    """The kernels see no scale. Their caller rounds the bounds, and is taken to do it as LiteRT."""

    def defects(self) -> Problems:
        layer = self.layer
        yield from trusted_shape_defects(self.runtime, layer)
        yield from defects.as_warnings(checks.padding_not_negative(layer), imitated=False)
        yield from defects.empty_output(layer)
        for problem in self.overflow_defects():
            yield replace(problem, imitated=self._paths_agree())

    def _paths_agree(self) -> bool:
        """The DSP path saturates a sum that the others wrap. All wrap as they round it."""
        lowest_sum = np.iinfo(self.layer.dtype).min * self.layer.largest_window
        return fits(lowest_sum)
