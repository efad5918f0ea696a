"""The format `qpool-device`. It holds numbers, names and formulas, and nothing in it is run."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qpool import runtimes
from qpool._core.arguments import Array, as_bool, as_int, as_name
from qpool._core.errors import InputValueError
from qpool._devices.learned.knowledge import Coverage, LearnedClass, MeasuredPool, Seen
from qpool._devices.learned.predicting import WAYS, Behaviour
from qpool._devices.learned.tables import Table
from qpool._devices.rules import outlines
from qpool._devices.rules.formulas import parse
from qpool._devices.rules.outlines import Outline
from qpool._devices.rules.search import CONDITIONS, Path, Rule
from qpool._devices.rules.windows import kinds_of
from qpool._io.arrays import reading
from qpool._io.documents import opened_document, write_document
from qpool._io.layers import check_layer_version, layer_document, spec_from
from qpool._io.writing import StrPath
from qpool.runtimes._registry import checked_name

_FORMAT, _VERSION = "qpool-device", 1
_WITH_BITS = ", b = "
_LONGEST_TABLE = 2**17
_Parts = tuple[str, str, str, dict[str, LearnedClass], list[MeasuredPool]]


def write(
    path: StrPath,
    name: str,
    format: str,
    ends: str,
    classes: Mapping[str, LearnedClass],
    pools: Sequence[MeasuredPool],
) -> None:
    document = {
        **{"format": _FORMAT, "version": _VERSION},
        **{"name": name, "model_format": format, "ends": ends},
        "classes": {
            key: {**coverage._asdict(), "traits": sorted(coverage.traits), **_fields(behaviour)}
            for key, (coverage, behaviour) in classes.items()
        },
        "pools": list(map(_pool_fields, pools)),
    }
    write_document(path, document)


def read(path: StrPath) -> _Parts:
    with opened_document(path, _FORMAT, _VERSION) as fields, reading("it", f"a {_FORMAT} file"):
        classes = {
            key: LearnedClass(_coverage(each), _behaviour(each))
            for key, each in fields["classes"].items()
        }
        format = as_name(fields["model_format"], ("tflite", "onnx"), "model_format")
        pools = list(map(_pool, fields["pools"]))
        return checked_name(fields["name"]), format, str(fields["ends"]), classes, pools


def _coverage(fields: Any) -> Coverage:
    least, most = map(float, fields["ratios"])
    return Coverage(
        frozenset(fields["traits"]), as_int(fields["most_cells"], "most_cells"), (least, most)
    )


def _fields(behaviour: Behaviour) -> dict[str, Any]:
    return {"like": behaviour.like, "paths": list(map(_path_fields, behaviour.paths))}


def _behaviour(fields: Any) -> Behaviour:
    for name in fields["like"]:
        as_name(name, [own + way for own in runtimes.names() for way in WAYS], "like")
    return Behaviour(tuple(fields["like"]), tuple(map(_path, fields["paths"])))


def _path_fields(path: Path) -> dict[str, Any]:
    def text(rule: Rule) -> str:
        bits = " ".join(f"{each:g}" for each in rule.bits)
        return (
            f"{rule.formula}{_WITH_BITS}{bits}" if "b" in rule.formula.names else str(rule.formula)
        )

    groups = itertools.groupby(path.rules, lambda rule: rule.outline)
    return {
        "conditions": dict(path.conditions),
        "kernels": " ".join(f"{rows}x{columns}" for rows, columns in path.kernels),
        "most_cells": path.most_cells,
        "rules": [{**key._asdict(), "formulas": list(map(text, own))} for key, own in groups],
    }


def _path(fields: Any) -> Path:
    rules = []
    for group in fields["rules"]:
        choices = outlines.BORDERS, outlines.REQUANTIZATIONS, outlines.OVERFLOWS
        names = (
            as_name(group[k], own, k) for k, own in zip(Outline._fields, choices, strict=False)
        )
        outline = Outline._make([*names, group["accumulator"]])
        if outline.accumulator and not outlines.ACCUMULATOR.fullmatch(outline.accumulator):
            raise InputValueError(f"{outline.accumulator!r} is no accumulator")
        for text in group["formulas"]:
            formula, _, bits = text.partition(_WITH_BITS)
            rules.append(Rule(outline, parse(formula), tuple(map(int, bits.split())) or (0,)))
    if not rules:
        raise InputValueError("a path has no rule")
    conditions = [
        (as_name(text, CONDITIONS, "a condition"), as_bool(is_met, text))
        for text, is_met in fields["conditions"].items()
    ]
    kernels = [(int(a), int(b)) for a, b in (each.split("x") for each in fields["kernels"].split())]
    return Path(
        tuple(conditions), tuple(rules), as_int(fields["most_cells"], "most_cells"), tuple(kernels)
    )


def _pool_fields(pool: MeasuredPool) -> dict[str, Any]:
    tables = {
        str(band): [dict(zip(Table._fields, map(_packed, table), strict=True)) for table in own]
        for band, own in pool.tables.items()
    }
    own = {"layer": layer_document(pool.spec), "operators": pool.operators}
    return {**own, **pool.seen._asdict(), **_fields(pool.behaviour), "tables": tables}


def _pool(fields: Any) -> MeasuredPool:
    check_layer_version(fields["layer"], "a pool")
    tables = {
        int(band): tuple(Table(*(_unpacked(each[name]) for name in Table._fields)) for each in own)
        for band, own in fields["tables"].items()
    }
    seen = Seen(as_int(fields["steps"], "steps"), as_bool(fields["is_biased"], "is_biased"))
    spec = spec_from(fields["layer"])
    pool = MeasuredPool(spec, tuple(fields["operators"]), seen, tables, _behaviour(fields))
    kinds = len(list(kinds_of(pool.layer)))
    are_whole = (
        len(own) == kinds and all(len(set(map(len, table))) == 1 for table in own)
        for own in tables.values()
    )
    if not all(are_whole) or (tables and min(tables) != 0):
        raise InputValueError("a pool's tables do not suit its layer")
    return pool


def _packed(values: Array) -> str:
    """The first value, and then each difference, with "*count" if it repeats."""
    runs = itertools.groupby(np.diff(values, prepend=0).tolist())
    return re.sub(r"\*1\b", "", " ".join(f"{step}*{len(list(own))}" for step, own in runs))


def _unpacked(text: str) -> Array:
    runs = np.array([(*word.split("*"), 1)[:2] for word in text.split()], np.int64)
    if runs[:, 1].clip(max=_LONGEST_TABLE + 1).sum() > _LONGEST_TABLE:
        raise InputValueError(f"a table has over {_LONGEST_TABLE} entries")
    return np.repeat(*runs.T).cumsum()
