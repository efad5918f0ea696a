"""Judges the audit of a drawn network by what the real ExecuTorch did with that network.

`python executorch_networks.py FILE` judges what record_executorch_networks.py wrote.
"""

import gzip
import io
import json
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

import qpool

RECORDING = Path(__file__).with_name("executorch-networks.jsonl.gz")
LEAST_DECIDED = 0.9
FLOAT_ERROR = 1e-5


def read(path):
    with gzip.open(path, "rt") as file:
        _header, *records = map(json.loads, file)
    return records


def archive_of(record):
    """The .pt2 file, without its weights."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in record["files"].items():
            archive.writestr(name, text)
    return content.getvalue()


def judge(record):
    """One of "undecided", "contradicted" and "worse", or else the grade that held; and why."""
    layers = qpool.audit(archive_of(record), "executorch").layers
    if not layers:
        return "undecided", "the pool is not listed"
    (layer,) = layers
    if layer.node.problem:
        return "undecided", layer.node.problem
    finding = layer.findings["executorch"]
    grade, said = finding.grade, f"{finding.grade}: {finding.reason}"
    is_garbage = any(problem.code == "garbage" for problem in finding.problems)
    if "error" in record:
        return grade if grade == "refused" else "contradicted", f"{said}; {record['error']}"
    if grade == "refused" and not is_garbage:
        return "worse", f"{said}; it runs"
    if grade == "unknown":
        return "undecided", said

    y, expected = np.float32(record["y"]), np.float32(record["expected"])
    quant = layer.node.dst.quant or layer.node.src.quant
    distance = np.abs(y - expected).max()
    is_exact = distance <= FLOAT_ERROR + (0 if layer.spec.is_integer else later_lsb(layer.node))
    is_near = is_exact or bool(quant and distance < 1.5 * quant.scale)
    if grade in ("wrong", "refused"):
        return "worse" if is_near else grade, f"{said}; off by {distance}"
    if not (is_exact if grade == "same" else is_near):
        return "contradicted", f"{said}; off by {distance}"
    if grade == "bias":  # no kernel here rounds to one side
        return "worse", said
    if any("is delegated" in note for note in finding.notes) != record["delegated"]:
        return "contradicted", f"{finding.notes}; delegated is {record['delegated']}"
    if layer.spec.is_integer and (wrong := wrong_bytes(record, layer.node, y)):
        return "contradicted", f"{wrong} of qpool's bytes differ"
    return grade, said


def later_lsb(node):
    """How far a quantize after a float pool may move an output, if a rounding error tips a tie."""
    later = [each for each in node.graph.nodes if each.index > node.index]
    return sum(each.quant.scale for each in later if each.kind == "quantize")


def wrong_bytes(record, node, y):
    """Count the real outputs that qpool's differ from, where it claims to know them."""
    low, high = record["case"]["range"]
    real = np.float32(low + np.array(record["x"]) * (high - low) / 255)
    src, dst = node.src.quant, node.dst.quant or node.src.quant  # a max may be left in float
    limits = np.iinfo(node.src.dtype)
    x = np.rint(real * (1 / np.float32(src.scale))) + src.zero_point
    x = x.clip(limits.min, limits.max).astype(node.src.dtype).reshape(-1, *node.src.shape[1:])
    try:
        ours = qpool.Deployment(node, "executorch").run(x)
    except qpool.NotModelledError:
        return 0
    values = (ours.ravel().astype(np.int64) - dst.zero_point) * dst.scale
    if record["case"]["after"]:  # the last layer has a finer scale, and a range that may clip
        values = values.clip(y.min(), y.max())
    return np.count_nonzero(np.abs(values - y.ravel()) > 0.6 * dst.scale)


def tally(records):
    """Count the outcomes, and list the networks that are judged wrongly."""
    counts, faults = Counter(), []
    for record in records:
        outcome, why = judge(record)
        counts[outcome] += 1
        if outcome in ("contradicted", "worse"):
            faults.append(f"{record['number']} {outcome}: {record['case']}: {why}")
    return counts, faults


def main(path):
    counts, faults = tally(read(path))
    decided = 1 - counts["undecided"] / counts.total()
    print(*faults, dict(counts), f"{decided:.1%} of {counts.total()} are decided", sep="\n")
    return 1 if faults or decided < LEAST_DECIDED else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
