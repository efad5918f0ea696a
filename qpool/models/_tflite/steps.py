"""The operators that a pooling node spans, as plain data: the `details` of a TFLite node."""

from __future__ import annotations

from dataclasses import dataclass

from qpool._core.config import PoolConfig
from qpool._core.tensor import QuantParams

POOLS = {"AVERAGE_POOL_2D": "avg", "MAX_POOL_2D": "max", "L2_POOL_2D": "rms"}
REDUCTIONS = {"MEAN": "mean", "REDUCE_MAX": "max", "SUM": "sum"}
FACTORS = ("MUL", "DIV")
PADS = ("PAD", "PADV2")
ARGMAX_POOL = "MaxPoolingWithArgmax2D"


@dataclass(frozen=True)
class Step:
    """One operator. Its input is the output of the step before it, or else the node's."""

    operator: str
    out_dtype: str
    out_quant: QuantParams | None
    # A pool's own options, without what the node took over from its neighbours.
    window: PoolConfig | None = None
    # A reduction's input axes and those that it reduces, in the letters of the node's layout.
    layout: str = ""
    reduced: str = ""
    keep_dims: bool = True
    # The constant of a MUL or a DIV, as it is stored.
    constant: float = 0
    constant_quant: QuantParams | None = None


Steps = tuple[Step, ...]
