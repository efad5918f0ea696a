"""What this installation can run on this processor."""

from __future__ import annotations

from dataclasses import dataclass

from qpool._core.results import Result
from qpool._core.threads import thread_count
from qpool._dispatch.isa import available_isas, enabled_isas
from qpool._dispatch.table import enabled_rows


@dataclass(frozen=True)
class ImplementationInfo:
    """One row of the table of implementations.

    Attributes
    ----------
    name : str
        What `implementation=` takes to force this row.
    isa : str
        The instruction set that it needs.
    takes : str
        The layers that it can run, in words.

    Examples
    --------
    >>> qpool.build_info().implementations[-1]
    ImplementationInfo(name='generic', isa='baseline', takes='every plan')
    """

    name: str
    isa: str
    takes: str


@dataclass(frozen=True)
class BuildInfo(Result):
    """The instruction sets, threads and implementations that qpool can use here.

    Attributes
    ----------
    available_isas : tuple of str
        The instruction sets that qpool was built for and that this processor has.
    enabled_isas : tuple of str
        Those of them that the environment variable `QPOOL_MAX_ISA` allows.
    threads : int
        The most threads that a call uses when it is not given `threads=`.
    implementations : tuple of ImplementationInfo
        The implementations for the enabled instruction sets, in the order that they are tried.

    Examples
    --------
    >>> info = qpool.build_info()
    >>> set(info.enabled_isas) <= set(info.available_isas)
    True
    """

    available_isas: tuple[str, ...]
    enabled_isas: tuple[str, ...]
    threads: int
    implementations: tuple[ImplementationInfo, ...]


def build_info() -> BuildInfo:
    """Describe what this installation can run on this processor, as `qpool info` does.

    Returns
    -------
    BuildInfo
        The state at the time of the call: it follows changes to the environment.

    Examples
    --------
    >>> qpool.build_info().available_isas[0]
    'baseline'
    """
    rows = tuple(ImplementationInfo(row.name, row.isa, row.takes) for row in enabled_rows())
    return BuildInfo(available_isas(), enabled_isas(), thread_count(None), rows)
