"""A deployment as a model of one pool, in either format."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from qpool._analysis.deployment import Deployment
from qpool._analysis.equivalence import decide
from qpool._core.errors import InputValueError, needing
from qpool._core.layer import Layer, LayerSpec
from qpool._core.padding import Padding
from qpool._core.plain_pools import plain_pool_hint, plain_pools
from qpool._core.tensor import TensorInfo
from qpool._execution.chain import Chain, have_same_windows
from qpool._execution.converting import converted
from qpool.models._errors import Inexpressible


def model_bytes(target: Deployment, path: Path) -> bytes:
    """The target's layer with its added ops, in the format that the suffix names."""
    suffix = path.suffix.lower()
    if suffix not in (".tflite", ".onnx"):
        raise InputValueError(f"the name {str(path)!r} must end in .tflite or .onnx")
    try:
        chain = _without_neighbours(target)
        parts = _parts_of(_standard_meaning(chain).spec, chain)
        if suffix == ".tflite":
            with needing("models"):
                from qpool.models._tflite.writing import tflite_model
            return tflite_model(*parts)
        with needing("models"):
            from qpool.models._onnx.writing import onnx_model
        return onnx_model(*parts, has_own_mean=target.runtime.mean_kernel == "own")
    except Inexpressible as reason:
        raise InputValueError(f"a {suffix} model cannot hold this layer: {reason}") from None


def _without_neighbours(target: Deployment) -> Chain:
    """A node on a runtime that reads its file may owe its bytes to operators that stay behind."""
    if not target.is_native:
        return target
    alone = converted(target.spec, target.runtime)
    if target.spec.is_integer and not decide(target, alone):
        raise Inexpressible(
            f"{target.name} may give the pool by itself other bytes than in its model. Test the "
            "vectors on that model, or save the layer with validate --save and use --layer."
        )
    return alone if alone.status else target


def _standard_meaning(target: Chain) -> Chain:
    """The layer on `exact`, whose windows are those that the formats define."""
    spec, exact = target.spec, Chain(target.spec, "exact")
    if exact.refusal:
        raise Inexpressible(exact.refusal)
    if exact.layer.is_adaptive:
        pools = plain_pools(exact.layer, spec.src)
        if not pools:
            raise Inexpressible(
                f"it has no adaptive pool. {plain_pool_hint(exact.layer, spec.src)}"
            )
        # A global pool is the first, where there are two, and no format gives its indices.
        exact = Chain(replace(spec, config=pools[-1 if spec.return_indices else 0]), "exact")
    if not have_same_windows(exact, target, and_divisors=False):
        raise Inexpressible(
            f"{target.name} places its windows otherwise than the format does, so the model would "
            "not match the vectors. Convert the layer, or make the vectors for another runtime."
        )
    return exact


def _parts_of(spec: LayerSpec, target: Chain) -> tuple[Padding | None, Layer, TensorInfo | None]:
    """The target's pad, pool and requantized output, in the user's layout."""
    config, requantizes = target.pools[0].spec.config, target.has("requantize")
    is_new_mean = config.op == "mean" and spec.config.op != "mean"
    is_made_plain = config.divisor_override != spec.config.divisor_override
    if not (target.pad or requantizes or is_new_mean or is_made_plain):
        return None, Chain(spec, "exact").layer, None
    if target.has("clamp"):
        raise Inexpressible("its activation is a step of its own, which is not written")
    if len(target.pools[0].src.layout) != len(spec.src.layout):
        raise Inexpressible(f"{target.name} gets it as an image of one row. Describe it as one.")
    pad = replace(target.pad.padding, src=spec.src) if target.pad else None
    if pad and len(set(pad.stored_values.tolist())) > 1:
        raise Inexpressible("a pad step takes one value, and not one for each channel")
    pool = replace(spec, config=spec.config if config.kernel == "adaptive" else config)
    if requantizes:
        pool = replace(pool, out_quant=None, out_dtype=None)
    chain = Chain(replace(pool, src=pad.dst if pad else spec.src), "exact")
    requantized = TensorInfo(chain.out.shape, spec.result_dtype, chain.out.layout, spec.out_quant)
    return pad, chain.layer, requantized if requantizes else None
