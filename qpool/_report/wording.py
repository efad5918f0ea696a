"""An audit in words, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from qpool._accuracy.audit import Audit, Finding, LayerAudit
from qpool._accuracy.tables import percent
from qpool._descriptions.tensor import TensorInfo

# Each verdict's words and tone, the worst first.
VERDICTS = {
    "fails": ("accepted, then fails", "bad"),
    "refused": ("refused", "bad"),
    "different": ("other bytes", "warn"),
    "unknown": ("not proved", "warn"),
    "close": ("same to float rounding", "good"),
    "equal": ("same bytes", "good"),
}


class Answer(NamedTuple):
    targets: str
    tone: str
    text: str


class Advice(NamedTuple):
    where: str
    fault: str
    change: str


def headline(audit: Audit) -> str:
    count = len(audit.layers)
    if not count:
        return f"{audit.model} has no pooling layer."
    return f"{audit.model}: {count} pooling layer{'s' * (count > 1)}, compared with {audit.home}"


def tone(finding: Finding) -> str:
    usual = VERDICTS[finding.verdict][1]
    return "warn" if usual == "good" and finding.problems else usual


def verdict(finding: Finding) -> str:
    return VERDICTS[finding.verdict][0] + " with a warning" * (
        tone(finding) != VERDICTS[finding.verdict][1]
    )


def detail(finding: Finding) -> str:
    if finding.verdict != "different":
        return finding.reason if finding.verdict == "unknown" else ""
    if not finding.differing:
        return f"rarely: {finding.reason}" if finding.errors else finding.reason
    return f"{percent(finding.differing)} of a sample, by {_up_to(finding.max_steps or 0)}"


def _up_to(steps: int) -> str:
    return "1 step" if steps == 1 else f"up to {steps} steps"


def answers(audit: Audit) -> list[Answer]:
    """Targets with the same answer share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    read = [layer for layer in audit.layers if layer.findings]
    for number, target in enumerate(audit.targets if read else ()):
        kinds: dict[str, list[LayerAudit]] = {}
        findings = sorted(
            read, key=lambda each: list(VERDICTS).index(each.findings[number].verdict)
        )
        for layer in findings:
            kinds.setdefault(verdict(layer.findings[number]), []).append(layer)
        text = "; ".join(
            words + (f" in {_numbers(layers)}" if len(audit.layers) > 1 else "")
            for words, layers in kinds.items()
        )
        tones = {tone(layer.findings[number]) for layer in read}
        worst = next(each for each in ("bad", "warn", "good") if each in tones)
        groups.setdefault((worst, text), []).append(target)
    return [Answer(", ".join(targets), *key) for key, targets in groups.items()]


def advice(audit: Audit) -> list[Advice]:
    """What to change, errors first. Each fault is told once, with the layers that have it."""
    found: dict[tuple[int, str, str, str], tuple[str, list[LayerAudit]]] = {}

    def add(rank: int, who: str, kind: str, fault: str, change: str, layer: LayerAudit) -> None:
        found.setdefault((rank, who, kind, change), (fault, []))[1].append(layer)

    rounders: dict[str, None] = {}
    rounded: list[LayerAudit] = []
    for layer in audit.layers:
        if fault := layer.node.problem:
            add(
                0,
                "any target",
                fault,
                f"not checked: {fault}",
                "Check it on the target itself.",
                layer,
            )
        sources = {f.target: f.problems for f in layer.findings} | {
            layer.baseline: layer.home_problems
        }
        for who, problems in sources.items():
            for each in problems:
                add(1 + (each.severity != "error"), who, each.code, each.message, each.hint, layer)
        for finding in layer.findings:
            if finding.verdict == "different" and not (finding.problems or layer.home_problems):
                if finding.max_steps in (0, 1):
                    rounders[finding.target] = None
                    rounded.append(layer)
                else:
                    change = "Trace an element with qpool equivalent -o and qpool explain."
                    add(3, finding.target, "", finding.reason, change, layer)
    told = [
        Advice(f"{_numbers(layers)} on {who}", fault, change)
        for (_, who, _, change), (fault, layers) in sorted(
            found.items(), key=lambda item: item[0][0]
        )
    ]
    if rounded:
        change = "Allow one step in tests, or test against the target's bytes from qpool run."
        told.append(
            Advice(
                f"{_numbers(rounded)} on {', '.join(rounders)}", "only the rounding differs", change
            )
        )
    return told


def title(layer: LayerAudit) -> str:
    return f"#{layer.node.index} {layer.node.operator} {layer.node.name}"


def description(layer: LayerAudit) -> list[str]:
    node = layer.node
    lines = [] if node.config is None else [repr(node.config)]
    if node.src and node.dst:
        lines.append(f"{_tensor(node.src)} -> {_tensor(node.dst)}")
    return [*lines, *layer.notes, *([f"Not checked: {node.problem}"] if node.problem else [])]


def grouped(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Targets that fare alike share a row."""
    groups: dict[object, list[Finding]] = {}
    for each in findings:
        codes = tuple(problem.code for problem in each.problems)
        groups.setdefault((each.verdict, detail(each), codes, each.translations), []).append(each)
    return [(", ".join(each.target for each in group), group[0]) for group in groups.values()]


def _tensor(tensor: TensorInfo) -> str:
    shape = "x".join("?" if size is None else str(size) for size in tensor.shape)
    quant = tensor.quant
    scales = "" if not quant else " per channel"
    if quant and quant.axis is None:
        scales = f" ({quant.scale:.6g}, {quant.zero_point})"
    return f"{tensor.dtype} {shape} {tensor.layout}{scales}"


def _numbers(layers: list[LayerAudit]) -> str:
    numbers = list(dict.fromkeys(f"#{layer.node.index}" for layer in layers))
    return ", ".join(numbers[:6]) + f" and {len(numbers) - 6} more" * (len(numbers) > 6)
