"""Loads qpool's modules when they are first used, and in standard floats."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from qpool._native.floats import Floats


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with Floats(standard=True):
            super().exec_module(module)


class StandardFloatsFinder:
    """For `sys.meta_path`. It leaves every module but qpool's own to the other finders.

    A module computes constants as it loads, and any `import` or unpickling may be what loads it.
    """

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name.startswith("qpool.") else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def lazy_names(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`.

    `homes` gives the names that each module defines. Any other name in `__all__` is a module.
    """
    namespace = vars(sys.modules[package])
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with Floats(standard=True):
            module = import_module(f"{package}.{home_of.get(name, name)}")
        return namespace.setdefault(name, getattr(module, name) if name in home_of else module)

    return load, lambda: sorted({*namespace, *namespace["__all__"]})
