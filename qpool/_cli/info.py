"""`qpool info`."""

from __future__ import annotations

import click

import qpool
from qpool._cli.failures import Command
from qpool._cli.terminal import (
    json_option,
    say,
    show_json,
    show_table,
)


@click.command(cls=Command)
@json_option
def info(as_json: bool) -> None:
    """Show the instruction sets, the runtimes and the table of implementations.

    \b
    Example:
      QPOOL_MAX_ISA=avx2 qpool info
    """
    runtimes = [
        {"name": runtime.name, "version": runtime.version, "processor": runtime.processor}
        for runtime in map(qpool.runtimes.get, qpool.runtimes.names())
    ]
    build = qpool.build_info()
    rows = [{"name": row.name, "isa": row.isa, "takes": row.takes} for row in build.implementations]
    available, enabled, threads = build.available_isas, build.enabled_isas, build.threads
    if as_json:
        isas = {"available_isas": available, "enabled_isas": enabled}
        tables = {"runtimes": runtimes, "implementations": rows}
        show_json({"version": qpool.__version__, **isas, "threads": threads, **tables})
        return
    say(f"qpool {qpool.__version__}", "bold")
    say(f"Instruction sets: {', '.join(available)} (in use: {', '.join(enabled)})")
    say(f"Threads: {threads}")
    say()
    show_table(["runtime", "version", "processor"], (row.values() for row in runtimes))
    say()
    show_table(
        ["implementation (first match wins)", "needs", "takes"], (row.values() for row in rows)
    )
