"""A job as flat fields: those of a layer file, and of the command line's flags."""

from __future__ import annotations

import dataclasses
from typing import Any

from qpool._accuracy.job import Job
from qpool._descriptions.arguments import as_bool, as_dtype, as_name, is_sequence
from qpool._descriptions.config import PoolConfig
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.tensor import POOLED_LAYOUTS, QuantParams, TensorInfo
from qpool._files.documents import opened_document, write_document
from qpool._files.writing import StrPath

_FORMAT, _VERSION = "qpool-layer", 1
_CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(PoolConfig))
FIELDS = (
    *_CONFIG_FIELDS,
    *("shape", "dtype", "layout", "scale", "zero_point"),
    *("out_dtype", "out_scale", "out_zero_point", "indices"),
)
Fields = dict[str, Any]


def read_fields(path: StrPath) -> Fields:
    """The shape and the dtype may be missing, since an input can give them."""
    with opened_document(path, _FORMAT, _VERSION) as document:
        fields: Fields = {}
        for key, value in document.items():
            if (name := as_name(key.replace("-", "_"), FIELDS, "field")) in fields:
                raise InputValueError(f"it has the field {name!r} twice")
            fields[name] = value
        fields = {name: value for name, value in fields.items() if value is not None}
        job_from({"shape": (), "dtype": "int8", **fields})  # so that an error names this file
        return fields


def write_layer(path: StrPath, job: Job) -> None:
    write_document(path, layer_document(job))


def layer_document(job: Job) -> Fields:
    return {"format": _FORMAT, "version": _VERSION, **fields_of(job)}


def job_from(fields: Fields) -> Job:
    config = {name: fields[name] for name in _CONFIG_FIELDS if name in fields}
    if is_sequence(bounds := config.get("activation")) and len(bounds or ()) == 2:
        infinities = (-float("inf"), float("inf"))  # which JSON writes as null
        config["activation"] = [
            infinities[i] if b is None else b for i, b in enumerate(bounds or ())
        ]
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
    return Job(
        TensorInfo(fields["shape"], fields["dtype"], layout, quant),
        PoolConfig(config.pop("op"), config.pop("kernel"), **config),
        out_quant,
        as_dtype(fields["out_dtype"]) if "out_dtype" in fields else None,
        as_bool(fields.get("indices", False), "indices"),
    )


def _quant(scale: Any, zero_point: Any, axis: int) -> QuantParams:
    values = [
        each[0] if is_sequence(each) and len(each) == 1 else each for each in (scale, zero_point)
    ]
    return QuantParams(*values, axis=axis)


def fields_of(job: Job) -> Fields:
    """Defaults are left out."""
    src, config = job.src, job.config
    defaults = vars(PoolConfig(config.op, config.kernel)) | {"op": None, "kernel": None}
    fields = {name: value for name, value in vars(config).items() if value != defaults[name]}
    fields |= {"shape": src.shape, "dtype": src.dtype.name, "layout": src.layout}
    if src.quant:
        fields |= {"scale": src.quant.scale, "zero_point": src.quant.zero_point}
    if job.out_dtype is not None and as_dtype(job.out_dtype) != src.dtype:
        fields["out_dtype"] = as_dtype(job.out_dtype).name
    if job.out_quant and (job.out_quant != src.quant or "out_dtype" in fields):
        fields |= {"out_scale": job.out_quant.scale, "out_zero_point": job.out_quant.zero_point}
    return fields | ({"indices": True} if job.return_indices else {})
