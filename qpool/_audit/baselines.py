"""Reads an earlier audit's JSON, for the findings that a team has accepted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import PureWindowsPath
from typing import Any

from qpool._audit.results import GRADES, Grade
from qpool._core.errors import InputTypeError, InputValueError, prefixed
from qpool._io.documents import check_format, fields_of, read_fields
from qpool._io.writing import StrPath

FORMAT, VERSION = "qpool-audit", 2
BaselineSource = StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]]
NodeKey = tuple[str, int]  # a node's name, and how many nodes of that name come before it
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


@dataclass(frozen=True)
class AcceptedLayer:
    """What a baseline says of one node."""

    spec: object  # as `stored_layer` gives it, or None if the node was not read
    reference_codes: frozenset[str]
    grades: Mapping[str, Grade]  # by the target's name, in lower case

    def grade_of(self, target: str) -> Grade | None:
        return self.grades.get(target.lower())


class Baseline:
    """The audits of one or more models, from a file or from `to_dict()`."""

    def __init__(self, source: BaselineSource) -> None:
        if isinstance(source, str | PathLike):
            label, document = str(source), read_fields(source, FORMAT)
        elif isinstance(source, Mapping | list | tuple):
            label, document = "baseline", fields_of(source, "baseline")
        else:
            raise InputTypeError(
                "baseline must be a path, what to_dict() gave, or a list of those objects, not "
                f"{type(source).__name__}"
            )
        with prefixed(label):
            audits = document if isinstance(document, list) else [document]
            self._models = [_accepted_model(audit) for audit in audits]

    def layers_of(self, model: str, home: str) -> list[dict[NodeKey, AcceptedLayer]]:
        """A model's audits against a runtime: those with its very path, or else its file name."""
        models = [(path, layers) for path, other, layers in self._models if other == home.lower()]
        same_path = [layers for path, layers in models if path == model]
        name = _file_name(model)
        return same_path or [layers for path, layers in models if _file_name(path) == name]


def stored_layer(document: Mapping[str, Any]) -> object:
    """Equal for two audits' records of one layer, whichever version of the format each has."""
    return {key: value for key, value in document.items() if key != "version"}


def node_keys(names: Iterable[str]) -> Iterator[NodeKey]:
    """Tell apart the nodes that share a name, by their order."""
    seen: Counter[str] = Counter()
    for name in names:
        yield name, seen[name]
        seen[name] += 1


def _file_name(path: str) -> str:
    return PureWindowsPath(path).name  # which splits at either slash


def _accepted_model(audit: Any) -> tuple[str, str, dict[NodeKey, AcceptedLayer]]:
    _expect(audit, dict, "an audit")
    if "format" not in audit and "layers" in audit:
        raise InputValueError("it has no format or version: write it again with qpool audit --json")
    check_format(audit, FORMAT, VERSION)
    model = _expect(audit["model"], str, '"model"')
    names, layers = [], []
    for number, entry in enumerate(_expect(audit["layers"], list, '"layers"'), 1):
        with prefixed(f"layer {number} of {model!r}"):
            names.append(_expect(_expect(entry, dict, "a layer")["name"], str, '"name"'))
            layers.append(_accepted_layer(entry))
    home = _expect(audit["home"], str, '"home"').strip().lower()
    return model, home, dict(zip(node_keys(names), layers, strict=True))


def _accepted_layer(entry: dict[str, Any]) -> AcceptedLayer:
    problems = _expect(entry.get("problems", []), list, '"problems"')
    codes = [_expect(_expect(each, dict, "a problem")["code"], str, '"code"') for each in problems]
    grades = {}
    for target, finding in _expect(entry.get("targets", {}), dict, '"targets"').items():
        with prefixed(f"target {target!r}"):
            _expect(finding, dict, "a finding")
            grades[target] = _one_of(finding["grade"], GRADES, '"grade"')
    spec = None if entry.get("problem") else stored_layer(_expect(entry["layer"], dict, '"layer"'))
    return AcceptedLayer(spec, frozenset(codes), grades)


def _expect(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise InputValueError(f"{what} must be {_JSON_NAMES[kind]}, not {value!r:.40}")
    return value


def _one_of(value: Any, choices: Sequence[str], what: str) -> Any:
    word = _expect(value, str, what).strip().lower()
    if word not in choices:
        raise InputValueError(f"{what} must be one of {', '.join(choices)}, not {value!r:.40}")
    return word
