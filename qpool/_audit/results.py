"""What an audit found, and its JSON."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from qpool._audit.baselines import FORMAT, VERSION, BaselineSource
from qpool._audit.gate import failures_of
from qpool._audit.grades import GRADES, FailOn, Grade, Verdict
from qpool._core.errors import InputValueError, needing
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.status import Problem
from qpool._io.documents import as_plain
from qpool._io.layers import layer_document
from qpool._io.writing import StrPath, replacing
from qpool.models import PoolingNode


@dataclass(frozen=True)
class Fix:
    """A change to a layer after which a target's bytes are provably the home runtime's.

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
class Effect:
    """What a target's pools do to a model's first output, on the user's inputs.

    Attributes
    ----------
    sqnr_db : float or None
        The home runtime's output over the difference, in decibels. Infinite if none differs.
    top1_changed : float or None
        The share of the samples whose output has its largest entry in another place.
    max_steps : float or None
        The largest difference, in steps of the output. None if it has no scale.
    note : str
        What to know of the figures, or why there are none.
    max_difference : float or None
        The largest difference as a real value, which an output without a scale has too.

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


@dataclass(frozen=True)
class Finding:
    """How one layer of an audited model fares on one target.

    Attributes
    ----------
    target : str
        The runtime's name.
    verdict : {"equal", "close", "different", "unknown", "refused", "fails"}
        "equal" is proved. "close" is for floats that agree to rounding error. "fails" is for a
        layer that the target accepts, and then crashes on or fills with garbage.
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
        difference from the baseline, in steps. Otherwise it is empty. With `on_data`, it is the
        share on the user's inputs, whatever the verdict.
    notes : tuple of str
        For a target that reads the file's format, what it does with the node.
    grade : {"same", "unknown", "rounding", "bias", "wrong", "refused"}
        How much the verdict matters, from least to most. It never depends on the user's inputs.
    fix : Fix or None
        A change to the layer that is proved to make the bytes equal.
    condition : str or None
        What the verdict and the grade rest on, such as "if no value is below -2**24".
    on_data : bool
        Whether the sample is the user's inputs, and not a seeded one.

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
    _bias_over_totals: float | None = field(default=None, repr=False)

    @property
    @in_standard_floats
    def bias(self) -> float | None:
        """The mean of the target's output less the baseline's, in steps. None without a sample.

        With inputs it is measured on them. Without, it is over all the totals that do not
        saturate, in the size of window and the channel where it is largest. Where the grade is
        "wrong" or has a `condition`, it is the seeded sample's.
        """
        if self._bias_over_totals is not None and not self.on_data:
            return self._bias_over_totals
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
        """The largest difference in the sample, or None without a sample."""
        return max(map(abs, self.differences), default=None)


