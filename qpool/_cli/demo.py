"""`qpool demo`."""

from __future__ import annotations

import timeit
from functools import partial
from importlib.resources import files
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import qpool
from qpool._cli.failures import Command
from qpool._cli.terminal import (
    json_option,
    say,
    show_json,
    show_table,
)
from qpool._core.text import shape_text

_CALLS, _REPEATS = 20, 10  # the time is that of the fastest of some runs of calls
_LAYERS = (
    ("max 3x3 s2", "stem_relu", qpool.PoolConfig("max", 3, stride=2, padding=1)),
    ("avg 2x2", "stem_relu", qpool.PoolConfig("avg", 2)),
    ("global avg", "last_relu", qpool.PoolConfig("avg", "global")),
)


@click.command(cls=Command)
@json_option
def demo(as_json: bool) -> None:
    """Quantize, validate and pool real ResNet-18 activations.

    \b
    Example:
      qpool demo
    """
    with (files(__package__) / "activations.npz").open("rb") as file, np.load(file) as activations:
        results = [
            {"layer": name, **_run(activations[key], config)} for name, key, config in _LAYERS
        ]
    if as_json:
        show_json({"layers": results})
        return
    say("ResNet-18 activations, quantized to uint8 by their minimum and maximum", "bold")
    show_table(
        ["layer", "input", "validate", "max error", "implementation", "time"],
        (
            [
                result["layer"],
                shape_text(result["shape"]),
                result["status"],
                f"{result['max_error_steps']:.2f} LSB",
                result["implementation"],
                f"{result['microseconds']:.1f} us",
            ]
            for result in results
        ),
    )
    say()
    say("The error is against the float64 reference on the same quantized input.")
    say("Half an LSB is the least that rounding allows.")
    say("Activations: timm's resnet18.a1_in1k (Apache-2.0) on scikit-image's sample photos.", "dim")


def _run(real: NDArray[Any], config: qpool.PoolConfig) -> dict[str, Any]:
    low, high = min(float(real.min()), 0), max(float(real.max()), 0)
    step = (high - low) / np.iinfo(np.uint8).max
    quant = qpool.QuantParams(step, round(-low / step))
    x = qpool.quantize(real, quant, "uint8")
    src = qpool.TensorInfo(x.shape, x.dtype, quant=quant)
    layer = qpool.PoolingLayer(src, config)
    y = layer(x)
    wanted = qpool.reference.pool(qpool.dequantize(x, quant, dtype="float64"), config)
    error = np.abs(qpool.dequantize(y, quant, dtype="float64") - wanted).max()
    fastest = min(timeit.repeat(partial(layer, x, y), number=_CALLS, repeat=_REPEATS))
    return {
        "shape": x.shape,
        "status": str(qpool.validate(src, config)),
        "max_error_steps": error / quant.scale,
        "implementation": layer.implementation,
        "microseconds": fastest / _CALLS * 1e6,
    }
