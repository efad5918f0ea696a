"""Walks a model's pooling nodes, and chooses what each is compared with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from typing import TYPE_CHECKING

from qpool import models, runtimes
from qpool._analysis.deployment import Deployment
from qpool._audit.effects import with_effects
from qpool._audit.repairs import RepairSearch
from qpool._audit.report import AuditReport
from qpool._audit.results import Finding, LayerAudit
from qpool._audit.scale_search import ScaleSearch
from qpool._audit.sizes import AnySizeGrader
from qpool._core.errors import InputValueError
from qpool._core.floats import in_standard_floats
from qpool._io.writing import StrPath
from qpool.models import ModelSurvey, PoolingNode
from qpool.models._capture import open_network
from qpool.models._editing import EditedModel, MovedOutputError, Rewrite
from qpool.models._samples import Inputs, Progress, Samples
from qpool.runtimes import Runtime
from qpool.runtimes._registry import RuntimeChoice, is_built_in, is_group

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

# The runtimes that read each format. The first is its reference, the others its default targets.
_READERS = {
    "tflite": ("tflite-xnnpack", "tflite", "tflite-arm", "tflite-xnnpack-arm", "tflite-micro"),
    "onnx": ("onnxruntime", "onnxruntime-arm"),
    "pt2": ("torch-pt2e", "executorch"),
}


@in_standard_floats
def audit(
    model: StrPath | bytes | ModelProto | ExportedProgram,
    targets: RuntimeChoice | None = None,
    *,
    home: str | Runtime | None = None,
    inputs: Inputs | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    progress: Progress | None = None,
) -> AuditReport:
    """Check each pooling layer of a model on other runtimes, against the file's own.

    A target that reads the file's format gets the operators as they are, and any other gets the
    layer as its converter would write it. No runtime has to be installed, but reading the
    file needs the extra `models`.

    Parameters
    ----------
    model : str, path, bytes, onnx.ModelProto or torch.export.ExportedProgram
        A TFLite or an ONNX model, or an exported PyTorch program.
    targets : str, Runtime, or an iterable of them, optional
        Runtimes, their names, or groups. A group stands for its members other than "exact" and
        the reference runtime. The default is the builds of the format's own runtime: "tflite",
        "tflite-arm", "tflite-xnnpack-arm" and, if it takes the file's dtypes, "tflite-micro";
        "onnxruntime-arm"; or "executorch".
    home : str or Runtime, optional
        The reference runtime, which the targets are compared with. The default is
        "tflite-xnnpack" for TFLite, "onnxruntime" for ONNX, and "torch-pt2e" for PyTorch.
    inputs : array, iterable, mapping, str or path, optional
        Samples to run the model on, as `models.capture` takes them. The findings are then measured
        on the real activations, and `effects` says what each target does to the model's output.
        This needs the extra `onnxruntime` or `litert`, or an `ExportedProgram` and not its file.
    input_shapes : mapping of str to sequence of int, optional
        The shapes of the model's inputs, by name, where the file leaves sizes open.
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
    survey = models.survey(model, input_shapes=input_shapes)
    assert survey.graph
    home = runtimes.get(_READERS[survey.format][0] if home is None else home)
    chosen = (
        _default_targets(survey, home) if targets is None else _chosen_targets(targets, home.name)
    )
    if inputs is not None:  # a mistake in them is told before the proofs are done
        network = open_network(model, survey.graph, home.runs_models_as or home.name)
        samples = Samples(inputs, network.inputs, survey.nodes, progress)
    auditor = _Auditor(home, chosen)
    edited = cache(partial(EditedModel, model, survey))
    layers = tuple(_with_safe_edits(auditor.layer_for(node), edited) for node in survey.nodes)
    report = AuditReport(
        model=str(model) if isinstance(model, str | PathLike) else f"<{survey.format} model>",
        home=home.name,
        targets=tuple(runtime.name for runtime in chosen),
        layers=layers,
        other_reductions=survey.other_reductions,
        home_processor=home.processor,
        notes=tuple(auditor.unchecked),
        versions=auditor.versions,
    )
    return report if inputs is None else with_effects(report, network, samples, home, chosen)


