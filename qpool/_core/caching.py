"""A cached property that takes no lock."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """As `functools.cached_property` is from Python 3.12 on.

        Python 3.11's holds a lock, which stays held for good in a child that is forked meanwhile.

        Parameters
        ----------
        func : callable
            Computes the value. Two threads may both call it.
        """

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
