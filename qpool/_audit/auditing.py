"""Walks a model's pooling nodes, and chooses what each is held against."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING

from qpool import models, runtimes
from qpool._audit.effects import with_effects
from qpool._audit.findings import SharedWork, finding_for
from qpool._audit.nodes import layer_of
from qpool._audit.nudging import ScaleSearch
from qpool._audit.results import AuditReport, LayerAudit
from qpool._converting.converter import Runtimes, omitted_by_default, on_runtime
from qpool._core.floats import in_standard_floats
from qpool._io.writing import StrPath
from qpool.models import PoolingNode
from qpool.models._inference.homes import open_network
from qpool.models._inference.samples import Inputs, Progress, Samples
from qpool.runtimes import Runtime

if TYPE_CHECKING:
    from onnx import ModelProto

_HOME_OF_FORMAT = {"tflite": "tflite-xnnpack", "onnx": "onnxruntime"}


@in_standard_floats
def audit(
    model: StrPath | bytes | ModelProto,
    targets: Runtimes | None = None,
    *,
    home: str | Runtime | None = None,
    inputs: Inputs | None = None,
    progress: Progress | None = None,
) -> AuditReport:
    """Check each pooling layer of a model on other runtimes, against the file's own.

    A target that reads the file's format gets the operators as they are, and any other gets the
    layer as its converter would hand it over. No runtime has to be installed, but reading the
    file needs the extra `models`.

    Parameters
    ----------
    model : str, path, bytes or onnx.ModelProto
        A TFLite or an ONNX model.
    targets : str, Runtime, or an iterable of them, optional
        Runtimes, their names, or groups. A group stands for its members other than "exact" and
        the home runtime. The default is the group "default".
    home : str or Runtime, optional
        The runtime that the targets are held against. The default is "tflite-xnnpack" for TFLite,
        and "onnxruntime" for ONNX.
    inputs : array, iterable, mapping, str or path, optional
        Samples to run the model on, as `models.capture` takes them. The findings are then measured
        on the real activations, and `effects` says what each target does to the model's output.
        This needs the extra `onnxruntime` or `litert`.
    progress : callable, optional
        Called after each batch with the number of samples done, and their total or None.

    Returns
    -------
    AuditReport

    Examples
    --------
    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["" : 19]>
    ... net (uint8[1, 8, 4, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }'''
    >>> onnx.save(onnx.parser.parse_model(text), "model.onnx")
    >>> report = qpool.audit("model.onnx", ["torch"])
    >>> report.layers[0].findings["torch"].verdict
    'equal'
    """
    survey = models.survey(model)
    home = runtimes.get(_HOME_OF_FORMAT[survey.format] if home is None else home)
    chosen = _chosen_targets("default" if targets is None else targets, home.name)
    if inputs is not None:  # a mistake in them is told before the proofs are done
        network = open_network(model, survey.format, home.name)
        samples = Samples(inputs, network.inputs, survey.nodes, progress)
    known: dict[object, LayerAudit] = {}  # a network repeats its layers
    layers = []
    for node in survey.nodes:
        key = _what_decides(node)
        if key not in known:
            known[key] = LayerAudit(node) if node.problem else _audit_node(node, home, chosen)
        layers.append(replace(known[key], node=node))
    names = tuple(runtime.name for runtime in chosen)
    omitted = omitted_by_default() if targets is None else ()
    label = str(model) if isinstance(model, str | PathLike) else f"<{survey.format} model>"
    report = AuditReport(
        label, home.name, names, tuple(layers), omitted, survey.other_reductions, home.processor
    )
    return report if inputs is None else with_effects(report, network, samples, home, chosen)


def _what_decides(node: PoolingNode) -> object:
    """Equal for nodes that fare alike: all but their names and their places."""
    return replace(node, name="", index=0, input="", output=""), node.details


def _chosen_targets(targets: Runtimes, home: str) -> tuple[Runtime, ...]:
    is_single = isinstance(targets, str) or not isinstance(targets, Iterable)
    chosen: list[Runtime] = []
    for entry in [targets] if is_single else targets:  # type: ignore[union-attr]
        members = runtimes.select(entry)
        if isinstance(entry, str) and [each.name.lower() for each in members] != [entry.lower()]:
            members = tuple(each for each in members if each.name not in ("exact", home))  # a group
        chosen += members
    return runtimes.select(chosen)


def _audit_node(node: PoolingNode, home: Runtime, targets: tuple[Runtime, ...]) -> LayerAudit:
    layer = layer_of(node)
    baseline = on_runtime(layer.spec, layer.runtime_for(home), convert=True)
    shared = SharedWork(baseline)
    findings = {}
    search = ScaleSearch(layer, home, baseline)
    for runtime in targets:
        if runtime is home:
            findings[runtime.name] = finding_for(baseline, baseline)
            continue
        target = on_runtime(layer.spec, layer.runtime_for(runtime), convert=True)
        finding = finding_for(baseline, target, layer.notes_for(runtime), shared)
        findings[runtime.name] = replace(finding, fix=search.fix_for(finding, runtime))
    notes = layer.notes + layer.notes_for(home)
    return LayerAudit(node, layer.spec, baseline.name, notes, baseline.status.problems, findings)
