"""Every pooling layer of a model, on every target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from qpool import models, runtimes
from qpool._accuracy.comparison import steps_between
from qpool._accuracy.converting import port_for
from qpool._accuracy.equivalence import decide
from qpool._accuracy.job import Job
from qpool._accuracy.port import Port
from qpool._accuracy.probes import typical_input
from qpool._descriptions.arguments import Array
from qpool._descriptions.errors import InputValueError
from qpool._descriptions.status import Problem
from qpool._descriptions.tensor import TensorInfo
from qpool._files.writing import StrPath
from qpool.models import PoolingNode
from qpool.models._formats import format_of

HOMES = {"tflite": "tflite-xnnpack", "onnx": "onnxruntime"}
_SAMPLED_OUTPUTS, _SAMPLED_INPUTS = 1 << 14, 1 << 21

# "close": floats that agree to rounding error. "fails": accepted, and then a crash or garbage.
Verdict = Literal["equal", "close", "different", "unknown", "refused", "fails"]


@dataclass(frozen=True)
class Finding:
    target: str
    verdict: Verdict
    reason: str
    problems: tuple[Problem, ...]
    translations: tuple[str, ...]
    # On a seeded sample: the share of outputs at each difference from the baseline, in steps.
    errors: dict[int, float] = field(default_factory=dict)

    @property
    def accepted(self) -> bool:
        return self.verdict != "refused"

    @property
    def is_fine(self) -> bool:
        return self.verdict in ("equal", "close") and not self.problems

    @property
    def differing(self) -> float | None:
        return sum(share for steps, share in self.errors.items() if steps) if self.errors else None

    @property
    def max_steps(self) -> int | None:
        return max(map(abs, self.errors), default=None)


@dataclass(frozen=True)
class LayerAudit:
    node: PoolingNode
    baseline: str = ""  # the home runtime, or "exact" where qpool has no model of what that does
    notes: tuple[str, ...] = ()
    home_problems: tuple[Problem, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def is_fine(self) -> bool:
        return not (self.node.problem or self.home_problems) and all(
            f.is_fine for f in self.findings
        )


@dataclass(frozen=True)
class Audit:
    model: str
    home: str
    targets: tuple[str, ...]
    layers: tuple[LayerAudit, ...]

    @property
    def is_fine(self) -> bool:
        return all(layer.is_fine for layer in self.layers)


def audit(path: StrPath, targets: Sequence[str]) -> Audit:
    """With no targets, every real runtime but the file's own."""
    names = tuple(dict.fromkeys(runtimes.get(target).name for target in targets))
    nodes, home = models.read(path), HOMES[format_of(path)]
    names = names or tuple(name for name in runtimes.names() if name not in ("exact", home))
    known: dict[object, LayerAudit] = {}
    layers = []
    for node in nodes:
        key = (node.src, node.dst, node.config, node.problem, node.is_qdq, node.has_indices)
        if key not in known:
            known[key] = LayerAudit(node) if node.problem else _audit_layer(node, home, names)
        layers.append(replace(known[key], node=node))
    return Audit(str(path), home, names, tuple(layers))


def job_of(node: PoolingNode) -> tuple[Job, list[str]]:
    """The pooling that the node stands for, and notes on what that leaves out."""
    if node.problem or not (node.src and node.dst and node.config):
        raise InputValueError(f"node {node.name!r} cannot be read: {node.problem}")
    job = Job(node.src, node.config, node.dst.quant, node.dst.dtype, node.has_indices)
    return _without_conversions(job, node.is_qdq)


def _audit_layer(node: PoolingNode, home: str, targets: tuple[str, ...]) -> LayerAudit:
    job, notes = job_of(node)
    baseline = Port(job, home)
    if not baseline.status and not node.is_qdq:  # such as a mean over NHWC in an ONNX file
        baseline = port_for(job, home, convert=True)
    problems = baseline.status.problems
    is_unfused = job.config.op == "mean" or not baseline.status
    if node.is_qdq and job.is_integer and is_unfused:
        baseline = Port(job, "exact")
        problems = baseline.status.problems
        notes.append(
            f"{home} runs this in float32, between DequantizeLinear and QuantizeLinear, and may "
            "round a near tie either way. It is compared with exact instead."
        )
    findings = (_finding(baseline, port_for(job, name, name != baseline.name)) for name in targets)
    return LayerAudit(node, baseline.name, tuple(notes), problems, tuple(findings))


def _without_conversions(job: Job, is_qdq: bool) -> tuple[Job, list[str]]:
    """A converter leaves a lone quantize or dequantize as a step of its own."""
    src = job.src
    if not is_qdq or (src.dtype.kind == "f") == (np.dtype(job.out_dtype).kind == "f"):
        return job, []
    bare = replace(job, out_quant=None, out_dtype=None)
    if src.dtype.kind == "f":
        return bare, ["It is pooled as floats, and quantized afterwards."]
    if job.config.op == "max":
        return bare, [
            "Its output is left in float. It is pooled as integers, and then dequantized."
        ]
    floats = TensorInfo(src.shape, np.dtype(job.out_dtype), src.layout)
    return replace(bare, src=floats), ["Its output is left in float, so it is pooled as floats."]


def _finding(baseline: Port, port: Port) -> Finding:
    verdict: Verdict = "fails" if port.status.accepted else "refused"
    reason, errors = port.refusal or "", {}
    if port.status:
        result = decide(baseline, port)
        verdict, reason = "close" if result._is_close else result.verdict, result.reason
        if result.index and port.job.is_integer:
            errors = _sampled_errors(baseline, port)
    return Finding(port.name, verdict, reason, port.status.problems, port.translations, errors)


def _sampled_errors(baseline: Port, port: Port) -> dict[int, float]:
    rng, inputs, outputs = np.random.default_rng(0), 0, 0
    parts: list[Array] = []
    while inputs < _SAMPLED_INPUTS and outputs < _SAMPLED_OUTPUTS and len(parts) < 256:
        x = typical_input(baseline, rng)
        parts.append(steps_between(port.run(x), baseline.run(x)).ravel())
        inputs, outputs = inputs + x.size, outputs + parts[-1].size
    steps, counts = np.unique(np.concatenate(parts).astype(np.int64), return_counts=True)
    return dict(zip(steps.tolist(), (counts / outputs).tolist(), strict=True))
