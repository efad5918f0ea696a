"""ExecuTorch 1.4.1 with the XNNPACK partitioner, on x86-64."""

from __future__ import annotations

from collections.abc import Sequence

from qpool.models import PoolingNode
from qpool.runtimes import Layer, Lowering, Problems

from ..pytorch.pt2e import TorchPt2e
from .kernels import Portable, no_adaptive_max, partitioned
from .programs import lower_node


class ExecuTorch(TorchPt2e):
    name = "executorch"
    version = "ExecuTorch 1.4.1, XNNPACK partitioner"
    processor = "x86-64"
    dtypes = ("uint8", "int8", "int16", "float32")
    layouts = ("NCW", "NCHW", "NCDHW")
    lacks = (*TorchPt2e.lacks, "per-channel quantization")

    def lower(self, node: PoolingNode) -> Sequence[Lowering]:
        return [lower_node(self, node)]

    def choose_path(self, layer: Layer) -> Portable:
        return partitioned(layer)(self, layer)

    def refusals(self, layer: Layer) -> Problems:
        """List what PyTorch rejects on export, and then what ExecuTorch cannot run."""
        if faults := list(TorchPt2e().refusals(layer)):
            return faults
        if layer.op == "max" and layer.is_adaptive:
            return [no_adaptive_max(self)]
        return self.choose_path(layer).refusals()
