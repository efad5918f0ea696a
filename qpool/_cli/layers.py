"""The layer that a command works on: from flags, a layer file, or a model's node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import click
import numpy as np
from numpy.typing import DTypeLike, NDArray

import qpool
from qpool._cli import flags
from qpool._cli.failures import Mistake
from qpool._cli.flags import Chosen, dtype_named
from qpool._core.tensor import flip_sign
from qpool._core.text import printable
from qpool._io.dumps import SELF_DESCRIBING, read_dump
from qpool._io.layers import FIELDS, Fields, fields_of, read_fields, spec_from
from qpool._io.vectors import holds_cases, holds_vectors
from qpool.models import PoolingNode
from qpool.runtimes import Runtime

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_QUANTIZATION = ("scale", "zero_point", "out_dtype", "out_scale", "out_zero_point")
_PLAIN_WINDOW = (
    *("stride", "padding", "pad_value", "dilation", "ceil_mode"),
    *("count_include_pad", "divisor_override"),
)
_option = click.option
_OPTIONS = (
    _option("--layer", type=FILE, help="A layer file. The flags below override its fields."),
    _option("--model", type=FILE, help="A .tflite, .onnx or .pt2 file to take the layer from."),
    _option("--node", help="The model's node, by name or number, if it has several pools."),
    _option("--op", help="The operation: max, avg, sum, l2, rms or mean."),
    _option("--kernel", "-k", type=flags.KERNEL, help="The window: 3, 3x2, global or adaptive."),
    _option(
        "--output-size",
        type=flags.OUTPUT_SIZE,
        help="An adaptive pool's output: 7 or 7x5. none keeps an axis.",
    ),
    _option(
        "--stride",
        "-s",
        type=flags.INTEGERS,
        help="The step between windows.  [default: the kernel]",
    ),
    _option(
        "--padding", "-p", type=flags.PADDING, help="1, same, or before:after per axis: 0:1,0:1."
    ),
    _option(
        "--pad-value",
        type=flags.REAL,
        help="Make the padding elements of this real value, as a Pad operator does: 0 or -inf.",
    ),
    _option("--dilation", type=flags.INTEGERS, help="The step between a window's taps."),
    _option("--ceil-mode/--no-ceil-mode", default=None, help="Keep a last window that overhangs."),
    _option(
        "--count-include-pad/--no-count-include-pad",
        default=None,
        help="Count the padding in an average's divisor.",
    ),
    _option("--divisor-override", type=int, help="Divide every sum of an average by this."),
    _option("--activation", type=flags.ACTIVATION, help="relu, relu6, relu_n1_to_1 or low,high."),
    _option(
        "--keep-dims/--no-keep-dims",
        default=None,
        help="Keep a global pool's spatial axes.  [default: on]",
    ),
    _option("--shape", type=flags.SHAPE, help="The input's shape: 1x56x56x64. ? is unknown."),
    _option("--dtype", help="The input's dtype, such as int8."),
    _option("--layout", help="The order of the input's axes.  [default: NHWC]"),
    _option("--scale", type=flags.SCALES, help="The input's scale, or one for each channel."),
    _option("--zero-point", type=flags.INTEGERS, help="The input's zero point, or one a channel."),
    _option(
        "--quant",
        type=FILE,
        help="A file of qpool calibrate, for the input's scale and zero point.",
    ),
    _option("--out-dtype", help="The output's dtype.  [default: the input's]"),
    _option("--out-scale", type=flags.SCALES, help="The output's scale.  [default: the input's]"),
    _option(
        "--out-zero-point",
        type=flags.INTEGERS,
        help="The output's zero point.  [default: the input's]",
    ),
    _option(
        "--out-quant",
        type=FILE,
        help="A file of qpool calibrate, for the output's scale and zero point.",
    ),
    _option("--indices/--no-indices", default=None, help="Whether a max also gives indices."),
)
convert_option = click.option(
    "--convert/--no-convert",
    default=None,
    help="Convert the layer for each runtime.  [default: on with --model]",
)


@dataclass(frozen=True)
class GivenLayer:
    """What the user said of a layer. It may lack the shape and the dtype, which an input gives."""

    fields: Fields
    converts_by_default: bool
    node: PoolingNode | None = None  # with --model
    has_models_shape: bool = False  # with --model, and without --shape

    def completed_by(self, path: Path) -> GivenLayer:
        """If the user gave no whole layer, the one in a file of vectors, under the user's flags."""
        if {"op", "kernel"} <= self.fields.keys() or not holds_vectors(path):
            return self
        saved = qpool.load_vectors(path)
        return GivenLayer(_overridden(fields_of(saved.spec), self.fields), saved.convert)

    def spec(self, **more: Any) -> qpool.LayerSpec:
        fields = self.fields | more
        if missing := [f"--{n}" for n in ("op", "kernel", "shape", "dtype") if n not in fields]:
            raise click.UsageError(f"Give {', '.join(missing)}, or else --layer or --model.")
        return spec_from(fields)

    def converts(self, flag: bool | None) -> bool:
        """Whether to convert, given the value of `--convert`."""
        return self.converts_by_default if flag is None else flag

    def deployments(
        self, spec: qpool.LayerSpec, chosen: Chosen | str, convert: bool | None
    ) -> list[qpool.Deployment]:
        """The layer on each chosen runtime. What one does with a model's node is printed."""
        layer = self.node.with_spec(spec) if self.node else spec
        if self.node and self.node.steps and not self.node.with_spec(spec).steps:
            click.echo(
                "The layer is no longer the file's, so it is converted like any other.", err=True
            )
        converts = self.converts(convert)
        deployed = [
            qpool.Deployment(layer, each, convert=converts)
            for each in qpool.runtimes.select(chosen)
        ]
        unchecked = (each.lowering.unchecked for each in deployed if each.lowering)
        for note in filter(
            None, dict.fromkeys([*(note for each in deployed for note in each.notes), *unchecked])
        ):
            click.echo(printable(note), err=True)
        return deployed

    def deployed(
        self, spec: qpool.LayerSpec, runtime: Runtime, convert: bool | None
    ) -> qpool.Deployment:
        """The layer on a runtime, for a command that writes its outputs."""
        # Indices are numbered in the runtime's own layout, so a converted layer's would mislead.
        return self.deployments(
            spec, (runtime,), self.converts(convert) and not spec.return_indices
        )[0]

    def with_input(
        self, path: Path, key: str | None, reinterpret: bool
    ) -> tuple[qpool.LayerSpec, NDArray[Any]]:
        """The layer and its input, which must have the layer's shape and dtype."""
        shape, dtype = self.fields.get("shape"), self.fields.get("dtype")
        is_described = path.suffix.lower() in SELF_DESCRIBING
        # Golden vectors hold a batch of cases, and a model is run on one batch after another.
        if shape and (holds_cases(path) or (is_described and self.has_models_shape)):
            shape = (None, *shape[1:])
        key = key or key_in_vectors(path, "input")
        if dtype and self._is_uint16("src", dtype):  # `qpool capture` saves it as int16
            stored = None if is_described else np.uint16
            x = as_int16(read_dump(path, key, shape, stored, reinterpret=reinterpret))
            if dtype_named(x.dtype) != np.int16:
                raise Mistake(f"{path} holds {x.dtype.name}, and the model takes uint16")
        else:
            x = read_dump(path, key, shape, dtype, reinterpret=reinterpret)
        return self.spec(shape=x.shape, dtype=x.dtype), x

    def reads_uint16(self, spec: qpool.LayerSpec) -> bool:
        """Whether a dump of the input is uint16, which the layer has as int16."""
        return self._is_uint16("src", spec.src.dtype)

    def writes_uint16(self, spec: qpool.LayerSpec) -> bool:
        """Whether a dump of the output is uint16, which the layer has as int16."""
        return self._is_uint16("dst", spec.result_dtype)

    def _is_uint16(self, end: Literal["src", "dst"], dtype: DTypeLike) -> bool:
        stored = getattr(self.node, end) if self.node else None
        return stored is not None and stored.dtype == np.uint16 and dtype_named(dtype) == np.int16


