"""The public function, and its result."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from qpool._analysis.deployment import Deployment, Target, deploy
from qpool._analysis.equivalence import doubt_about_bytes
from qpool._core.arguments import Array, as_int
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError, NotModelledError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.tensor import QuantParams, TensorInfo
from qpool._devices.cases import choose_cases
from qpool._devices.header import c_header
from qpool._devices.model import model_bytes
from qpool._io.vectors import write_vectors
from qpool._io.writing import StrPath, replacing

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
    alike : tuple of str
        The other runtimes that give these outputs too, as written or as converted. Only the first
        12 cases and the counterexamples are tried on them.
    is_complete : bool
        Whether the cases tell apart every two runtimes that were found to differ on the layer. It
        is False if `count`, or the limit on elements, left no room for a counterexample.

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "int8")
    >>> vectors = qpool.golden_vectors(src, qpool.PoolConfig("avg", 2))
    >>> vectors.aims[:3]
    ('ties', 'lowest', 'highest')
    >>> vectors.save("pool.h")
    >>> vectors.save_model("pool.tflite")
    """

    input: Array = field(repr=False)
    output: Array = field(repr=False)
    indices: Array | None = field(repr=False)
    aims: tuple[str, ...]
    translations: tuple[str, ...]
    alike: tuple[str, ...]
    is_complete: bool
    _target: Deployment = field(repr=False)

    @in_standard_floats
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

    @in_standard_floats
    def save_model(self, path: StrPath) -> None:
        """Write the layer as a model of one pooling operator, for a device's toolchain to compile.

        A pad step or a requantize step that converting added is written too.
        Its tensors "input" and "output" hold one case, in the layout of these arrays. A layer that
        the format cannot express raises `InputError` with the reason, and nothing is written. It
        needs the extra `models`.

        Parameters
        ----------
        path : str or path
            The file to write, whose name ends in .tflite or .onnx.
        """
        model = model_bytes(self._target, Path(path))
        with replacing(path) as file:
            file.write(model)


@in_standard_floats
def golden_vectors(
    src: TensorInfo,
    config: PoolConfig,
    *,
    out_quant: QuantParams | None = None,
    out_dtype: DTypeLike | None = None,
    return_indices: bool = False,
    runtime: Target = "exact",
    convert: bool = False,
    count: int | None = None,
    seed: int = 0,
) -> GoldenVectors:
    """Make test inputs that aim at ties, limits and borders, with a runtime's outputs.

    Where those leave two runtimes alike that `equivalent` shows to differ, its counterexample is a
    further case. So a device's outputs for these inputs are a fingerprint, which `identify` reads.

    Parameters
    ----------
    src : TensorInfo
        The input. Its batch size is ignored.
    config : PoolConfig
        The operation and its window.
    out_quant : QuantParams, optional
        The output's scale and zero point. The default is the input's.
    out_dtype : dtype_like, optional
        The output's dtype. The default is the input's.
    return_indices : bool, default False
        Whether a max also gives the positions of its maxima.
    runtime : str or Runtime, default "exact"
        Whose outputs to give. It must run the layer, and its bytes must be known.
    convert : bool, default False
        Whether the runtime gets the layer as a model converter would write it.
    count : int, optional
        The exact number of cases, up to 4096; counterexamples take the place of other cases. The
        default is 12, and the counterexamples besides. Together they may hold 2**26 input elements.
    seed : int, default 0
        Chooses the random parts of the cases.

    Returns
    -------
    GoldenVectors

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 4, 4, 8), "int8", quant=qpool.QuantParams(0.1))
    >>> vectors = qpool.golden_vectors(src, qpool.PoolConfig("avg", 2), runtime="tflite")
    >>> vectors.input[0].shape, vectors.output[0].shape
    ((4, 4, 8), (2, 2, 8))
    >>> "tflite-xnnpack" in vectors.alike, "onnxruntime" in vectors.alike
    (True, False)
    """
    if count is not None:
        count = as_int(count, "count")
        if not 1 <= count <= _MAX_CASES:
            raise InputValueError(f"count must be from 1 to {_MAX_CASES}, not {count}")
    seed = as_int(seed, "seed")
    if seed < 0:
        raise InputValueError(f"seed must not be negative, and is {seed}")
    spec = LayerSpec(
        src, config, out_quant=out_quant, out_dtype=out_dtype, return_indices=return_indices
    )
    target = deploy(spec, runtime, convert)
    target.require_bytes()
    if 0 in (*src.shape[1:], *target.out.shape[1:]):
        raise InputValueError(f"there is nothing to test from {src.shape} to {target.out.shape}")

    if doubt := doubt_about_bytes(target):
        raise NotModelledError(f"a sound device could fail these vectors: {doubt}")

    choice = choose_cases(target, count, seed)
    results = [{"input": case.input, **target.outputs(case.input)} for case in choice.cases]
    arrays = {role: np.concatenate([each[role] for each in results]) for role in results[0]}
    return GoldenVectors(
        input=arrays["input"],
        output=arrays["output"],
        indices=arrays.get("indices"),
        aims=tuple(case.aim for case in choice.cases),
        translations=target.translations,
        alike=choice.alike,
        is_complete=choice.is_complete,
        _target=target,
    )
