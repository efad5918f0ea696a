"""Exact, fast quantized pooling, with bit-for-bit models of other runtimes."""

import typing as _typing

from qpool import _kernels as _kernels  # first, so that an uncompiled clone says so
from qpool._core import VERSION as _VERSION
from qpool._native.floats import Floats as _Floats

with _Floats(standard=True):  # modules compute constants as they load
    from qpool import acl, calibration, models, reference, runtimes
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
    from qpool._devices.learned.device import load_device as _load_device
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
    from qpool.runtimes import _builtin, _registry

    # Here, since the built-in runtimes import `qpool.runtimes` as a plug-in does.
    _registry.start(_builtin.RUNTIMES, _load_device)

if _typing.TYPE_CHECKING:
    from qpool import testing
else:

    def __getattr__(name):
        if name != "testing":  # which only tests need, so it loads on first use
            raise AttributeError(f"module 'qpool' has no attribute {name!r}")
        import qpool.testing

        return qpool.testing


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
