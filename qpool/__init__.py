"""Exact, fast quantized pooling, with bit-for-bit models of other runtimes."""

from qpool import _built as _built  # first, so that its message is the one seen
from qpool import calibration, models, reference, runtimes
from qpool._accuracy.comparison import Accuracy, Comparison, compare
from qpool._accuracy.equivalence import Equivalence, equivalent
from qpool._accuracy.explanation import Explanation, Outcome, explain
from qpool._accuracy.identification import Identification, identify
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputError
from qpool._descriptions.spec import LayerSpec
from qpool._descriptions.status import Problem, Status, ValidationError
from qpool._descriptions.tensor import QuantParams, TensorInfo
from qpool._dispatch.table import implementations
from qpool._running.build import BuildInfo, ImplementationInfo, build_info
from qpool._running.functions import pool
from qpool._running.layer import PoolingLayer
from qpool._running.quantization import dequantize, quantize
from qpool._running.shorthands import avg_pool, global_avg_pool, max_pool
from qpool._running.unpooling import max_unpool
from qpool._running.validation import output_info, validate, validate_all

__version__ = "0.1.0"

__all__ = [
    "Accuracy",
    "BuildInfo",
    "Comparison",
    "Equivalence",
    "Explanation",
    "Identification",
    "ImplementationInfo",
    "InputError",
    "LayerSpec",
    "Outcome",
    "PoolConfig",
    "PoolingLayer",
    "Problem",
    "QuantParams",
    "Status",
    "TensorInfo",
    "ValidationError",
    "avg_pool",
    "build_info",
    "calibration",
    "compare",
    "dequantize",
    "equivalent",
    "explain",
    "global_avg_pool",
    "identify",
    "implementations",
    "max_pool",
    "max_unpool",
    "models",
    "output_info",
    "pool",
    "quantize",
    "reference",
    "runtimes",
    "validate",
    "validate_all",
]
