"""Tries each proved scale on a copy of the model, and keeps it if the audit bears it out."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from qpool import runtimes
from qpool._audit.auditing import audit
from qpool._audit.grades import GRADES, Grade
from qpool._audit.results import AuditReport, LayerAudit
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._core.tensor import QuantParams, scales_of
from qpool._fixing.results import FixedModel, ScaleChange
from qpool._io.writing import StrPath
from qpool.models._rescale import editable_copy, with_out_quant
from qpool.runtimes import Runtime

if TYPE_CHECKING:
    from onnx import ModelProto


@in_standard_floats
def fix_model(
    model: StrPath | bytes | ModelProto,
    target: str | Runtime,
    *,
    home: str | Runtime | None = None,
) -> FixedModel:
    """Nudge the output scales of an ONNX model's pools, so that a target gives the home's bytes.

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