@dataclass(frozen=True)
class LayerAudit:
    """One pooling node of an audited model, on every target.

    Attributes
    ----------
    node : PoolingNode
        The node. If it has a `problem`, it was not checked, and the other fields are empty.
    spec : LayerSpec or None
        The layer that it stands for.
    baseline : str or None
        The runtime that the targets are held against, which is the home runtime.
    notes : tuple of str
        What to know of how the node was taken, and of what the home runtime does with it.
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


@dataclass(frozen=True)
class AuditReport:
    """What `audit` found in a model.

    Attributes
    ----------
    model : str
        The model's path, or a label if it was given in memory.
    home : str
        The runtime that the targets were held against.
    targets : tuple of str
        The runtimes that it was checked on.
    layers : tuple of LayerAudit
        Its pooling nodes, in graph order.
    omitted : tuple of str
        The runtimes that the default targets left out. Empty if the targets were given.
    other_reductions : int
        How many of its reductions are not pools, such as a layer normalization's.
    home_processor : str
        The processor that the home runtime stands for.
    effects : mapping of str to Effect
        What each target does to the model's output, by name. Empty without inputs.
    notes : tuple of str
        What to know of the whole run.
    samples : int
        How many samples of the user's the model ran on.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... net (uint8[1, 8, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "model.onnx")
    >>> report = qpool.audit("model.onnx", ["torch"])
    >>> report.passes(), report.to_dict()["home"]
    (True, 'onnxruntime')
    """

    model: str
    home: str
    targets: tuple[str, ...]
    layers: tuple[LayerAudit, ...]
    omitted: tuple[str, ...] = ()
    other_reductions: int = 0
    home_processor: str = "any"
    effects: Mapping[str, Effect] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    samples: int = 0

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
        grades: list[Grade] = [
            "unknown" if layer.node.problem else layer.findings[target].grade
            for layer in self.layers
        ]
        return max(grades, key=GRADES.index, default="same")

    @in_standard_floats
    def passes(self, fail_on: FailOn = "any", baseline: BaselineSource | None = None) -> bool:
        """Say whether nothing fails. `failures` lists what does.

        Parameters
        ----------
        fail_on : {"any", "bias", "wrong", "refused"}, default "any"
            The best grade that fails. "any" fails on all but "same", on a warning, and on a node
            that was not read. An error on the home runtime fails at every level.
        baseline : str, path, dict or list of dict, optional
            An earlier audit: what `to_dict` or `--json` gave, or a file of it. A finding that is
            in it, by file name, node name and target, and with no worse a grade, does not fail.
        """
        return not self.failures(fail_on, baseline)

    @in_standard_floats
    def failures(
        self, fail_on: FailOn = "any", baseline: BaselineSource | None = None
    ) -> list[str]:
        """List what fails, a line for each, with the node, the target, the grade and the reason.

        Parameters
        ----------
        fail_on : {"any", "bias", "wrong", "refused"}, default "any"
            As for `passes`.
        baseline : str, path, dict or list of dict, optional
            As for `passes`.
        """
        return failures_of(self, fail_on, baseline)

    @in_standard_floats
    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types, as `qpool audit --json` prints it."""
        document = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model,
            "home": self.home,
            "fine": self.passes(),
            "layers": [_layer_entry(layer) for layer in self.layers],
            "omitted": self.omitted,
            "other_reductions": self.other_reductions,
            "grades": {target: self.grade_of(target) for target in self.targets},
            "effects": {target: asdict(effect) for target, effect in self.effects.items()},
            "samples": self.samples,
            "notes": self.notes,
        }
        return cast("dict[str, Any]", as_plain(document))

    @in_standard_floats
    def save_html(
        self, path: StrPath, *, fail_on: FailOn = "any", baseline: BaselineSource | None = None
    ) -> None:
        """Write the report as one page, with no script and no outside file.

        It needs the extra `report`.

        Parameters
        ----------
        path : str or path
            The file to write.
        fail_on : {"any", "bias", "wrong", "refused"}, default "any"
            As for `passes`. The page says whether the audit passes.
        baseline : str, path, dict or list of dict, optional
            As for `passes`.
        """
        with needing("report"):
            from qpool._report.page import render
        page = render(self, fail_on, baseline)
        with replacing(path) as file:
            file.write(page.encode())


def _layer_entry(layer: LayerAudit) -> dict[str, object]:
    return {
        "index": layer.node.index,
        "name": layer.node.name,
        "operator": layer.node.operator,
        "problem": layer.node.problem,
        "layer": layer_document(layer.spec) if layer.spec else None,
        "baseline": layer.baseline,
        "notes": layer.notes,
        "problems": [asdict(problem) for problem in layer.problems],
        "targets": {name: _finding_entry(finding) for name, finding in layer.findings.items()},
    }


def _finding_entry(finding: Finding) -> dict[str, object]:
    return {
        "accepted": finding.verdict != "refused",
        "verdict": finding.verdict,
        "grade": finding.grade,
        "condition": finding.condition,
        "reason": finding.reason,
        "processor": finding.processor,
        "differing": finding.differing,
        "max_steps": finding.max_steps,
        "bias": finding.bias,
        "on_data": finding.on_data,
        "fix": asdict(finding.fix) if finding.fix else None,
        "translations": finding.translations,
        "notes": finding.notes,
        "problems": [asdict(problem) for problem in finding.problems],
    }
