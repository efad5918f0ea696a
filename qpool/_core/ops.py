"""The ops that a runtime lowers a layer to. Each reads the output of the one before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qpool._core.config import Activation, PoolConfig
from qpool._core.geometry import Ints
from qpool._core.layer import Layer, LayerSpec
from qpool._core.status import Problem
from qpool._core.tensor import QuantParams


@dataclass(frozen=True)
class Transpose:
    """Moves the tensor to another layout. A chain ends in the layer's own again, unasked.

    Parameters
    ----------
    layout : str
        The new layout. It may add a leading spatial axis of size 1.
    """

    layout: str


@dataclass(frozen=True)
class Pad:
    """Adds elements of one value to both ends of each spatial axis.

    Parameters
    ----------
    widths : tuple of (int, int)
        How many, before and after each axis.
    value : float
        The real value, which an integer tensor stores as its nearest.
    """

    widths: tuple[tuple[int, int], ...]
    value: float


@dataclass(frozen=True)
class Reduce:
    """Pools the tensor. In a chain with several, each takes whole axes.

    Parameters
    ----------
    config : PoolConfig
        The operation and its window. A `pad_value` becomes a `Pad` before it.
    out_dtype : dtype_like, optional
        The output's dtype. The default is the input's.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    return_indices : bool, default False
        Whether a max also gives indices.
    path : callable, optional
        Takes the `Layer` and returns its `KernelPath`, in place of `Runtime.choose_path`. What the
        runtime declares in `ops`, `dtypes`, `layouts` and `lacks` then does not apply.
    trims : bool, default False
        Whether a slice first takes off the end of the input that no window reads.
    """

    config: PoolConfig
    out_dtype: np.dtype[Any] | None = None
    out_quant: QuantParams | None = None
    return_indices: bool = False
    path: Callable[[Layer], Any] | None = None
    trims: bool = False

    @classmethod
    def of(cls, spec: LayerSpec, path: Callable[[Layer], Any] | None = None) -> Reduce:
        """Make the op that gives a layer's output.

        Parameters
        ----------
        spec : LayerSpec
            The layer.
        path : callable, optional
            As for the class.
        """
        return cls(spec.config, spec.out_dtype, spec.out_quant, spec.return_indices, path)


@dataclass(frozen=True)
class Map:
    """Changes each integer of up to 16 bits by itself.

    Parameters
    ----------
    role : str
        What it is for: "requantize", "factor", or "shift" for int8 as uint8 and back.
    function : callable or None
        Takes a `Layer` and stored values, and returns their results as `Runtime.requantize` does.
        None stands for that hook itself.
    out_dtype : dtype_like
        The output's dtype.
    out_quant : QuantParams or None
        The output's scale and zero point.
    """

    role: str
    function: Callable[[Layer, Ints], Sequence[ArrayLike]] | None
    out_dtype: np.dtype[Any]
    out_quant: QuantParams | None


@dataclass(frozen=True)
class Clamp:
    """Applies an activation as an operator of its own.

    Parameters
    ----------
    activation : str or (float, float)
        As for `PoolConfig`.
    """

    activation: Activation


Op = Transpose | Pad | Reduce | Map | Clamp


@dataclass(frozen=True)
class Lowering:
    """One way in which a runtime may run a layer or a model's node: what `Runtime.lower` gives.

    Parameters
    ----------
    ops : sequence of Transpose, Pad, Reduce, Map and Clamp
        In running order. With none, the layer has the meaning that `exact` gives it.
    problems : sequence of Problem, optional
        Errors and warnings beyond those of the ops, such as a file that does not load.
    notes : sequence of str, optional
        What the runtime does with the node, in sentences.
    asked : str, optional
        The installed library that said so, with its version.
    unchecked : str, optional
        A sentence on what could not be checked for the whole model.

    Examples
    --------
    >>> from qpool.runtimes import Lowering, Runtime
    >>> class ReadsOnnx(Runtime):
    ...     formats = ("onnx",)
    ...     def lower(self, node):
    ...         return [Lowering(node.as_one_pool(), notes=["It fuses every pool."])]
    """

    ops: Sequence[Op]
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    asked: str = ""
    unchecked: str = ""
