"""Walks a model's pooling nodes, and chooses what each is held against."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from qpool import models, runtimes
from qpool._audit.findings import finding_for
from qpool._audit.nodes import layer_of
from qpool._audit.results import AuditReport, LayerAudit
from qpool._converting.converter import Runtimes, omitted_by_default, on_runtime
from qpool._converting.runtime_layer import RuntimeLayer
from qpool._descriptions.spec import LayerSpec
from qpool._files.writing import StrPath
from qpool.models import PoolingNode
from qpool.models._formats import format_of
from qpool.runtimes import Runtime

_HOME_OF_FORMAT = {"tflite": "tflite-xnnpack", "onnx": "onnxruntime"}


def audit(model: StrPath, targets: Runtimes | None = None) -> AuditReport:
    """Check each pooling layer of a model on other runtimes, against the file's own.

    Each target gets the layer as a model converter would hand it over. No runtime has to be
    installed, but reading the file needs the extra `models`.

    Parameters
    ----------
    model : str or path
        A .tflite file, whose home runtime is "tflite-xnnpack", or a .onnx file, whose home is
        "onnxruntime".
    targets : str, Runtime, or an iterable of them, optional
        Runtimes, their names, or groups. A group stands for its members other than "exact" and
        the home runtime. The default is the group "default".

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
    nodes = models.read(model)
    home = _HOME_OF_FORMAT[format_of(model)]
    chosen = _chosen_targets("default" if targets is None else targets, home)
    known: dict[object, LayerAudit] = {}  # a network repeats its layers
    layers = []
    for node in nodes:
        key = (node.src, node.dst, node.config, node.problem, node.is_qdq, node.has_indices)
        if key not in known:
            known[key] = LayerAudit(node) if node.problem else _audit_node(node, home, chosen)
        layers.append(replace(known[key], node=node))
    names = tuple(runtime.name for runtime in chosen)
    omitted = omitted_by_default() if targets is None else ()
    return AuditReport(str(model), home, names, tuple(layers), omitted)


def _chosen_targets(targets: Runtimes, home: str) -> tuple[Runtime, ...]:
    is_single = isinstance(targets, str) or not isinstance(targets, Iterable)
    chosen: list[Runtime] = []
    for entry in [targets] if is_single else targets:  # type: ignore[union-attr]
        members = runtimes.select(entry)
        if isinstance(entry, str) and [each.name.lower() for each in members] != [entry.lower()]:
            members = tuple(each for each in members if each.name not in ("exact", home))  # a group
        chosen += members
    return runtimes.select(chosen)


def _audit_node(node: PoolingNode, home: str, targets: tuple[Runtime, ...]) -> LayerAudit:
    layer = layer_of(node)
    baseline, notes = _baseline(layer.spec, home, node.is_qdq)
    findings = {}
    for runtime in targets:
        target = on_runtime(layer.spec, runtime, convert=runtime is not baseline.runtime)
        findings[runtime.name] = finding_for(baseline, target)
    problems = baseline.status.problems
    return LayerAudit(node, layer.spec, baseline.name, layer.notes + notes, problems, findings)


def _baseline(spec: LayerSpec, home: str, is_qdq: bool) -> tuple[RuntimeLayer, tuple[str, ...]]:
    """The layer as it runs at home, or under `exact` with a note that says why."""
    at_home = RuntimeLayer(spec, home)
    if not at_home.status and not is_qdq:  # such as a mean over NHWC in an ONNX file
        at_home = on_runtime(spec, home, convert=True)
    has_no_integer_kernel = spec.config.op == "mean" or not at_home.status
    if is_qdq and spec.is_integer and has_no_integer_kernel:
        note = (
            f"{home} runs this in float32, between DequantizeLinear and QuantizeLinear, and may "
            "round a near tie either way. It is compared with exact instead."
        )
        return RuntimeLayer(spec, "exact"), (note,)
    return at_home, ()
