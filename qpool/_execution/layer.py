"""A layer that is checked and planned once, and called many times."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpool._core.arguments import Array, as_array, as_bool
from qpool._core.caching import cached_property
from qpool._core.checks import MAX_ELEMENTS
from qpool._core.config import PoolConfig
from qpool._core.errors import InputTypeError, InputValueError, NotModelledError
from qpool._core.floats import Floats, in_standard_floats
from qpool._core.layer import Layer, LayerSpec
from qpool._core.plan import Numbering, Plan
from qpool._core.status import Status
from qpool._core.tensor import QuantParams, TensorInfo, spatial_axes
from qpool._core.threads import thread_count
from qpool._dispatch.table import Implementation, find_row, select, select_swapped, unfitted_kernel
from qpool._execution.output_rule import refusing_doubt
from qpool._execution.planning import plan_for, require_known_bytes
from qpool._execution.reviewing import review, steps_of
from qpool._native import calls
from qpool.runtimes import Runtime


class PoolingLayer(calls.Caller):
    """A layer that is checked and planned once: the fastest way to pool many arrays.

    `layer(x, out=None)` gives what `pool` would: `y`, or `(y, indices)`. It takes any batch size,
    and may be called from several threads at once. After changing a runtime of your own, make a
    new layer.

    Parameters
    ----------
    src : TensorInfo
        The input. Every size but the batch must be known.
    config : PoolConfig
        The operation and its window.
    out_quant, out_dtype, runtime, return_indices, threads
        As for `pool`.
    implementation : str, optional
        One of `qpool.implementations()`, in place of the first that supports the layer.

    Attributes
    ----------
    src : TensorInfo
        The input, as given.
    config : PoolConfig
        The operation, as given.
    dst : TensorInfo
        The output.
    status : Status
        The runtime's verdict, which is valid and may hold warnings.
    implementation : str
        The name of the compiled code that runs it.
    operations : int
        The output's elements times a window's elements, or the runtime's own count where it has
        one.

    Raises
    ------
    ValidationError
        If the runtime cannot run the layer, which is exactly when `validate` is false.

    NotModelledError
        If the runtime's bytes are not known for the layer. A call raises it if they are not known
        for that input, as for NaN.

    Examples
    --------
    >>> src = qpool.TensorInfo((None, 4, 4, 8), "int8")
    >>> layer = qpool.PoolingLayer(src, qpool.PoolConfig("max", 2))
    >>> layer.dst.shape
    (None, 2, 2, 8)
    >>> layer(np.zeros((5, 4, 4, 8), np.int8)).shape
    (5, 2, 2, 8)
    """

    src: TensorInfo
    config: PoolConfig
    dst: TensorInfo
    status: Status
    implementation: str
    operations: int

    @in_standard_floats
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
        if why := reviewed.status._unknown:
            raise NotModelledError(why)

        self.src = src
        self.config = config
        self.dst = reviewed.dst
        self.status = reviewed.status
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
        require_known_bytes(reviewed.runtime)
        *earlier, (_, reviewed) = steps_of(reviewed) or [(spec, reviewed)]
        assert reviewed.layer is not None
        self._earlier_steps = [
            type(self)(
                step.src,
                step.config,
                out_quant=step.out_quant,
                runtime=its.runtime,
                threads=threads,
            )
            for step, its in earlier
        ]
        if is_empty:
            self.implementation, kernel = "generic", None
        else:
            plan = plan_for(reviewed.layer, reviewed.runtime)
            if self._refuses_doubt:
                plan = refusing_doubt(plan, reviewed.runtime.name)
            self.implementation, kernel = self._select(plan, forced)
            self._select_swapped = partial(
                select_swapped, plan, self.implementation, kernel, is_forced=forced is not None
            )
        self._planned_batch = reviewed.layer.batch
        self._depends_on_batch = reviewed.runtime.depends_on_batch(reviewed.layer)
        self._other_batch: PoolingLayer | None = None
        self._pad = reviewed.pad
        self._elements_read = elements_read(reviewed.layer)
        # Unless it is direct, each call is to `_call_with_checks`.
        changes_input = self._pad or self._elements_read or earlier
        is_direct = not (is_empty or return_indices or self._depends_on_batch or changes_input)
        self._bind(kernel, src, self.dst, thread_count(threads), is_direct)

        self._runtime_name, self._lowest = reviewed.runtime.name, None
        if reviewed.layer.is_float and self._refuses_doubt:
            self._lowest = reviewed.runtime.lowest_known_float(reviewed.layer)
        if self._lowest is not None:
            self._guard(watches=self._lowest == -math.inf and not return_indices)

    _select = staticmethod(select)
    _refuses_doubt = True

    def _check_results(self, y: Array) -> None:
        least, name = float(y.min()), self._runtime_name
        if not (math.isfinite(least) and math.isfinite(y.max())):
            raise NotModelledError(f"qpool does not model what {name} gives for NaN or an infinity")
        if self._lowest is not None and least < self._lowest:
            raise NotModelledError(f"qpool does not model what {name} gives below {self._lowest:g}")

    def __repr__(self) -> str:
        return (
            f"<PoolingLayer {self.config} from {self.src} to {self.dst} on {self.implementation}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options), (self.src, self.config)

    @in_standard_floats
    def _plan_swapped(self) -> calls.Kernel | None:
        """Called at the first input whose memory is in the other layout."""
        return self._select_swapped()

    @in_standard_floats
    def _call_with_checks(self, x: Any, out: Array | None) -> Array | tuple[Array, Array]:
        """The path for arrays that need a check, a copy or an error, and for indices."""
        array = as_array(x)
        if type(array) is np.ndarray and array is not x:  # as an array, it may need no copy
            result: Array | tuple[Array, Array] = calls.Caller.__call__(self, array, out)
            return result
        x = self._checked_input(array)
        if self._depends_on_batch and len(x) not in (0, self._planned_batch):
            return self._for_batch(len(x))._call_with_checks(x, out)
        for step in self._earlier_steps:
            x = step(x)
        if self._pad:
            x = self._pad.run(x)
        if self._elements_read:
            x = np.ascontiguousarray(x[self._elements_read])
        if out is not None:
            self._check_out(out, len(x))
        if out is not None and out.flags.carray and not np.may_share_memory(x, out):
            y, needs_copy = np.asarray(out), False
        else:
            y, needs_copy = self._new_output(len(x)), True
        indices = self._new_indices(len(x)) if self._numbering else None
        if y.size:
            self._run(x, y, indices)
        if out is not None:
            if needs_copy:
                out[...] = y
            y = out
        if indices is None or self._numbering is None:
            return y
        return y, _renumbered(indices, self._numbering, self.dst.layout)

    def _serves_batch(self, batch: int) -> bool:
        """Whether a built-in runtime finds the layer valid at a batch size, by the same plan."""
        src, dst, options = self.src, self.dst, self._options
        if self._depends_on_batch or not self._planned_batch:
            return False
        if self._runtime_name == "exact" and not self._pad:  # its only limit is on the size
            return batch * self._image_elements <= MAX_ELEMENTS
        spec = LayerSpec(
            TensorInfo((batch, *src.shape[1:]), src.dtype, src.layout, src.quant),
            self.config,
            **{name: options[name] for name in ("out_quant", "out_dtype", "return_indices")},
        )
        with Floats(standard=True):
            other = review(spec, options["runtime"])
            if other.layer is None or not other.status or other.status._unknown:
                return False
            is_alike = other.status == self.status and other.dst.shape[1:] == dst.shape[1:]
            return is_alike and not other.runtime.depends_on_batch(other.layer)

    @cached_property
    def _image_elements(self) -> int:
        """The elements of one image of the input or of the output, whichever has more."""
        shapes = self.src.shape[1:], self.dst.shape[1:]
        return max(math.prod(size or 1 for size in shape) for shape in shapes)

    def _for_batch(self, batch: int) -> PoolingLayer:
        """The same layer, planned for another batch size. The latest one is kept."""
        layer = self._other_batch
        if layer is None or layer._planned_batch != batch:
            src = self.src
            resized = TensorInfo((batch, *src.shape[1:]), src.dtype, src.layout, src.quant)
            layer = self._other_batch = type(self)(resized, self.config, **self._options)
        return layer

    def _checked_input(self, x: Array) -> Array:
        """`x` as the kernels read it: contiguous, aligned and in native byte order."""
        is_native = x.dtype == self.src.dtype
        if not is_native and x.dtype.newbyteorder("=") != self.src.dtype:
            raise InputValueError(f"the layer takes {self.src.dtype}, and x is {x.dtype}")
        if x.shape[1:] != self.src.shape[1:]:
            expected = ", ".join(map(str, ("N", *self.src.shape[1:])))
            raise InputValueError(f"the layer takes shape ({expected}), and x has {x.shape}")
        if is_native and (flags := x.flags).c_contiguous and flags.aligned:
            return x
        return np.require(x, self.src.dtype, ["C_CONTIGUOUS", "ALIGNED"])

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
        axes = zip(out.shape, out.strides, strict=True)
        if out.size > 0 and any(size > 1 and stride == 0 for size, stride in axes):
            raise InputValueError("out is broadcast: its elements share memory")


class EstimatingLayer(PoolingLayer):
    """Where a runtime's output is only bounded, this gives the likeliest one."""

    _refuses_doubt = False


class UnfittedLayer(EstimatingLayer):
    """A layer for one small call. It evaluates a runtime's formula itself, and fits no stage."""

    @staticmethod
    def _select(plan: Plan, forced: Implementation | None) -> tuple[str, calls.Kernel]:
        return "generic", unfitted_kernel(plan)


def elements_read(layer: Layer) -> tuple[slice, ...] | None:
    """The part of the input that is left, if the runtime's shape rule cut some axis short."""
    sizes = [axis.size for axis in layer.axes]
    if sizes == [layer.src.shape[axis] for axis in spatial_axes(layer.src.layout)]:
        return None
    spatial = iter(sizes)
    return tuple(slice(None if letter in "NC" else next(spatial)) for letter in layer.src.layout)


def _renumbered(positions: Array, numbering: Numbering, layout: str) -> Array:
    """Turn the kernels' positions within a plane into the runtime's indices, in place."""
    if numbering.per_position != 1:
        positions *= numbering.per_position
    for letter, step in (("N", numbering.per_image), ("C", numbering.per_channel)):
        if step:
            along_last = np.moveaxis(positions, layout.index(letter), -1)
            along_last += step * np.arange(along_last.shape[-1])
    return positions.astype(numbering.dtype, copy=False)
