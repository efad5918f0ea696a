"""Makes the cases, and runs them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from qpool._converting.converter import on_runtime
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._descriptions.arguments import Array, as_int
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._files.vectors import write_vectors
from qpool._files.writing import StrPath, replacing
from qpool._proof.probes import MAX_MADE_ELEMENTS, TooLargeError, blank_input, probes
from qpool._vectors.header import c_header
from qpool.runtimes import Runtime

_MAX_CASES = 4096


@dataclass(frozen=True, eq=False)
class GoldenVectors:
    """Inputs with a runtime's outputs, as `golden_vectors` makes them: one case a batch entry.

    Attributes
    ----------
    input : ndarray
        The inputs.
    output : ndarray
        What the runtime gives for them. Floats are right to rounding error only.
    indices : ndarray or None
        The positions of the maxima, if asked for. Each case counts as in a batch of one.
    aims : tuple of str
        What each case aims at, such as "ties".
    translations : tuple of str
        What `convert` changed.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "int8")
    >>> vectors = qpool.golden_vectors(src, qpool.PoolConfig("avg", 2))
    >>> vectors.aims[:3]
    ('ties', 'lowest', 'highest')
    >>> vectors.save("pool.h")
    """

    input: Array = field(repr=False)
    output: Array = field(repr=False)
    indices: Array | None = field(repr=False)
    aims: tuple[str, ...]
    translations: tuple[str, ...]
    _target: RuntimeLayer = field(repr=False)

    def save(self, path: StrPath, *, prefix: str = "pool") -> None:
        """Write the vectors to a .npz file, or to a C99 header.

        Parameters
        ----------
        path : str or path
            The file to write, whose name ends in .npz or .h.
        prefix : str, default "pool"
            What the names in a header start with.
        """
        path, target = Path(path), self._target
        arrays = {"input": self.input, "output": self.output}
        if self.indices is not None:
            arrays["indices"] = self.indices
        if path.suffix.lower() == ".npz":
            write_vectors(
                path,
                arrays,
                aims=self.aims,
                spec=target.spec,
                runtime=target.name,
                translations=self.translations,
            )
        elif path.suffix.lower() == ".h":
            with replacing(path) as file:
                file.write(c_header(target, arrays, self.aims, prefix).encode())
        else:
            raise InputValueError(f"the name {str(path)!r} must end in .npz or .h")


def golden_vectors(
    src: TensorInfo,
    config: PoolConfig,
    *,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    return_indices: bool = False,
    runtime: str | Runtime = "exact",
    convert: bool = False,
    count: int = 12,
    seed: int = 0,
) -> GoldenVectors:
    """Make test inputs that aim at ties, limits and borders, with a runtime's outputs.

    Parameters
    ----------
    src : TensorInfo
        The input. Its batch size is ignored.
    config : PoolConfig
        The operation and its window.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether a max also gives the positions of its maxima.
    runtime : str or Runtime, default "exact"
        Whose outputs to give. It must run the layer, and its bytes must be known.
    convert : bool, default False
        Whether the runtime gets the layer as a model converter would hand it over.
    count : int, default 12
        The number of cases, up to 4096. Together they may hold 2**26 input elements.
    seed : int, default 0
        Chooses the random parts of the cases.

    Returns
    -------
    GoldenVectors

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "int8", quant=qpool.QuantParams(0.1))
    >>> vectors = qpool.golden_vectors(src, qpool.PoolConfig("avg", 2), runtime="tflite")
    >>> vectors.input.shape, vectors.output.shape
    ((12, 4, 4, 8), (12, 2, 2, 8))
    """
    count, seed = as_int(count, "count"), as_int(seed, "seed")
    if not 1 <= count <= _MAX_CASES:
        raise InputValueError(f"count must be from 1 to {_MAX_CASES}, not {count}")
    if seed < 0:
        raise InputValueError(f"seed must not be negative, and is {seed}")
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    target = on_runtime(spec, runtime, convert)
    target.require_bytes()
    if count * blank_input(spec).size > MAX_MADE_ELEMENTS:
        raise TooLargeError(f"{count:,} such inputs have over {MAX_MADE_ELEMENTS:,} elements")
    if 0 in (*src.shape[1:], *target.dst.shape[1:]):
        raise InputValueError(f"there is nothing to test from {src.shape} to {target.dst.shape}")

    aimed = list(itertools.islice(probes(target, np.random.default_rng(seed)), count))
    cases = [{"input": x, **target.outputs(x)} for _, x in aimed]
    arrays = {role: np.concatenate([case[role] for case in cases]) for role in cases[0]}
    aims = tuple(aim for aim, _ in aimed)
    return GoldenVectors(
        arrays["input"], arrays["output"], arrays.get("indices"), aims, target.translations, target
    )
