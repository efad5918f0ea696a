"""The operators that pool in windows: TFLite's three, and MediaPipe's max with indices."""

from __future__ import annotations

import struct
from dataclasses import replace

import tflite  # type: ignore[import-untyped]

from qpool._core.config import ACTIVATIONS, PoolConfig
from qpool.models._problems import FirstProblem, Unreadable
from qpool.models._shapes import layout_of
from qpool.models._tflite.graph import Operator
from qpool.models._tflite.span import Span, plain_step
from qpool.models._tflite.steps import ARGMAX_POOL, POOLS
from qpool.models._tflite.tables import names_in

PADDINGS = names_in(tflite.Padding)
FUSED_ACTIVATIONS = names_in(tflite.ActivationFunctionType)
# MediaPipe stores the C struct TfLitePoolParams, whose paddings have other numbers than a file's.
_POOL_PARAMS = struct.Struct("<6i")
_STRUCT_PADDINGS = {1: "SAME", 2: "VALID"}


def read_window(operator: Operator) -> Span:
    span = Span([operator], operator.x.shape or (None,) * len("NHWC"))
    read_config = _argmax_config if operator.kind == ARGMAX_POOL else _pool_config
    span.config = span.problems.attempt(read_config, operator, span.problems)
    span.layout = span.problems.attempt(layout_of, span.shape, channels_last=True)
    if step := span.problems.attempt(plain_step, operator):
        span.steps.append(replace(step, window=span.config))
    return span


def _pool_config(operator: Operator, problems: FirstProblem) -> PoolConfig:
    options = operator.options("Pool2DOptions")
    if options is None:
        raise Unreadable("it has no Pool2DOptions, so its window is unknown")
    return PoolConfig(
        POOLS[operator.kind],
        (options.number("FilterHeight"), options.number("FilterWidth")),
        stride=(options.number("StrideH"), options.number("StrideW")),
        padding=_padding(options.number("Padding"), PADDINGS),
        activation=_activation(options.number("FusedActivationFunction"), problems),
    )


def _argmax_config(operator: Operator, problems: FirstProblem) -> PoolConfig:
    stored = operator.table.array("CustomOptions")
    if stored.size < _POOL_PARAMS.size:
        raise Unreadable(f"the options of {ARGMAX_POOL} are missing, so its window is unknown")
    fields = _POOL_PARAMS.unpack(stored[: _POOL_PARAMS.size].tobytes())
    padding, stride_width, stride_height, width, height, activation = fields
    return PoolConfig(
        "max",
        (height, width),
        stride=(stride_height, stride_width),
        padding=_padding(padding, _STRUCT_PADDINGS),
        activation=_activation(activation, problems),
    )


def _padding(code: int, names: dict[int, str]) -> str:
    if code not in names:
        raise Unreadable(f"its padding, {code}, is neither SAME nor VALID")
    return names[code]


def _activation(code: int, problems: FirstProblem) -> str | None:
    name = FUSED_ACTIVATIONS.get(code, str(code))
    if name.lower() in ACTIVATIONS:
        return name
    if name != "NONE":
        problems.note(f"its fused activation, {name}, is not a clamp")
    return None