def as_int16(values: NDArray[Any]) -> NDArray[Any]:
    """uint16 as int16 that is 32768 lower. Any other dtype stays."""
    return flip_sign(values) if dtype_named(values.dtype) == np.uint16 else values


def key_in_vectors(path: Path, role: str) -> str | None:
    """The array to read if none is named: in a file of golden vectors, the one for that role."""
    return role if holds_cases(path) else None


def output_keywords(spec: qpool.LayerSpec) -> dict[str, Any]:
    """The keywords for a function that takes `src` and `config`."""
    return {
        "out_quant": spec.out_quant,
        "out_dtype": spec.out_dtype,
        "return_indices": spec.return_indices,
    }


def array_keywords(spec: qpool.LayerSpec) -> dict[str, Any]:
    """The keywords for a function that takes an array and `config`."""
    return {"layout": spec.src.layout, "quant": spec.src.quant, **output_keywords(spec)}


def layer_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the layer's flags to a command, which gets them as `given`, a `GivenLayer`."""

    @functools.wraps(command)
    def wrapper(layer: Path | None, model: Path | None, node: str | None, **options: Any) -> None:
        if (layer and model) or (node is not None and not model):
            raise click.UsageError("Give either --layer, or --model with its --node.")
        chosen_node = _chosen_node(model, node) if model else None
        fields = read_fields(layer) if layer else {}
        if chosen_node:
            fields = fields_of(chosen_node.spec)
        flagged = {name: value for name in FIELDS if (value := options.pop(name)) is not None}
        if _is_tried_in_floats(fields, flagged):
            fields = {name: fields[name] for name in fields if name not in _QUANTIZATION}
        for prefix in ("", "out_"):
            if path := options.pop(f"{prefix}quant"):
                fields |= _calibrated(path, prefix, (fields | flagged).get(f"{prefix}dtype"))
        fields = _overridden(fields, flagged)
        has_models_shape = model is not None and "shape" not in flagged
        given = GivenLayer(fields, model is not None, chosen_node, has_models_shape)
        command(given=given, **options)

    decorated: Callable[..., None] = wrapper
    for add_option in reversed(_OPTIONS):
        decorated = add_option(decorated)
    return decorated


