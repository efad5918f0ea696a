"""Adds to an audit what the user's inputs show: at each pool, and at the model's output."""

from __future__ import annotations

import math
import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qpool._analysis.differences import Sqnr, log_power, shares_of, unequal
from qpool._audit.report import AuditReport
from qpool._audit.results import Effect, Finding, LayerAudit, is_worse
from qpool._audit.splices import Splice, SplicedModel
from qpool._core.arguments import Array
from qpool._core.caching import cached_property
from qpool._core.errors import InputValueError
from qpool._core.status import Problem
from qpool._core.tensor import QuantParams, along_axis
from qpool._core.text import abridged, percent
from qpool.models._capture import reachable_ends
from qpool.models._network import Cutter, Network
from qpool.models._samples import Samples
from qpool.runtimes import Runtime
from qpool.runtimes._registry import is_built_in


@dataclass
class OutputError:
    """Sums over some samples. `problem` says why they mean nothing."""

    sqnr: Sqnr = field(default_factory=Sqnr)
    largest: float = 0.0
    largest_steps: float | None = None
    answers: int = 0
    changed: int = 0
    problem: str | None = None

    def add(self, other: OutputError) -> None:
        self.sqnr.add(other.sqnr)
        self.largest = max(self.largest, other.largest)
        if other.largest_steps is not None:
            self.largest_steps = max(self.largest_steps or 0.0, other.largest_steps)
        self.answers += other.answers
        self.changed += other.changed
        self.problem = self.problem or other.problem

    def as_effect(self, output: str) -> Effect:
        if self.problem:
            return Effect(note=f"There are no figures, since {self.problem}.")
        changed = self.changed / self.answers if self.answers else None
        return Effect(self.sqnr.db, changed, self.largest_steps, "", self.largest, output)


class ReferenceOutput:
    """One of the reference runtime's outputs for some samples, which others are compared with.

    `quant` belongs to its integers, or to those that it was dequantized from.
    """

    def __init__(self, values: Array, samples: int, quant: QuantParams | None) -> None:
        if values.dtype.kind not in "fiub":
            raise InputValueError(f"an output of the model holds {values.dtype}, not numbers")
        self._values, self._samples, self._quant = values, samples, quant
        self._step = None if quant is None else along_axis(quant, values.ndim)[0]
        self._real = self._as_real(values)
        finite = self._real[np.isfinite(self._real)]
        self._signal = log_power(finite)

    def error_of(self, other: Array) -> OutputError:
        if other.shape != self._values.shape:
            return OutputError(problem="the model's output gets another shape")
        error = OutputError(Sqnr(self._signal), largest_steps=None if self._step is None else 0.0)
        if self._answers is not None:
            error.answers = len(self._answers)
        if other is self._values:
            return error
        real = self._as_real(other)
        with np.errstate(invalid="ignore"):
            distance = np.abs(real - self._real)
        if not np.isfinite(distance).all():
            distance = np.where(unequal(real, self._real), distance, 0)
            if not np.isfinite(distance).all():
                return OutputError(problem="the outputs differ where one is NaN or infinite")
        error.sqnr.log_noise = log_power(distance)
        error.largest = float(distance.max(initial=0))
        if self._step is not None:
            error.largest_steps = float(np.rint((distance / self._step).max(initial=0)))
        if self._answers is not None:
            error.changed = int(np.count_nonzero(self._answers_in(real) != self._answers))
        return error

    @cached_property
    def _answers(self) -> Array | None:
        """None unless the output is one row of scores for each sample, or one label."""
        each, left_over = divmod(self._values.size, self._samples)
        is_label = self._values.dtype.kind != "f" and self._quant is None
        has_answers = not left_over and (
            each in self._values.shape if each > 1 else each and is_label
        )
        return self._answers_in(self._real) if has_answers else None

    def _answers_in(self, real: Array) -> Array:
        rows = real.reshape(self._samples, -1)
        return np.asarray(rows.argmax(axis=1) if rows.shape[1] > 1 else rows[:, 0])

    def _as_real(self, values: Array) -> Array:
        real = values.astype(np.float64)
        if self._quant is None or self._step is None or values.dtype.kind == "f":
            return real
        return np.asarray((real - along_axis(self._quant, values.ndim)[1]) * self._step)


