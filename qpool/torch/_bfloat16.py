"""Pools bfloat16, which NumPy lacks, from arrays of its bits as int16."""

from __future__ import annotations

from typing import Any

import torch

from qpool._core.arguments import Array
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.tensor import TensorInfo
from qpool._core.threads import thread_count
from qpool._dispatch.table import bfloat16_kernel
from qpool._execution.layer import PoolingLayer, elements_read
from qpool._execution.planning import plan_for
from qpool._execution.reviewing import review
from qpool._native.calls import Caller, Kernel


class BitsLayer(Caller):
    """Calls a kernel that reads and writes bfloat16 where it lies."""

    def __init__(self, layer: PoolingLayer, kernel: Kernel, threads: int) -> None:
        src, self.dst = (TensorInfo(t.shape, "int16", t.layout) for t in (layer.src, layer.dst))
        self._bind(kernel, src, self.dst, threads, True)

    def _call_with_checks(self, x: Array, out: Array) -> None:
        self(x.copy(), out)  # it starts at an odd address


class _ThroughFloat32(Kernel):
    """Redoes a call that meets NaN or overflows, on a copy."""

    def __init__(self, layer: PoolingLayer) -> None:
        self._layer = layer

    @in_standard_floats
    def run(self, x: Array, y: Array, indices: Array | None, threads: int) -> int:
        floats = torch.from_numpy(x).view(torch.bfloat16).float().numpy()
        torch.from_numpy(y).view(torch.bfloat16).copy_(torch.from_numpy(self._layer(floats)))
        return 0


def bits_layer(layer: PoolingLayer, options: dict[str, Any]) -> BitsLayer | None:
    """What gives a float32 layer's results for bfloat16 without a copy, if any loop can."""
    if options["return_indices"] or 0 in layer.dst.shape:
        return None
    reviewed = review(LayerSpec(layer.src, layer.config), options["runtime"])
    assert reviewed.layer is not None
    if reviewed.pad or elements_read(reviewed.layer):
        return None
    kernel = bfloat16_kernel(plan_for(reviewed.layer, reviewed.runtime), _ThroughFloat32(layer))
    return BitsLayer(layer, kernel, thread_count(options["threads"])) if kernel else None
