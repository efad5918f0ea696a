"""A layer as a model of one operator, in either format."""

from __future__ import annotations

from pathlib import Path

from qpool._converting.converter import have_same_windows
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._descriptions.errors import InputValueError
from qpool._extras import needing
from qpool._vectors.inexpressible import Inexpressible


def model_bytes(target: RuntimeLayer, path: Path) -> bytes:
    """The target's layer as the user gave it, in the format that the suffix names."""
    suffix = path.suffix.lower()
    if suffix not in (".tflite", ".onnx"):
        raise InputValueError(f"the name {str(path)!r} must end in .tflite or .onnx")
    try:
        exact = _standard_meaning(target)
        if suffix == ".tflite":
            with needing("models"):
                from qpool._vectors.tflite_model import tflite_model
            return tflite_model(exact)
        with needing("models"):
            from qpool._vectors.onnx_model import onnx_model
        return onnx_model(exact, has_own_mean=target.runtime.mean_kernel == "own")
    except Inexpressible as reason:
        raise InputValueError(f"a {suffix} model cannot hold this layer: {reason}") from None


def _standard_meaning(target: RuntimeLayer) -> RuntimeLayer:
    """The layer on `exact`, whose windows are those that the formats define."""
    exact = RuntimeLayer(target.spec, "exact")
    if exact.refusal:
        raise Inexpressible(exact.refusal)
    if not have_same_windows(exact, target, and_divisors=False):
        raise Inexpressible(
            f"{target.name} places its windows otherwise than the format does, so the model would "
            "not match the vectors. Convert the layer, or make the vectors for another runtime."
        )
    return exact
