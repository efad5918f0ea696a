"""The public face of a layer on one runtime."""

from __future__ import annotations

from typing import Any

from qpool._converting.converter import on_runtime
from qpool._core.arguments import Array, as_array, as_instance
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.status import Status
from qpool._core.tensor import TensorInfo
from qpool.runtimes import Runtime


class Deployment:
    """A layer on one runtime, as written or as a model converter would hand it over.

    Unlike a `PoolingLayer`, it can be made for a layer that the runtime refuses.

    Parameters
    ----------
    spec : LayerSpec
        The layer.
    runtime : str or Runtime, default "exact"
        The runtime that is to run it.
    convert : bool, default False
        Whether to respell the layer in the runtime's own terms, such as its layout, and to add a
        pad step or a requantize step where it needs one.

    Attributes
    ----------
    spec : LayerSpec
        The layer as it was given.
    runtime : Runtime
        The runtime.
    converted : LayerSpec
        The layer as the runtime gets it, between any steps that converting added.
    translations : tuple of str
        How `converted` differs from `spec`, and each added step, in words.
    status : Status
        The runtime's verdict on `converted`.
    dst : TensorInfo or None
        The output of the last step, in the runtime's layout. None if the layer cannot run.
    unknown : str or None
        For a runtime that runs the layer and gives verdicts only, a sentence that says so.
    caveat : str or None
        If `run` gives only the likeliest bytes, a sentence that says why.

    Examples
    --------
    >>> x = np.arange(4, dtype=np.float32).reshape(1, 2, 2, 1)
    >>> spec = qpool.LayerSpec(qpool.TensorInfo(x.shape, x.dtype), qpool.PoolConfig("max", 2))
    >>> deployed = qpool.Deployment(spec, "onnxruntime", convert=True)
    >>> bool(deployed.status), deployed.translations
    (True, ('NHWC as NCHW',))
    >>> deployed.run(x).item()
    3.0
    """

    spec: LayerSpec
    runtime: Runtime
    converted: LayerSpec
    translations: tuple[str, ...]
    status: Status
    dst: TensorInfo | None
    unknown: str | None
    caveat: str | None

    @in_standard_floats
    def __init__(
        self, spec: LayerSpec, runtime: str | Runtime = "exact", *, convert: bool = False
    ) -> None:
        self._target = target = on_runtime(as_instance(spec, LayerSpec, "spec"), runtime, convert)
        self.spec = spec
        self.runtime = target.runtime
        self.converted = target.pool_spec
        self.translations = target.translations
        self.status = target.status
        self.dst = target.dst if target.status else None
        self.unknown = target.unknown
        self.caveat = target.caveat

    def __repr__(self) -> str:
        return f"<Deployment of {self.spec.config} on {self.runtime.name}>"

    @in_standard_floats
    def run(self, x: Any) -> Array | tuple[Array, Array]:
        """Pool an array as the runtime does.

        Parameters
        ----------
        x : array_like
            Any number of images, as `spec.src` describes them.

        Returns
        -------
        ndarray, or a pair of them
            The output in the layout of `spec`; with `spec.return_indices`, the indices too.

        Raises
        ------
        InputError
            If `status` is false, the bytes are `unknown`, or indices are asked of a layer that
            converting has changed.
        """
        self._target.require_bytes()
        x, shape = as_array(x), self.spec.src.shape
        if x.shape[1:] != shape[1:]:
            raise InputValueError(f"the layer takes shape {shape} in any batch, not {x.shape}")
        outputs = self._target.outputs(x)
        if self.spec.return_indices:
            return outputs["output"], outputs["indices"]
        return outputs["output"]
