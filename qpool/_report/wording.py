"""An audit in words, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import PurePath

import numpy as np

from qpool import AuditReport, Finding, LayerAudit, TensorInfo
from qpool._io.text import percent, shape_text
from qpool._report.names import short_names

MEANINGS = {
    "refused": "does not run",
    "wrong": "not safe",
    "bias": "not safe",
    "rounding": "safe to 1 step",
    "unknown": "not known",
    "same": "safe",
}
WORST_FIRST = tuple(MEANINGS)
_MOST_NAMED_OF_ALL = 4
_VERDICTS = {
    "fails": "accepted, then fails",
    "refused": "refused",
    "different": "other bytes",
    "unknown": "not proved",
    "close": "same to float rounding",
    "equal": "same bytes",
}


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str], most: int | None) -> str:
    """The first `most` names, and how many others there are. None stands for all."""
    others = len(names) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {others} more" if others else "")


def steps_text(steps: float) -> str:
    return "1 step" if steps == 1 else f"up to {round(steps, 2):g} steps"


def scale_text(scale: float) -> str:
    """Just the digits that tell one float32 from the next."""
    return str(np.float32(scale))


def layer_names(audit: AuditReport) -> list[str]:
    return short_names([layer.node for layer in audit.layers])


def covered(audit: AuditReport, layers: Sequence[str], most: int | None) -> str:
    """The layers that a piece of advice is for."""
    if most and len(layers) == len(audit.layers) > min(most, _MOST_NAMED_OF_ALL):
        return f"all {len(layers)} layers"
    return listed(layers, most)


def headline(audit: AuditReport) -> str:
    model = PurePath(audit.model).name
    if not audit.layers:
        return f"{model} has no pooling layer."
    unread = sum(1 for layer in audit.layers if layer.node.problem)
    if unread == len(audit.layers):
        return f"{model}: {counted(unread, 'node')} not checked, and no other pooling layer"
    layers = counted(len(audit.layers) - unread, "pool")
    if unread:
        layers += f" (and {unread} not checked)"
    processor = "" if audit.home_processor == "any" else f" [{audit.home_processor}]"
    return f"{model}: {layers}, against {audit.home}{processor}"


def effects_heading(audit: AuditReport) -> str:
    """What the effects were measured on. Empty without inputs."""
    if not audit.effects:
        return ""
    samples = counted(audit.samples, "sample")
    return f"The output on your {samples}: SQNR, changed answers, largest difference"


def conditions(audit: AuditReport, most_names: int | None = None) -> list[str]:
    """What the grades rest on, each condition once."""
    targets_under: dict[str, dict[str, None]] = {}
    for layer in audit.layers:
        for finding in layer.findings.values():
            if finding.condition:
                targets_under.setdefault(finding.condition, {})[finding.target] = None
    return [
        f"For {listed(list(targets), most_names)}, the grade holds {condition}."
        for condition, targets in targets_under.items()
    ]


def run_notes(audit: AuditReport) -> list[str]:
    """What to know of the whole run, and of the effects."""
    targets_with: dict[str, list[str]] = {}
    for target, effect in audit.effects.items():
        if effect.note:
            targets_with.setdefault(effect.note.replace(f"{target} ", "it "), []).append(target)
    of_effects = [f"{', '.join(targets)}: {note}" for note, targets in targets_with.items()]
    return [*audit.notes, *of_effects]


def left_out(audit: AuditReport) -> list[str]:
    """The reductions that are not pools, and how to ask for the other runtimes."""
    lines = []
    if audit.other_reductions == 1:
        lines.append("1 other reduction is not a pool, and was not checked.")
    elif audit.other_reductions:
        count = audit.other_reductions
        lines.append(f"{count} other reductions are not pools, and were not checked.")
    if audit.omitted and any(layer.findings for layer in audit.layers):
        others = counted(len(audit.omitted), "more runtime")
        lines.append(f"For {others}, use --target all, a group (arm, x86, micro) or a name.")
    return lines


def sample_text(finding: Finding) -> str:
    """How much of a sample differs, and whose sample it is. Empty without one."""
    if finding.differing is None:
        return ""
    inputs = "your inputs" if finding.on_data else "synthetic inputs"
    if not finding.differing:
        return f"no output differs on {inputs}"
    steps = steps_text(finding.max_steps or 0)
    return f"{percent(finding.differing)} of its outputs differ on {inputs}, by {steps}"


def title(layer: LayerAudit) -> str:
    return f"{layer.node.name} ({layer.node.operator}, #{layer.node.index})"


def description(layer: LayerAudit) -> list[str]:
    node = layer.node
    lines = [] if node.config is None else [repr(node.config)]
    if node.src and node.dst:
        lines.append(f"{_tensor(node.src)} -> {_tensor(node.dst)}")
    lines += layer.notes
    lines += [f"At home: {problem}" for problem in layer.problems]
    if node.problem:
        lines.append(f"Not checked: {node.problem}")
    return lines


def detail(finding: Finding) -> list[str]:
    """All that is known of a finding, in words that do not name its target."""
    verdict = _VERDICTS[finding.verdict]
    if finding.condition:
        verdict += f", {finding.condition}"
    if finding.differing:
        verdict += f": {sample_text(finding)}; {finding.bias:+.2f} on average"
    elif finding.grade != "same":
        is_told = any(problem.message in finding.reason for problem in finding.problems)
        causes = [sample_text(finding), "" if is_told else finding.reason]
        verdict = ": ".join(filter(None, [verdict, *causes]))
    lines = [verdict, *map(str, finding.problems), *finding.notes]
    if finding.fix:
        lines.append(f"proved fix: the output scale {scale_text(finding.fix.out_scale)}")
    if finding.translations:
        lines.append(f"translated: {', '.join(finding.translations)}")
    return [line.replace(f"{finding.target} ", "it ", 1) for line in lines]


def grouped(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings that read alike, with the worst group first."""
    groups: dict[object, list[Finding]] = {}
    for each in sorted(findings, key=lambda each: WORST_FIRST.index(each.grade)):
        groups.setdefault((each.grade, *detail(each)), []).append(each)
    return list(groups.values())


def _tensor(tensor: TensorInfo) -> str:
    shape = shape_text(tensor.shape)
    quant = tensor.quant
    scales = "" if not quant else " per channel"
    if quant and quant.axis is None:
        scales = f" ({quant.scale:.6g}, {quant.zero_point})"
    return f"{tensor.dtype} {shape} {tensor.layout}{scales}"
