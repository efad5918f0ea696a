"""The pool on the runtime that is calibrated for, as written or as a converter writes it."""

from __future__ import annotations

from dataclasses import dataclass

from qpool._core.arguments import Array
from qpool._core.config import PoolConfig
from qpool._core.layer import LayerSpec
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._execution.chain import Chain
from qpool._execution.converting import converted
from qpool._execution.functions import pool
from qpool.runtimes import Runtime


@dataclass(frozen=True)
class Target:
    """All of a layer but its shape and its parameters."""

    config: PoolConfig
    dtype: str
    layout: str
    runtime: Runtime
    convert: bool

    def layer(
        self, shape: tuple[int, ...], quant: QuantParams | None, out_quant: QuantParams | None
    ) -> Chain:
        src = TensorInfo(shape, self.dtype, self.layout, quant)
        spec = LayerSpec(src, self.config, out_quant=out_quant)
        return converted(spec, self.runtime) if self.convert else Chain(spec, self.runtime)

    def run(self, x: Array, quant: QuantParams, out_quant: QuantParams) -> Array:
        """The runtime's output for stored values."""
        if not self.convert:
            return pool(
                x,
                self.config,
                layout=self.layout,
                quant=quant,
                out_quant=out_quant,
                runtime=self.runtime,
            )
        layer = self.layer(x.shape, quant, out_quant)
        layer.require_bytes()
        return layer.output(x)