_SHOWN_NAMES = 3


def with_effects(
    report: AuditReport,
    network: Network,
    samples: Samples,
    home: Runtime,
    targets: Sequence[Runtime],
) -> AuditReport:
    """The report with its findings measured on the samples, and with each target's effect."""
    for layer in report.layers:
        if any(problem.severity == "error" for problem in layer.problems):  # it may even crash
            note = f"The model was not run on the inputs: {home.name} fails on {layer.node.name!r}."
            return replace(report, notes=(*report.notes, note))
    trial = _Trial(report, network, home, targets)
    trial.run(samples)
    return replace(
        report,
        layers=tuple(map(trial.measured_layer, range(len(report.layers)))),
        effects={name: trial.effect_of(name) for name in report.targets},
        notes=(*report.notes, *trial.notes()),
        samples=trial.samples,
        versions={**report.versions, home.name: network.library},
    )


class _Trial:
    """One pass over the samples. Layers go by their positions in the report."""

    def __init__(
        self, report: AuditReport, network: Network, home: Runtime, targets: Sequence[Runtime]
    ) -> None:
        self._report, self._network, self._cutter = report, network, Cutter(network)
        self._splices: dict[int, Splice] = {}
        self._out_of_reach: dict[int, str] = {}  # with the reason
        self._errors = {
            name: [OutputError() for _ in network.outputs] for name in (home.name, *report.targets)
        }
        self._errors_of_cutting = [OutputError() for _ in network.outputs]
        # Another processor's build, or a user's own runtime, is not meant to be the installed one.
        is_arm = platform.machine().lower() in ("aarch64", "arm64")
        self._is_installed = is_built_in(home.name) and is_arm == ("arm" in home.device_groups)
        self.samples = 0
        for position, layer in enumerate(report.layers):
            others = [each for each in targets if _may_differ(layer, each.name, home.name)]
            # Integers are cut out in any case, to check the installed build's bytes.
            if not (others or (layer.spec and layer.spec.is_integer)):
                continue
            ends = reachable_ends(layer.node, self._cutter)
            if layer.node.has_indices:
                ends = "its indices are used"
            if isinstance(ends, str):
                self._out_of_reach[position] = ends
            else:
                real = self._cutter.part_between(*ends)
                self._splices[position] = Splice(layer, ends, real, home, others)

    def run(self, samples: Samples) -> None:
        network, home = self._network, self._report.home
        whole, quants = network.whole(), list(map(network.quant_of, network.graph.outputs))
        spliced = SplicedModel(self._cutter, self._splices.values(), network.outputs)
        for batch in samples.batches():
            uncut = list(whole([batch.tensors[each.key] for each in network.inputs]))
            lost = (splice.lost for splice in self._splices.values())
            runtimes = set(self._errors).difference(*lost)
            runs = list(spliced.outputs(batch, runtimes)) if self._splices else [(runtimes, uncut)]
            own = next(outputs for names, outputs in runs if home in names)
            for at, quant in enumerate(quants):
                reference = ReferenceOutput(batch.without_filling(own[at]), batch.count, quant)
                for names, outputs in runs:
                    error = reference.error_of(batch.without_filling(outputs[at]))
                    for name in names:
                        self._errors[name][at].add(error)
                self._errors_of_cutting[at].add(
                    reference.error_of(batch.without_filling(uncut[at]))
                )
            self.samples += batch.count

    def _worst(self, errors: list[OutputError]) -> Effect:
        """The output with a problem, or else with the lowest SQNR."""
        pairs = zip(errors, self._network.graph.outputs, strict=True)
        error, output = min(pairs, key=lambda pair: (not pair[0].problem, pair[0].sqnr.db))
        return error.as_effect(output.name)

    def _mismatch(self, splice: Splice | None) -> Problem | None:
        """The problem of a pool at which the installed build has other bytes than qpool's."""
        if not (splice and self._is_installed and set(splice.installed) - {0}):
            return None
        is_alone = self._worst(self._errors_of_cutting).sqnr_db == math.inf
        if is_alone and self._network.graph.is_optimized_on_load:
            return None  # cut out of its graph, the pool got another kernel
        share = percent(1 - splice.installed[0] / splice.installed.total())
        message = (
            f"the installed {self._network.library} is not what {self._report.home} stands for: "
            f"{share} of this pool's outputs differ"
        )
        hint = "Install a version that qpool info lists."
        return Problem("build-differs", message, hint, "warning", imitated=False)

    def measured_layer(self, position: int) -> LayerAudit:
        layer, splice = self._report.layers[position], self._splices.get(position)
        if problem := self._mismatch(splice):
            unknown = {"verdict": "unknown", "grade": "unknown", "reason": problem.message}
            findings = {
                name: each if is_worse(each.grade, than="rounding") else replace(each, **unknown)  # type: ignore[arg-type]
                for name, each in layer.findings.items()
            }
            return replace(layer, problems=(*layer.problems, problem), findings=findings)
        findings = dict(layer.findings)
        for name, finding in layer.findings.items():
            if splice and name in splice.counts and name not in splice.lost:
                findings[name] = _measured(finding, splice.counts[name])
            elif finding.verdict in ("equal", "agrees") and layer.spec and layer.spec.is_integer:
                findings[name] = _measured(finding, Counter([0]))  # the proof covers any input
        return replace(layer, findings=findings)

    def effect_of(self, target: str) -> Effect:
        layers, home = self._report.layers, self._report.home
        for splice in self._splices.values():
            if problem := self._mismatch(splice):
                return Effect(
                    note=f"There are no figures, since at {splice.node.name!r} {problem.message}."
                )
            if why := splice.lost.get(target):
                return Effect(note=f"There are no figures, since at {splice.node.name!r} {why}.")
        open_layers = {at for at, layer in enumerate(layers) if _may_differ(layer, target, home)}
        left_out = open_layers & self._out_of_reach.keys()
        if any(_is_refused(layers[position], target) for position in left_out):
            return Effect(note="There are no figures, since a pool is refused.")
        if left_out and left_out == open_layers:
            return Effect(note="There are no figures, since no pool that may differ was reached.")
        notes = []
        if left_out:
            notes.append("The figures leave out the pools that were not reached.")
        if any(_verdict(layer, target) == "close" for layer in layers):
            notes.append("The figures leave out the rounding error of float pools.")
        effect = self._worst(self._errors[target])
        if (
            effect.sqnr_db is not None
            and effect.sqnr_db < math.inf
            and len(self._network.outputs) > 1
        ):
            notes.append(f"The figures are for the worst output, {effect.output!r}.")
        is_estimate = any(target in splice.doubts for splice in self._splices.values())
        return replace(effect, note=effect.note or " ".join(notes), is_estimate=is_estimate)

    def notes(self) -> Iterator[str]:
        home, cutting = self._report.home, self._worst(self._errors_of_cutting)
        if cutting.sqnr_db != math.inf and not any(map(self._mismatch, self._splices.values())):
            how = f"its SQNR is {cutting.sqnr_db:.1f} dB." if cutting.sqnr_db else cutting.note
            yield (
                f"With {home}'s own bytes put back at the pools, the cut model does not give the "
                f"uncut model's output: {how} A cut can change what is fused. The effects are "
                "compared with the cut model."
            )
        for why in dict.fromkeys(self._out_of_reach.values()):
            positions = (at for at, reason in self._out_of_reach.items() if reason == why)
            names = [repr(self._report.layers[position].node.name) for position in positions]
            yield f"Not reached by the inputs, since {why}: {abridged(names, _SHOWN_NAMES)}."


def _verdict(layer: LayerAudit, target: str) -> str:
    return "unknown" if layer.node.problem else layer.findings[target].verdict


def _may_differ(layer: LayerAudit, target: str, reference: str) -> bool:
    return target != reference and _verdict(layer, target) not in ("equal", "agrees", "close")


def _is_refused(layer: LayerAudit, target: str) -> bool:
    return _verdict(layer, target) in ("refused", "fails")


def _measured(finding: Finding, counts: Counter[int]) -> Finding:
    return replace(finding, differences=shares_of(counts), on_data=True)
