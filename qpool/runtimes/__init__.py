"""Layer 2: the runtimes that qpool reproduces, and the parts for describing another."""

from __future__ import annotations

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
    _registry,
    _tflite,
    _torch,
    _xnnpack,
)
from qpool.runtimes._features import FEATURES
from qpool.runtimes._registry import get, load, names, register, select, unregister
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
    "load",
    "names",
    "register",
    "select",
    "unregister",
]

_registry.add_built_in(
    (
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
)
