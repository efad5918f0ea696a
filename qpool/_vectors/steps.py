"""What a written model holds."""

from __future__ import annotations

from typing import NamedTuple

from qpool._converting.runtime_layer import RuntimeLayer
from qpool._core.tensor import TensorInfo
from qpool._execution.padding import PadStep


class Steps(NamedTuple):
    """A pool, and the steps that a converter put round it."""

    pad: PadStep | None
    pool: RuntimeLayer  # on `exact`
    requantized: TensorInfo | None  # the output of a requantize step
