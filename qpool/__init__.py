"""Exact, fast quantized pooling, with bit-for-bit models of other runtimes."""

import sys as _sys
import typing as _typing

from qpool import _kernels as _kernels  # first, so that an uncompiled clone says so
from qpool._core import VERSION as _VERSION
from qpool._core import loading as _loading
from qpool._native.floats import Floats as _Floats

_sys.meta_path.insert(0, _loading.StandardFloatsFinder)

with _Floats(standard=True):  # modules compute constants as they load
    from qpool import runtimes
    from qpool.runtimes import _builtin, _registry


def _load_device(path: _typing.Any) -> runtimes.Runtime:
    from qpool._devices.learned.device import load_device

    return load_device(path)


# Here, since the built-in runtimes import `qpool.runtimes` as a plug-in does.
_registry.start(_builtin.RUNTIMES, _builtin.new_runtime, _load_device)

if _typing.TYPE_CHECKING:
    from qpool import acl, calibration, models, reference, testing
    from qpool._analysis.comparison import Accuracy, Comparison, compare
    from qpool._analysis.deployment import Deployment, equivalent
    from qpool._analysis.equivalence import Equivalence
    from qpool._analysis.explanation import Explanation, Outcome, explain
    from qpool._audit.auditing import audit
    from qpool._audit.fixing import FixedModel, ScaleChange, fix_model
    from qpool._audit.report import AuditReport
    from qpool._audit.results import Effect, Finding, Fix, LayerAudit, Repair
    from qpool._core.config import PoolConfig
    from qpool._core.errors import InputError, NotModelledError
    from qpool._core.layer import LayerSpec
    from qpool._core.status import Problem, Status, ValidationError
    from qpool._core.tensor import QuantParams, TensorInfo
    from qpool._devices.fingerprint import Fingerprint
    from qpool._devices.golden import GoldenVectors, golden_vectors
    from qpool._devices.identification import Identification, identify
    from qpool._devices.learned.device import Device
    from qpool._devices.learned.learning import learn
    from qpool._devices.probes.probe import Probe, probe
    from qpool._dispatch.table import implementations
    from qpool._execution.adaptive import adaptive_avg_pool, adaptive_max_pool
    from qpool._execution.build import BuildInfo, ImplementationInfo, build_info
    from qpool._execution.functions import pool
    from qpool._execution.layer import PoolingLayer
    from qpool._execution.quantization import dequantize, quantize
    from qpool._execution.shorthands import avg_pool, global_avg_pool, max_pool
    from qpool._execution.unpooling import max_unpool
    from qpool._execution.validation import Statuses, output_info, validate, validate_all
    from qpool._io.layers import load_layer, save_layer
    from qpool._io.vectors import SavedVectors, load_vectors
else:
    __getattr__, __dir__ = _loading.lazy_names(
        __name__,
        {
            "_analysis.comparison": "Accuracy Comparison compare",
            "_analysis.deployment": "Deployment equivalent",
            "_analysis.equivalence": "Equivalence",
            "_analysis.explanation": "Explanation Outcome explain",
            "_audit.auditing": "audit",
            "_audit.fixing": "FixedModel ScaleChange fix_model",
            "_audit.report": "AuditReport",
            "_audit.results": "Effect Finding Fix LayerAudit Repair",
            "_core.config": "PoolConfig",
            "_core.errors": "InputError NotModelledError",
            "_core.layer": "LayerSpec",
            "_core.status": "Problem Status ValidationError",
            "_core.tensor": "QuantParams TensorInfo",
            "_devices.fingerprint": "Fingerprint",
            "_devices.golden": "GoldenVectors golden_vectors",
            "_devices.identification": "Identification identify",
            "_devices.learned.device": "Device",
            "_devices.learned.learning": "learn",
            "_devices.probes.probe": "Probe probe",
            "_dispatch.table": "implementations",
            "_execution.adaptive": "adaptive_avg_pool adaptive_max_pool",
            "_execution.build": "BuildInfo ImplementationInfo build_info",
            "_execution.functions": "pool",
            "_execution.layer": "PoolingLayer",
            "_execution.quantization": "dequantize quantize",
            "_execution.shorthands": "avg_pool global_avg_pool max_pool",
            "_execution.unpooling": "max_unpool",
            "_execution.validation": "Statuses output_info validate validate_all",
            "_io.layers": "load_layer save_layer",
            "_io.vectors": "SavedVectors load_vectors",
        },
    )

__version__ = _VERSION
__all__ = [
    "Accuracy",
    "AuditReport",
    "BuildInfo",
    "Comparison",
    "Deployment",
    "Device",
    "Effect",
    "Equivalence",
    "Explanation",
    "Finding",
    "Fingerprint",
    "Fix",
    "FixedModel",
    "GoldenVectors",
    "Identification",
    "ImplementationInfo",
    "InputError",
    "LayerAudit",
    "LayerSpec",
    "NotModelledError",
    "Outcome",
    "PoolConfig",
    "PoolingLayer",
    "Probe",
    "Problem",
    "QuantParams",
    "Repair",
    "SavedVectors",
    "ScaleChange",
    "Status",
    "Statuses",
    "TensorInfo",
    "ValidationError",
    "acl",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "audit",
    "avg_pool",
    "build_info",
    "calibration",
    "compare",
    "dequantize",
    "equivalent",
    "explain",
    "fix_model",
    "global_avg_pool",
    "golden_vectors",
    "identify",
    "implementations",
    "learn",
    "load_layer",
    "load_vectors",
    "max_pool",
    "max_unpool",
    "models",
    "output_info",
    "pool",
    "probe",
    "quantize",
    "reference",
    "runtimes",
    "save_layer",
    "testing",
    "validate",
    "validate_all",
]
