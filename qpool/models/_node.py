"""A pooling node, whichever format it came from."""

from __future__ import annotations

from dataclasses import dataclass

from qpool._descriptions.config import PoolConfig
from qpool._descriptions.tensor import TensorInfo


@dataclass(frozen=True)
class PoolingNode:
    """One pooling operator of a model file.

    `problem` is None when the node was read in full. Otherwise it says why not, and `src`, `dst`
    and `config` are filled as far as they are known. Whether the layer is valid is for `validate`.

    `index` is the position in its own graph's operator list. `input` and `output` name the tensors
    that `src` and `dst` describe. With `is_qdq`, the operator itself runs on floats, and one or
    both of them lie beyond the DequantizeLinear before it or the QuantizeLinear after it.
    """

    name: str
    src: TensorInfo | None = None
    dst: TensorInfo | None = None
    config: PoolConfig | None = None
    problem: str | None = None
    index: int = 0
    operator: str = ""
    input: str = ""
    output: str = ""
    is_qdq: bool = False
    has_indices: bool = False