def _default_targets(survey: ModelSurvey, reference: Runtime) -> tuple[Runtime, ...]:
    readers = [
        each for each in runtimes.select(_READERS[survey.format]) if each.name != reference.name
    ]
    dtypes = {end.dtype.name for node in survey.nodes for end in (node.src, node.dst) if end}
    # A microcontroller's runtime has few dtypes, and a model with others is not meant for it.
    return tuple(r for r in readers if "micro" not in r.device_groups or dtypes <= set(r.dtypes))


def _chosen_targets(targets: RuntimeChoice, reference: str) -> tuple[Runtime, ...]:
    is_single = isinstance(targets, str) or not isinstance(targets, Iterable)
    chosen: list[Runtime] = []
    for entry in [targets] if is_single else targets:  # type: ignore[union-attr]
        members = runtimes.select(entry)
        if is_group(entry):
            members = tuple(each for each in members if each.name not in ("exact", reference))
        chosen += members
    return runtimes.select(chosen)


def _with_safe_edits(layer: LayerAudit, edited: Callable[[], EditedModel]) -> LayerAudit:
    """Try each edit that was found on a copy of the model, so that none is advised in vain."""

    @cache
    def obstacle_to(rewrite: Rewrite | None, scale: float | None) -> InputValueError | None:
        try:
            quant = edited().with_scale(layer.node, scale) if scale else None
            edited().edit(layer.node, rewrite, quant, moves_outputs=False, is_trial=True)
        except InputValueError as error:
            return error
        return None

    def checked(finding: Finding) -> Finding:
        repair, fix = finding.repair, finding.fix
        if fix and (error := obstacle_to(None, fix.out_scale)):
            is_optional = isinstance(error, MovedOutputError)
            finding = replace(finding, fix=fix if is_optional else None, obstacle=str(error))
        if repair and (error := obstacle_to(repair.rewrite, repair.new_scale)):
            is_optional = isinstance(error, MovedOutputError)
            finding = replace(finding, repair=repair if is_optional else None, obstacle=str(error))
        return finding

    return replace(layer, findings={name: checked(each) for name, each in layer.findings.items()})


def _outline(deployment: Deployment) -> object:
    """Equal where a built-in runtime lowers two nodes of the same operators in the same way."""
    ways = (deployment, *deployment.alternatives)
    ops = tuple((op.role, op.dst) for way in ways for op in way.ops)
    return deployment.status, deployment.notes, ops


class _Auditor:
    """Audits one node after another, and gathers what the runtimes say of the whole model."""

    def __init__(self, home: Runtime, targets: tuple[Runtime, ...]) -> None:
        self._home, self._targets = home, targets
        self._known: dict[object, LayerAudit] = {}  # a network repeats its layers
        self.versions: dict[str, str] = {}
        self.unchecked: dict[str, None] = {}

    def layer_for(self, node: PoolingNode) -> LayerAudit:
        if node.problem:
            return LayerAudit(node)
        assert node.graph
        readers = [
            each for each in (self._home, *self._targets) if node.graph.format in each.formats
        ]
        deployed = {id(each): self._deployed(node, each) for each in readers}
        key = node.spec, node.details, node.notes, *map(_outline, deployed.values())
        if key not in self._known or not all(map(is_built_in, (each.name for each in readers))):
            self._known[key] = self._audited(node, deployed)
        return replace(self._known[key], node=node)

    def _deployed(self, node: PoolingNode, runtime: Runtime) -> Deployment:
        deployment = Deployment(node, runtime)
        if deployment.lowering and deployment.lowering.asked:
            self.versions[runtime.name] = deployment.lowering.asked
        if deployment.lowering and deployment.lowering.unchecked:
            self.unchecked[deployment.lowering.unchecked] = None
        return deployment

    def _audited(self, node: PoolingNode, deployed: dict[int, Deployment]) -> LayerAudit:
        reference = deployed.get(id(self._home)) or Deployment(node, self._home)
        grader, search, findings = AnySizeGrader(reference), ScaleSearch(reference), {}
        repairs = RepairSearch(reference)
        for runtime in self._targets:
            target = reference if runtime is self._home else deployed.get(id(runtime))
            target = target or Deployment(node, runtime)
            finding = grader.finding_for(target)
            if node.graph and node.graph.format == "onnx":  # no other format is edited
                repair = repairs.repair_for(target, finding)
                finding = replace(finding, fix=search.fix_for(finding, target), repair=repair)
            findings[runtime.name] = finding
        notes = (*node.notes, *reference.notes)
        return LayerAudit(
            node, node.spec, reference.name, notes, reference.status.problems, findings
        )
