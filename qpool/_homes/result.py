"""What a format's package says of a node on a runtime that reads the format."""

from __future__ import annotations

from typing import NamedTuple

from qpool.runtimes import Runtime


class HomeRun(NamedTuple):
    """How a runtime runs one node of a file that it reads by itself.

    `runtime` has the name and the processor of the real one. It takes the node's layer as written,
    and its rules cover the steps round the pool. `notes` name it, and say what it does.
    """

    runtime: Runtime
    notes: tuple[str, ...] = ()
