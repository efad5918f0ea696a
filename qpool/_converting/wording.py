"""What converting changed, in words."""

from __future__ import annotations

import math

from qpool._core.config import PoolConfig
from qpool._core.layer import LayerSpec
from qpool.runtimes import Runtime


def translations(
    spec: LayerSpec, config: PoolConfig, layout: str, runtime: Runtime, *, requantizes: bool
) -> tuple[str, ...]:
    """What changes when the layer gets this configuration and layout, in the order of the steps."""
    was = spec.config
    words = []
    if spec.src.layout != layout:
        words.append(f"{spec.src.layout} as {layout}")
    if was.op != config.op:
        words.append(f"{was.op} as {config.op}")
    takes_it_as_written = runtime.takes_pad_value and was.pad_value is not None
    if config.pad_value is not None and not takes_it_as_written:
        words.append(f"a pad step with {_pad_value(spec, config.pad_value)}")
    elif was.padding != config.padding:
        words.append(f"padding {was.padding!r} as {config.padding!r}")
    if was.ceil_mode != config.ceil_mode:
        words.append(f"ceil_mode {'on' if config.ceil_mode else 'off'}")
    if was.count_include_pad != config.count_include_pad:
        words.append("count_include_pad off")
    if requantizes:
        words.append("a requantize step")
    if was.activation != config.activation:
        words.append("the activation as a step of its own")
    return tuple(words)


def plain_pool_in_words(config: PoolConfig) -> str:
    """The translation of an adaptive pool into this plain one."""
    if config.kernel == "global":
        return "adaptive as global"
    options = {"kernel": config.kernel, "stride": config.stride, "padding": config.padding}
    given = (f"{name} {_sizes(value)}" for name, value in options.items() if value)
    return f"adaptive as {' '.join(given)}"


def _sizes(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _pad_value(spec: LayerSpec, value: float) -> str:
    if value == -math.inf:
        return "the lowest value"
    return "the zero point" if value == 0 and spec.src.quant else f"{value:g}"
