"""Layer 2: the runtimes that qpool reproduces, and the parts for describing another."""

from __future__ import annotations

from qpool._descriptions.arguments import as_name as _as_name
from qpool._descriptions.geometry import Axis
from qpool._descriptions.layer import Layer
from qpool._descriptions.plan import Exact, Formula, Numbering, OrderedSum, Windows
from qpool.runtimes import (
    _acl,
    _acl_2008,
    _exact,
    _mnn,
    _mxnet,
    _onednn,
    _onnxruntime,
    _qnnpack,
    _tflite,
    _torch,
    _xnnpack,
)
from qpool.runtimes._features import FEATURES
from qpool.runtimes._runtime import Runtime

__all__ = [
    "FEATURES",
    "Axis",
    "Exact",
    "Formula",
    "Layer",
    "Numbering",
    "OrderedSum",
    "Runtime",
    "Windows",
    "get",
    "names",
]

_BY_NAME = {
    runtime.name: runtime
    for runtime in (
        _exact.ExactRuntime(),
        _acl.Acl(),
        _acl_2008.Acl2008(),
        _onednn.OneDnn(),
        _mnn.Mnn(),
        _mxnet.MxNet(),
        _tflite.TfLite(),
        _xnnpack.XnnPack(),
        _onnxruntime.OnnxRuntime(),
        _torch.Torch(),
        _torch.TorchAvx2(),
        _qnnpack.QnnPack(),
    )
}


def names() -> tuple[str, ...]:
    """The names that `runtime=` takes."""
    return tuple(_BY_NAME)


def get(name: str | Runtime) -> Runtime:
    """The runtime of that name. A `Runtime` is returned as it is."""
    if isinstance(name, Runtime):
        return name
    if isinstance(name, type) and issubclass(name, Runtime):
        raise TypeError(f"pass an instance, {name.__name__}(), and not the class")
    return _BY_NAME[_as_name(name, _BY_NAME, "runtime")]
