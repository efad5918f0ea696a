"""What the runtimes that read .tflite files make of a node. They get its operators as they are."""

from __future__ import annotations

from typing import cast

from qpool._core.layer import LayerSpec
from qpool._core.tensor import spatial_axes
from qpool._homes.layers import layer_for
from qpool._homes.result import HomeRun
from qpool._homes.tflite.argmax import ArgmaxPool
from qpool._homes.tflite.runtime import AsWritten
from qpool.models import PoolingNode
from qpool.models._tflite.steps import ARGMAX_POOL, FACTORS, POOLS, Steps
from qpool.runtimes import Runtime

__all__ = ["as_run_by", "layer_for"]

_READERS = (
    *("tflite", "tflite-xnnpack", "tflite-arm", "tflite-xnnpack-arm"),
    *("tflite-micro", "ethos-u55", "ethos-u85"),
)


def as_run_by(node: PoolingNode, spec: LayerSpec, runtime: Runtime) -> HomeRun | None:
    """How the runtime runs the node, or None if it does not read this format."""
    if runtime.name not in _READERS:
        return None
    if node.operator == ARGMAX_POOL:
        return HomeRun(ArgmaxPool(runtime))
    steps = cast("Steps", node.details or ())
    if all(step.operator in POOLS for step in steps):
        return HomeRun(runtime)
    if not _fits_the_steps(spec, node, steps):
        note = f"The layer is no longer the file's, so {runtime.name} gets it as one operator."
        return HomeRun(runtime, (note,))
    notes: tuple[str, ...] = ()
    if len(steps) > 1:
        operators = ", ".join(step.operator for step in steps)
        notes = (f"{runtime.name} gets the file's operators as they are: {operators}.",)
    return HomeRun(AsWritten(runtime, node, steps), notes)


def _fits_the_steps(spec: LayerSpec, node: PoolingNode, steps: Steps) -> bool:
    """Whether the user has changed no more than the quantization, and sizes that are free."""
    assert node.src
    assert node.dst
    is_partial = spec.config.kernel != "global" and any(step.reduced for step in steps)
    if is_partial or any(step.operator in FACTORS for step in steps):
        sizes = ((node.src.shape[a], spec.src.shape[a]) for a in spatial_axes(node.src.layout))
        if spec.src.layout != node.src.layout or any(was not in (None, now) for was, now in sizes):
            return False
    given = (spec.config, spec.src.dtype, spec.src.layout, spec.result_dtype)
    return given == (node.config, node.src.dtype, node.src.layout, node.dst.dtype)
