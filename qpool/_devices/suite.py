"""The hard layers that a kernel is tested on, with their inputs and a runtime's outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qpool._analysis.probes import probes
from qpool._core.arguments import Array, as_dtype, as_name
from qpool._core.config import OPS, PoolConfig
from qpool._core.errors import InputValueError, NotModelledError
from qpool._core.layer import LayerSpec
from qpool._core.tensor import DTYPES, QuantParams, TensorInfo, moved_to
from qpool._execution.chain import Chain
from qpool.runtimes import Runtime

# Blocks of 4 to 64 channels, with no tail, the shortest and the longest; and a count past 8 bits.
_CHANNELS = (1, 3, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 259)
_WINDOWS = (  # plane, kernel, stride, and padding as (top, bottom, left, right)
    ((5, 7), (1, 1), (2, 2), (0, 0, 0, 0)),
    ((5, 7), (2, 3), (1, 1), (0, 0, 0, 0)),
    ((8, 7), (3, 2), (2, 1), (0, 0, 0, 0)),
    ((6, 9), (2, 2), (1, 3), (0, 0, 0, 0)),
    ((7, 7), (7, 7), (1, 1), (0, 0, 0, 0)),
    ((3, 2), (3, 2), (1, 1), (0, 0, 0, 0)),
    ((4, 5), (3, 3), (1, 1), (1, 1, 1, 1)),
    ((5, 7), (3, 3), (2, 2), (1, 1, 1, 1)),
    ((4, 6), (3, 3), (2, 2), (0, 1, 0, 1)),
    ((4, 5), (2, 3), (1, 2), (0, 1, 1, 1)),
    ((2, 3), (3, 5), (1, 1), (1, 1, 2, 2)),
    ((4, 5), (3, 3), (1, 2), (2, 0, 0, 1)),
)
_LIMITS = ("lowest", "highest")
_MIXED = ("ties", *_LIMITS, "random")


class Recipe(NamedTuple):
    """A layer as flat fields, which shrink one at a time. Each default is the simplest value."""

    op: str
    dtype: str
    layout: str
    is_quantized: bool
    aims: tuple[str, ...]  # of its inputs, in the order in which `probes` makes them
    batch: int = 1
    activation: str | None = None
    ceil_mode: bool = False
    count_include_pad: bool = False
    scale_ratio: float = 1.0  # the output's scale over the input's
    zero_point_shift: int = 0  # the output's zero point less the input's
    zero_point: int = 0
    scale: float = 1.0
    channels: int = 1
    padding: tuple[int, ...] = (0, 0, 0, 0)
    plane: tuple[int, ...] = (1, 1)
    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)

    def spec(self) -> LayerSpec:
        quant = out_quant = None
        if self.is_quantized:
            quant = QuantParams(self.scale, self.zero_point)
            zero_point = self.zero_point + self.zero_point_shift
            out_quant = QuantParams(self.scale * self.scale_ratio, zero_point)
        src = TensorInfo((self.batch, *self.plane, self.channels), self.dtype, quant=quant)
        config = PoolConfig(
            self.op,
            "global" if self.op == "mean" else self.kernel,
            stride=None if self.op == "mean" else self.stride,
            padding=(self.padding[:2], self.padding[2:]),
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad,
            activation=self.activation,
        )
        out_quant = None if out_quant == quant else out_quant
        return LayerSpec(moved_to(src, self.layout), config, out_quant=out_quant)


class Trial(NamedTuple):
    """A layer on a runtime, with what to run it on."""

    recipe: Recipe
    target: Chain  # its padding may be "same", where the recipe's is always explicit
    cases: list[tuple[str, Array, Array]]  # an aim, an input, and the runtime's output


def _hard_layers(op: str, dtype: str, layout: str, is_quantized: bool) -> Iterator[Recipe]:
    """List the layers for one dtype and op, with the plain ones first."""
    zero_point = {"uint8": 117, "int8": -11}.get(dtype, 0)
    base = Recipe(op, dtype, layout, is_quantized, ("ties", "random"), zero_point=zero_point)
    base = base._replace(scale=0.5, channels=19, plane=(2, 4), kernel=(2, 2), stride=(2, 2))
    yield base._replace(aims=("ties", *_LIMITS, "real zero", "both limits", "random", "ties"))
    yield from (base._replace(channels=channels) for channels in _CHANNELS)
    yield base._replace(batch=3)

    for plane, kernel, stride, padding in _WINDOWS:
        layer = base._replace(plane=plane, kernel=kernel, stride=stride, padding=padding)
        layer = layer._replace(channels=3, aims=_MIXED)
        yield layer
        if any(padding) and op in ("avg", "rms"):
            yield layer._replace(count_include_pad=True)
    # Channels-first kernels have their vector tails along a row.
    for size, step in ((2, 2), (3, 1), (3, 2)):
        yield base._replace(channels=1, plane=(3, 135), kernel=(size, size), stride=(step, step))
    ceiled = base._replace(channels=3, ceil_mode=True, aims=_MIXED)
    yield ceiled._replace(plane=(5, 7))
    ceiled = ceiled._replace(plane=(4, 6), kernel=(3, 3), padding=(1, 1, 1, 1))
    yield ceiled._replace(count_include_pad=op in ("avg", "rms"))
    # Blocks and tails again, where the divisor and the clamp have code of their own.
    padded = base._replace(channels=127, plane=(3, 3), kernel=(3, 3), padding=(1, 1, 1, 1))
    yield padded
    yield padded._replace(activation="relu6", scale=0.07, aims=("typical",))

    clamped = base._replace(aims=(*_LIMITS, "typical"))
    # These scales put the bounds at 85.7, at 7.7, on a tie, and beyond 8 bits.
    scales = (("relu6", 0.07), ("relu_n1_to_1", 0.13), ("relu_n1_to_1", 2.0), ("relu6", 0.01))
    for activation, scale in (("relu", 0.5), *scales):
        yield clamped._replace(activation=activation, scale=scale)
    for ratio, shift in ((1.0, 9), (2.0, 0), (0.25, 0), (1.4621, 23)):
        yield base._replace(scale_ratio=ratio, zero_point_shift=shift, aims=(*_MIXED, "ties"))
    yield clamped._replace(activation="relu6", scale=0.05, scale_ratio=1.4, zero_point_shift=9)
    yield base._replace(zero_point=-128 if dtype == "int8" else 3)

    # 289 elements of 8 bits overflow 16 bits, and 66,049 of 16 bits overflow 32.
    large = base._replace(plane=(17, 17), kernel=(17, 17), stride=(1, 1))
    yield large._replace(channels=3, aims=_MIXED)
    if op != "max":
        yield large._replace(channels=127, aims=("highest",))
        if dtype == "int16":
            yield large._replace(channels=1, plane=(257, 257), kernel=(257, 257), aims=("lowest",))


def fitted(recipe: Recipe) -> Recipe:
    """The recipe without what its op and dtype lack, and with a window that fits its plane."""
    if not recipe.is_quantized:
        recipe = recipe._replace(scale=1.0, zero_point=0, scale_ratio=1.0, zero_point_shift=0)
    if recipe.op == "mean":
        recipe = recipe._replace(kernel=recipe.plane, stride=(1, 1), ceil_mode=False)
        return recipe._replace(padding=(0, 0, 0, 0))
    # A window that is all padding has no divisor, and could crash a sound kernel.
    pads = tuple(min(pad, recipe.kernel[at // 2] - 1) for at, pad in enumerate(recipe.padding))
    padded = recipe.plane[0] + sum(pads[:2]), recipe.plane[1] + sum(pads[2:])
    return recipe._replace(padding=pads, kernel=tuple(map(min, recipe.kernel, padded)))


def trial_of(recipe: Recipe, runtime: Runtime, seed: int = 0) -> Trial | None:
    """The layer with an input for each aim. None if the runtime has no bytes for it."""
    spec = recipe.spec()
    target = Chain(spec, runtime)
    if not target.status and any(recipe.padding):  # some take these pads by the name "same" only
        target = Chain(replace(spec, config=replace(spec.config, padding="same")), runtime)
    if not target.has_bytes or not _is_as_written(target, recipe):
        return None
    # Each shape has a seed of its own, or all would start with the same values.
    rng = np.random.default_rng([seed, recipe.channels, *recipe.plane])
    sources = [probes(target, rng) for _ in range(recipe.batch)]
    cases = []
    for aim in recipe.aims:
        x = np.concatenate([next(x for name, x in each if name == aim) for each in sources])
        with suppress(NotModelledError):  # some inputs' bytes may be only bounded
            cases.append((aim, x, target.known_output(x)))
    return Trial(recipe, target, cases) if cases else None


def _is_as_written(target: Chain, recipe: Recipe) -> bool:
    """Whether the usual formula gives the windows, so that a kernel can tell them from the spec."""
    rounded = np.ceil if recipe.ceil_mode else np.floor
    pads = tuple(pad for axis in target.axes for pad in (axis.before, axis.after))
    return pads == recipe.padding and all(
        axis.count == rounded(axis.room / axis.stride) + 1 and axis.cells.all()
        for axis in target.axes
    )


def suite(runtime: Runtime, dtypes: Any, ops: Any, seed: int = 0) -> tuple[list[Trial], int]:
    """The layers that the runtime has bytes for, and the number of those left out."""
    named_dtypes = [as_name(as_dtype(each).name, DTYPES, "dtype") for each in _listed(dtypes)]
    named_ops = [as_name(each, OPS, "op") for each in _listed(ops)]
    if (dtypes is not None and not named_dtypes) or (ops is not None and not named_ops):
        raise InputValueError("dtypes and ops must not be empty: leave one out for its default")
    trials: list[Trial] = []
    left_out = 0
    pairs = itertools.product(named_dtypes or ("uint8", "int8"), named_ops or ("max", "avg"))
    for dtype, op in dict.fromkeys(pairs):
        found = _trials(runtime, dtype, op, seed)
        trials += filter(None, found)
        left_out += found.count(None)
    taken = {name for trial in trials for name in (trial.recipe.dtype, trial.recipe.op)}
    if not trials or not taken.issuperset(named_dtypes + named_ops):
        # Explain the first dtype and op that have no layer, or else the first that were named.
        dtype = min(named_dtypes, key=taken.__contains__, default="int8")
        op = min(named_ops, key=taken.__contains__, default="max")
        raise _nothing_left(runtime, dtype, op)
    return trials, left_out


def _listed(names: Any) -> list[Any]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(names)
    return [] if names is None else [names]


def _trials(runtime: Runtime, dtype: str, op: str, seed: int) -> list[Trial | None]:
    """One dtype and op, in NHWC and with a scale, unless the runtime takes none of those."""
    quantized = (False,) if dtype.startswith("float") else (True, False)
    for layout, is_quantized in itertools.product(("NHWC", "NCHW"), quantized):
        recipes = dict.fromkeys(map(fitted, _hard_layers(op, dtype, layout, is_quantized)))
        found = [trial_of(recipe, runtime, seed) for recipe in recipes]
        if any(found):
            return found
    return []


def _nothing_left(runtime: Runtime, dtype: str, op: str) -> InputValueError:
    layout = "NHWC" if "NHWC" in runtime.layouts else "NCHW"
    first = next(_hard_layers(op, dtype, layout, not dtype.startswith("float")))
    target = Chain(fitted(first).spec(), runtime)
    reason = target.refusal or target.unknown or target.caveat
    return InputValueError(f"{runtime.name} leaves no layer of {dtype} {op} to test: {reason}")
