"""Questions about a layer that need no data."""

from __future__ import annotations

from numpy.typing import DTypeLike

from qpool import runtimes
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._running.planning import review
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
    return review(LayerSpec(src, config), runtime, dst=dst, indices=indices).status


def validate_all(
    src: TensorInfo,
    config: PoolConfig,
    *,
    dst: TensorInfo | None = None,
    indices: TensorInfo | None = None,
) -> dict[str, Status]:
    """`validate` under each of `qpool.runtimes.names()`."""
    return {
        name: validate(src, config, dst=dst, indices=indices, runtime=name)
        for name in runtimes.names()
    }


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
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    reviewed = review(spec, runtime)
    reviewed.status.raise_if_invalid()
    return reviewed.dst
