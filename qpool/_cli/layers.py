"""The layer that a command works on: from flags, a layer file, or a model's node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from qpool import models
from qpool._accuracy.audit import job_of
from qpool._accuracy.converting import port_for
from qpool._accuracy.job import Job
from qpool._accuracy.layer_file import FIELDS, Fields, fields_of, job_from, read_fields
from qpool._accuracy.port import Port
from qpool._cli import flags
from qpool._descriptions.arguments import Array, as_dtype
from qpool._descriptions.errors import InputValueError
from qpool._files.dumps import read_dump
from qpool.calibration import load_calibration

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_QUANTIZATION = ("scale", "zero_point", "out_dtype", "out_scale", "out_zero_point")
_option = click.option
_OPTIONS = (
    _option("--layer", type=FILE, help="A layer file. The flags below override its fields."),
    _option("--model", type=FILE, help="A .tflite or .onnx file to take the layer from."),
    _option("--node", help="The model's node, by name or number, if it has several pools."),
    _option("--op", help="max, avg, sum, l2, rms or mean."),
    _option("--kernel", "-k", type=flags.KERNEL, help="3, 3x2 or global."),
    _option("--stride", "-s", type=flags.INTEGERS, help="[default: the kernel]"),
    _option(
        "--padding", "-p", type=flags.PADDING, help="1, same, or before:after per axis: 0:1,0:1."
    ),
    _option("--dilation", type=flags.INTEGERS),
    _option("--ceil-mode/--no-ceil-mode", default=None),
    _option("--count-include-pad/--no-count-include-pad", default=None),
    _option("--activation", type=flags.ACTIVATION, help="relu, relu6, relu_n1_to_1 or low,high."),
    _option("--keep-dims/--no-keep-dims", default=None),
    _option("--shape", type=flags.SHAPE, help="The input's, such as 1x56x56x64. ? is unknown."),
    _option("--dtype", help="The input's."),
    _option("--layout", help="[default: NHWC]"),
    _option("--scale", type=flags.SCALES),
    _option("--zero-point", type=flags.INTEGERS),
    _option("--quant", type=FILE, help="Take the last two from a file of qpool calibrate."),
    _option("--out-dtype", help="[default: the input's]"),
    _option("--out-scale", type=flags.SCALES, help="[default: the input's]"),
    _option("--out-zero-point", type=flags.INTEGERS, help="[default: the input's]"),
    _option("--out-quant", type=FILE, help="Likewise."),
    _option("--indices/--no-indices", default=None, help="Whether a max also gives indices."),
)
convert_option = click.option(
    "--convert/--no-convert",
    default=None,
    help="Hand each runtime the layer as a converter would.  [default: on with --model]",
)


@dataclass(frozen=True)
class Described:
    fields: Fields
    is_from_model: bool

    def job(self, **more: Any) -> Job:
        fields = self.fields | more
        if missing := [f"--{n}" for n in ("op", "kernel", "shape", "dtype") if n not in fields]:
            raise click.UsageError(f"Give {', '.join(missing)}, or else --layer or --model.")
        return job_from(fields)

    def converts(self, flag: bool | None) -> bool:
        return self.is_from_model if flag is None else flag

    def port(self, job: Job, runtime: str, convert: bool | None) -> Port:
        # Indices are numbered in the runtime's own layout, so a converted layer's would mislead.
        return port_for(job, runtime, self.converts(convert) and not job.return_indices)

    def with_input(self, path: Path, key: str | None) -> tuple[Job, Array]:
        shape, dtype = self.fields.get("shape"), self.fields.get("dtype")
        x = read_dump(path, key, shape, dtype)
        if dtype and as_dtype(dtype) != as_dtype(x.dtype):
            raise InputValueError(f"{path} holds {as_dtype(x.dtype)}, and the layer takes {dtype}")
        if shape and (
            len(shape) != x.ndim
            or any(
                size not in (None, seen) for size, seen in zip(shape[1:], x.shape[1:], strict=True)
            )
        ):
            layout = self.fields.get("layout", "NHWC")
            raise InputValueError(
                f"{path} has shape {x.shape}, and the layer takes {tuple(shape)} in {layout}"
            )
        return self.job(shape=x.shape, dtype=x.dtype), x


def layer_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the layer's flags, and passes them on as `described`."""

    @functools.wraps(command)
    def wrapper(layer: Path | None, model: Path | None, node: str | None, **options: Any) -> None:
        if (layer and model) or (node is not None and not model):
            raise click.UsageError("Give either --layer, or --model with its --node.")
        fields = read_fields(layer) if layer else _node_fields(model, node) if model else {}
        given = {name: value for name in FIELDS if (value := options.pop(name)) is not None}
        kinds = [as_dtype(each["dtype"]).kind for each in (fields, given) if "dtype" in each]
        if kinds in (["i", "f"], ["u", "f"]):  # a quantized layer is being tried in floats
            fields = {name: fields[name] for name in fields if name not in _QUANTIZATION}
        for prefix in ("", "out_"):
            if path := options.pop(f"{prefix}quant"):
                fields |= _calibrated(path, prefix, (fields | given).get(f"{prefix}dtype"))
        command(described=Described(fields | given, model is not None), **options)

    return functools.reduce(lambda done, add: add(done), reversed(_OPTIONS), wrapper)


def _node_fields(path: Path, wanted: str | None) -> Fields:
    nodes = models.read(path)
    chosen = [node for node in nodes if wanted in (None, node.name)]
    chosen = chosen or [node for node in nodes if wanted in (str(node.index), f"#{node.index}")]
    if len(chosen) == 1:
        job, notes = job_of(chosen[0])
        for note in notes:
            click.echo(f"Node {chosen[0].index}: {note}", err=True)
        return fields_of(job)
    if not nodes:
        raise InputValueError(f"{path} has no pooling node")
    listed = "".join(f"\n  {node.index}  {node.name!r}" for node in chosen or nodes)
    raise InputValueError(
        f"choose a pooling node of {path} with --node, by number or name:{listed}"
    )


def _calibrated(path: Path, prefix: str, dtype: str | None) -> Fields:
    saved = load_calibration(path)
    quant, its_dtype = saved.quant, saved.dtype
    if dtype and as_dtype(dtype) != as_dtype(its_dtype):
        raise InputValueError(f"{path} was calibrated for {its_dtype}, not {dtype}")
    fields = {"scale": quant.scale, "zero_point": quant.zero_point, "dtype": its_dtype}
    return {prefix + name: value for name, value in fields.items()}
