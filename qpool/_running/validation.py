"""Questions about a layer that need no data."""

from __future__ import annotations

from numpy.typing import DTypeLike

from qpool import runtimes
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._running.planning import describe_outputs, review
from qpool.runtimes import Runtime


def validate(
    src: TensorInfo,
    config: PoolConfig,
    *,
    dst: TensorInfo | None = None,
    indices: TensorInfo | None = None,
    runtime: str | Runtime = "exact",
) -> Status:
    """Every fault of the layer under `runtime`. A missing `dst` is the inferred one."""
    return review(src, config, dst, indices, runtime).status


def validate_all(
    src: TensorInfo,
    config: PoolConfig,
    *,
    dst: TensorInfo | None = None,
    indices: TensorInfo | None = None,
) -> dict[str, Status]:
    """`validate` under each of `qpool.runtimes.names()`."""
    return {name: review(src, config, dst, indices, name).status for name in runtimes.names()}


def output_info(
    src: TensorInfo,
    config: PoolConfig,
    *,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    return_indices: bool = False,
) -> TensorInfo:
    """The description of the layer's output. Raises `ValidationError` for an invalid layer."""
    outputs = describe_outputs(src, config, runtime, out_quant, out_dtype, return_indices)
    reviewed = review(src, config, *outputs, runtime)
    reviewed.status.raise_if_invalid()
    return reviewed.dst
