"""A layer as a model of one operator, in either format."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from qpool import runtimes
from qpool._converting.converter import have_same_windows, on_runtime
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._core.errors import InputValueError, needing
from qpool._core.plain_pools import plain_pool_hint, plain_pools
from qpool._proof.equivalence import decide
from qpool._vectors.inexpressible import Inexpressible
from qpool._vectors.steps import Steps


def model_bytes(target: RuntimeLayer, path: Path) -> bytes:
    """The target's layer with its added steps, in the format that the suffix names."""
    suffix = path.suffix.lower()
    if suffix not in (".tflite", ".onnx"):
        raise InputValueError(f"the name {str(path)!r} must end in .tflite or .onnx")
    try:
        _check_neighbours(target)
        exact = _standard_meaning(target)
        steps = _steps_of(exact, target)
        if suffix == ".tflite":
            with needing("models"):
                from qpool._vectors.tflite_model import tflite_model
            return tflite_model(steps)
        with needing("models"):
            from qpool._vectors.onnx_model import onnx_model
        return onnx_model(steps, has_own_mean=target.runtime.mean_kernel == "own")
    except Inexpressible as reason:
        raise InputValueError(f"a {suffix} model cannot hold this layer: {reason}") from None


def _check_neighbours(target: RuntimeLayer) -> None:
    """A runtime that stands for a model's node may owe its bytes to operators that stay behind."""
    if target.runtime.is_converted or target.name not in runtimes.names():
        return
    alone = on_runtime(target.spec, target.name, convert=True)
    if target.spec.is_integer and not decide(target, alone):
        raise Inexpressible(
            f"{target.name} may give the pool by itself other bytes than in its model. Test the "
            "vectors on that model, or save the layer with validate --save and use --layer."
        )


def _standard_meaning(target: RuntimeLayer) -> RuntimeLayer:
    """The layer on `exact`, whose windows are those that the formats define."""
    exact = RuntimeLayer(target.spec, "exact")
    if exact.refusal:
        raise Inexpressible(exact.refusal)
    if exact.layer.is_adaptive:
        exact = _as_plain_pool(exact)
    if not have_same_windows(exact, target, and_divisors=False):
        raise Inexpressible(
            f"{target.name} places its windows otherwise than the format does, so the model would "
            "not match the vectors. Convert the layer, or make the vectors for another runtime."
        )
    return exact


def _as_plain_pool(exact: RuntimeLayer) -> RuntimeLayer:
    spec = exact.spec
    pools = plain_pools(exact.layer, spec.src)
    if not pools:
        raise Inexpressible(f"it has no adaptive pool. {plain_pool_hint(exact.layer, spec.src)}")
    # A global pool is the first, where there are two, and no format gives its indices.
    return RuntimeLayer(replace(spec, config=pools[-1 if spec.return_indices else 0]), "exact")


def _steps_of(exact: RuntimeLayer, target: RuntimeLayer) -> Steps:
    """The target's steps in the user's layout. Without any, the layer as it was given."""
    spec, config = exact.spec, target.converted.config
    is_new_mean = config.op == "mean" and spec.config.op != "mean"
    if config.kernel == "adaptive":  # the target takes it, and the formats do not
        config = replace(spec.config, activation=config.activation)
    if not (target.pad or target.requantize or is_new_mean):
        return Steps(None, exact, None)
    if config.activation != spec.config.activation:
        raise Inexpressible("its activation is a step of its own, which is not written")
    if len(target.converted.src.layout) != len(spec.src.layout):
        raise Inexpressible(f"{target.name} gets it as an image of one row. Describe it as one.")
    requantizes = target.requantize is not None
    chain = RuntimeLayer(spec, "exact", replace(spec, config=config), requantizes=requantizes)
    if chain.pad and len(set(chain.pad.stored_values.tolist())) > 1:
        raise Inexpressible("a pad step takes one value, and not one for each channel")
    pool = RuntimeLayer(chain.pool_spec, "exact")
    return Steps(chain.pad, pool, chain.dst if requantizes else None)
