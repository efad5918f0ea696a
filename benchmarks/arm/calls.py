"""Runs under qemu: calls each contender between marks, which land among the lines of qemu's log."""

import argparse
import os
import re
from pathlib import Path

import published
from ai_edge_litert import interpreter, schema_py_generated  # noqa: F401  (loaded before --ranges)
from peers.case import Case, Peer, is_right, make_case, reference
from peers.litert import litert
from racing import ours
from suite import P0, Layer

# So little work that its count is what any call costs.
SMALLEST = Layer("a call alone", "max", (1, 2, 2, 16), (2, 2), (2, 2), P0, ("int8",))
COUNTED_LIBRARIES = re.compile(r"/qpool/_native/calls|/ai_edge_litert/")


def counted_ranges() -> str:
    """The addresses of those libraries, as qemu's -dfilter takes them."""
    ranges = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if COUNTED_LIBRARIES.search(line):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            ranges.append(f"{start:#x}+{end - start:#x}")
    return ",".join(ranges)


def xnnpack(case: Case) -> Peer:
    """LiteRT gives XNNPACK an 8-bit average only as a MEAN."""
    peer = litert(case, xnnpack=True, mean=case.layer.op == "avg")
    assert is_right(case, peer.result(), reference(case, peer.pads)), case.layer.name
    return peer


def call_between_marks(label: str, peer: Peer) -> None:
    """One call and then two, so that the difference holds nothing of the marks."""
    for calls in (1, 2):
        os.write(1, b"BEGIN\n")
        for _ in range(calls):
            peer.run()
        os.write(1, f"END {label}\n".encode())


def main() -> None:
    layers = {layer.name: layer for layer in published.LAYERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranges", action="store_true", help="print the addresses to log")
    parser.add_argument("names", nargs="*", default=layers, help="default: all of published.py")
    arguments = parser.parse_args()
    if arguments.ranges:
        return print(counted_ranges())
    assert counted_ranges() == os.environ["QEMU_DFILTER"], "the libraries have moved"
    for layer in (*(layers[name] for name in arguments.names), SMALLEST):
        kind = "int8-rq" if layer.op == "avg" else "int8"
        case = make_case(layer, kind)
        contender = ours(case)
        row = f"{layer.name} | {kind} | `{contender.keep.implementation}`"
        call_between_marks(row, contender)
        call_between_marks(row, xnnpack(case))


if __name__ == "__main__":
    main()
