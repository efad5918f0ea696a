"""Exact, fast quantized pooling, with bit-for-bit models of other runtimes."""

from qpool import _kernels as _kernels  # first, so that an uncompiled clone says so
from qpool._core import VERSION as __version__  # noqa: F401
from qpool._native.floats import Floats as _Floats

with _Floats(standard=True):  # modules compute constants as they load
    from qpool import calibration, models, reference, runtimes
    from qpool._audit.auditing import audit
    from qpool._audit.nodes import NodeLayer, layer_of
    from qpool._audit.results import AuditReport, Effect, Finding, Fix, LayerAudit
    from qpool._converting.deployment import Deployment
    from qpool._core.config import PoolConfig
    from qpool._core.errors import InputError
    from qpool._core.layer import LayerSpec
    from qpool._core.status import Problem, Status, ValidationError
    from qpool._core.tensor import QuantParams, TensorInfo
    from qpool._diagnosis.comparison import Accuracy, Comparison, compare
    from qpool._diagnosis.explanation import Explanation, Outcome, explain
    from qpool._diagnosis.fingerprint import Fingerprint
    from qpool._diagnosis.identification import Identification, identify
    from qpool._dispatch.table import implementations
    from qpool._execution.adaptive import adaptive_avg_pool, adaptive_max_pool
    from qpool._execution.build import BuildInfo, ImplementationInfo, build_info
    from qpool._execution.functions import pool
    from qpool._execution.layer import PoolingLayer
    from qpool._execution.quantization import dequantize, quantize
    from qpool._execution.shorthands import avg_pool, global_avg_pool, max_pool
    from qpool._execution.unpooling import max_unpool
    from qpool._execution.validation import output_info, validate, validate_all
    from qpool._fixing.fixing import fix_model
    from qpool._fixing.results import FixedModel, ScaleChange
    from qpool._io.layers import load_layer, save_layer
    from qpool._io.saved_vectors import SavedVectors, load_vectors
    from qpool._proof.equivalence import Equivalence, equivalent
    from qpool._vectors.golden import GoldenVectors, golden_vectors

__all__ = [
    "Accuracy",
    "AuditReport",
    "BuildInfo",
    "Comparison",
    "Deployment",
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
    "NodeLayer",
    "Outcome",
    "PoolConfig",
    "PoolingLayer",
    "Problem",
    "QuantParams",
    "SavedVectors",
    "ScaleChange",
    "Status",
    "TensorInfo",
    "ValidationError",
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
    "layer_of",
    "load_layer",
    "load_vectors",
    "max_pool",
    "max_unpool",
    "models",
    "output_info",
    "pool",
    "quantize",
    "reference",
    "runtimes",
    "save_layer",
    "validate",
    "validate_all",
]
