"""`fix_model`: a copy of an ONNX model whose pools pass the audit on one target."""

from __future__ import annotations

import gc
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from qpool import runtimes
from qpool._analysis.deployment import Deployment
from qpool._audit.auditing import audit
from qpool._audit.gate import check_level, fails
from qpool._audit.repairs import RepairSearch
from qpool._audit.report import AuditReport
from qpool._audit.results import FailOn, Finding, Grade, LayerAudit, Repair, is_worse, noise_db
from qpool._audit.scale_search import ScaleSearch
from qpool._audit.sizes import AnySizeGrader
from qpool._core.arguments import as_bool
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.layer import LayerSpec
from qpool._core.results import Result, as_plain
from qpool._core.tensor import of_channel
from qpool._io.writing import StrPath, replacing
from qpool.models import PoolingNode
from qpool.models._editing import EditedModel, Rewrite
from qpool.runtimes import Runtime

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class ScaleChange(Result):
    """A pool that `fix_model` changed.

    Attributes
    ----------
    name : str
        The node's name.
    old_scale, out_scale : float
        Its output scale before, and now.
    notes : tuple of str
        What else changed with it, in plain words.
    rewrite : {"global-average", "pad"} or None
        Whether it was written with other operators, as for `Repair`.

    Examples
    --------
    >>> qpool.ScaleChange("head", 0.125, 0.126).name
    'head'
    """

    name: str
    old_scale: float
    out_scale: float
    notes: tuple[str, ...] = ()
    rewrite: Rewrite | None = None

    @property
    @in_standard_floats
    def cost_db(self) -> float:
        """How much the rounding noise of the pool's output rose, in decibels."""
        return noise_db(self.out_scale / self.old_scale)


@dataclass(frozen=True)
class FixedModel:
    """A copy of a model with its pools edited, as `fix_model` gives it.

    Attributes
    ----------
    model : onnx.ModelProto
        The copy. It equals the original if there are no `changes`.
    changes : tuple of ScaleChange
        The pools that were edited, in graph order.
    unfixed : tuple of (str, str)
        The name of each pool that still fails the audit, and why it was left.
    report : AuditReport
        The audit of the copy, on the target.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... net (uint8[1, 8, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }'''
    >>> fixed = qpool.fix_model(onnx.parser.parse_model(text), "torch")
    >>> fixed.changes, fixed.unfixed, fixed.report.passes()
    ((), (), True)
    >>> fixed.save("fixed.onnx")
    """

    model: ModelProto = field(repr=False)
    changes: tuple[ScaleChange, ...]
    unfixed: tuple[tuple[str, str], ...]
    report: AuditReport = field(repr=False)
    _sources: tuple[Path, ...] = field(default=(), repr=False)

    def save(self, path: StrPath) -> None:
        """Write the copy as one file, whole or not at all.

        Parameters
        ----------
        path : str or path
            The file to write. It may not be the original, nor hold the original's external data.
        """
        from qpool.models._onnx.storage import external_tensors, location_of

        if Path(path).suffix.lower() == ".tflite":
            raise InputValueError(f"the copy is an ONNX model, so it cannot be saved as {path}")
        if external := set(map(location_of, external_tensors(self.model))):
            raise InputValueError(
                f"the copy would lack the data in {min(external)!r}: give fix_model the model by "
                "its path, or load it with its external data"
            )
        sources = [source for source in self._sources if source.exists()]
        if Path(path).exists() and any(map(Path(path).samefile, sources)):
            raise InputValueError(f"{path} is an input too, and would be lost: use another name")
        with replacing(path) as file:
            file.write(self.model.SerializeToString())

    def to_dict(self) -> dict[str, Any]:
        """The changes, what was left, and the copy's audit, in JSON's types."""
        document = {
            "changes": [{**change.to_dict(), "cost_db": change.cost_db} for change in self.changes],
            "unfixed": [{"name": name, "reason": reason} for name, reason in self.unfixed],
            "audit": self.report.to_dict(),
        }
        return cast("dict[str, Any]", as_plain(document))


@in_standard_floats
def fix_model(
    model: StrPath | bytes | ModelProto,
    target: str | Runtime,
    *,
    home: str | Runtime | None = None,
    fail_on: FailOn = "bias",
    rescale_outputs: bool = False,
) -> FixedModel:
    """Edit the pools of an ONNX model, so that a copy passes the audit on a target.

    A pool that fails gets the `Repair` that `audit` finds: other operators, an output scale without
    a bias, or both. The copy is then audited, and an edit that made any pool worse is taken back.
    A pool that cannot be edited safely is left as it is.

    Parameters
    ----------
    model : str, path, bytes or onnx.ModelProto
        An ONNX model. It is left as it is.
    target : str or Runtime
        The runtime that the model is meant for.
    home : str or Runtime, optional
        The runtime whose bytes it should give. The default is "onnxruntime".
    fail_on : {"any", "bias", "wrong", "refused"}, default "bias"
        The gate that the copy should pass. "any" asks for equal bytes, by a proved `Fix`.
    rescale_outputs : bool, default False
        Whether integers that are an output of the model may get another scale.

    Returns
    -------
    FixedModel

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... head (uint8[1, 8, 7, 7] x) => (y) <float s = {0.083}, float t = {0.029}, uint8 z = {128}> {
    ...     a = DequantizeLinear(x, s, z)  pool = GlobalAveragePool(a)
    ...     q = QuantizeLinear(pool, t, z)  y = DequantizeLinear(q, t, z) }'''
    >>> fixed = qpool.fix_model(onnx.parser.parse_model(text), "acl")
    >>> [change.name for change in fixed.changes], fixed.report.passes()
    (['pool'], True)
    """
    check_level(fail_on)
    home = runtimes.get("onnxruntime" if home is None else home)
    fixer = _Fixer(runtimes.get(target), home, fail_on, as_bool(rescale_outputs, "rescale_outputs"))
    while True:
        fixed = fixer.fixed(model)
        if not fixer.rules_out_harm(fixed.report):
            return fixed


