"""What `fix_model` changed, and what it could not."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from qpool import runtimes
from qpool._audit.auditing import audit
from qpool._audit.report import AuditReport
from qpool._audit.results import GRADES, Grade, LayerAudit
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.tensor import QuantParams, scales_of
from qpool._io.documents import as_plain
from qpool._io.writing import StrPath, replacing
from qpool.models._rescale import editable_copy, with_out_quant
from qpool.runtimes import Runtime

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class ScaleChange:
    """A pool whose output scale `fix_model` changed.

    Attributes
    ----------
    name : str
        The node's name.
    old_scale, out_scale : float
        Its output scale before, and now.
    notes : tuple of str
        What else changed with it, in plain words.

    Examples
    --------
    >>> qpool.ScaleChange("head", 0.125, 0.126).name
    'head'
    """

    name: str
    old_scale: float
    out_scale: float
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class FixedModel:
    """A copy of a model with proved output scales, as `fix_model` gives it.

    Attributes
    ----------
    model : onnx.ModelProto
        The copy. It equals the original if there are no `changes`.
    changes : tuple of ScaleChange
        The pools that have a new scale, in graph order.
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
            "changes": [asdict(change) for change in self.changes],
            "unfixed": [{"name": name, "reason": reason} for name, reason in self.unfixed],
            "audit": self.report.to_dict(),
        }
        return cast("dict[str, Any]", as_plain(document))


if TYPE_CHECKING:
    from onnx import ModelProto


@in_standard_floats
def fix_model(
    model: StrPath | bytes | ModelProto,
    target: str | Runtime,
    *,
    home: str | Runtime | None = None,
) -> FixedModel:
    """Adjust an ONNX model's output scales, so that a target gives the reference's bytes.

    Each scale is one that `audit` proves, within 2% of the old. It is written as
    `qpool.models.rescale` does, and kept only if an audit of the result finds that pool equal and
    no other pool worse. A pool that cannot be edited safely is left as it is.

    Parameters
    ----------
    model : str, path, bytes or onnx.ModelProto
        An ONNX model. It is left as it is.
    target : str or Runtime
        The runtime that the model is meant for.
    home : str or Runtime, optional
        The runtime whose bytes it should give. The default is "onnxruntime".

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
    target = runtimes.get(target)
    current, nodes, sources = editable_copy(model)
    report = audit(current, target, home=home)
    changes: list[ScaleChange] = []
    obstacles: dict[int, str] = {}
    # In graph order, each from a fresh audit: one pool's output scale is the next one's input's.
    for number in range(len(nodes)):
        node, finding = report.layers[number].node, report.layers[number].findings.get(target.name)
        if not (finding and finding.fix and node.dst and node.dst.quant):
            continue
        old, scale = node.dst.quant, finding.fix.out_scale
        try:
            edited, notes = with_out_quant(current, number, QuantParams(scale, old.zero_point))
        except InputValueError as error:
            obstacles[number] = str(error)
            continue
        after = audit(edited, target, home=home)
        if harm := _harm(report, after, number):
            obstacles[number] = harm
            continue
        current, report = edited, after
        changes.append(ScaleChange(node.name, scales_of(old)[0], scale, notes))
    unfixed = tuple(
        (layer.node.name, obstacles.get(number) or _why_no_scale_helps(layer))
        for number, layer in enumerate(report.layers)
        if not replace(report, layers=(layer,)).passes()
    )
    return FixedModel(current, tuple(changes), unfixed, report, sources)


def _harm(before: AuditReport, after: AuditReport, number: int) -> str | None:
    """Why the edit of one layer must not be kept, if there is a reason."""
    if _grade(after.layers[number]) != "same":
        return "the scale that is proved for the layer alone does not hold in the edited model"
    for was, now in zip(before.layers, after.layers, strict=True):
        is_worse = GRADES.index(_grade(now)) > GRADES.index(_grade(was))
        if is_worse or _codes(now) - _codes(was):
            return f"its new scale would make {now.node.name!r} worse"
    return None


def _grade(layer: LayerAudit) -> Grade:
    return next((finding.grade for finding in layer.findings.values()), "unknown")


def _codes(layer: LayerAudit) -> set[str]:
    on_target = [problem for finding in layer.findings.values() for problem in finding.problems]
    return {problem.code for problem in (*layer.problems, *on_target)}


def _why_no_scale_helps(layer: LayerAudit) -> str:
    if layer.node.problem:
        return f"it cannot be read: {layer.node.problem}"
    (finding,) = layer.findings.values()
    if finding.verdict == "different":
        return "the bytes differ, and no output scale within 2% was proved to make them equal"
    problems = (*layer.problems, *finding.problems)
    return problems[0].message if problems else finding.reason
