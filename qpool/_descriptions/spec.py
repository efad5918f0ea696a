"""A layer as a user describes it, before any runtime has seen it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._descriptions.arguments import as_bool, as_dtype, as_instance
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.tensor import QuantParams, TensorInfo


@dataclass(frozen=True, init=False)
class LayerSpec:
    """All that describes a pooling layer, with no data and no runtime.

    Parameters
    ----------
    src : TensorInfo
        The input.
    config : PoolConfig
        The operation and its window.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether a max also gives the positions of its maxima.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 7, 7, 512), "int8", quant=qpool.QuantParams(0.1, -128))
    >>> spec = qpool.LayerSpec(src, qpool.PoolConfig("avg", "global"))
    >>> spec.is_integer
    True
    """

    src: TensorInfo
    config: PoolConfig
    out_quant: QuantParams | None
    out_dtype: np.dtype[Any] | None
    return_indices: bool

    def __init__(
        self,
        src: TensorInfo,
        config: PoolConfig,
        *,
        out_quant: QuantParams | None = None,
        out_dtype: DTypeLike | None = None,
        return_indices: bool = False,
    ) -> None:
        if out_quant is not None:
            as_instance(out_quant, QuantParams, "out_quant")
        vars(self).update(
            src=as_instance(src, TensorInfo, "src"),
            config=as_instance(config, PoolConfig, "config"),
            out_quant=out_quant,
            out_dtype=None if out_dtype is None else as_dtype(out_dtype),
            return_indices=as_bool(return_indices, "return_indices"),
        )

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """The output's dtype: `out_dtype`, or else the input's."""
        return self.src.dtype if self.out_dtype is None else self.out_dtype

    @property
    def is_integer(self) -> bool:
        """Whether the layer reads integers and writes integers."""
        return self.src.dtype.kind != "f" and self.result_dtype.kind != "f"
