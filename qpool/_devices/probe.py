"""Pools with chosen inputs, for a device to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qpool._core.arguments import Array
from qpool._core.layer import Layer, LayerSpec
from qpool._devices import aiming, general


@dataclass(frozen=True, eq=False)
class ProbeCase:
    name: str
    spec: LayerSpec
    inputs: Array = field(repr=False)
    operators: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Probe:
    format: str
    cases: tuple[ProbeCase, ...] = field(repr=False)
    model: str = ""
    ends: str = "integer"

    def outputs_in(self, outputs: Mapping[str, Any]) -> dict[str, Array]:
        return {
            case.name: np.asarray(outputs[case.name])
            for case in self.cases
            if outputs.get(case.name) is not None
        }


def probe(model: Any = None, format: str | None = None) -> Probe:
    format, cases, rng = format or "tflite", [], np.random.default_rng(0)
    for number, spec in enumerate(general.general_layers(format)):
        layer = Layer.of(spec.src, spec.config, spec.out_quant)
        inputs = aiming.aimed_inputs(layer, general.RUNS, aiming.at_hard_totals, rng)
        cases.append(ProbeCase(f"{general.class_of(layer)}_{number}", spec, inputs))
    return Probe(format, tuple(cases))
