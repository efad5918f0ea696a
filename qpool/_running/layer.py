"""A layer that is checked and planned once, and called many times."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool import _kernels
from qpool._descriptions.arguments import Array, as_array, as_bool
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputTypeError, InputValueError
from qpool._descriptions.plan import Numbering
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.status import Status
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._dispatch.table import find_row, select
from qpool._running.lowering import plan_for
from qpool._running.planning import review
from qpool._running.threads import thread_count
from qpool.runtimes import Runtime


class PoolingLayer(_kernels.Caller):
    """A prepared layer: `layer(x, out=None)` gives `y`, or `(y, indices)`.

    It takes any batch size, and may be called from several threads at once.
    """

    src: TensorInfo
    config: PoolConfig
    dst: TensorInfo
    status: Status  #: valid, with any warnings
    implementation: str  #: one of `qpool.implementations()`
    operations: int  #: output elements times window cells

    def __init__(
        self,
        src: TensorInfo,
        config: PoolConfig,
        *,
        out_quant: QuantParams | None = None,
        out_dtype: DTypeLike | None = None,
        runtime: str | Runtime = "exact",
        return_indices: bool = False,
        threads: int | None = None,
        implementation: str | None = None,
    ) -> None:
        if hasattr(self, "_options"):  # another thread may be in the kernel that this would free
            raise InputTypeError("a PoolingLayer cannot be initialized twice")
        return_indices = as_bool(return_indices, "return_indices")
        spec = LayerSpec(
            src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
        )
        reviewed = review(spec, runtime)
        reviewed.status.raise_if_invalid()
        if None in src.shape[1:]:
            raise InputValueError(
                f"a layer needs every size but the batch, and src has {src.shape}"
            )
        assert reviewed.layer is not None
        forced = None if implementation is None else find_row(implementation)
        for problem in reviewed.status.problems:
            if problem.code == "not-modelled":
                warnings.warn(problem.message, RuntimeWarning, stacklevel=2)

        self.src, self.config, self.dst, self.status = src, config, reviewed.dst, reviewed.status
        self.operations = reviewed.runtime.count_operations(reviewed.layer)
        self._numbering = reviewed.runtime.numbering(reviewed.layer) if return_indices else None
        self._options: dict[str, Any] = {
            "out_quant": out_quant,
            "out_dtype": out_dtype,
            "runtime": runtime,
            "return_indices": return_indices,
            "threads": threads,
            "implementation": implementation,
        }
        is_empty = 0 in self.dst.shape[1:]
        if is_empty:
            self.implementation, kernel = "generic", None
        else:
            self.implementation, kernel = select(plan_for(reviewed.layer, reviewed.runtime), forced)
        self._bind(kernel, src, self.dst, thread_count(threads), not (is_empty or return_indices))

    def __repr__(self) -> str:
        return (
            f"<PoolingLayer {self.config} from {self.src} to {self.dst} on {self.implementation}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (self.src, self.config)

    def _call_carefully(self, x: Any, out: Array | None) -> Array | tuple[Array, Array]:
        """The path for arrays that need a check, a copy or an error, and for indices."""
        x = self._checked_input(as_array(x))
        if out is not None:
            self._check_out(out, len(x))
        in_place = out is not None and out.flags.carray and not np.may_share_memory(x, out)
        y = np.asarray(out) if in_place else self._new_output(len(x))
        indices = self._new_indices(len(x)) if self._numbering else None
        if y.size:
            self._run(x, y, indices)
        if out is not None and not in_place:
            out[...] = y
        y = y if out is None else out
        if indices is None or self._numbering is None:
            return y
        return y, _renumbered(indices, self._numbering, self.dst.layout)

    def _checked_input(self, x: Array) -> Array:
        if x.dtype.newbyteorder("=") != self.src.dtype:
            raise InputValueError(f"the layer takes {self.src.dtype}, and x is {x.dtype}")
        if x.shape[1:] != self.src.shape[1:]:
            expected = ", ".join(map(str, ("N", *self.src.shape[1:])))
            raise InputValueError(f"the layer takes shape ({expected}), and x has {x.shape}")
        return np.require(x, self.src.dtype, ["C", "A"])

    def _check_out(self, out: object, batch: int) -> None:
        shape = (batch, *self.dst.shape[1:])
        if not isinstance(out, np.ndarray):
            raise InputValueError(f"out must be a NumPy array, not {type(out).__name__}")
        if (out.shape, out.dtype) != (shape, self.dst.dtype):
            raise InputValueError(
                f"out must be {self.dst.dtype} of shape {shape}, "
                f"not {out.dtype} of shape {out.shape}"
            )
        if not out.flags.writeable:
            raise InputValueError("out is read-only")
        if (
            any(size > 1 and not step for size, step in zip(out.shape, out.strides, strict=True))
            and out.size
        ):
            raise InputValueError("out is broadcast: its elements share memory")


def _renumbered(positions: Array, numbering: Numbering, layout: str) -> Array:
    if numbering.per_position != 1:
        positions *= numbering.per_position
    for letter, step in (("N", numbering.per_image), ("C", numbering.per_channel)):
        if step:
            along_last = np.moveaxis(positions, layout.index(letter), -1)
            along_last += step * np.arange(along_last.shape[-1])
    return positions.astype(numbering.dtype, copy=False)