def _overridden(stored: Fields, flagged: Fields) -> Fields:
    """The flags over a stored layer. Another kind of kernel drops the options of the old kind."""
    outdated: tuple[str, ...] = ()
    if "kernel" in flagged:
        outdated = _PLAIN_WINDOW if flagged["kernel"] == "adaptive" else ("output_size",)
    return {name: value for name, value in stored.items() if name not in outdated} | flagged


def _is_tried_in_floats(stored: Fields, flagged: Fields) -> bool:
    """Whether the flags give a float dtype to a layer that was stored with integers."""
    if "dtype" not in stored or "dtype" not in flagged:
        return False
    return dtype_named(stored["dtype"]).kind in "iu" and dtype_named(flagged["dtype"]).kind == "f"


def _chosen_node(path: Path, wanted: str | None) -> PoolingNode:
    nodes = qpool.models.read(path)
    chosen = [node for node in nodes if wanted in (None, node.name)]
    chosen = chosen or [node for node in nodes if wanted in (str(node.index), f"#{node.index}")]
    if len(chosen) == 1:
        for note in chosen[0].notes:
            click.echo(printable(f"Node {chosen[0].index}: {note}"), err=True)
        return chosen[0]
    if not nodes:
        raise Mistake(f"{path} has no pooling node")
    listed = "".join(f"\n  {node.index}  {node.name!r}" for node in chosen or nodes)
    raise Mistake(f"choose a pooling node of {path} with --node, by number or name:{listed}")


def _calibrated(path: Path, prefix: str, dtype: str | None) -> Fields:
    saved = qpool.calibration.load_calibration(path)
    quant, its_dtype = saved.quant, saved.dtype
    if dtype and dtype_named(dtype) != dtype_named(its_dtype):
        raise Mistake(f"{path} was calibrated for {its_dtype}, not {dtype}")
    fields = {"scale": quant.scale, "zero_point": quant.zero_point, "dtype": its_dtype}
    return {prefix + name: value for name, value in fields.items()}
