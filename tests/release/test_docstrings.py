"""`help()` answers the caller: each public name has a NumPy-style docstring whose examples run.

There is one test for each name, so `-k Observer` checks that class and its methods.
"""

import dataclasses
import doctest
import inspect
import re
from enum import Enum
from functools import cached_property

import numpy as np
import pytest
import surface

import qpool

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def documented_names():
    """Each public function, class, method and property, with the class that holds it or None."""
    for name, value in surface.public_names():
        if inspect.isclass(value) or inspect.isroutine(value):
            yield pytest.param(value, None, id=name)
        if inspect.isclass(value):
            for member in surface.members(value):
                found = getattr(value, member, None)
                if inspect.isroutine(found) or is_property(found):
                    yield pytest.param(found, value, id=f"{name}.{member}")


def is_property(value):
    return isinstance(value, property | cached_property)


def own_docstring(value):
    """What its author wrote: neither a base's docstring, nor the one that `dataclass` makes up."""
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):
        return ""
    return text


def sections(docstring):
    """The text under each underlined heading. What comes before the first is the summary."""
    summary, *rest = re.split(r"^([A-Z][A-Za-z ]+)\n-{3,}$", docstring, flags=re.MULTILINE)
    return {"Summary": summary, **dict(zip(rest[::2], rest[1::2], strict=True))}


def names_in(section):
    """The names that a section describes, from lines such as `a, b : int`."""
    entries = [line for line in section.splitlines() if line and not line.startswith(" ")]
    return {name.strip(" *") for line in entries for name in line.partition(":")[0].split(",")}


def faults(value, owner=None):
    parts = sections(own_docstring(value))
    if inspect.isclass(value) and issubclass(value, Enum):  # it is not called
        yield from () if parts["Summary"] else ["it has no summary"]
        return
    if is_property(value):
        name = (value.fget if isinstance(value, property) else value.func).__name__
        attributes = names_in(sections(own_docstring(owner)).get("Attributes", ""))
        if not parts["Summary"].strip() and name not in attributes:
            yield "it has no docstring, and is not among its class's Attributes"
        return
    if not parts["Summary"].strip():
        yield "it has no docstring of its own"
    is_entry_point = owner is None and value in map(vars(qpool).get, qpool.__all__)
    if is_entry_point and ">>>" not in parts.get("Examples", ""):
        yield "it has no Examples"
    parameters = surface.public_parameters(value)
    if parameters is None:
        return
    taken = {parameter.name for parameter in parameters} - {"self"}
    described = names_in(parts.get("Parameters", ""))
    if unknown := described - taken:
        yield f"it describes {sorted(unknown)}, which it does not take"
    if inspect.isclass(value):
        described |= names_in(parts.get("Attributes", ""))
    if missing := taken - described:
        yield f"it does not describe {sorted(missing)}"


def failed_examples(value):
    names = {"np": np, "qpool": qpool}
    test = doctest.DocTestParser().get_doctest(own_docstring(value), names, repr(value), None, 0)
    return doctest.DocTestRunner(optionflags=FLAGS).run(test).failed


@pytest.mark.parametrize(("value", "owner"), list(documented_names()))
def test_the_docstring_answers(value, owner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(faults(value, owner)) == []
    assert failed_examples(value) == 0


def test_a_dataclass_gets_no_credit_for_the_docstring_that_python_gives_it():
    @dataclasses.dataclass
    class Bare:
        size: int

    assert list(faults(Bare)) == [
        "it has no docstring of its own",
        "it does not describe ['size']",
    ]


def test_a_stale_parameter_and_a_wrong_example_are_caught():
    def double(value):
        """Twice a number.

        Parameters
        ----------
        number : int
            It is doubled.

        Examples
        --------
        >>> 2 * 2
        5
        """

    assert list(faults(double)) == [
        "it describes ['number'], which it does not take",
        "it does not describe ['value']",
    ]
    assert failed_examples(double) == 1
