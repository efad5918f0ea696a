"""What an audit finds: its verdicts and grades, for each layer on each target."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.results import Result, as_plain
from qpool._core.status import Problem
from qpool._io.layers import layer_document
from qpool.models import PoolingNode
from qpool.models._editing import Rewrite

Verdict = Literal["equal", "agrees", "close", "different", "unknown", "refused", "fails"]
Grade = Literal["same", "runs", "rounding", "unknown", "bias", "wrong", "refused"]
FailOn = Literal["any", "bias", "wrong", "refused"]

GRADES: tuple[Grade, ...] = get_args(Grade)  # from best to worst
ROUNDING_STEPS, BIAS_STEPS = 1, 2  # the furthest apart that each of these grades may be


def is_worse(grade: Grade, than: Grade) -> bool:
    return GRADES.index(grade) > GRADES.index(than)


def noise_db(coarser: float) -> float:
    """What steps that are this many times as coarse add to the rounding noise."""
    return 20 * math.log10(coarser)


def grade_of_distance(steps: float, *, is_biased: bool) -> Grade:
    """The grade of integers that differ, by `steps` at the most."""
    if steps > BIAS_STEPS:
        return "wrong"
    return "bias" if is_biased or steps > ROUNDING_STEPS else "rounding"


@dataclass(frozen=True)
class Fix(Result):
    """A change to a layer after which a target's bytes are provably the reference runtime's.

    Attributes
    ----------
    out_scale : float
        The scale to give the layer's output.

    Examples
    --------
    >>> qpool.Fix(out_scale=0.125).out_scale
    0.125
    """

    out_scale: float


@dataclass(frozen=True)
class Repair(Result):
    """The edits with which `qpool fix` removes a target's harm to a layer, and their cost.

    Attributes
    ----------
    rewrite : {"global-average", "pad"} or None
        Whether a `ReduceMean` becomes a `GlobalAveragePool`, or counted padding a `Pad` of its own.
    old_scale, out_scale : float
        The layer's output scale before, and afterwards.
    grade : str
        The layer's grade afterwards.

    Examples
    --------
    >>> round(qpool.Repair(None, 0.1, 0.2, "rounding").cost_db, 1)
    6.0
    """

    rewrite: Rewrite | None
    old_scale: float
    out_scale: float
    grade: Grade

    @property
    def new_scale(self) -> float | None:
        """`out_scale`, or None if it stays as it is."""
        return None if self.out_scale == self.old_scale else self.out_scale

    @property
    @in_standard_floats
    def cost_db(self) -> float:
        """How much the rounding noise of the layer's output rises, in decibels."""
        return noise_db(self.out_scale / self.old_scale)

    def to_dict(self) -> dict[str, Any]:
        """The edits and their cost, in JSON's types."""
        return {**super().to_dict(), "cost_db": self.cost_db}


@dataclass(frozen=True)
class Effect(Result):
    """What a target's pools do to a model's output, on the user's inputs.

    Every output is measured. The figures are those of the one with the lowest SQNR.

    Attributes
    ----------
    sqnr_db : float or None
        The reference runtime's output over the difference, in decibels. Infinite if none differs.
    top1_changed : float or None
        The share of the samples whose largest score is another one. None unless the output is one
        row of scores, or one label, for each sample.
    max_steps : float or None
        The largest difference, in LSBs of the output. None if it has no scale.
    note : str
        What to know of the figures, or why there are none.
    max_difference : float or None
        The largest difference as a real value, which an output without a scale has too.
    output : str
        The name of that output.
    is_estimate : bool
        Whether the figures are for the target's likeliest bytes, since its own are not known.

    Examples
    --------
    >>> qpool.Effect(sqnr_db=38.7, top1_changed=0.0025, max_steps=3).top1_changed
    0.0025
    """

    sqnr_db: float | None = None
    top1_changed: float | None = None
    max_steps: float | None = None
    note: str = ""
    max_difference: float | None = None
    output: str = ""
    is_estimate: bool = False


