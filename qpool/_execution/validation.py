"""Questions about a layer that need no data."""

from __future__ import annotations

from numpy.typing import DTypeLike

from qpool import runtimes
from qpool._core.config import PoolConfig
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.results import Table, Tabular
from qpool._core.status import Status
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._execution.reviewing import review
from qpool.runtimes import Runtime


class Statuses(Tabular, dict[str, Status]):
    """What `validate_all` found: a dict from each runtime's name to its `Status`.

    It prints as a table, with a row for the runtimes that answer alike.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 8, 8, 16), "float32")
    >>> qpool.validate_all(src, qpool.PoolConfig("max", 2)).to_dict()["acl"]
    {'valid': True, 'problems': [], 'accepted': True}
    """

    def _table(self) -> Table:
        alike: dict[tuple[str, str], list[str]] = {}
        for name, status in sorted(self.items(), key=lambda each: not each[1]):
            codes = ", ".join(dict.fromkeys(problem.code for problem in status.problems))
            alike.setdefault((status._verdict, codes), []).append(name)
        rows = [[*answer, ", ".join(names)] for answer, names in alike.items()]
        return Table("", ["verdict", "problems", "runtimes"], rows, [])


@in_standard_floats
def validate(
    src: TensorInfo,
    config: PoolConfig,
    *,
    dst: TensorInfo | None = None,
    indices: TensorInfo | None = None,
    runtime: str | Runtime = "exact",
) -> Status:
    """List every fault of a layer on a runtime, without any data.

    Where a size is unknown, only the faults that do not depend on it are listed.

    Parameters
    ----------
    src : TensorInfo
        The input. Sizes may be None, for unknown.
    config : PoolConfig
        The operation and its window.
    dst : TensorInfo, optional
        The output that you expect, which is checked too. The default has the input's dtype and
        quantization, and the shape that the runtime gives.
    indices : TensorInfo, optional
        The positions of the maxima, if the layer is to give them.
    runtime : str or Runtime, default "exact"
        Whose checks, shapes and rounding to follow. See `qpool.runtimes.names()`.

    Returns
    -------
    Status
        It is true when none of its problems is an error.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 8, 8, 16), "int8")
    >>> print(qpool.validate(src, qpool.PoolConfig("max", 2)))
    valid
    >>> status = qpool.validate(src, qpool.PoolConfig("max", 2, stride=0))
    >>> bool(status), [problem.code for problem in status.problems]
    (False, ['stride-not-positive'])
    """
    return review(LayerSpec(src, config), runtime, dst=dst, indices=indices).status


@in_standard_floats
def validate_all(
    src: TensorInfo,
    config: PoolConfig,
    *,
    dst: TensorInfo | None = None,
    indices: TensorInfo | None = None,
) -> Statuses:
    """Validate a layer on every runtime.

    Parameters
    ----------
    src : TensorInfo
        The input. Sizes may be None, for unknown.
    config : PoolConfig
        The operation and its window.
    dst : TensorInfo, optional
        The output that you expect, which is checked too. The default has the input's dtype and
        quantization, and the shape that the runtime gives.
    indices : TensorInfo, optional
        The positions of the maxima, if the layer is to give them.

    Returns
    -------
    Statuses
        What `validate` gives for each of `qpool.runtimes.names()`, in that order.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 8, 8, 16), "float32")
    >>> statuses = qpool.validate_all(src, qpool.PoolConfig("max", 2, dilation=2))
    >>> bool(statuses["torch"]), bool(statuses["tflite"])
    (True, False)
    """
    return Statuses(
        (name, validate(src, config, dst=dst, indices=indices, runtime=name))
        for name in runtimes.names()
    )


@in_standard_floats
def output_info(
    src: TensorInfo,
    config: PoolConfig,
    *,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    runtime: str | Runtime = "exact",
    return_indices: bool = False,
) -> TensorInfo:
    """Describe a layer's output, without any data.

    Parameters
    ----------
    src : TensorInfo
        The input. Sizes may be None, for unknown.
    config : PoolConfig
        The operation and its window.
    out_quant, out_dtype, runtime
        As for `pool`.
    return_indices : bool, default False
        Whether the layer must also give indices, which a runtime may refuse.

    Returns
    -------
    TensorInfo
        A size that depends on an unknown one is None.

    Raises
    ------
    ValidationError
        If the runtime cannot run the layer, which is exactly when `validate` is false.

    Examples
    --------
    >>> src = qpool.TensorInfo((None, 7, 7, 16), "uint8")
    >>> qpool.output_info(src, qpool.PoolConfig("max", 2, ceil_mode=True))
    TensorInfo((None, 4, 4, 16), 'uint8', 'NHWC')
    """
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    reviewed = review(spec, runtime)
    reviewed.status.raise_if_invalid()
    return reviewed.dst
