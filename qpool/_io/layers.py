"""A layer as flat fields: those of a layer file, and of the command line's flags."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from qpool._core.arguments import as_bool, as_instance, as_name, is_sequence
from qpool._core.config import PoolConfig
from qpool._core.errors import InputValueError, prefixed
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.tensor import POOLED_LAYOUTS, QuantParams, TensorInfo, scales_of
from qpool._io.documents import check_format, opened_document, write_document
from qpool._io.writing import StrPath

# Version 2 added `pad_value`, 3 adaptive windows, and 4 `divisor_override`.
_FORMAT, _VERSION = "qpool-layer", 4
_INFINITIES = {"inf": math.inf, "-inf": -math.inf}  # JSON has no number for them
_CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(PoolConfig))
FIELDS = (
    *_CONFIG_FIELDS,
    *("shape", "dtype", "layout", "scale", "zero_point"),
    *("out_dtype", "out_scale", "out_zero_point", "indices"),
)
_NEEDED_BY = {
    "scale": ("out_scale", "out_zero_point"),
    "zero_point": ("scale",),
    "out_scale": ("out_zero_point",),
    "out_zero_point": ("out_scale",),
}
Fields = dict[str, Any]


def read_fields(path: StrPath) -> Fields:
    """A layer file's fields, checked. Shape and dtype may be missing: an input can give them."""
    with opened_document(path, _FORMAT, _VERSION) as document:
        fields: Fields = {}
        for key, value in document.items():
            if (name := as_name(key.replace("-", "_"), FIELDS, "field")) in fields:
                raise InputValueError(f"it has the field {name!r} twice")
            fields[name] = value
        _require_whole_quantization(fields)
        fields = {name: value for name, value in fields.items() if value is not None}
        spec_from({"shape": (), "dtype": "int8", **fields})  # so that an error names this file
        return fields


def _require_whole_quantization(fields: Fields) -> None:
    """Refuse a null beside a value: an exporter writes null for what it did not know, or NaN."""
    given = {name for name, value in fields.items() if value is not None}
    if "zero_point" in given and "scale" not in given:
        raise InputValueError('it has a "zero_point", and its "scale" is null or missing')
    for name, others in _NEEDED_BY.items():
        if name in fields.keys() - given and (beside := given.intersection(others)):
            raise InputValueError(f'its "{name}" is null beside "{min(beside)}": give it a value')


@in_standard_floats
def load_layer(
    path: StrPath, *, shape: Sequence[int | None] | None = None, dtype: DTypeLike | None = None
) -> LayerSpec:
    """Read a layer file, as `save_layer` and `qpool validate --save` write it.

    Parameters
    ----------
    path : str or path
        The JSON file.
    shape : sequence of int or None, optional
        The input's shape, in place of the file's. Needed if the file has none.
    dtype : dtype_like, optional
        The input's dtype, in place of the file's. Needed if the file has none.

    Returns
    -------
    LayerSpec

    Examples
    --------
    >>> src = qpool.TensorInfo((1, 8, 8, 16), "int8")
    >>> qpool.save_layer("layer.json", qpool.LayerSpec(src, qpool.PoolConfig("max", 2)))
    >>> qpool.load_layer("layer.json", shape=(1, 4, 4, 16)).src
    TensorInfo((1, 4, 4, 16), 'int8', 'NHWC')
    """
    fields = read_fields(path)
    for name, given in (("shape", shape), ("dtype", dtype)):
        if given is not None:
            fields[name] = given
        elif name not in fields:
            raise InputValueError(f"{path} lacks the field {name!r}: pass {name}=")
    return spec_from(fields)


@in_standard_floats
def save_layer(path: StrPath, spec: LayerSpec) -> None:
    """Write a layer file, which `load_layer` and the commands' `--layer` read.

    Parameters
    ----------
    path : str or path
        The JSON file to write.
    spec : LayerSpec
        The layer. Per-channel parameters must lie along the channel axis, and scales must be
        finite.

    Examples
    --------
    >>> spec = qpool.LayerSpec(qpool.TensorInfo((1, 8, 8, 16), "int8"), qpool.PoolConfig("max", 2))
    >>> qpool.save_layer("layer.json", spec)
    >>> qpool.load_layer("layer.json") == spec
    True
    """
    layout = as_instance(spec, LayerSpec, "spec").src.layout
    channel_axes = {layout.index("C"), layout.index("C") - len(layout)}
    out_axes = channel_axes if spec.config.keep_dims else {1, -1}
    for quant, axes in ((spec.src.quant, channel_axes), (spec.out_quant, out_axes)):
        if quant and quant.axis is not None and quant.axis not in axes:
            raise InputValueError(
                f"a layer file holds parameters per channel only, and not along axis {quant.axis}"
            )
    _check_numbers(spec)
    write_document(path, layer_document(spec))


