"""Reads qemu's log of calls.py, and prints the instructions that each call executed."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator


def marked_counts(log: Iterable[bytes]) -> Iterator[tuple[str, int]]:
    """The label and the instructions of each stretch from BEGIN to END.

    The log lists a block's instructions when it is translated, and has a line each time it runs.
    """
    lengths: dict[int, int] = {}  # by a block's address
    block = executed = None
    for line in log:
        if line.startswith(b"Trace"):  # Trace 0: HOST_ADDRESS [FLAGS/ADDRESS/...]
            if executed is not None:
                executed += lengths[int(line.split(b"/")[1], 16)]
        elif line.startswith(b"IN:"):
            block = None
        elif line.startswith(b"0x"):  # ADDRESS: INSTRUCTION
            if block is None:
                block = int(line.partition(b":")[0], 16)
                lengths[block] = 0
            lengths[block] += 1
        elif line.startswith(b"BEGIN"):
            executed = 0
        elif line.startswith(b"END"):
            yield line.removeprefix(b"END").strip().decode(), executed
            executed = None


def main() -> None:
    counts = defaultdict(list)
    for row, executed in marked_counts(sys.stdin.buffer):
        counts[row].append(executed)
    print("| layer | kind | implementation | qpool | XNNPACK | XNNPACK over qpool |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    for row, (ours_once, ours_twice, theirs_once, theirs_twice) in counts.items():
        ours, theirs = ours_twice - ours_once, theirs_twice - theirs_once
        print(f"| {row} | {ours:,} | {theirs:,} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