class _Fixer:
    """Edits the pools in graph order, since one's output scale may be the next one's input's."""

    def __init__(self, target: Runtime, home: Runtime, fail_on: FailOn, moves: bool) -> None:
        self._target, self._home, self._moves_outputs = target, home, moves
        self._fail_on: FailOn = fail_on
        self._findings: dict[object, Finding] = {}
        # Each by a pool's place in the model:
        self._harmful: dict[int, str] = {}
        self._obstacles: dict[int, str] = {}
        self._changes: dict[int, ScaleChange] = {}
        self._grades: dict[int, Grade] = {}  # before any edit

    def fixed(self, model: StrPath | bytes | ModelProto) -> FixedModel:
        self._changes, self._obstacles = {}, dict(self._harmful)
        copy = EditedModel(model)
        sources = copy.sources
        self._edit_each(copy, is_proving=False)
        if self._fail_on == "any":  # a proof needs the kernels that run the edited operators
            copy = EditedModel(copy.finish()) if self._changes else copy
            self._edit_each(copy, is_proving=True)
        edited = copy.finish()
        del copy
        gc.collect()  # the editor's graph has cycles, and holds the original's weights
        report = audit(edited, self._target, home=self._home)
        unfixed = tuple(
            (layer.node.name, self._obstacles.get(number) or _why_no_edit_helps(layer))
            for number, layer in enumerate(report.layers)
            if not replace(report, layers=(layer,)).passes(self._fail_on)
        )
        changes = tuple(change for _, change in sorted(self._changes.items()))
        return FixedModel(edited, changes, unfixed, report, sources)

    def rules_out_harm(self, report: AuditReport) -> bool:
        """For each pool that got worse, rule out the last edit that came before it."""
        known = len(self._harmful)
        for number, layer in enumerate(report.layers):
            for finding in layer.findings.values():
                is_harmed = is_worse(finding.grade, than=self._grades.get(number, "refused"))
                edits = [edit for edit in self._changes if edit <= number] or list(self._changes)
                if is_harmed and fails(finding, self._fail_on) and edits:
                    self._harmful[max(edits)] = f"its edit would make {layer.node.name!r} worse"
        return len(self._harmful) > known

    def _edit_each(self, copy: EditedModel, *, is_proving: bool) -> None:
        for number, node in enumerate(copy.nodes):
            if node.problem:
                continue
            if not is_proving:
                self._grades[number] = self._finding(node, node.spec, is_proving=False).grade
            spec = copy.spec_of(node)
            finding = self._finding(node, spec, is_proving=is_proving)
            if number in self._harmful or not fails(finding, self._fail_on):
                continue
            repair, old = finding.repair, of_channel(spec.out_quant, 0)[0]
            if finding.fix:
                repair = Repair(None, old, finding.fix.out_scale, "same")
            if repair:
                self._edit(copy, number, repair)

    def _finding(self, node: PoolingNode, spec: LayerSpec, *, is_proving: bool) -> Finding:
        reference, target = (
            Deployment(node, runtime).with_spec(spec) for runtime in (self._home, self._target)
        )
        key = spec, node.details, reference.notes, reference.status, is_proving
        if key not in self._findings:
            finding = AnySizeGrader(reference, grades_only=not is_proving).finding_for(target)
            if is_proving:
                finding = replace(finding, fix=ScaleSearch(reference).fix_for(finding, target))
            else:
                goal: Grade = "same" if self._fail_on == "any" else "rounding"
                repair = RepairSearch(reference).repair_for(target, finding, goal)
                finding = replace(finding, repair=repair)
            self._findings[key] = finding
        return self._findings[key]

    def _edit(self, copy: EditedModel, number: int, repair: Repair) -> None:
        node = copy.nodes[number]
        quant = copy.with_scale(node, repair.new_scale) if repair.new_scale else None
        try:
            notes = copy.edit(node, repair.rewrite, quant, moves_outputs=self._moves_outputs)
        except InputValueError as error:
            self._obstacles[number] = str(error)
            if repair.rewrite and quant:  # the other operators help by themselves
                self._edit(copy, number, replace(repair, out_scale=repair.old_scale))
            return
        first = ScaleChange(node.name, repair.old_scale, repair.out_scale, (), repair.rewrite)
        change = self._changes.get(number, first)
        notes = tuple(dict.fromkeys((*change.notes, *notes)))
        self._changes[number] = replace(change, out_scale=repair.out_scale, notes=notes)


def _why_no_edit_helps(layer: LayerAudit) -> str:
    if layer.node.problem:
        return f"it cannot be read: {layer.node.problem}"
    (finding,) = layer.findings.values()
    if finding.grade == "rounding":
        return "only the rounding differs, and no output scale within 2% was proved to end that"
    problems = (*layer.problems, *finding.problems)
    cause = problems[0].message if problems else finding.reason
    return f"it is graded {finding.grade}, and no edit helps: {cause}"