def _check_numbers(spec: LayerSpec) -> None:
    """JSON has null for NaN and the infinities, which would read back as another layer."""
    for scale in (*scales_of(spec.src.quant), *scales_of(spec.out_quant)):
        if not math.isfinite(scale):
            raise InputValueError(f"a layer file cannot hold a scale of {scale}")
    if isinstance(bounds := spec.config.activation, tuple):
        low, high = bounds
        if not (low < math.inf and high > -math.inf):
            raise InputValueError(f"a layer file cannot hold the activation bounds {bounds}")


def layer_document(spec: LayerSpec) -> Fields:
    """A layer file's content, in the oldest version that holds it."""
    fields, pad_value = fields_of(spec), spec.config.pad_value
    if pad_value is not None and math.isinf(pad_value):
        fields["pad_value"] = str(pad_value)
    version = 1 if pad_value is None else 2
    if spec.config.kernel == "adaptive":
        version = 3
    if spec.config.divisor_override is not None:
        version = 4
    return {"format": _FORMAT, "version": version, **fields}


def check_layer_version(document: Fields, label: str) -> None:
    """For a layer file's content that another file holds. Errors start with `label`."""
    with prefixed(label):
        check_format(dict(document), _FORMAT, _VERSION)


def spec_from(fields: Fields) -> LayerSpec:
    """The layer that some fields describe. They must include "shape" and "dtype"."""
    for name in ("op", "kernel"):
        if name not in fields:
            raise InputValueError(f"it lacks the field {name!r}")
    config = {name: fields[name] for name in _CONFIG_FIELDS if name in fields}
    if is_sequence(config.get("activation")) and len(config["activation"]) == 2:
        low, high = config["activation"]  # JSON writes an infinity as null
        config["activation"] = (
            -math.inf if low is None else low,
            math.inf if high is None else high,
        )
    if isinstance(config.get("pad_value"), str):
        config["pad_value"] = _INFINITIES[as_name(config["pad_value"], _INFINITIES, "pad_value")]
    layout = as_name(fields.get("layout", "NHWC"), POOLED_LAYOUTS, "layout")
    axis = -1 if layout.endswith("C") else 1
    scale, zero_point = fields.get("scale", 1), fields.get("zero_point", 0)
    quant = out_quant = None
    if fields.keys() & {"scale", "zero_point"}:
        quant = _quant(scale, zero_point, axis)
    if fields.keys() & {"out_scale", "out_zero_point"}:
        out_quant = _quant(
            fields.get("out_scale", scale), fields.get("out_zero_point", zero_point), axis
        )
    return LayerSpec(
        TensorInfo(fields["shape"], fields["dtype"], layout, quant),
        PoolConfig(config.pop("op"), config.pop("kernel"), **config),
        out_quant=out_quant,
        out_dtype=fields.get("out_dtype"),
        return_indices=as_bool(fields.get("indices", False), "indices"),
    )


def _quant(scale: Any, zero_point: Any, axis: int) -> QuantParams:
    """Parameters from two fields, in which a list of one value stands for every channel."""
    values = [
        each[0] if is_sequence(each) and len(each) == 1 else each for each in (scale, zero_point)
    ]
    return QuantParams(*values, axis=axis)


def fields_of(spec: LayerSpec) -> Fields:
    """The fields that describe a layer, without those that have their defaults."""
    src, config = spec.src, spec.config
    defaults = vars(PoolConfig(config.op, 1)) | {"op": None, "kernel": None}
    fields = {name: value for name, value in vars(config).items() if value != defaults[name]}
    fields |= {"shape": src.shape, "dtype": src.dtype.name, "layout": src.layout}
    if src.quant:
        fields |= {"scale": src.quant.scale, "zero_point": src.quant.zero_point}
    if spec.result_dtype != src.dtype:
        fields["out_dtype"] = spec.result_dtype.name
    if spec.out_quant and (spec.out_quant != src.quant or "out_dtype" in fields):
        fields |= {"out_scale": spec.out_quant.scale, "out_zero_point": spec.out_quant.zero_point}
    if spec.return_indices:
        fields["indices"] = True
    return fields
