"""Arithmetic as data: formulas that print as they are written, and that a file can hold safely.

Values are float64, which holds every sum and product here exactly. `f32` rounds to float32.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from qpool._core.errors import InputValueError

_LONGEST_TEXT = 400
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "**": 3}
_TIGHTEST = 4

FUNCTIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "even": (np.rint, "to nearest, with ties to even"),
    "away": (lambda v: np.trunc(v + np.copysign(0.5, v)), "to nearest, with ties away from 0"),
    "away32": (
        lambda v: np.trunc(np.float64(np.float32(v + np.copysign(0.5, v)))),
        "adds a half away from 0 in float32, and truncates",
    ),
    "up": (lambda v: np.floor(v + 0.5), "to nearest, with ties up"),
    "down": (lambda v: np.ceil(v - 0.5), "to nearest, with ties down"),
    "inward": (lambda v: np.copysign(np.ceil(abs(v) - 0.5), v), "to nearest, with ties toward 0"),
    "floor": (np.floor, "rounds down"),
    "ceil": (np.ceil, "rounds up"),
    "trunc": (np.trunc, "rounds toward 0"),
    "f32": (lambda v: np.float64(np.float32(v)), "rounds to float32"),
    "exponent": (lambda v: np.frexp(v)[1], "is the e with 2**(e - 1) <= v < 2**e"),
    "max": (np.maximum, "is the larger"),
    "min": (np.minimum, "is the smaller"),
}
SUMS = {
    "sum": "adds over the window's elements x",
    "sum32": "adds over the window's elements x, in float32 and in row-major order",
}
VARIABLES = (
    *("total", "n", "rows", "columns", "x", "b", "lowest", "highest", "sign_shift"),
    *("scale", "zero_point", "out_scale", "out_zero_point"),
)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.float_power},
    **{name: function for name, (function, _) in FUNCTIONS.items()},
}


class Term:
    """A number, a variable, or an operation on other terms. `term` makes equal ones only once."""

    def __init__(self, head: str | float, parts: tuple[Term, ...]) -> None:
        self.head, self.parts = head, parts
        self.names: frozenset[str | float] = frozenset([head]).union(*(p.names for p in parts))

    def __str__(self) -> str:
        if self.head not in _PRECEDENCE:
            arguments = f"({', '.join(map(str, self.parts))})" if self.parts else ""
            return f"{self.head}{arguments}"
        (left, right), own = self.parts, self._precedence
        first = f"({left})" if left._precedence < own else str(left)
        second = f"({right})" if right._precedence <= own else str(right)
        return f"{first}**{second}" if self.head == "**" else f"{first} {self.head} {second}"

    @property
    def _precedence(self) -> int:
        return _PRECEDENCE.get(str(self.head), _TIGHTEST)

    def __add__(self, other: Term | float) -> Term:
        return self if _is(other, 0) else term("+", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return self if _is(other, 0) else term("-", self, other)

    def __mul__(self, other: Term | float) -> Term:
        if _is(other, 1) or _is(self, 0):
            return self
        return _as_term(other) if _is(self, 1) or _is(other, 0) else term("*", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return self if _is(other, 1) else term("/", self, other)

    def __rpow__(self, base: int) -> Term:
        return term("**", base, self)


def term(head: str | float, *parts: Term | float) -> Term:
    return _made(head, tuple(map(_as_term, parts)))


@lru_cache(maxsize=2**17, typed=True)
def _made(head: str | float, parts: tuple[Term, ...]) -> Term:
    return Term(head, parts)


def _as_term(value: Term | float) -> Term:
    return value if isinstance(value, Term) else _made(value, ())


def _is(value: Term | float, number: int) -> bool:
    return (value.head if isinstance(value, Term) else value) == number


def evaluate(
    formula: Term, values: dict[Any, Any], add: Callable[[Term], Any] | None = None
) -> Any:
    """`values` has the variables, and gathers the terms. `add` gives a sum over the elements."""
    head = formula.head
    if not formula.parts:
        return values[head] if isinstance(head, str) else head
    if formula not in values:
        if head in SUMS and add:
            values[formula] = add(formula)
        else:
            parts = (evaluate(part, values, add) for part in formula.parts)
            values[formula] = _ARITHMETIC[str(head)](*parts)
    return values[formula]


def parse(text: object) -> Term:
    """The formula that a text spells. Nothing in it is run."""
    try:
        if not isinstance(text, str) or len(text) > _LONGEST_TEXT:
            raise ValueError
        return _parsed(ast.parse(text, mode="eval").body, is_in_sum=False)
    except (SyntaxError, ValueError, RecursionError):
        raise InputValueError(f"{text!r:.80} is no formula that qpool knows") from None


def _parsed(node: ast.expr, *, is_in_sum: bool) -> Term:
    match node:
        case ast.Constant(int(number) | float(number)) if abs(number) < 2**53:
            return term(number)
        case ast.Name(name) if name in VARIABLES and (is_in_sum or name != "x"):
            return term(name)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            parts = (_parsed(each, is_in_sum=is_in_sum) for each in (left, right))
            return term(_OPERATORS[type(operator)], *parts)
        case ast.Call(ast.Name(name), [argument], []) if name in SUMS and not is_in_sum:
            inner = _parsed(argument, is_in_sum=True)
            if "x" in inner.names and inner.names.isdisjoint(("b", "total")):
                return term(name, inner)
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            if len(arguments) == (2 if name in ("max", "min") else 1):
                return term(name, *(_parsed(each, is_in_sum=is_in_sum) for each in arguments))
    raise ValueError
