"""The runtimes that qpool reproduces, and the parts for describing another.

The built-in runtimes are written with these names and no others.
"""

from qpool._core.arithmetic import (
    Arithmetic,
    CellFormula,
    Cells,
    Exact,
    Formula,
    OrderedSum,
    Windows,
)
from qpool._core.geometry import Axis
from qpool._core.layer import Layer
from qpool._core.plan import Numbering
from qpool._core.status import Problem, Problems
from qpool.runtimes import _registry, checks, defects, rounding
from qpool.runtimes._devices import Device, devices
from qpool.runtimes._features import FEATURES
from qpool.runtimes._kernel_path import KernelPath
from qpool.runtimes._registry import get, load, names, register, select, unregister
from qpool.runtimes._runtime import Runtime

__all__ = [
    "FEATURES",
    "Arithmetic",
    "Axis",
    "CellFormula",
    "Cells",
    "Device",
    "Exact",
    "Formula",
    "KernelPath",
    "Layer",
    "Numbering",
    "OrderedSum",
    "Problem",
    "Problems",
    "Runtime",
    "Windows",
    "checks",
    "defects",
    "devices",
    "get",
    "load",
    "names",
    "register",
    "rounding",
    "select",
    "unregister",
]

# Last, since the built-in runtimes import the names above, as a plug-in does.
from qpool.runtimes import _builtin

_registry.add_built_in(_builtin.RUNTIMES)