@dataclass(frozen=True)
class Finding(Result):
    """The result of one layer of an audited model on one target.

    Attributes
    ----------
    target : str
        The runtime's name.
    verdict : {"equal", "agrees", "close", "different", "unknown", "refused", "fails"}
        "equal" is proved. "agrees" stands in its place for a `Device`, whose bytes are measured or
        predicted. "close" is for floats that agree to rounding error. "fails" is for a layer that
        the target accepts, and then crashes on or fills with garbage.
    reason : str
        Why, in a sentence.
    problems : tuple of Problem
        The target's errors and warnings.
    translations : tuple of str
        What converting the layer for the target changed.
    processor : str
        The processor that the target stands for.
    differences : mapping of int to float
        For integers that are "different", the share of a seeded sample's outputs at each
        difference from the baseline, in LSBs. Otherwise it is empty. With `on_data`, it is the
        share on the user's inputs, whatever the verdict.
    notes : tuple of str
        For a target that reads the file's format, what it does with the node.
    grade : {"same", "runs", "rounding", "unknown", "bias", "wrong", "refused"}
        How much the verdict matters, from least to most. It never depends on the user's inputs.
    fix : Fix or None
        An output scale that is proved to make the bytes equal, and that `qpool fix` can write.
    repair : Repair or None
        For a grade worse than "rounding", what `qpool fix` will do about it.
    obstacle : str or None
        Why `qpool fix`, as it runs by default, cannot write a fix or a repair that was found.
    condition : str or None
        What the verdict and the grade rest on, such as "if no value is below -2**24".
    on_data : bool
        Whether the sample is the user's inputs, and not a seeded one.
    ops : tuple of str
        The role of each op that the target runs, as in `Deployment.ops`.
    via_converter : bool
        Whether the target does not read the file's format. The finding then holds only if a
        converter writes the operators in `assumes`, so audit the converted file too.
    assumes : tuple of str
        Those operators.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... net (uint8[1, 8, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "model.onnx")
    >>> report = qpool.audit("model.onnx", ["torch"])
    >>> finding = report.layers[0].findings["torch"]
    >>> finding.verdict, finding.max_steps
    ('equal', None)
    """

    target: str
    verdict: Verdict
    reason: str
    problems: tuple[Problem, ...] = ()
    translations: tuple[str, ...] = ()
    differences: Mapping[int, float] = field(default_factory=dict)
    processor: str = "any"
    notes: tuple[str, ...] = ()
    grade: Grade = "unknown"
    fix: Fix | None = None
    condition: str | None = None
    on_data: bool = False
    ops: tuple[str, ...] = ()
    via_converter: bool = False
    assumes: tuple[str, ...] = ()
    repair: Repair | None = None
    obstacle: str | None = None
    _bias_over_sums: float | None = field(default=None, repr=False)
    _worst_steps: int | None = field(default=None, repr=False)

    @property
    @in_standard_floats
    def bias(self) -> float | None:
        """The mean of the target's output less the baseline's, in LSBs. None without a sample.

        With inputs it is measured on them. Without, it is over all the sums that do not
        saturate, in the size of window and the channel where it is largest. Where the grade is
        "wrong" or has a `condition`, it is the seeded sample's.
        """
        if self._bias_over_sums is not None and not self.on_data:
            return self._bias_over_sums
        if not self.differences:
            return None
        return sum(steps * share for steps, share in self.differences.items())

    @property
    @in_standard_floats
    def differing(self) -> float | None:
        """The share of the sample's outputs that differ, or None without a sample."""
        if not self.differences:
            return None
        return sum(share for steps, share in self.differences.items() if steps != 0)

    @property
    def max_steps(self) -> int | None:
        """The largest difference in LSBs, on any input unless `max_steps_is_sampled`, or None."""
        if self._worst_steps is not None and not self.on_data:
            return self._worst_steps
        return max(map(abs, self.differences), default=None)

    @property
    def max_steps_is_sampled(self) -> bool:
        """Whether `max_steps` is only the largest in a sample, or in the user's inputs."""
        return bool(self.differences) and (self.on_data or self._worst_steps is None)

    def to_dict(self) -> dict[str, Any]:
        """The finding in JSON's types, as it stands in an audit's."""
        entry = super().to_dict()
        del entry["target"], entry["differences"]
        derived = ("differing", "max_steps", "max_steps_is_sampled", "bias")
        figures = {name: as_plain(getattr(self, name)) for name in derived}
        return {"accepted": self.verdict != "refused", **entry, **figures}


@dataclass(frozen=True)
class LayerAudit(Result):
    """One pooling node of an audited model, on every target.

    Attributes
    ----------
    node : PoolingNode
        The node. If it has a `problem`, it was not checked, and the other fields are empty.
    spec : LayerSpec or None
        The layer that it stands for.
    baseline : str or None
        The runtime that the targets are compared with, which is the reference runtime.
    notes : tuple of str
        What to know of how the node was taken, and of what the reference runtime does with it.
    problems : tuple of Problem
        The errors and warnings on the baseline.
    findings : mapping of str to Finding
        The finding of each target, by name.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... net (uint8[1, 8, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "model.onnx")
    >>> report = qpool.audit("model.onnx", ["torch"])
    >>> layer = report.layers[0]
    >>> layer.node.operator, layer.baseline, list(layer.findings)
    ('MaxPool', 'onnxruntime', ['torch'])
    """

    node: PoolingNode
    spec: LayerSpec | None = None
    baseline: str | None = None
    notes: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    findings: Mapping[str, Finding] = field(default_factory=dict)

    def grade_on(self, target: str) -> Grade:
        """Give its grade on one target, which is "unknown" for a node that was not read.

        Parameters
        ----------
        target : str
            One of the audit's.
        """
        return "unknown" if self.node.problem else self.findings[target].grade

    def to_dict(self) -> dict[str, Any]:
        """The layer and its findings in JSON's types, as they stand in an audit's."""
        node = self.node
        entry = {
            **{"index": node.index, "name": node.name, "operator": node.operator},
            "problem": node.problem,
            "layer": layer_document(self.spec) if self.spec else None,
            **{"baseline": self.baseline, "notes": self.notes, "problems": self.problems},
            "targets": self.findings,
        }
        return {key: as_plain(value) for key, value in entry.items()}


@dataclass(frozen=True)
class AuditResults:
    """The data of an `AuditReport`, which its gate, its screen and its page are made from."""

    model: str
    home: str
    targets: tuple[str, ...]
    layers: tuple[LayerAudit, ...]
    other_reductions: int = 0
    home_processor: str = "any"
    effects: Mapping[str, Effect] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    samples: int = 0
    versions: Mapping[str, str] = field(default_factory=dict)

    @in_standard_floats
    def grade_of(self, target: str) -> Grade:
        """Give a target's worst grade over the layers. A node that was not read is "unknown".

        Parameters
        ----------
        target : str
            One of `targets`.
        """
        if target not in self.targets:
            raise InputValueError(f"{target!r} was not audited: the targets are {self.targets}")
        grades = [layer.grade_on(target) for layer in self.layers]
        return max(grades, key=GRADES.index, default="same")
