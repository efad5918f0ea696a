"""Real arithmetic rounded once, with the shapes of PyTorch and ONNX: `Runtime`'s defaults."""

from __future__ import annotations

from qpool.runtimes._runtime import Runtime


class ExactRuntime(Runtime):
    name = "exact"
    version = "qpool's own"
