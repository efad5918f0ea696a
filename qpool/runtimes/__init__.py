"""The runtimes that qpool reproduces, and the parts for describing another.

The built-in runtimes are written with these names and no others.
"""

from qpool._core.arithmetic import (
    CellFormula,
    Cells,
    Exact,
    Formula,
    OrderedSum,
    Windows,
)
from qpool._core.geometry import Axis
from qpool._core.layer import Layer, LayerSpec
from qpool._core.ops import Clamp, Lowering, Map, Pad, Reduce, Transpose
from qpool._core.plan import Numbering
from qpool._core.status import Problem, Problems
from qpool.runtimes import checks, defects, rounding
from qpool.runtimes._devices import Device, devices
from qpool.runtimes._features import FEATURES
from qpool.runtimes._float_pool import Arithmetic, FloatPool, FloatStep
from qpool.runtimes._registry import get, load, names, register, select, unregister
from qpool.runtimes._runtime import KernelPath, Runtime

__all__ = [
    "FEATURES",
    "Arithmetic",
    "Axis",
    "CellFormula",
    "Cells",
    "Clamp",
    "Device",
    "Exact",
    "FloatPool",
    "FloatStep",
    "Formula",
    "KernelPath",
    "Layer",
    "LayerSpec",
    "Lowering",
    "Map",
    "Numbering",
    "OrderedSum",
    "Pad",
    "Problem",
    "Problems",
    "Reduce",
    "Runtime",
    "Transpose",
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
